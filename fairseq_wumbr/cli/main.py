"""The `wumbr` command: picks a subcommand and imports that one alone, so that it starts fast."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from fairseq_wumbr.core.errors import exit_on_error

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "rerank": "choose among stored hypotheses with MBR",
    "tune": "fit a decision rule on a dev set, to beat beam search and plain MBR",
    "explain": "show why a line won, and which of its words to doubt",
    "evaluate": "score translations, with signatures and paired significance",
    "abstain": "plot quality against coverage, or fit a threshold",
    "merge": "join the pool files of a sharded run",
    "inspect": "show what a posterior learned",
    "export": "write a slim posterior, or draws as plain checkpoints",
    "report": "write the tables and figures of an experiment",
    "user-dir": "print the path to give to --user-dir",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="wumbr", description="Uncertainty-aware MBR decoding.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            command = importlib.import_module(f"fairseq_wumbr.cli.{name.replace('-', '_')}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    logger = logging.getLogger("fairseq_wumbr")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)

    # A scheduler's SIGTERM unwinds the stack, so temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        with exit_on_error():
            command.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output again at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
