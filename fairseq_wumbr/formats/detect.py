"""Tells a file's format from its first lines, reading it only once, as a pipe requires."""

import re
from collections.abc import Iterator
from itertools import chain

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS

_POOL = re.compile(r'\s*\{\s*"')
_MARKS = {
    # JSON in another layout is no pool file, but it must get that error and not pass as text.
    "pool": re.compile(r'.{0,1000}"hypotheses"\s*:'),
    "fairseq": re.compile(r"[SHD]-\d+\t|.{0,80} \| INFO \| fairseq"),
    "nbest": re.compile(r"\s*\d+ ?\|\|\|"),
}

# A job's own messages may come first, so we look this far before settling on plain text.
_LOOK_AHEAD_LINES = 1000
_LOOK_AHEAD_CHARACTERS = 1_000_000


def open_input(path: StrPath, format: str | None = None) -> tuple[str, Iterator[str]]:
    """`pool`, `fairseq`, `nbest` or `text`, unless `format` overrides it, and all the lines.

    The lines may be as long as a pool record; other readers check the length of their texts.
    """
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    if format is not None:
        return format, lines
    seen: list[str] = []
    return _detect(lines, seen), chain(seen, lines)


def _detect(lines: Iterator[str], seen: list[str]) -> str:
    characters, blank = 0, True
    for line in lines:
        seen.append(line)
        if blank and _POOL.match(line):
            return "pool"
        for format, mark in _MARKS.items():
            if mark.match(line):
                return format
        blank = blank and not line.strip()
        characters += len(line)
        if len(seen) == _LOOK_AHEAD_LINES or characters > _LOOK_AHEAD_CHARACTERS:
            break
    return "text"
