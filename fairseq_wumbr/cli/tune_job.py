"""`wumbr tune`: read, fit, write the rule, print what it gains."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fairseq_wumbr.cli.flags import check_reference_layout
from fairseq_wumbr.cli.read_and_decide import (
    checked_sentences,
    input_options,
    read_head,
    settings_for,
)
from fairseq_wumbr.cli.scoring_inputs import check_scored, read_references
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.matching import system_names
from fairseq_wumbr.evaluation.metrics import script_of_files
from fairseq_wumbr.evaluation.systems import SystemOutput
from fairseq_wumbr.formats.combine import Sentence, read_sentences
from fairseq_wumbr.formats.fitted_files import rule_json
from fairseq_wumbr.formats.lines import display_name
from fairseq_wumbr.formats.outputs import print_lines
from fairseq_wumbr.mbr.feature_names import parse_features
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.tuning.fitting import Request, fit_rule
from fairseq_wumbr.tuning.metric_names import Aim, parse_aim
from fairseq_wumbr.tuning.summary import describe_fit

# The dev set is held in memory. This is 2,000 sentences with lists of 1,000.
MAX_HYPOTHESES = 2_000_000


def tune_files(args: argparse.Namespace) -> None:
    check_reference_layout(args)
    aim = parse_aim(args.metric)
    features = None if args.features is None else parse_features(args.features, "--features")
    settings = _settings(args, features or (), aim)
    options = input_options(args, named_scores=True)
    for name in options.feature_files:
        if features and name not in features:
            raise WumbrError(f"--feature-file gives {name}; add it to --features, or drop the file")
    refuse_replacing_input(args.output, "--output", [*options.paths, *args.reference])
    with atomic_path(args.output) as temporary:
        head, unchecked = read_head(read_sentences(options), options)
        settings = settings_for(settings, head, options)
        sentences = list(_limited(checked_sentences(unchecked, settings)))
        system = _as_system(display_name(args.files[0]), sentences)
        references = read_references(args, system)
        size = len(references[0].texts)
        sentences, system = sentences[:size], system.at(range(size))
        check_scored(args, [system], references, system.sources, list(aim))
        script = script_of_files([each.texts for each in references], [system.outputs])
        settings = replace(settings, script=script)
        rows = zip(*(each.texts for each in references), strict=True)
        pairs = [pair for pair in zip(sentences, rows, strict=True) if not pair[0].skipped]
        if not pairs:
            raise WumbrError(f"every sentence of {system.name} was skipped; decode a dev set")
        build = settings.build_options(args.threads, args.device)
        request = Request(settings, features, aim, args.length == "keep", build, args.lowercase)
        fit = fit_rule([pair[0] for pair in pairs], [pair[1] for pair in pairs], request)
        members = system_names(args.files) if len(args.files) > 1 else []
        rule = replace(fit.rule, members=tuple(members))
        temporary.write_text(rule_json(rule, fit.facts), encoding="utf-8")
    print_lines([describe_fit(fit.rule, fit.facts, fit.dev)])


def _settings(args: argparse.Namespace, features: Sequence[str], aim: Aim) -> Settings:
    if args.utility == "none":
        raise WumbrError(
            "--utility names the plain MBR that a rule is compared with, so it cannot be none; "
            "to weigh no utility, give --features logprob,score,length"
        )
    # Naming the metrics here lets --tokenize and --comet-model serve them alone.
    used = tuple(dict.fromkeys([*features, "bleu", *aim]))
    return Settings.from_flags({**vars(args), "features": used}, "--")


def _as_system(name: str, sentences: Sequence[Sentence]) -> SystemOutput:
    """What the references are matched with: by id where both have ids, or else by position."""
    firsts = [sentence.pool.hypotheses[0].text for sentence in sentences]
    ids = [each.original_id for each in sentences if each.original_id is not None]
    sources = [each.pool.source or "" for each in sentences]
    return SystemOutput(
        name,
        firsts,
        ids=ids if len(ids) == len(sentences) else None,
        sources=sources if any(sources) else None,
    )


def _limited(sentences: Iterator[Sentence]) -> Iterator[Sentence]:
    count = 0
    for sentence in sentences:
        count += len(sentence.pool.hypotheses) + len(sentence.pool.references or ())
        if count > MAX_HYPOTHESES:
            raise WumbrError(
                f"{sentence.where}: the dev set has more than the limit of {MAX_HYPOTHESES:,} "
                "hypotheses; use fewer sentences, or --samples"
            )
        yield sentence
