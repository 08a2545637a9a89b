"""The one exception that stands for a user's mistake."""

from collections.abc import Iterator
from contextlib import contextmanager


class WumbrError(Exception):
    """Bad input. The message names the file, line or flag, and says what to change."""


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
        raise SystemExit(f"error: {error}") from None
