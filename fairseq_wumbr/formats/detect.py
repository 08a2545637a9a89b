"""Tells a file's format from its first lines, reading it only once, as a pipe requires."""

import re
from collections.abc import Iterator
from itertools import chain

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats import fairseq_log, nbest
from fairseq_wumbr.formats.layout import OBJECT_START, find_layout, is_log_message, is_nearly_all
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS, is_pool_record
from fairseq_wumbr.formats.read_options import ReadOptions

_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([\[{"]|$)|".*"\s*$)')
_COLUMNS = re.compile(r'\t|^"[^"]*"[,;]|\|\|\|.*[^\]}]$')
_POOL_START = re.compile(r'\s*\{("version": ?\d+, ?"id"|"id": ?\d+,.*"hypotheses": ?\[\{)')

# A job's own messages may come first, so we look this far before settling on plain text.
_LOOK_AHEAD_LINES = 1000
_LOOK_AHEAD_CHARACTERS = 1_000_000


def open_input(path: StrPath, options: ReadOptions) -> tuple[str, Iterator[str]]:
    """The format, unless `options` give it, and all the lines.

    The lines may be as long as a pool record; other readers check the length of their texts.
    """
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    if options.format is not None:
        return options.format, lines
    head = _head(lines)
    return _detect(head, display_name(path), options), chain(head, lines)


def _head(lines: Iterator[str]) -> list[str]:
    head, characters = [], 0
    for line in lines:
        head.append(line)
        characters += len(line)
        if len(head) == _LOOK_AHEAD_LINES or (characters > _LOOK_AHEAD_CHARACTERS and head[1:]):
            break
    return head


def _detect(head: list[str], name: str, options: ReadOptions) -> str:
    lines = [line for line in head if line.strip()]
    data = [line for line in lines if not is_log_message(line)]
    layout: tuple[str, str] | None
    # A log's progress bars have carriage returns too, but only in some of its lines.
    if is_nearly_all(sum("\r" in line.rstrip() for line in lines), lines):
        layout = "text whose lines end in a bare carriage return", "save it with \\n or \\r\\n"
    elif options.text_field is not None:
        return "json" if _is_json(data) else "columns"
    elif _is_pool_file(data):
        return "pool"
    elif fairseq_log.recognises(lines):
        return "fairseq"
    elif nbest.recognises(data):
        if not is_nearly_all(sum(map(nbest.has_extra_field, data)), data):
            return "nbest"
        layout = (
            "an n-best list with an extra field after the text",
            "give {id_field} 1 and {text_field} 2",
        )
    else:
        layout = find_layout(data) if data else None
    if layout is None or options.takes_any_text:
        return "text"
    kind, advice = layout
    raise WumbrError(
        f"{name} looks like {kind}, as in {(data or lines)[0][:80]!r}; {options.spell(advice)}. "
        f"To take each line as it stands, give {options.flag('format')} text"
    )


def _is_pool_file(lines: list[str]) -> bool:
    """A damaged one too, whose reader says where."""
    records = [line for line in lines if line.lstrip().startswith("{")]
    if 2 * len(records) < len(lines):
        return False
    return any(is_pool_record(line) or _POOL_START.match(line) for line in records[:5])


def _is_json(lines: list[str]) -> bool:
    """A row of columns may begin with a quote or a bracket too, but then has a separator."""
    if any(map(OBJECT_START.match, lines[:3])):
        return True
    return any(_JSON_START.match(line) and not _COLUMNS.search(line.strip()) for line in lines[:1])
