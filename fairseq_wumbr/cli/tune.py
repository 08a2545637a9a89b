"""`wumbr tune`: read a dev set, fit a rule on it, write the rule, and print what it gains.

What needs numpy is imported where it is used, so that `--help` is quick.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_reference_layout_arguments,
    add_settings_arguments,
    check_reference_layout,
)
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.matching import system_names
from fairseq_wumbr.formats.fitted_files import rule_json
from fairseq_wumbr.formats.lines import display_name
from fairseq_wumbr.formats.outputs import print_lines
from fairseq_wumbr.mbr.feature_names import MODEL_FEATURES, POOL_FEATURES, parse_features
from fairseq_wumbr.mbr.settings import RULE_OPTIONS, Settings
from fairseq_wumbr.tuning.metric_names import DEFAULT_AIM, METRICS, Aim, parse_aim

if TYPE_CHECKING:
    from fairseq_wumbr.evaluation.systems import SystemOutput
    from fairseq_wumbr.formats.combine import Sentence
    from fairseq_wumbr.tuning.fitting import Fit, Request

# The dev set is held in memory. This is 2,000 sentences with lists of 1,000.
MAX_HYPOTHESES = 2_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument_group("fitting").add_argument
    add(
        "-r",
        "--reference",
        action="append",
        required=True,
        metavar="REF",
        help="the dev set's translations, one on each line; repeat the flag for several",
    )
    add_reference_layout_arguments(add)
    add("--output", required=True, metavar="RULE", help="the rule file to write")
    add(
        "--metric",
        default=DEFAULT_AIM,
        metavar="NAME",
        help=f"the corpus metric to raise: {', '.join(METRICS)}, or a mix such as bleu:2,chrf:1 "
        "(default: %(default)s)",
    )
    add("--lowercase", action="store_true", help="ignore case when scoring against the references")
    add(
        "--features",
        metavar="A,B,...",
        help="the features to weigh: utilities, scorers, "
        f"{', '.join([*POOL_FEATURES, *MODEL_FEATURES])}, "
        "member0 and so on, module:callable, or names in the input (default: the lexical "
        "features, and the input's own)",
    )
    add(
        "--length",
        choices=("keep", "fit"),
        default="keep",
        help="keep: the outputs stay as long in all as the baseline's (the default); fit: their "
        "length is fitted to these references, which may not suit other test sets",
    )
    group = parser.add_argument_group("the plain MBR baseline, and the utilities that are features")
    add_settings_arguments(group, RULE_OPTIONS)
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.read_and_decide import (
        checked_sentences,
        input_options,
        read_head,
        settings_for,
    )
    from fairseq_wumbr.formats.combine import read_sentences
    from fairseq_wumbr.tuning.fitting import Request
    from fairseq_wumbr.tuning.summary import describe_fit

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
        sentences = list(_within_limit(checked_sentences(unchecked, settings)))
        build = settings.build_options(args.threads, args.device)
        request = Request(settings, features, aim, args.length == "keep", build, args.lowercase)
        fit = _fit_to_references(args, sentences, request)
        members = system_names(args.files) if len(args.files) > 1 else []
        rule = replace(fit.rule, members=tuple(members))
        temporary.write_text(rule_json(rule, fit.facts), encoding="utf-8")
    print_lines([describe_fit(rule, fit.facts, fit.dev)])


def _fit_to_references(
    args: argparse.Namespace, sentences: Sequence[Sentence], request: Request
) -> Fit:
    from fairseq_wumbr.cli.scoring_inputs import check_scored, read_references
    from fairseq_wumbr.evaluation.metrics import script_of_files
    from fairseq_wumbr.tuning.fitting import fit_rule

    system = _as_system(display_name(args.files[0]), sentences)
    references = read_references(args, system)
    size = len(references[0].texts)
    sentences, system = sentences[:size], system.at(range(size))
    check_scored(args, [system], references, system.sources, list(request.aim))
    translated = [position for position, each in enumerate(sentences) if not each.skipped]
    if not translated:
        raise WumbrError(f"every sentence of {system.name} was skipped; decode a dev set")

    # The references' script decides how BLEU splits words.
    script = script_of_files([each.texts for each in references], [system.outputs])
    settings = replace(request.settings, script=script)
    build = settings.build_options(args.threads, args.device)
    return fit_rule(
        [sentences[position] for position in translated],
        [[each.texts[position] for each in references] for position in translated],
        replace(request, settings=settings, options=build),
    )


def _settings(args: argparse.Namespace, features: Sequence[str], aim: Aim) -> Settings:
    if args.utility == "none":
        raise WumbrError(
            "--utility names the plain MBR that a rule is compared with, so it cannot be none; "
            "to weigh no utility, give --features logprob,score,length"
        )
    # The metrics count as features here, so that --tokenize or --comet-model is accepted even
    # where only a metric uses it.
    used = tuple(dict.fromkeys([*features, "bleu", *aim]))
    return Settings.from_flags({**vars(args), "features": used}, "--")


def _as_system(name: str, sentences: Sequence[Sentence]) -> SystemOutput:
    """The dev set's first hypotheses, with which the references are matched by id or position."""
    from fairseq_wumbr.evaluation.systems import SystemOutput

    firsts = [sentence.pool.hypotheses[0].text for sentence in sentences]
    ids = [each.original_id for each in sentences if each.original_id is not None]
    sources = [each.pool.source or "" for each in sentences]
    return SystemOutput(
        name,
        firsts,
        ids=ids if len(ids) == len(sentences) else None,
        sources=sources if any(sources) else None,
    )


def _within_limit(sentences: Iterator[Sentence]) -> Iterator[Sentence]:
    count = 0
    for sentence in sentences:
        count += len(sentence.pool.hypotheses) + len(sentence.pool.references or ())
        if count > MAX_HYPOTHESES:
            raise WumbrError(
                f"{sentence.where}: the dev set has more than the limit of {MAX_HYPOTHESES:,} "
                "hypotheses; use fewer sentences, or --samples"
            )
        yield sentence
