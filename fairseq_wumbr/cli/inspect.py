"""`wumbr inspect`: what a posterior learned, layer by layer."""

import argparse

from fairseq_wumbr.core.atomic import refuse_replacing_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="an IVON checkpoint or a slim posterior")
    parser.add_argument("--tensors", action="store_true", help="one row for each tensor")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--plot", metavar="FILE", help="also draw the rows, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.posterior import inspection

    refuse_replacing_input(args.plot, "--plot", [args.checkpoint])
    report = inspection.inspect_checkpoint(args.checkpoint, by_tensor=args.tensors)
    if args.plot:
        from fairseq_wumbr.posterior.plot import plot_report

        plot_report(report, args.plot)
    print(report.to_json() if args.json else report.to_table())
