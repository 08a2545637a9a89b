"""`wumbr rerank`: the flags. The work is imported only when it runs, so `--help` is quick."""

import argparse

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_settings_arguments,
    count,
)
from fairseq_wumbr.formats.outputs import STYLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)

    selection = parser.add_argument_group("selection")
    add_settings_arguments(selection)
    add = selection.add_argument
    add("--abstain", metavar="FILE", help="apply a threshold from `wumbr abstain fit`")

    add = parser.add_argument_group("output").add_argument
    add("--nbest", type=count, default=1, metavar="K", help="print the K best distinct candidates")
    add(
        "--print",
        choices=STYLES,
        help="K lines for each source (text, the default); id, confidence and output (tsv); a "
        "Moses n-best list with utilities; the best and the worst candidate as JSON Lines for TRL "
        "(pairs); or all hypotheses, the same number for each source",
    )
    add(
        "--corpus",
        nargs=2,
        metavar=("SOURCES", "OUTPUTS"),
        help="write the lines that --abstain lets pass as a parallel corpus, and print nothing",
    )
    add("--output", metavar="FILE", help="also write a pool file; .gz is compressed")
    add("--matrices", metavar="FILE", help="also write each pool's utilities of pairs, as .npz")
    add("--json", metavar="FILE", help="also write the summary as JSON, for scripts")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.rerank_job import rerank_files

    rerank_files(args)
