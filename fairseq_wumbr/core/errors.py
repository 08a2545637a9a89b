"""The exception for a user's mistake, and how a command ends on an error or a signal."""

import errno
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Control characters, and the characters that reverse the direction of text. A terminal would act on
# them instead of showing them.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

# torch has no exception of its own for a lack of memory. It raises a RuntimeError with one of these
# phrases: for a GPU, for the CPU, from C++, and for a file that it maps.
_TORCH_PHRASES = ("out of memory", "can't allocate memory", "bad_alloc", "Cannot allocate memory")


class WumbrError(Exception):
    """Bad input. The message names the file, line or flag, and says what to change."""


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters in `text`, except those in `keep`."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1], text)


def spelled(name: str) -> str:
    """An option's flag, for a message: `max_len_a` is `--max-len-a`."""
    return "--" + name.replace("_", "-")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End the command with the message of a `WumbrError`, status 1 and no traceback.

    Also a decorator: `@exit_on_error()`.
    """
    try:
        yield
    except WumbrError as error:
        raise SystemExit(printable(f"error: {error}", keep="\n")) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Python, the operating system and torch each report a lack of memory in their own way."""
    if isinstance(error, ImportError):  # a library as large as torch, under `ulimit -v`
        return "failed to map segment" in str(error)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return any(phrase in str(error) for phrase in _TORCH_PHRASES)
    return isinstance(error, MemoryError)


def handle_stop_signals(handler: Callable[[int, object], None] | None = None) -> None:
    """Call `handler` on a scheduler's SIGTERM, and on the SIGHUP of a terminal that closes.

    By default the process exits through `SystemExit`, which unwinds the stack and so removes our
    temporary files. A signal that is being ignored, as SIGHUP is under nohup, stays ignored.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler or _exit_by_signal)


def _exit_by_signal(number: int, _frame: object) -> None:
    sys.exit(128 + number)


def discard_standard_output() -> None:
    """Call this after a failed write. Otherwise Python flushes again at exit, and complains."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
