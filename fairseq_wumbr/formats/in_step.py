"""Checks, while files are read side by side, that their lines are those of the same sources."""

from collections.abc import Iterator, Sequence

from fairseq_wumbr.core.alignment import (
    Lines,
    check_in_step,
    check_lengths_in_step,
    check_same_language,
)
from fairseq_wumbr.core.matching import is_same_source, other_source
from fairseq_wumbr.formats.inputs import InputOptions, source_text
from fairseq_wumbr.formats.record import Record

# Texts are compared whenever so many sentences have been read.
_CHUNK = 500
# After the first chunk only its ends are, since files that fall out of step stay so.
_STRIDE = 100


def checked_rows(
    rows: Iterator[Sequence[Record]], options: InputOptions
) -> Iterator[Sequence[Record]]:
    """Each row has a record of each file: candidates, pseudo-references, and last the source."""
    count = len(options.files) + len(options.pseudo_references)
    if options.layout.force or (count == 1 and options.source is None):
        yield from rows
        return
    names: list[str] = []
    chunk: list[list[str]] = []
    first, compares_texts = 1, True
    for row in rows:
        texts = [record.pool.hypotheses[0].text for record in row[:count]]
        sources = [record.pool.source for record in row[:count]]
        if options.source:
            texts.append(source_text(row[-1]))
            sources.append(texts[-1])
        if len(set(sources)) > 1:
            _check_sources(row, sources)
        if not names:
            names = [record.file for record in row]
            # Sources that every file records are better evidence than any statistics.
            compares_texts = None in sources
        if compares_texts:
            chunk.append(texts)
        if len(chunk) == _CHUNK:
            _check_texts(names, chunk, first, options)
            chunk, first = [], first + _CHUNK
        yield row
    if chunk:
        _check_texts(names, chunk, first, options)


def _check_sources(row: Sequence[Record], sources: Sequence[str | None]) -> None:
    pairs = zip(row, sources, strict=True)
    known = [(record, source) for record, source in pairs if source is not None]
    for record, source in known[1:]:
        if not is_same_source(known[0][1], source):
            raise other_source(known[0][0].where, known[0][1], record.where, source)


def _check_texts(
    names: Sequence[str], chunk: list[list[str]], first: int, options: InputOptions
) -> None:
    count = len(options.files) + len(options.pseudo_references)
    columns = zip(names, zip(*chunk, strict=True), strict=True)
    files = [Lines(name, texts, first) for name, texts in columns]
    for other in files[1:count]:
        check_in_step(files[0], other, stride=1 if first == 1 else _STRIDE)
    for other in files[len(options.files) : count] if first == 1 else ():
        check_same_language(files[0], other)
    for source in files[count:]:
        check_lengths_in_step(source, files[0])
