"""Stored hypotheses in any format, as records in id order."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.cleaning import PoolCleaner
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats import fairseq_log, nbest
from fairseq_wumbr.formats.columns import parse_columns
from fairseq_wumbr.formats.fairseq_log import MISSING_ID_ADVICE, parse_fairseq_log
from fairseq_wumbr.formats.ids import in_id_order
from fairseq_wumbr.formats.json_records import parse_json
from fairseq_wumbr.formats.layout import OBJECT_START, find_layout, is_log_message, is_nearly_all
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.nbest import parse_nbest
from fairseq_wumbr.formats.plain_text import parse_plain_text
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS, is_pool_record, parse_pool_file
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.rows import gather_rows

# Tells a file's format from its first lines, reading it only once, as a pipe requires.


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


# So many hypotheses at a time show which marks a file's text has.
_BLOCK = 400


@dataclass(frozen=True)
class Input:
    """An open file whose format is known.

    If it `is_live`, its next line may wait for our answer to this one, so we must not read ahead.
    """

    name: str
    format: str
    lines: Iterator[str]
    options: ReadOptions
    is_live: bool = False

    @classmethod
    def open(cls, path: StrPath, options: ReadOptions | None = None) -> "Input":
        options = options or ReadOptions()
        format, lines = open_input(path, options)
        return cls(display_name(path), format, lines, options, is_live(path, options))

    @property
    def is_counted(self) -> bool:
        """Whether the user may say how many hypotheses each source has."""
        return self.format in ("text", "columns", "json")

    def records(
        self, size: int = 1, flag: str = "-n", named_scores: bool = False
    ) -> Iterator[Record]:
        """Sentences 0, 1, 2, … once. Plain text has `size` lines for each, as set by `flag`.

        Their text is as metrics should see it. With `named_scores`, those of an n-best list are
        kept as features.
        """
        records = self._as_written(size, flag, named_scores)
        scheme = self.options.remove_bpe
        if self.format == "text" and self.options.is_verbatim and scheme is None:
            yield from records
            return
        cleaner = PoolCleaner(scheme)
        for number, block in enumerate(_blocks(records, 1 if self.is_live else _BLOCK)):
            pools = [record.pool for record in block]
            if number == 0 or cleaner.may_change(pools):
                cleaner = cleaner.seeing(pools)
                yield from (_cleaned(record, cleaner) for record in block)
            else:
                yield from block

    def _as_written(self, size: int, flag: str, named_scores: bool) -> Iterator[Record]:
        lines, name, options = self.lines, self.name, self.options
        if self.format == "text":
            records = parse_plain_text(lines, name, size, flag, options)
        elif self.format == "pool":
            parsed = parse_pool_file(lines, name, options.flag("format"))
            records = in_id_order((record for record, _ in parsed), one_shard=options.one_shard)
        elif self.format == "fairseq":
            unordered = parse_fairseq_log(lines, name, options)
            records = in_id_order(unordered, MISSING_ID_ADVICE, options.one_shard)
        elif self.format == "nbest":
            records = in_id_order(parse_nbest(lines, name, named_scores, options.better_scores))
        else:
            parse = parse_json if self.format == "json" else parse_columns
            records = gather_rows(
                parse(lines, name, options), name, self.format, options, size, flag
            )
        record = None
        for record in records:
            yield record
        if record is None:
            raise WumbrError(
                f"{name} holds no hypotheses in the {self.format} format; check the file, "
                f"or name another {options.flag('format')}"
            )


def is_live(path: StrPath, options: ReadOptions) -> bool:
    """Without a format, the first lines have been read already, to tell it."""
    return options.format is not None and is_pipe(path)


def is_pipe(path: StrPath) -> bool:
    return path == "-" or not os.path.isfile(path)


def _blocks(records: Iterator[Record], hypotheses: int) -> Iterator[list[Record]]:
    block, count = [], 0
    for record in records:
        block.append(record)
        count += len(record.pool.hypotheses)
        if count >= hypotheses:
            yield block
            block, count = [], 0
    if block:
        yield block


def _cleaned(record: Record, cleaner: PoolCleaner) -> Record:
    pool = cleaner.clean(record.pool)
    if pool is record.pool:
        return record
    pairs = zip(record.pool.hypotheses, pool.hypotheses, strict=True)
    output = next((new.text for old, new in pairs if old.text == record.output), record.output)
    words = record.words if output == record.output else None
    return replace(record, pool=pool, output=output, words=words, is_cleaned=True)
