"""Checks, while files are read side by side, that their lines are those of the same sources."""

from collections.abc import Iterator, Sequence

from fairseq_wumbr.core.alignment import (
    BLOCK,
    RUN,
    Lines,
    check_in_step,
    check_lengths_in_step,
    check_same_language,
)
from fairseq_wumbr.core.matching import is_same_source, other_source
from fairseq_wumbr.formats.inputs import InputOptions, source_text
from fairseq_wumbr.formats.record import Record

# A record of each file: the candidates, the pseudo-references, and last any source.
Row = Sequence[Record]

# Texts are compared whenever so many sentences have been read. After the first time only the last
# few are, since files that fall out of step stay so.
_CHUNK = 1000


def checked_rows(rows: Iterator[Row], options: InputOptions) -> Iterator[Row]:
    count = len(options.files) + len(options.pseudo_references)
    if options.layout.force or (count == 1 and options.source is None):
        yield from rows
        return
    # The sentences since the last check, and before those enough for a run.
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
