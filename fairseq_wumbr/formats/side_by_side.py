"""Reads several files side by side, and checks that their records are of the same sentences.

Records are matched by the ids that another tool gave them, and otherwise by position. Matches are
checked by the sources that the files record or, failing that, by the statistics of
core/alignment.py.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

from fairseq_wumbr.core.alignment import (
    BLOCK,
    RUN,
    Lines,
    check_in_step,
    check_lengths_in_step,
    check_same_language,
)
from fairseq_wumbr.core.consistency import is_same_source, other_source
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.inputs import InputOptions, open_all, source_text
from fairseq_wumbr.formats.record import Record

# One record from each file: the candidates, then the pseudo-references, then the source if given.
Row = Sequence[Record]

# The texts are compared after every _CHUNK sentences. The first check covers them all. Later ones
# cover only the last few, since files that are shifted stay so.
_CHUNK = 1000


def read_rows(options: InputOptions) -> Iterator[Row]:
    """One row for each source sentence, in id order."""
    return _checked(_side_by_side(options), options)


def _side_by_side(options: InputOptions) -> Iterator[Row]:
    """Yield the rows, and refuse files that have different numbers of sentences."""
    previous: Row = ()
    done = 0
    for row in _matched_by_id(open_all(options)):
        if not all(row):
            if done and all(record.is_blank_line for record in row if record):
                continue  # empty lines at the end of some of the files
            shorter = previous[next(i for i, record in enumerate(row) if record is None)]
            raise _uneven(next(filter(None, row)), shorter, done)
        previous, done = cast(list[Record], row), done + 1
        if not previous[0].in_other_shard:
            yield previous


def _matched_by_id(streams: Sequence[Iterator[Record]]) -> Iterator[list[Record | None]]:
    """Yield one record from each stream at a time, with None for a stream that has ended.

    Files that have ids of their own are put in the order of the first such file, the leader. Other
    files are matched by position.
    """
    early: list[dict[str, Record]] = [{} for _ in streams]
    while True:
        row: list[Record | None] = []
        leader = None
        for stream, waiting in zip(streams, early, strict=True):
            if leader is not None and waiting:
                record: Record | None = _find(leader, stream, waiting)
            else:
                record = next(stream, None) or next(iter(waiting.values()), None)
                if record is not None and record.original_id is not None:
                    leader = leader or record
                    if record.original_id != leader.original_id:
                        record = _find(leader, chain([record], stream), waiting)
            row.append(record)
        if not any(row):
            return
        yield row


def _find(leader: Record, stream: Iterator[Record], waiting: dict[str, Record]) -> Record:
    """Read on to the record with the leader's id, and keep earlier ones in `waiting`."""
    name = leader.original_id or ""
    while name not in waiting:
        record = next(stream, None)
        if record is None:
            other = next(iter(waiting.values()))
            raise WumbrError(
                f"{leader.where}: the id {name} is not in {other.file}, which has "
                f"{other.original_id}; all files need the same ids"
            )
        if waiting.setdefault(record.original_id or "", record) is not record:
            raise WumbrError(
                f"{record.where}: the id {record.original_id} appears a second time; give each once"
            )
    record = waiting.pop(name)
    return replace(record, pool=replace(record.pool, id=leader.pool.id))


def _uneven(longer: Record, shorter: Record, done: int) -> WumbrError:
    how = "" if longer.original_id is None else f" with the id {longer.original_id}"
    return WumbrError(
        f"{longer.where}: the file goes on{how}, but {shorter.file} ends after {done} "
        f"sentences, the last from line {shorter.line}; all files need the same sentences"
    )


def _checked(rows: Iterator[Row], options: InputOptions) -> Iterator[Row]:
    """Pass the rows on, and refuse files that turn out not to be aligned."""
    count = len(options.files) + len(options.pseudo_references)
    if options.layout.force or (count == 1 and options.source is None):
        yield from rows
        return
    # Each file's text for the sentences since the last check, and for RUN sentences before those.
    kept: list[list[str]] = []
    names: list[str] = []
    may_record_sources = all_record_sources = False
    for number, row in enumerate(rows, 1):
        if number == 1:
            names = [record.file for record in row]
            may_record_sources = any(each.signature != "input:text" for each in row[:count])
            all_record_sources = all(each.pool.source is not None for each in row[:count])
        if may_record_sources:
            _check_sources(row, count)
        # Sources that every file records are better evidence than any statistics.
        if not all_record_sources:
            kept.append([record.pool.hypotheses[0].text for record in row])
            if options.source:
                kept[-1][-1] = source_text(row[-1])
            if number % _CHUNK == 0:
                _check_texts(names, kept, number, options)
                del kept[:-RUN]
        yield row
    if kept and number % _CHUNK:
        _check_texts(names, kept, number, options)


def _check_sources(row: Row, count: int) -> None:
    """Refuse a row whose records have different sources. The first `count` hold hypotheses."""
    known = [(each, each.pool.source) for each in row[:count] if each.pool.source is not None]
    known += [(each, source_text(each)) for each in row[count:]]
    for record, source in known[1:]:
        if not is_same_source(known[0][1], source):
            raise other_source(known[0][0].where, known[0][1], record.where, source)


def _check_texts(
    names: Sequence[str], kept: list[list[str]], last: int, options: InputOptions
) -> None:
    """`kept` has each file's text for the sentences up to number `last`."""
    count, is_start = len(options.files) + len(options.pseudo_references), last <= _CHUNK

    def ending(size: int) -> list[Lines]:
        rows = kept if is_start else kept[-size:]
        columns = zip(names, zip(*rows, strict=True), strict=True)
        return [Lines(name, texts, last - len(rows) + 1) for name, texts in columns]

    first, *others = ending(BLOCK)[:count]
    for other in others:
        check_in_step(first, other)
    if is_start:
        for other in others[len(options.files) - 1 :]:
            check_same_language(first, other)
    if options.source:
        first, *_, source = ending(RUN)
        check_lengths_in_step(source, first)
