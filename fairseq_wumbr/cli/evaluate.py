"""`wumbr evaluate`: corpus scores with signatures, paired significance and diversity."""

from __future__ import annotations

import argparse
import json
import logging
from dataclasses import asdict
from typing import TYPE_CHECKING

from fairseq_wumbr.cli.flags import (
    add_layout_arguments,
    add_metric_arguments,
    metric_options,
    refuse_empty_values,
)
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.options import METRICS
from fairseq_wumbr.formats.record import warn_of_skipped

if TYPE_CHECKING:
    from fairseq_wumbr.evaluation.comparison import Evaluation, Result
    from fairseq_wumbr.evaluation.systems import SystemOutput

logger = logging.getLogger(__name__)

JSON_VERSION = 1
CHOICES = (*METRICS, "diversity")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a pool file, or a file with one text for each source; - is standard input. The "
        "first is the baseline",
    )
    add(
        "--metrics",
        default="bleu,chrf",
        metavar="A,B",
        help=f"any of {', '.join(CHOICES)} (default: %(default)s)",
    )
    add(
        "--resamples",
        type=int,
        default=1000,
        metavar="N",
        help="resamples of the paired bootstrap test; 0 skips the test (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add_metric_arguments(parser)
    add_layout_arguments(parser, scores=False)


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.scoring_inputs import (
        check_scored,
        checked_sources,
        read_references,
        read_systems,
        warn_of_tokens,
    )
    from fairseq_wumbr.evaluation.comparison import evaluate

    refuse_empty_values(args)
    metrics = list(dict.fromkeys(name.strip().lower() for name in args.metrics.split(",")))
    if unknown := [name for name in metrics if name not in CHOICES]:
        raise WumbrError(f"--metrics has no {unknown[0]!r}; choose from {', '.join(CHOICES)}")
    if args.resamples < 0:
        raise WumbrError("--resamples must be 0 or more")
    options = metric_options(args, metrics)

    systems = read_systems(args)
    references = read_references(args, systems[0])
    if references:
        systems = [system.at(range(len(references[0].texts))) for system in systems]
    sources = checked_sources(args, systems)
    check_scored(args, systems, references, sources, metrics)
    if "bleu" in metrics:
        warn_of_tokens(systems, options.tokenize)
    for system in systems:
        _note_abstentions(system)

    texts = [each.texts for each in references]
    result = evaluate(systems, texts, sources, metrics, options, args.resamples)
    if args.json:
        print(json.dumps({"version": JSON_VERSION, **asdict(result)}, indent=2))
    else:
        print(_format(result))


def _note_abstentions(system: SystemOutput) -> None:
    warn_of_skipped(list(system.skipped.values()), "each counts as an empty translation")
    if count := sum(each.abstained for each in system.records or []):
        logger.info("%s marks %d abstention(s); their stored outputs count too", system.name, count)
    if count := sum(not output.strip() for output in system.outputs):
        logger.info("%s has %d empty output(s), which count as translations", system.name, count)


def _format(result: Evaluation) -> str:
    from fairseq_wumbr.core.table import format_table

    parts = []
    if first := result.systems[0].scores:
        tested = "bootstrap" in result.signatures
        header = []
        for name in first:
            header += [METRICS[name], "p"] if tested else [METRICS[name]]
        rows = [
            [row.file, *(cell for each in row.scores.values() for cell in _cells(each))]
            for row in result.systems
        ]
        parts.append(format_table([["file", *header], *rows]))
    if result.diversity:
        rows = [
            [
                each.files[0] + (" and the other text files" if len(each.files) > 1 else ""),
                str(each.members),
                f"{each.score:.2f}",
            ]
            for each in result.diversity
        ]
        parts.append(format_table([["ensemble", "members", "diversity"], *rows]))
    signatures = (f"{METRICS.get(name, name)}: {text}" for name, text in result.signatures.items())
    return "\n\n".join([*parts, "\n".join(signatures)])


def _cells(result: Result) -> list[str]:
    if result.interval is None:
        return [f"{result.score:.2f}"]
    p_value = "-" if result.p_value is None else f"{result.p_value:.4f}"
    return [f"{result.score:.2f} ± {result.interval:.2f}", p_value]
