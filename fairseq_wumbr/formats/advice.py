"""Turns a guess at a file's layout into a refusal that prints the command which would work."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.formats.flag_words import flag_words
from fairseq_wumbr.formats.guess import LayoutError


@contextmanager
def advising(command: Sequence[str], flags: Mapping[str, str] | None = None) -> Iterator[None]:
    """For files that `command` would read with more options. Empty, it cannot take them.

    `flags` has the command's flag for each option of `ReadOptions`, if it lacks or renames some.
    """
    try:
        yield
    except LayoutError as error:
        options = error.guess.options
        if not command or (flags and "records_field" in options.keys() - flags.keys()):
            raise WumbrError(_conversion(error)) from None
        format_flag = (flags or {}).get("format", "--format")
        if flags is None:
            words = _words({spelled(name): value for name, value in options.items()})
        else:
            words = _words({flags[name]: options[name] for name in options if name in flags})
        raise WumbrError(_refusal(error, [*command, *words], words, format_flag)) from None


def _refusal(
    error: LayoutError, command: Sequence[str], added: Sequence[str], format_flag: str
) -> str:
    guess = error.guess
    otherwise = f"To take each text as it stands, give {format_flag} {guess.as_it_stands}."
    if not added:
        return f"{error}. {otherwise}"
    if "--better-scores" in added and "lower" in added:
        otherwise = (
            f"Positive scores are usually costs; if not, change lower to higher. {otherwise}"
        )
    return (
        f"{error}. {otherwise} To read it with {guess.shown_text} as its first text, run:\n"
        f"  {shlex.join(command)}"
    )


def _conversion(error: LayoutError) -> str:
    """Any file may be a pool file, and `wumbr rerank` makes one of any layout."""
    options = error.guess.options
    path = f"./{error.path}" if error.path.startswith("-") and error.path != "-" else error.path
    rerank = ["wumbr", "rerank", path]
    output = ["--output", "converted.jsonl" if path == "-" else f"{path}.jsonl"]
    verbatim = shlex.join([*rerank, "--format", error.guess.as_it_stands, *output])
    message = f"{error}. To take each text as it stands, give the file that `{verbatim}` writes."
    if "," in str(options.get("text_field", "")):
        return f"{message} Otherwise give each column of text as a file of its own."
    if not options:
        return message
    words = _words({spelled(name): value for name, value in options.items()})
    return (
        f"{message} To read it with {error.guess.shown_text} as its first text, give the file that "
        f"this writes:\n  {shlex.join([*rerank, *words, *output])}"
    )


def _words(flags: Mapping[str, str | bool]) -> list[str]:
    words = []
    for flag, value in flags.items():
        words += flag_words(flag, value)
    return words
