"""Several files side by side, as one pool for each sentence."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.formats.reader import Input
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.subset import first_samples
from fairseq_wumbr.mbr.pool import Hypothesis, Pool, check_count, check_size
from fairseq_wumbr.mbr.signature import decoding_facts
from fairseq_wumbr.mbr.subwords import remove_subwords

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What to read. The fields are the flags of `wumbr rerank`, which errors name."""

    files: Sequence[str]
    format: str | None = None
    n: int | None = None
    pseudo_references: Sequence[str] = ()
    r: int | None = None
    source: str | None = None
    remove_bpe: str | None = None
    samples: int | None = None
    members: int | None = None
    search: str | None = None

    @property
    def paths(self) -> list[str]:
        return [*self.files, *self.pseudo_references, *([self.source] if self.source else [])]


@dataclass(frozen=True)
class Sentence:
    """A pool, with what its signature and its record in a pool file need to say."""

    pool: Pool
    where: str
    total: int | None
    members: int
    samples: int
    facts: Mapping[str, str]


def read_sentences(request: Request) -> Iterator[Sentence]:
    """The pools in source order. Memory does not grow with their number."""
    count = len(request.files)
    candidates, references = _Members(), _Members()
    subwords = _Subwords(request.remove_bpe) if request.remove_bpe else None
    sizes: Counter[int] = Counter()
    warned = False
    for row in _side_by_side(_open_all(request)):
        records, pseudo = row[:count], row[count : count + len(request.pseudo_references)]
        facts = [_facts(record, request.search) for record in records]
        hypotheses, stored = _gather(records, facts, candidates, request)
        if pseudo:
            stored = [each for part in references.renumber(pseudo) for each in part.hypotheses]

        sources = [record.pool.source for record in records if record.pool.source is not None]
        if len(set(sources)) > 1 and not warned:
            warned = True
            logger.warning("%s: the files' sources differ; are they aligned?", records[0].where)
        source = row[-1].pool.hypotheses[0].text if request.source else next(iter(sources), None)

        pool = Pool(row[0].pool.id, hypotheses, source, stored)
        check_size(hypotheses, row[0].where)
        if stored is not None:
            check_size(stored, (pseudo or records)[0].where)
        per_member = Counter([each.member for each in hypotheses])
        if request.samples:
            sizes.update(per_member.values())
            # Plain text and our own pools are even, so their first sentence speaks for all.
            even = (
                r.signature and f.get("input", "text") == "text"
                for r, f in zip(records, facts, strict=True)
            )
            if pool.id == 0 and all(even):
                _check_reached(sizes, request.samples)
        yield Sentence(
            subwords.remove(pool, row[0].where) if subwords else pool,
            row[0].where,
            next((record.total for record in row if record.total is not None), None),
            max(per_member) + 1,
            request.samples or max(per_member.values()),
            _merge_facts(facts),
        )
    if request.samples:
        _check_reached(sizes, request.samples)
        if short := sizes.total() - sizes[request.samples]:
            logger.warning("%d of %d lists are shorter than --samples", short, sizes.total())


class _Members:
    """Numbers members across files. A file has as many as its first record shows."""

    def __init__(self) -> None:
        self._widths: list[int] = []

    def renumber(self, records: Sequence[Record]) -> list[Pool]:
        if len(records) == 1:
            return [records[0].pool]
        widths = [max(each.member for each in record.pool.hypotheses) + 1 for record in records]
        self._widths = self._widths or widths
        pools, offset = [], 0
        for record, width, allowed in zip(records, widths, self._widths, strict=True):
            if width > allowed:
                raise WumbrError(
                    f"{record.where}: member {width - 1} is not in the file's first record; to "
                    "combine files, give each the same members throughout"
                )
            pool = record.pool
            references = pool.references and _shifted(pool.references, offset)
            pools.append(Pool(pool.id, _shifted(pool.hypotheses, offset), None, references))
            offset += allowed
        return pools


def _shifted(hypotheses: Sequence[Hypothesis], offset: int) -> list[Hypothesis]:
    return [Hypothesis(h.text, h.member + offset, h.logprob, h.score) for h in hypotheses]


def _gather(
    records: Sequence[Record],
    facts: Sequence[Mapping[str, str]],
    members: _Members,
    request: Request,
) -> tuple[list[Hypothesis], list[Hypothesis] | None]:
    """The chosen hypotheses of all files, and the references that they store, if any."""
    hypotheses: list[Hypothesis] = []
    references: list[Hypothesis] = []
    for record, pool, known in zip(records, members.renumber(records), facts, strict=True):
        mixed = (pool.references is None) != (records[0].pool.references is None)
        if mixed and not request.pseudo_references:
            raise WumbrError(
                f"{record.where}: only some of the files have references of their own; rerank "
                "them apart, or give --pseudo-references for all"
            )
        references += pool.references or ()
        if request.samples:
            hypotheses += first_samples(
                pool.hypotheses, request.samples, known, pool.id, record.where
            )
        else:
            hypotheses += pool.hypotheses
    if request.members:
        if (found := max(each.member for each in hypotheses) + 1) < request.members:
            raise WumbrError(
                f"{records[0].where}: --members {request.members} is more than the {found} that "
                "this sentence has; ask for fewer"
            )
        hypotheses = [each for each in hypotheses if each.member < request.members]
        references = [each for each in references if each.member < request.members]
    return hypotheses, None if records[0].pool.references is None else references


def _open_all(request: Request) -> list[Iterator[Record]]:
    """The candidates' files, then the pseudo-references, then the source."""
    if request.paths.count("-") > 1:
        raise WumbrError("standard input (-) can be read only once; name files for the others")
    files = [Input.open(path, request.format) for path in request.files]
    pseudo = [Input.open(path) for path in request.pseudo_references]
    for flag, size, inputs in (("-n", request.n, files), ("-r", request.r, pseudo)):
        if size is not None:
            check_count(size, f"{flag} {size}")
            if all(each.format != "text" for each in inputs):
                raise WumbrError(f"{flag} is for plain text, and no such file was given; drop it")
    streams = [each.records(request.n or 1) for each in files]
    for path, each in zip(request.pseudo_references, pseudo, strict=True):
        size = request.r or (_references_per_source(path, request) if each.format == "text" else 1)
        streams.append(each.records(size, "-r"))
    if request.source:
        streams.append(Input.open(request.source, "text").records())
    return streams


def _references_per_source(path: str, request: Request) -> int:
    """Lines divided by sentences. Counting reads both files twice, which a pipe does not allow."""
    first = request.files[0]
    if any(name == "-" or not os.path.isfile(name) for name in (first, path)):
        raise WumbrError("with a pipe, give -r, the number of pseudo-references for each source")
    sentences = sum(1 for _ in Input.open(first, request.format).records(request.n or 1))
    lines = sum(1 for _ in Input.open(path, "text").lines)
    if lines == 0 or lines % sentences:
        raise WumbrError(
            f"{path}, line {lines}: the file ends here, and its lines cannot be shared evenly "
            f"among the {sentences} sentences of {first}; check that both are whole"
        )
    check_count(lines // sentences, path)
    logger.info("%s has %d pseudo-references for each source", path, lines // sentences)
    return lines // sentences


def _side_by_side(streams: Sequence[Iterator[Record]]) -> Iterator[Sequence[Record]]:
    previous: Sequence[Record] = ()
    for done, row in enumerate(zip_longest(*streams)):
        if any(record is None for record in row):
            longer = next(record for record in row if record is not None)
            shorter = previous[row.index(None)]
            raise WumbrError(
                f"{longer.where}: the file goes on, but {shorter.file} ends after {done} "
                f"sentences, the last from line {shorter.line}; all files need the same sentences"
            )
        yield (previous := row)


_stored_facts = lru_cache(maxsize=256)(decoding_facts)


def _facts(record: Record, search: str | None) -> Mapping[str, str]:
    facts = _stored_facts(record.signature or "")
    if search is None:
        return facts
    if facts.get("search") in {"beam", "sampling"} - {search}:
        raise WumbrError(
            f"{record.where}: the file says that its search was {facts['search']}; "
            f"drop --search {search}"
        )
    return {**facts, "search": search}


def _merge_facts(facts: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """A fact on which the files differ lists each file's value."""
    merged = {}
    for key in {key: None for each in facts for key in each}:
        values = [each.get(key, "") for each in facts]
        merged[key] = values[0] if len(set(values)) == 1 else ",".join(values)
    return merged


class _Subwords:
    """Joins the pieces in a pool.

    SentencePiece's rule deletes every space, so a member or a source that has no ▁ at all is
    already words, and stays as it is.
    """

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._warned = False

    def remove(self, pool: Pool, where: str) -> Pool:
        source = pool.source
        if source and self._applies(source):
            source = remove_subwords(source, self._scheme)
        references = pool.references and self._joined(pool.references, where)
        return Pool(pool.id, self._joined(pool.hypotheses, where), source, references)

    def _applies(self, text: str) -> bool:
        return self._scheme != "sentencepiece" or "▁" in text

    def _joined(self, hypotheses: Sequence[Hypothesis], where: str) -> list[Hypothesis]:
        split = {h.member for h in hypotheses if self._applies(h.text)}
        if not self._warned and any(h.member not in split and " " in h.text for h in hypotheses):
            self._warned = True
            logger.warning("%s: --remove-bpe leaves the spaces in lists that have no ▁", where)
        return [
            Hypothesis(remove_subwords(h.text, self._scheme), h.member, h.logprob, h.score)
            if h.member in split
            else h
            for h in hypotheses
        ]


def _check_reached(sizes: Counter[int], wanted: int) -> None:
    if wanted not in sizes:
        raise WumbrError(
            f"--samples {wanted} is more than the {max(sizes)} that any member has; ask for fewer"
        )
