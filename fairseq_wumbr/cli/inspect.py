"""`wumbr inspect`: what a posterior learned, layer by layer, and whether its draws help."""

import argparse
import math
from typing import Any

from fairseq_wumbr.core.atomic import refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.host_logging import leaving_logging_alone

MAX_TEMPERATURES = 32
# The flags that need --data, and their names in `check_draws`.
DRAW_FLAGS = {
    "valid_subset": "subset",
    "posterior_samples": "samples",
    "temperatures": "temperatures",
    "seed": "seed",
    "cpu": "cpu",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="an IVON checkpoint or a slim posterior")
    parser.add_argument("--tensors", action="store_true", help="one row for each tensor")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="also draw the layers, or with --data the temperatures, as .png, .svg or .pdf",
    )
    add = parser.add_argument_group("do the draws predict better than the mean?").add_argument
    add("--data", metavar="BIN", help="the binarised data that the model was trained on")
    add("--valid-subset", metavar="NAME", help="the set in it to score (default: valid)")
    add("--posterior-samples", type=int, metavar="K", help="draws to average (default: 4)")
    add("--temperatures", metavar="T1,T2,...", help="to try (default: 0.1,0.25,0.5,1,2)")
    add("--seed", type=int, help="fixes the draws, as in decoding (default: 1)")
    add("--cpu", action="store_true", default=None, help="use no GPU")


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.posterior import inspection, plot

    refuse_replacing_input(args.plot, "--plot", [args.checkpoint])
    options = _draw_options(args)
    if args.plot:
        plot.check_plot(args.plot)
    report = inspection.inspect_checkpoint(args.checkpoint, by_tensor=args.tensors)
    check = None
    if args.data is not None:
        with leaving_logging_alone():
            from fairseq_wumbr.plugin.validation import check_draws

        check = check_draws(args.checkpoint, args.data, **options)
    if args.plot and check:
        plot.plot_draws(check, args.plot)
    elif args.plot:
        plot.plot_report(report, args.plot)
    print(report.to_json(check) if args.json else report.to_table(check))


def _draw_options(args: argparse.Namespace) -> dict[str, Any]:
    from fairseq_wumbr.posterior.members import MAX_SAMPLES

    given = {flag: value for flag in DRAW_FLAGS if (value := getattr(args, flag)) is not None}
    if given and args.data is None:
        raise WumbrError(f"{spelled(next(iter(given)))} has no effect without --data; add that")
    if not 1 <= given.get("posterior_samples", 1) <= MAX_SAMPLES:
        raise WumbrError(
            f"--posterior-samples must be between 1 and {MAX_SAMPLES}, not {args.posterior_samples}"
        )
    if "temperatures" in given:
        given["temperatures"] = _temperatures(args.temperatures)
    return {DRAW_FLAGS[flag]: value for flag, value in given.items()}


def _temperatures(text: str) -> list[float]:
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        values = []
    if not 0 < len(values) <= MAX_TEMPERATURES or not all(0 < each < math.inf for each in values):
        raise WumbrError(
            f"--temperatures takes up to {MAX_TEMPERATURES} positive numbers, such as 0.5,1,2,"
            f" not {text[:80]!r}"
        )
    return values
