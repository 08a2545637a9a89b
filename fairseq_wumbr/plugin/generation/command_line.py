"""Adds our flags to fairseq's generation commands, and makes a mistake end in one message.

They are not declared as a task's flags, which exist only once `--task` has named that task, and
never appear in `--help`.
"""

import argparse
import dataclasses
import functools
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

from fairseq import tasks
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.tasks.language_modeling import LanguageModelingTask

from fairseq_wumbr.core.errors import (
    WumbrError,
    discard_standard_output,
    exit_on_error,
    handle_stop_signals,
    is_out_of_memory,
    spelled,
)
from fairseq_wumbr.plugin.generation.flags import (
    DEFAULT_TASK,
    TASK,
    MbrFlags,
    changed_flags,
    choose_rule,
    complete_search,
    is_interactive,
)
from fairseq_wumbr.plugin.generation.imported_task import (
    imported_model_of,
    refuse_search_without_tag,
    use_model_defaults,
)

# fairseq's flags that cannot go with MBR, each with the reason.
UNSUPPORTED = {
    "score_reference": "it scores the references and runs no search",
    "replace_unk": "fairseq's own replacement fails on the alignments that its generator gives",
    "print_step": "it is for non-autoregressive models",
    "retain_iter_history": "it is for non-autoregressive models",
}
# Flags that fairseq-interactive accepts and ignores, with their defaults.
GENERATE_ONLY = {
    "num_shards": 1,
    "shard_id": 0,
    "lm_path": None,
    "prefix_size": 0,
    "results_path": None,
}


class Terminated(BaseException):
    """Raised on SIGTERM or SIGHUP. It is no `Exception`, which `logging` could swallow."""


def add_mbr_flags(add_generation_args: Callable[..., Any], parser: argparse.ArgumentParser) -> Any:
    """Wraps `options.add_generation_args`."""
    group = add_generation_args(parser)
    gen_parser_from_dataclass(parser.add_argument_group("MBR (fairseq_wumbr)"), MbrFlags())
    vars(parser)["parse_known_args"] = functools.partial(_parse, parser)
    return group


def _parse(
    parser: argparse.ArgumentParser,
    words: Sequence[str] | None = None,
    namespace: argparse.Namespace | None = None,
) -> tuple[argparse.Namespace | None, list[str]]:
    """Stands for `parser.parse_known_args`, and selects our task if a flag asks for MBR.

    fairseq parses twice, and in between adds the flags of the task that the first result names.
    """
    args, rest = type(parser).parse_known_args(parser, words, namespace)
    assert args is not None
    typed = {word.partition("=")[0] for word in (sys.argv[1:] if words is None else words)}
    given = sorted(typed & {spelled(flag.name) for flag in dataclasses.fields(MbrFlags)})
    if given or args.task == TASK:
        if words is None:  # a command, not a program that calls fairseq
            _report_failures_plainly()
            # Otherwise every full garbage collection walks through all of torch and fairseq.
            gc.freeze()
        _select_task(args, given)
        rule = parser.get_default("mbr_chosen_rule") or choose_rule(args)
        # The task is for `MbrTask.add_args`, and the rule for the second parsing.
        parser.set_defaults(mbr_task=args.mbr_task, mbr_chosen_rule=rule)
        # A program that calls fairseq may have put its choices in the parser's defaults.
        chosen = {name for name in vars(args) if spelled(name) in typed} | changed_flags(vars(args))
        own_beam = None
        if imported := imported_model_of(args):
            use_model_defaults(args, imported, chosen)
            own_beam = imported.settings.generation.beam
        complete_search(args, rule, chosen, own_beam)
        _check_early(args)
    else:
        with exit_on_error():
            refuse_search_without_tag(args)
    return args, rest


def _select_task(args: argparse.Namespace, given: list[str]) -> None:
    if args.mbr_aggregation is None and args.mbr_rule is None and args.task != TASK:
        raise WumbrError(
            f"{given[0]} has no effect without --mbr-aggregation; add seq, tok or hier"
        )
    if issubclass(tasks.get_task(args.task), LanguageModelingTask):
        raise WumbrError(f"--mbr-aggregation cannot serve --task {args.task}; drop one of them")
    args.mbr_task, args.task = DEFAULT_TASK if args.task == TASK else args.task, TASK


def check_options(args: argparse.Namespace) -> None:
    """Refuse the generation flags that work neither in the commands nor from Python."""
    for flag in dataclasses.fields(MbrFlags):
        if getattr(args, flag.name, None) == "":
            raise WumbrError(
                f"{spelled(flag.name)} is empty; give it a value, or check the variable that has it"
            )
    for name, reason in UNSUPPORTED.items():
        if getattr(args, name) not in (None, False):
            raise WumbrError(f"{spelled(name)} does not work with MBR, since {reason}; drop it")
    if args.mbr_resume and args.mbr_output is None:
        raise WumbrError("--mbr-resume keeps its batches beside the pool file; add --mbr-output")
    if args.mbr_resume and args.retain_dropout:
        raise WumbrError("--mbr-resume cannot repeat the masks of --retain-dropout; drop one")


def _check_early(args: argparse.Namespace) -> None:
    """Refuse what fairseq's commands would ignore, or crash on before our task is set up."""
    if args.path is None:
        raise WumbrError("--path is missing; name one checkpoint, or several with : between them")
    if args.sampling and args.nbest != args.beam:
        raise WumbrError(
            f"fairseq's --sampling needs --nbest to equal --beam; add --nbest {args.beam}"
            " (--mbr-nbest sets how many candidates are printed)"
        )
    check_options(args)

    if not is_interactive(args):
        if args.constraints:
            raise WumbrError("only fairseq-interactive reads --constraints; use that command")
        if args.results_path is not None:
            if args.mbr_print_confidence:
                raise WumbrError(
                    "--mbr-print-confidence cannot write to --results-path; use --mbr-output,"
                    " whose pool file has the confidence"
                )
            _check_writable(args.results_path)
        return
    for name, default in GENERATE_ONLY.items():
        if getattr(args, name) != default:
            raise WumbrError(f"only fairseq-generate honours {spelled(name)}; drop it, or use that")
    if (args.batch_size or 0) > max(args.buffer_size, 1):
        raise WumbrError(
            f"--batch-size needs as large a buffer; add --buffer-size {args.batch_size}"
        )
    if args.input != "-" and (os.path.isdir(args.input) or not os.access(args.input, os.R_OK)):
        raise WumbrError(f"cannot read --input {args.input}; name a text file")


def _check_writable(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise WumbrError(
            f"cannot write to --results-path {folder}: {error.strerror}; name another folder"
        ) from None


@functools.cache
def _report_failures_plainly() -> None:
    """End with one line for a mistake or a signal, and let the stack unwind to clean up."""
    stock, command = sys.excepthook, os.getpid()

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, WumbrError | Terminated):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print("error: stopped by SIGINT", file=sys.stderr)
        elif is_out_of_memory(error):
            print(
                "error: out of memory; lower --max-tokens, --beam or --posterior-samples, or set"
                " --mbr-memory",
                file=sys.stderr,
            )
        elif isinstance(error, BrokenPipeError):
            discard_standard_output()
        else:
            stock(kind, error, trace)

    def terminate(number: int, _frame: object) -> None:
        if os.getpid() != command:  # a data worker, which the command will end
            return
        # A closing terminal sends several SIGHUPs, and the next would interrupt the cleaning up.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        # This unwinds the stack, so the partial pool file is removed.
        raise Terminated(f"stopped by {signal.Signals(number).name}")

    sys.excepthook = report
    handle_stop_signals(terminate)
