"""`wumbr abstain`: quality against coverage, and thresholds for `--abstain` and `--mbr-abstain`."""

from __future__ import annotations

import argparse
import json
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from fairseq_wumbr.cli.flags import refuse_empty_values
from fairseq_wumbr.cli.metric_flags import add_metric_arguments, metric_options
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import is_blank
from fairseq_wumbr.core.threshold import NEEDS, SIGNS
from fairseq_wumbr.evaluation.options import METRICS, QUALITIES, MetricOptions
from fairseq_wumbr.formats.fitted_files import threshold_json
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import warn_of_skipped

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
        help="the least mean sentence score that the answers may have; needs --reference",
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
        "rule decided, logprob for a beam list without samples, and otherwise mean)",
    )
    fit.add_argument("--output", required=True, metavar="FILE", help="the threshold file to write")

    for action in (curve, fit):
        action.add_argument("pool", metavar="POOL", help="a pool file, or - for standard input")
        action.add_argument(
            "--metric", choices=QUALITIES, help="the metric of quality (default: bleu)"
        )
        add_metric_arguments(action)


def run(args: argparse.Namespace) -> None:
    refuse_empty_values(args)
    inputs = [args.pool, args.source, *args.reference]
    if args.action == "curve":
        refuse_replacing_input(args.plot, "--plot", inputs)
        _curve(args)
    else:
        refuse_replacing_input(args.output, "--output", inputs)
        _fit(args)


def _curve(args: argparse.Namespace) -> None:
    from fairseq_wumbr.evaluation.coverage import (
        PERCENTS,
        curves,
        draw_curves,
        mixed_settings,
        saved_axes,
        scored_records,
        signals,
    )
    from fairseq_wumbr.evaluation.table import format_table

    options = metric_options(args, [args.metric or "bleu"])
    with nullcontext() if args.plot is None else saved_axes(args.plot) as axes:
        system = _read_pool(args.pool)
        records = scored_records(system)
        if mixed := mixed_settings(records, ragged=True):
            raise WumbrError(f"{mixed}; use the records of one run")
        available = signals(records)
        for name, needs in NEEDS.items():
            # Only a rule predicts a score, so under plain MBR its absence is no news.
            if name not in available and name != "predicted":
                logger.info("there is no curve for %s, which needs %s", name, needs)
        scores = _score(args, system, options)
        result = curves(available, scores)
        if axes is not None:
            draw_curves(axes, result, METRICS[scores.metric])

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
        [name, *(f"{curve.at(percent):.1f}" for percent in shown), f"{curve.area:.2f}"]
        for name, curve in result.items()
    ]
    print(format_table([["coverage", *(f"{percent}%" for percent in shown), "area"], *rows]))
    print(f"\n{METRICS[scores.metric]}: {scores.signature}")


def _fit(args: argparse.Namespace) -> None:
    from fairseq_wumbr.evaluation.coverage import scored_records
    from fairseq_wumbr.evaluation.thresholds import DevConfidence

    _check_fit_flags(args)
    options = metric_options(args, [args.metric or "bleu"] if args.coverage is None else [])
    with atomic_path(args.output) as temporary:
        # A coverage needs no references, so no line has to be matched with another file's.
        system = _read_pool(args.pool, one_shard=args.coverage is not None)
        dev = DevConfidence.of(scored_records(system), args.score)
        if args.coverage is not None:
            threshold, facts = dev.fit_coverage(args.coverage, args.force)
        else:
            scores, level = _score(args, system, options), args.confidence or DEFAULT_CONFIDENCE
            threshold, facts = dev.fit_quality(scores, args.min_quality, level)
        temporary.write_text(threshold_json(threshold, facts), encoding="utf-8")


def _check_fit_flags(args: argparse.Namespace) -> None:
    for name, most in (("coverage", 1), ("confidence", 1), ("min_quality", 100)):
        if (value := getattr(args, name)) is not None and not 0 < value < most:
            raise WumbrError(f"{spelled(name)} must be above 0 and below {most}, not {value:g}")
    for name in ("confidence", "metric", "reference", "source"):
        if args.coverage is not None and getattr(args, name):
            raise WumbrError(f"--{name} has no effect with --coverage; drop it")


def _read_pool(path: str, one_shard: bool = False) -> SystemOutput:
    from fairseq_wumbr.evaluation.systems import system_of
    from fairseq_wumbr.formats.reader import Input

    file = Input.open(path, ReadOptions(one_shard=one_shard, takes_any_text=True))
    if file.format != "pool":
        raise WumbrError(
            f"{file.name} is not a pool file; write one with `wumbr rerank --output` or "
            "`fairseq-generate --mbr-output`"
        )
    system = system_of(file)
    if len(system.skipped) == len(system.outputs):
        raise WumbrError(f"every source of {system.name} was skipped; decode again")
    warn_of_skipped(list(system.skipped.values()), "they are left out")
    # Empty lines would take a part of the coverage, so they are left out as well.
    records, skipped = list(system.records or ()), dict(system.skipped)
    for position, record in enumerate(records):
        if is_blank(record.source, record.output):
            records[position], skipped[position] = replace(record, skipped=True), record.where
    if len(skipped) == len(records):
        raise WumbrError(f"every source of {system.name} is empty; decode a dev set")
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
