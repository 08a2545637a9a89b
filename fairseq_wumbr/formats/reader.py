"""Opens one file of hypotheses in any format, and yields its cleaned records in id order."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.cleaning import PoolCleaner
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.columns import parse_columns
from fairseq_wumbr.formats.detection import detect_format
from fairseq_wumbr.formats.fairseq_log import MISSING_ID_ADVICE, parse_fairseq_log
from fairseq_wumbr.formats.ids import in_id_order
from fairseq_wumbr.formats.json_records import parse_json, with_labels
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.nbest import parse_nbest
from fairseq_wumbr.formats.plain_text import parse_plain_text
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS, parse_pool_file
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.rows import gather_rows

# How far we read to detect the format. A job's log messages may come before its output.
_LOOK_AHEAD_LINES = 1000
_LOOK_AHEAD_CHARACTERS = 1_000_000


# Subword marks and special tokens are detected in blocks of this many hypotheses.
_BLOCK = 400


@dataclass(frozen=True)
class Input:
    """An open file whose format is known.

    `is_live` means that another program may be waiting for our answer before it writes the next
    line, so we must not read ahead.
    """

    name: str
    format: str
    lines: Iterator[str]
    options: ReadOptions
    is_live: bool = False

    @classmethod
    def open(cls, path: StrPath, options: ReadOptions | None = None) -> "Input":
        options = options or ReadOptions()
        name, format = display_name(path), options.format
        # A pool record is the longest line of any format. Each parser checks its own texts' length.
        lines: Iterator[str] = read_lines(path, MAX_RECORD_CHARACTERS)
        if format is None:
            # The lines that show the format are kept, since a pipe can be read only once.
            head = _head(lines)
            format, lines = detect_format(head, name, options), chain(head, lines)
        return cls(name, format, lines, options, is_live(path, options))

    @property
    def is_counted(self) -> bool:
        """Whether the format lets the user say, with `-n`, how many hypotheses each source has."""
        return self.format in ("text", "columns", "json")

    def records(
        self, size: int = 1, flag: str = "-n", named_scores: bool = False
    ) -> Iterator[Record]:
        """The records in id order, with subwords joined and special tokens removed.

        Plain text has `size` lines for each source, and errors call that number `flag`. With
        `named_scores`, the named scores of an n-best list are kept as features.
        """
        records = self._parse(size, flag, named_scores)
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

    def _parse(self, size: int, flag: str, named_scores: bool) -> Iterator[Record]:
        lines, name, options = self.lines, self.name, self.options
        if options.label_fields and self.format not in ("pool", "columns", "json"):
            raise WumbrError(
                f"{options.flag(options.label_fields[0])} is for columns, JSON or a pool file, but "
                f"{name} is in the {self.format} format; give the values in a file of their own"
            )
        if self.format == "text":
            records = parse_plain_text(lines, name, size, flag, options)
        elif self.format == "pool":
            parsed = parse_pool_file(lines, name, options.flag("format"))
            labelled = (with_labels(record, line, options) for record, line in parsed)
            records = in_id_order(labelled, one_shard=options.one_shard)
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
    """Whether to answer a pipe line by line. That takes `--format`, as detection reads ahead."""
    return options.format is not None and is_pipe(path)


def is_pipe(path: StrPath) -> bool:
    return path == "-" or not os.path.isfile(path)


def _head(lines: Iterator[str]) -> list[str]:
    head, characters = [], 0
    for line in lines:
        head.append(line)
        characters += len(line)
        if len(head) == _LOOK_AHEAD_LINES or (characters > _LOOK_AHEAD_CHARACTERS and head[1:]):
            break
    return head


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
    if output != record.output:
        record = replace(record, words=None, spans=None)
    return replace(record, pool=pool, output=output, is_cleaned=True)
