"""`wumbr explain`: the flags. The work is imported only when it runs, so `--help` is quick."""

import argparse

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_settings_arguments,
    count,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    selection = parser.add_argument_group("selection")
    add_settings_arguments(selection)
    selection.add_argument("--abstain", metavar="FILE", help="mark what this threshold rejects")

    add = parser.add_argument_group("output").add_argument
    add("--id", type=int, metavar="N", help="explain one sentence; the first has id 0")
    add("--html", metavar="PAGE", help="write one page with every sentence, least confident first")
    add("--worst", type=count, metavar="N", help="show only the N least confident sentences")
    add("--nbest", type=count, default=5, metavar="K", help="candidates to show (default: 5)")
    add(
        "--color",
        choices=("auto", "always", "never"),
        default="auto",
        help="colour doubtful words, or put them in brackets (default: colour on a terminal)",
    )
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.explain_job import explain_files

    explain_files(args)
