"""`wumbr tune`: read a dev set, fit a rule on it, write the rule, and print what it gains.

What needs numpy is imported where it is used, so that `--help` is quick.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_reference_arguments,
    add_score_arguments,
    add_settings_arguments,
    check_reference_layout,
    has_scores,
    refuse_both,
)
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.consistency import system_names
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.formats.fitted_files import rule_json
from fairseq_wumbr.formats.lines import display_name
from fairseq_wumbr.formats.outputs import print_lines
from fairseq_wumbr.mbr.feature_catalogue import MODEL_FEATURES, POOL_FEATURES, parse_features
from fairseq_wumbr.mbr.settings import RULE_OPTIONS, Settings
from fairseq_wumbr.tuning.metric_names import DEFAULT_AIM, METRICS, Aim, parse_aim

if TYPE_CHECKING:
    from fairseq_wumbr.evaluation.systems import SystemOutput
    from fairseq_wumbr.formats.sentences import Sentence
    from fairseq_wumbr.tuning.fitting import Fit, Request
    from fairseq_wumbr.tuning.span_threshold import SpanFit

# The dev set is held in memory. This is 2,000 sentences with lists of 1,000.
MAX_HYPOTHESES = 2_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument_group("fitting").add_argument
    add_reference_arguments(add, "the dev set's translations")
    add_score_arguments(
        add,
        scores_help="fit to your own scores in place of references, such as MQM: one number a "
        "line for each hypothesis, or an empty line if it has none; higher is better. Repeat the "
        "flag for each FILE",
        field_help="the column or JSON path of each FILE that holds such scores",
    )
    add(
        "--spans",
        action="append",
        default=[],
        metavar="SPANS",
        help="also fit the threshold of error spans, to labelled ones: for each hypothesis, a line "
        "such as [[4, 9], [15, 20]] in characters, or an empty line if it was not labelled. Repeat "
        "the flag for each FILE",
    )
    add("--spans-field", metavar="FIELD", help="the column or JSON path that holds such spans")
    add(
        "--documents",
        metavar="FILE",
        help="the name of each source's document, one on each line; cross-validation then keeps "
        "a document together",
    )
    add("--document-field", metavar="FIELD", help="the column or JSON path that holds that name")
    add("--output", required=True, metavar="RULE", help="the rule file to write")
    add(
        "--metric",
        metavar="NAME",
        help=f"the corpus metric to raise: {', '.join(METRICS)}, or a mix such as bleu:2,chrf:1 "
        f"(default: {DEFAULT_AIM})",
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
        help="keep: match the total length of the baseline's outputs (the default with "
        "references, whose length may not suit other test sets); fit: their length is fitted too "
        "(the default with scores)",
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
    from fairseq_wumbr.cli.scoring_inputs import read_documents, with_label_files
    from fairseq_wumbr.formats.inputs import refuse_reading_stdin_twice
    from fairseq_wumbr.formats.sentences import read_sentences
    from fairseq_wumbr.tuning.fitting import Request
    from fairseq_wumbr.tuning.summary import describe_fit

    check_reference_layout(args)
    refuse_both(args, "spans", "spans_field")
    refuse_both(args, "documents", "document_field")
    uses_scores = has_scores(args)
    if not (uses_scores or args.reference):
        raise WumbrError("there is nothing to fit to; give --reference, --scores or --scores-field")
    aim = {GIVEN_SCORES: 1.0} if uses_scores else parse_aim(args.metric or DEFAULT_AIM)
    keep_length = args.length == "keep" if args.length else not uses_scores
    features = None if args.features is None else parse_features(args.features, "--features")
    settings = _settings(args, features or (), aim)
    options = input_options(args, named_scores=True)
    for name in options.feature_files:
        if features and name not in features:
            raise WumbrError(f"--feature-file gives {name}; add it to --features, or drop the file")
    inputs = [*options.paths, *args.reference, *args.scores, *args.spans, args.documents]
    refuse_replacing_input(args.output, "--output", inputs)
    refuse_reading_stdin_twice(inputs)

    with atomic_path(args.output) as temporary:
        head, unchecked = read_head(read_sentences(options), options)
        settings = settings_for(settings, head, options)
        sentences = list(_within_limit(checked_sentences(unchecked, settings)))
        sentences = read_documents(args, with_label_files(args, sentences))
        if all(each.skipped for each in sentences):
            name = display_name(args.files[0])
            raise WumbrError(f"every sentence of {name} was skipped; decode a dev set")

        build = settings.build_options(args.threads, args.device)
        request = Request(settings, features, aim, keep_length, build, args.lowercase)
        fit = (_fit_to_scores if uses_scores else _fit_to_references)(args, sentences, request)
        rule, facts = replace(fit.rule, members=_member_names(args, sentences)), fit.facts
        if args.spans or args.spans_field:
            spans = _fit_to_spans(args, sentences, fit, settings)
            rule, facts = (
                replace(rule, span_threshold=spans.threshold),
                facts | {"spans": asdict(spans)},
            )
        temporary.write_text(rule_json(rule, facts), encoding="utf-8")
    print_lines([describe_fit(rule, facts, fit.dev)])


def _fit_to_references(
    args: argparse.Namespace, sentences: Sequence[Sentence], request: Request
) -> Fit:
    from fairseq_wumbr.cli.scoring_inputs import check_scored, read_references
    from fairseq_wumbr.evaluation.metrics import script_of_files
    from fairseq_wumbr.tuning.fitting import fit_to_references

    system = _as_system(display_name(args.files[0]), sentences)
    references = read_references(args, system)
    size = len(references[0].texts)
    sentences, system = sentences[:size], system.at(range(size))
    check_scored(args, [system], references, system.sources, list(request.aim))
    translated = [position for position, each in enumerate(sentences) if not each.skipped]

    # The references' script decides how BLEU splits words.
    script = script_of_files([each.texts for each in references], [system.outputs])
    settings = replace(request.settings, script=script)
    build = settings.build_options(args.threads, args.device)
    return fit_to_references(
        [sentences[position] for position in translated],
        [[each.texts[position] for each in references] for position in translated],
        replace(request, settings=settings, options=build),
    )


def _fit_to_scores(
    args: argparse.Namespace, sentences: Sequence[Sentence], request: Request
) -> Fit:
    from fairseq_wumbr.evaluation.given_scores import GivenScores
    from fairseq_wumbr.explanation.contents import member_names
    from fairseq_wumbr.tuning.fitting import fit_to_scores

    translated = [each for each in sentences if not each.skipped]
    files = [display_name(path) for path in args.scores]
    given = GivenScores.of([each.records for each in translated], files, args.lower_is_better)
    names = member_names(max(translated, key=lambda each: each.members).records)
    return fit_to_scores(translated, given, names, request, args.force)


def _fit_to_spans(
    args: argparse.Namespace, sentences: Sequence[Sentence], fit: Fit, settings: Settings
) -> SpanFit:
    from fairseq_wumbr.tuning.span_threshold import fit_span_threshold

    # The fit may have left out empty lines at the end of the input.
    translated = [each for each in sentences if not each.skipped][: len(fit.dev.sizes)]
    return fit_span_threshold(translated, fit.dev.fold_numbers, settings, args.force)


def _member_names(args: argparse.Namespace, sentences: Sequence[Sentence]) -> tuple[str, ...]:
    """The names by which the rule will find its systems in other input."""
    if len(args.files) > 1:
        return tuple(system_names(args.files))
    return max((each.records[0].member_names for each in sentences), key=len)


def _settings(args: argparse.Namespace, features: Sequence[str], aim: Aim) -> Settings:
    if args.utility == "none":
        raise WumbrError(
            "--utility names the plain MBR that a rule is compared with, so it cannot be none; "
            "to weigh no utility, give --features logprob,score,length"
        )
    metrics = [name for name in aim if name != GIVEN_SCORES]
    # The metrics count as features here, so that --tokenize or --comet-model is accepted even
    # where only a metric uses it.
    used = tuple(dict.fromkeys([*features, "bleu", *metrics]))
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
