"""Adds our flags to fairseq's generation commands, and makes a mistake end in one message.

A task's own flags would exist only after `--task` has named it, and never in `--help`.
"""

import argparse
import dataclasses
import functools
import os
import signal
import sys
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NoReturn

from fairseq import options
from fairseq.dataclass.utils import gen_parser_from_dataclass

from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.plugin.generation.flags import TASK, MbrFlags


def install() -> None:
    stock = options.add_generation_args

    @functools.wraps(stock)
    def add_generation_args(parser: argparse.ArgumentParser) -> Any:
        group = stock(parser)
        gen_parser_from_dataclass(parser.add_argument_group("MBR (fairseq_wumbr)"), MbrFlags())
        vars(parser)["parse_known_args"] = functools.partial(_parse, parser)
        return group

    options.add_generation_args = add_generation_args


def _parse(
    parser: argparse.ArgumentParser,
    words: Sequence[str] | None = None,
    namespace: argparse.Namespace | None = None,
) -> tuple[argparse.Namespace | None, list[str]]:
    """fairseq parses twice, and takes the task's flags from the first result."""
    args, rest = type(parser).parse_known_args(parser, words, namespace)
    assert args is not None
    given = [
        flag.name
        for flag in dataclasses.fields(MbrFlags)
        if getattr(args, flag.name, flag.default) != flag.default
    ]
    if given or args.task == TASK:
        if words is None:  # a command, not a program that calls fairseq
            _own_the_exit()
        _select_task(args, given)
    return args, rest


def _select_task(args: argparse.Namespace, given: list[str]) -> None:
    if args.mbr_aggregation is None and args.task != TASK:
        flag = "--" + given[0].replace("_", "-")
        raise WumbrError(f"{flag} has no effect without --mbr-aggregation; add seq, tok or hier")
    if args.task not in ("translation", TASK):
        raise WumbrError(f"--mbr-aggregation cannot serve --task {args.task}; drop one of them")
    args.task = TASK
    # fairseq asserts these two before any of our code would run.
    if args.path is None:
        raise WumbrError("--path is missing; name one checkpoint, or several with : between them")
    if args.sampling and args.nbest != args.beam:
        raise WumbrError(
            f"fairseq's --sampling needs --nbest to equal --beam; add --nbest {args.beam}"
            " (--mbr-nbest sets how many candidates are printed)"
        )


@functools.cache
def _own_the_exit() -> None:
    stock = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, WumbrError):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, BrokenPipeError):
            # Python flushes standard output again at exit, and would complain there.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        else:
            stock(kind, error, trace)

    def terminate(*_signal: object) -> NoReturn:
        raise WumbrError("stopped by SIGTERM")  # unwinds, so the partial pool file is removed

    sys.excepthook = report
    signal.signal(signal.SIGTERM, terminate)
