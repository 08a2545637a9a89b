"""`wumbr abstain`: quality against coverage, and thresholds for `--abstain` and `--mbr-abstain`."""

from __future__ import annotations

import argparse
import json
import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from fairseq_wumbr.cli.flags import (
    add_metric_arguments,
    add_score_arguments,
    has_scores,
    metric_options,
    refuse_empty_values,
)
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import is_blank
from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.core.threshold import NEEDS, SIGNS
from fairseq_wumbr.evaluation.options import AIM_TITLES, QUALITIES, MetricOptions
from fairseq_wumbr.formats.fitted_files import threshold_json
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record, warn_of_skipped

if TYPE_CHECKING:
    from fairseq_wumbr.evaluation.metrics import Scores
    from fairseq_wumbr.evaluation.systems import SystemOutput

logger = logging.getLogger(__name__)

JSON_VERSION = 1
DEFAULT_CONFIDENCE = 0.95


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    summaries = {
        "curve": "show quality against coverage, for each confidence score and baseline",
        "fit": "fit a threshold on a dev pool, for a coverage or for a minimum mean quality",
    }
    curve, fit = (
        actions.add_parser(name, help=text, description=text) for name, text in summaries.items()
    )

    curve.add_argument("--plot", metavar="FILE", help="also draw the curves: .png, .pdf or .svg")
    curve.add_argument("--json", action="store_true", help="print JSON instead of a table")

    goal = fit.add_mutually_exclusive_group(required=True)
    goal.add_argument(
        "--coverage", type=float, metavar="SHARE", help="the share of inputs to answer, such as 0.8"
    )
    goal.add_argument(
        "--min-quality",
        type=float,
        metavar="SCORE",
        help="the least mean sentence score that the answers may have; needs --reference or "
        "--scores",
    )
    fit.add_argument(
        "--confidence",
        type=float,
        metavar="LEVEL",
        help=f"the probability with which --min-quality must hold (default: {DEFAULT_CONFIDENCE})",
    )
    fit.add_argument(
        "--score",
        choices=SIGNS,
        help="the confidence score that the threshold applies to (default: predicted if a "
        "rule decided, logprob for a beam list without samples, mismatch for several systems' "
        "outputs unless there are references, and otherwise mean)",
    )
    fit.add_argument("--output", required=True, metavar="FILE", help="the threshold file to write")

    for action in (curve, fit):
        action.add_argument("pool", metavar="POOL", help="a pool file, or - for standard input")
        action.add_argument(
            "--metric", choices=QUALITIES, help="the metric of quality (default: bleu)"
        )
        add_metric_arguments(action)
        add_score_arguments(
            action.add_argument_group("your own scores, in place of references").add_argument,
            scores_help="one number a line for each output or for each hypothesis, or an empty "
            "line if it has none; higher is better. Or repeat the flag for each member",
            field_help="the JSON path of the hypotheses' scores in the pool file, such as "
            "hypotheses[].mqm",
        )


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.formats.inputs import refuse_reading_stdin_twice

    refuse_empty_values(args)
    inputs = [args.pool, args.source, *args.reference, *args.scores]
    refuse_reading_stdin_twice(inputs)
    if args.action == "curve":
        refuse_replacing_input(args.plot, "--plot", inputs)
        _curve(args)
    else:
        refuse_replacing_input(args.output, "--output", inputs)
        _fit(args)


def _curve(args: argparse.Namespace) -> None:
    from fairseq_wumbr.core.table import decimals_for, format_table
    from fairseq_wumbr.evaluation.coverage import (
        PERCENTS,
        curves,
        draw_curves,
        mixed_settings,
        saved_axes,
        scored_records,
        signals,
    )

    options = _metric_options(args)
    with nullcontext() if args.plot is None else saved_axes(args.plot) as axes:
        system, given = _read_pool(args)
        records = scored_records(system)
        if mixed := mixed_settings(records, ragged=True):
            raise WumbrError(f"{mixed}; use the records of one run")
        available = signals(records)
        for name, needs in NEEDS.items():
            # Most pools lack these two, so their absence is no news.
            if name not in available and name not in ("predicted", "mismatch"):
                logger.info("there is no curve for %s, which needs %s", name, needs)
        scores = given or _score(args, system, options)
        result = curves(available, scores)
        title = "Mean score" if given else AIM_TITLES[scores.metric]
        decimals = decimals_for(scores.sentences.tolist()) if given else 1
        if axes is not None:
            draw_curves(axes, result, title, decimals)

    if args.json:
        fields = {
            "version": JSON_VERSION,
            "sentences": len(records),
            "metric": scores.metric,
            "signatures": {scores.metric: scores.signature, "pool": records[0].signature},
            "coverage": [percent / 100 for percent in PERCENTS],
            "curves": {
                name: {"area": curve.area, "quality": curve.quality.tolist()}
                for name, curve in result.items()
            },
        }
        print(json.dumps(fields))
        return
    shown = PERCENTS[9::10]
    rows = [
        [
            name,
            *(f"{curve.at(percent):.{decimals}f}" for percent in shown),
            f"{curve.area:.{max(decimals, 2)}f}",
        ]
        for name, curve in result.items()
    ]
    print(format_table([["coverage", *(f"{percent}%" for percent in shown), "area"], *rows]))
    print(f"\n{title}: {scores.signature}")


def _fit(args: argparse.Namespace) -> None:
    from fairseq_wumbr.evaluation.coverage import scored_records
    from fairseq_wumbr.evaluation.thresholds import DevConfidence

    _check_fit_flags(args)
    options = _metric_options(args) if args.coverage is None else metric_options(args, [])
    with atomic_path(args.output) as temporary:
        # A coverage needs no references, so no line has to be matched with another file's.
        system, given = _read_pool(args, one_shard=args.coverage is not None)
        dev = DevConfidence.of(scored_records(system), args.score, bool(args.reference))
        level = args.confidence or DEFAULT_CONFIDENCE
        if args.coverage is not None:
            threshold, facts = dev.fit_coverage(args.coverage, args.force)
            if given:
                passing = given.sentences[dev.confidence >= SIGNS[dev.score] * threshold.value]
                facts["dev_quality"] = float(passing.mean())
                logger.info("the dev sentences that pass have a mean score of %.4g", passing.mean())
        elif given:
            threshold, facts = dev.fit_given_quality(given.sentences, args.min_quality, level)
        else:
            scores = _score(args, system, options)
            threshold, facts = dev.fit_quality(scores, args.min_quality, level)
        temporary.write_text(threshold_json(threshold, facts), encoding="utf-8")


def _check_fit_flags(args: argparse.Namespace) -> None:
    limits = {"coverage": 1, "confidence": 1}
    if not has_scores(args):
        limits["min_quality"] = 100
    for name, most in limits.items():
        if (value := getattr(args, name)) is not None and not 0 < value < most:
            raise WumbrError(f"{spelled(name)} must be above 0 and below {most}, not {value:g}")
    for name in ("confidence", "metric", "reference", "source"):
        if args.coverage is not None and getattr(args, name):
            raise WumbrError(f"--{name} has no effect with --coverage; drop it")


def _metric_options(args: argparse.Namespace) -> MetricOptions:
    if not has_scores(args):
        if not args.reference and args.metric != "labse":
            raise WumbrError("there is no measure of quality; give --reference or --scores")
        return metric_options(args, [args.metric or "bleu"])
    if args.source:
        raise WumbrError("--source has no effect when scores are given; drop it")
    return metric_options(args, [])


def _read_pool(
    args: argparse.Namespace, one_shard: bool = False
) -> tuple[SystemOutput, Scores | None]:
    """The pool file, and any given scores of its outputs. What is left out counts as skipped."""
    from fairseq_wumbr.evaluation.systems import system_of
    from fairseq_wumbr.formats.reader import Input

    uses_scores = has_scores(args)
    layout = ReadOptions(
        one_shard=one_shard and not uses_scores, takes_any_text=True, scores_field=args.scores_field
    )
    file = Input.open(args.pool, layout)
    if file.format != "pool":
        raise WumbrError(
            f"{file.name} is not a pool file; write one with `wumbr rerank --output` or "
            "`fairseq-generate --mbr-output`"
        )
    records = list(file.records()) if uses_scores else None
    system = system_of(file, records)
    if len(system.skipped) == len(system.outputs):
        raise WumbrError(f"every source of {system.name} was skipped; decode again")
    warn_of_skipped(list(system.skipped.values()), "they are left out")
    # Empty lines would take a part of the coverage, so they are left out as well.
    system = _without(system, [is_blank(each.source, each.output) for each in system.records or ()])
    if len(system.skipped) == len(system.outputs):
        raise WumbrError(f"every source of {system.name} is empty; decode a dev set")
    return (system, None) if records is None else _with_given_scores(args, system, records)


def _with_given_scores(
    args: argparse.Namespace, system: SystemOutput, records: Sequence[Record]
) -> tuple[SystemOutput, Scores]:
    """`system` without the outputs that have no score, and the scores of the others."""
    from fairseq_wumbr.cli.scoring_inputs import scores_of_outputs
    from fairseq_wumbr.evaluation.metrics import Scores

    values = scores_of_outputs(args, records)
    scored = _without(system, [math.isnan(value) for value in values])
    if len(scored.skipped) == len(scored.outputs):
        raise WumbrError(f"no output of {system.name} has a score; check the scores")
    if missing := len(scored.skipped) - len(system.skipped):
        logger.info("%d output(s) have no score, and are left out", missing)
    values = values[[each for each in range(len(values)) if each not in scored.skipped]]
    signature = f"given|n:{len(values)}|negated:{'yes' if args.lower_is_better else 'no'}"
    return scored, Scores.averaged(GIVEN_SCORES, signature, values)


def _without(system: SystemOutput, unwanted: Sequence[bool]) -> SystemOutput:
    """`system` with the `unwanted` sentences marked as skipped."""
    records, skipped = list(system.records or ()), dict(system.skipped)
    for position, record in enumerate(records):
        if unwanted[position]:
            records[position], skipped[position] = replace(record, skipped=True), record.where
    return replace(system, records=records, skipped=skipped)


def _score(args: argparse.Namespace, system: SystemOutput, options: MetricOptions) -> Scores:
    """The quality of the outputs, for the sentences that were translated."""
    from fairseq_wumbr.cli.scoring_inputs import check_scored, checked_sources, read_references
    from fairseq_wumbr.evaluation.metrics import make_scorer, script_of_files

    def translated(lines: Sequence[str]) -> list[str]:
        return [line for position, line in enumerate(lines) if position not in system.skipped]

    metric = args.metric or "bleu"
    references, sources = read_references(args, system), checked_sources(args, [system])
    check_scored(args, [system], references, sources, [metric])
    texts = [translated(each.texts) for each in references]
    options = replace(options, script=script_of_files(texts, [system.outputs]))
    scorer = make_scorer(metric, texts, sources and translated(sources), options)
    return scorer([translated(system.outputs)])[0]
