"""The `wumbr` command: picks a subcommand and imports that one alone, so that it starts fast."""

import argparse
import errno
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from fairseq_wumbr.core.errors import (
    discard_standard_output,
    exit_on_error,
    handle_stop_signals,
    is_out_of_memory,
    printable,
)

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "translate": "translate raw text with a model, one line out for each line in",
    "import": "turn a model from the Hugging Face Hub into a folder for translate and fairseq",
    "preprocess": "binarise raw text for an imported model, to fine-tune it or to decode",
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
    if sys.stderr is None:
        # After 2>&-, `print` would put our messages among the translations.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        sys.exit("error: standard output is closed; send it to a file, or to /dev/null")
    parser = argparse.ArgumentParser(prog="wumbr", description="Uncertainty-aware MBR decoding.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            command = importlib.import_module(f"fairseq_wumbr.cli.{name.replace('-', '_')}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)

    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(levelname)s: %(message)s"))
    logger = logging.getLogger("fairseq_wumbr")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)

    handle_stop_signals()
    try:
        with exit_on_error():
            command.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        discard_standard_output()
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if is_out_of_memory(error):
            sys.exit(
                f"error: wumbr {args.command} ran out of memory; give it more, or smaller inputs"
            )
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            discard_standard_output()
            sys.exit(f"error: cannot write the output: {error.strerror}; make room for it")
        raise


class _Formatter(logging.Formatter):
    """Escapes control characters, since messages quote the user's text."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")
