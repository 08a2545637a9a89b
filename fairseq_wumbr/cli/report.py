"""`wumbr report`: the tables and figures of an experiment."""

import argparse
import importlib.util
from pathlib import Path

from fairseq_wumbr.core.atomic import check_output_name
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.report.experiment import find_manifest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a pipeline's work folder, or its experiment/")
    add("--output", metavar="DIR", help="where to write (default: DIR/report)")
    add(
        "--neural",
        default="comet,labse",
        metavar="A,B",
        help="comet, labse, both (the default) or none. If a model cannot be loaded, the report "
        "says so and goes on without it",
    )
    add(
        "--neural-sentences",
        type=int,
        metavar="N",
        help="score only N evenly spaced sentences with them, which suits a CPU (default: all)",
    )
    for metric in ("comet", "labse"):
        add(
            f"--{metric}-model",
            default=getattr(MetricOptions, f"{metric}_model"),
            metavar="MODEL",
            help="a hub name or a local copy (default: %(default)s)",
        )
    add("--device", help="where they run (default: a GPU if there is one)")


def read_neural(args: argparse.Namespace) -> list[str]:
    """The neural metrics to score with. Refuses flags that would have no effect."""
    if args.output is not None:
        check_output_name(args.output, "--output")
    neural = [] if args.neural == "none" else args.neural.split(",")
    if not set(neural) <= {"comet", "labse"}:
        raise WumbrError(f"--neural takes comet, labse, comet,labse or none, not {args.neural!r}")
    if args.neural_sentences is not None and args.neural_sentences < 1:
        raise WumbrError("--neural-sentences must be 1 or more")
    used = {
        "comet_model": "comet" in neural,
        "labse_model": "labse" in neural,
        "neural_sentences": bool(neural),
        "device": bool(neural),
    }
    for name, is_used in used.items():
        if not is_used and getattr(args, name) != getattr(MetricOptions, name, None):
            raise WumbrError(f"{spelled(name)} has no effect with --neural {args.neural}; drop one")
    return neural


def run(args: argparse.Namespace) -> None:
    neural = read_neural(args)
    manifest = find_manifest(args.folder)
    if importlib.util.find_spec("matplotlib") is None:
        raise WumbrError("a report needs matplotlib; in the checkout, run: pip install '.[plot]'")

    from fairseq_wumbr.report.writing import write_report

    if args.device is not None:
        from fairseq_wumbr.utilities.pretrained import choose_device

        # Checked now, or the report would blame a mistyped device on a missing model.
        choose_device(args.device)
    options = MetricOptions(
        comet_model=args.comet_model, labse_model=args.labse_model, device=args.device
    )
    output = Path(args.output or args.folder / "report")
    for path in write_report(manifest, output, options, neural, args.neural_sentences):
        print(path)
