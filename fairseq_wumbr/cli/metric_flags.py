"""The flags with which `wumbr evaluate` and `wumbr abstain` set up their metrics."""

import argparse
from collections.abc import Collection

from fairseq_wumbr.cli.flags import (
    add_force_argument,
    add_reference_layout_arguments,
    check_reference_layout,
)
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.evaluation.options import MetricOptions

# The metrics that each option affects.
_USED_BY = {
    "tokenize": {"bleu", "ter", "wer", "diversity"},
    "lowercase": {"bleu", "chrf", "chrf++", "wer", "cer", "diversity"},
    "comet_model": {"comet"},
    "labse_model": {"labse"},
    "device": {"comet", "labse"},
}


def add_metric_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add(
        "-r",
        "--reference",
        action="append",
        default=[],
        metavar="REF",
        help="reference translations, one on each line; repeat the flag for several",
    )
    add_reference_layout_arguments(add)
    add(
        "--source",
        metavar="FILE",
        help="source sentences for comet and labse (default: those in a pool file)",
    )
    add_force_argument(add)
    add(
        "--tokenize",
        metavar="NAME",
        help="BLEU's tokenizer (default: 13a, or the one that the references' script needs)",
    )
    add("--lowercase", action="store_true", help="ignore case in BLEU, chrF, WER and CER")
    add(
        "--comet-model",
        default=MetricOptions.comet_model,
        metavar="MODEL",
        help="hub name, folder or checkpoint (default: %(default)s)",
    )
    add(
        "--labse-model",
        default=MetricOptions.labse_model,
        metavar="MODEL",
        help="hub name or folder (default: %(default)s)",
    )
    add("--device", help="where comet and labse run (default: a GPU if there is one)")


def metric_options(args: argparse.Namespace, metrics: Collection[str]) -> MetricOptions:
    """The options that the flags set. A flag that affects none of the `metrics` is refused."""
    for name, users in _USED_BY.items():
        is_default = getattr(args, name) in (getattr(MetricOptions, name), "13a")
        if not is_default and users.isdisjoint(metrics):
            raise WumbrError(
                f"{spelled(name)} applies only to {', '.join(sorted(users))}; "
                "ask for such a metric, or drop the flag"
            )
    check_reference_layout(args)
    for metric in metrics:
        if metric not in ("labse", "diversity") and not args.reference:
            raise WumbrError(f"the metric {metric} needs references: give --reference")
    return MetricOptions(**{name: getattr(args, name) for name in _USED_BY})
