"""Tells a file's format from its first lines, reading it only once, as a pipe requires."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.formats import fairseq_log, nbest
from fairseq_wumbr.formats.cells import is_log_message, nearly_all
from fairseq_wumbr.formats.guess import Guess, LayoutError, Wanted
from fairseq_wumbr.formats.guess_columns import guess_table
from fairseq_wumbr.formats.guess_json import head_values
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS, is_pool_record
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.structure import find_structure

_OBJECT = re.compile(r'\s*\{\s*"')

# A job's own messages may come first, so we look this far before settling on plain text.
_LOOK_AHEAD_LINES = 1000
_LOOK_AHEAD_CHARACTERS = 1_000_000


def open_input(path: StrPath, options: ReadOptions, wanted: Wanted) -> tuple[str, Iterator[str]]:
    """The format, unless `options` give it, and all the lines.

    A file that has a structure of its own is not taken for text: that is a `LayoutError`.
    The lines may be as long as a pool record; other readers check the length of their texts.
    """
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    if options.format is not None:
        return options.format, lines
    head = _head(lines)
    found = _detect(head, options, wanted)
    if isinstance(found, Guess):
        if wanted.verbatim:
            return found.as_it_stands, chain(head, lines)
        raise LayoutError(os.fspath(path), display_name(path), found)
    return found, chain(head, lines)


def _head(lines: Iterator[str]) -> list[str]:
    head, characters = [], 0
    for line in lines:
        head.append(line)
        characters += len(line)
        if len(head) == _LOOK_AHEAD_LINES or (characters > _LOOK_AHEAD_CHARACTERS and head[1:]):
            break
    return head


def _detect(head: list[str], options: ReadOptions, wanted: Wanted) -> str | Guess:
    lines = [line for line in head if line.strip()]
    # A log's progress bars have carriage returns too, but only in some of its lines.
    if nearly_all(lines, lambda line: "\r" in line):
        return Guess("lines end in a bare carriage return; save the file with \\n or \\r\\n")
    data = [line for line in lines if not is_log_message(line)]
    if options.text_field is not None:
        is_json = head_values(data) or any(map(_OBJECT.match, data[:1]))
        return "json" if is_json else "columns"
    if any(map(is_pool_record, data[:5])):
        return "pool"
    if fairseq_log.recognises(lines):
        return "fairseq"
    if nbest.recognises(data):
        if not nearly_all(data, nbest.has_extra_field):
            return "nbest"
        guess = guess_table(data, "|||", "an extra field between text and features", wanted)
        return replace(guess, as_it_stands="nbest")
    if nearly_all(lines, is_log_message):
        return Guess("the lines are messages of a log; give the file that has the tool's output")
    guess_or_none = find_structure(data, wanted)
    if guess_or_none is not None and guess_or_none.options:
        return guess_or_none
    # What is left of JSON is a damaged pool file, whose reader says where.
    if any(map(_OBJECT.match, lines[:1])) or any('"hypotheses":' in line[:1000] for line in lines):
        return "pool"
    return guess_or_none or "text"
