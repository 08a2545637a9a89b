"""Reads a user's file as lines of text, and opens files for writing. Both handle gzip."""

import errno
import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from fairseq_wumbr.core.atomic import StrPath, refuse_printing_to
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS

OPEN_FILES_ADVICE = (
    "raise the limit with `ulimit -n`, or join some of the files with `wumbr rerank --output`"
)

_GZIP_MAGIC = b"\x1f\x8b"
# JSON allows these inside strings, but tools that split with `splitlines` would cut the record.
_LINE_BREAKS = "\x85\u2028\u2029"


def display_name(path: StrPath) -> str:
    """The file's name in messages."""
    return "standard input" if path == "-" else os.fspath(path)


def read_lines(path: StrPath, limit: int = MAX_TEXT_CHARACTERS) -> Generator[str, None, None]:
    """The lines of a UTF-8 file, gzipped or not, or of standard input for `-`.

    Only `\\n` and `\\r\\n` end a line, and the last line needs neither. A byte-order mark is
    dropped, also where `cat` has left it in a later line.
    A line of more than `limit` characters is refused without being read whole.
    """
    name, number = display_name(path), 1
    # Four bytes a character at most, a byte-order mark, and the line's end.
    most_bytes = 4 * limit + 6
    try:
        with ExitStack() as stack:
            stream = _open(path, stack)
            while raw := stream.readline(most_bytes):
                if len(raw) == most_bytes:
                    raise _too_long(name, number, limit)
                line = raw.decode().removeprefix("\ufeff")
                if line.endswith("\n"):
                    line = line[:-1].removesuffix("\r")
                if len(line) > limit:
                    raise _too_long(name, number, limit)
                if "\0" in line:
                    raise UnicodeError
                yield line
                number += 1
    except UnicodeError:
        raise WumbrError(f"{name}, line {number}: not UTF-8 text; save it as UTF-8") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise WumbrError(
            f"{name}, line {number}: the gzip data is damaged or cut short ({error}); "
            "write or copy the file again"
        ) from None
    except OSError as error:
        advice = advice_for(error, "check the path")
        raise WumbrError(f"cannot read {name}: {error.strerror}; {advice}") from None


def advice_for(error: OSError, otherwise: str) -> str:
    """What to tell the user if `error` is about too many open files, and `otherwise` if not."""
    if error.errno not in (errno.EMFILE, errno.ENFILE):
        return otherwise
    return OPEN_FILES_ADVICE


def json_line(record: object) -> str:
    """Encode one line of JSON Lines, without the newline."""
    line = json.dumps(record, ensure_ascii=False, allow_nan=False)
    for character in _LINE_BREAKS:
        line = line.replace(character, f"\\u{ord(character):04x}")
    return line


@contextmanager
def open_for_writing(temporary: Path, name: StrPath) -> Iterator[BinaryIO]:
    """Open `temporary` for writing, through gzip if its final `name` ends in `.gz`."""
    with temporary.open("wb") as stream:
        if not os.fspath(name).endswith(".gz"):
            yield stream
            return
        # No name or time in the header, so that the same run gives the same bytes.
        with gzip.GzipFile("", "wb", compresslevel=4, fileobj=stream, mtime=0) as compressed:
            yield cast(BinaryIO, compressed)


def _open(path: StrPath, stack: ExitStack) -> io.BufferedIOBase:
    if path == "-" and sys.stdin is None:
        raise WumbrError("cannot read standard input, which is closed; name a file")
    refuse_printing_to(path)
    raw = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    stream = cast(io.BufferedReader, raw)
    if stream.peek(2).startswith(_GZIP_MAGIC):
        return stack.enter_context(gzip.GzipFile(fileobj=stream))
    return stream


def _too_long(name: str, number: int, limit: int) -> WumbrError:
    return WumbrError(
        f"{name}, line {number}: the line is longer than the limit of {limit:,} characters; "
        "check that this is the right file, with one segment on each line"
    )
