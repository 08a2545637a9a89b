"""Combines the records of several files into one `Sentence` for each source.

This numbers the members across files, and applies `--members` and `--samples`.
"""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId, Hypothesis, Pool, by_member, check_size
from fairseq_wumbr.core.signature import provenance_of
from fairseq_wumbr.formats.inputs import InputOptions, source_text
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.side_by_side import read_rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sentence:
    """A pool to decide, with the facts that go into its signature and its record in a pool file.

    `records` has what each file of candidates held, before any option was applied.

    A `skipped` sentence was not translated, and only keeps the lines aligned. Its pool is one empty
    hypothesis, and its sizes say nothing about the search.
    """

    pool: Pool
    where: str
    total: int | None
    members: int
    samples: int
    provenance: Mapping[str, str]
    records: Sequence[Record]
    skipped: bool = False

    @property
    def original_id(self) -> str | None:
        return next((each.original_id for each in self.records if each.original_id), None)

    @property
    def checkpoints(self) -> tuple[CheckpointId, ...]:
        """The checkpoints that decoded the candidates. Empty unless every file names its own."""
        if not all(record.checkpoints for record in self.records):
            return ()
        return tuple(each for record in self.records for each in record.checkpoints)


def read_sentences(options: InputOptions) -> Iterator[Sentence]:
    """Yield the sentences in id order, without holding them all in memory."""
    count = len(options.files)
    candidates, references = MemberNumbers(), MemberNumbers()
    sizes: Counter[int] = Counter()
    is_first = True
    for row in read_rows(options):
        records, pseudo = row[:count], row[count : count + len(options.pseudo_references)]
        total = next((record.total for record in row if record.total is not None), None)
        if skipped := next((record for record in (*records, *pseudo) if record.skipped), None):
            pool = Pool(row[0].pool.id, (Hypothesis(""),))
            yield Sentence(pool, skipped.where, total, 1, 1, {}, records, skipped=True)
            continue
        provenance = [_provenance(record, options.search) for record in records]
        hypotheses, stored = _gather(records, provenance, candidates, options)
        if pseudo:
            stored = [each for part in references.renumber(pseudo) for each in part.hypotheses]

        sources = [record.pool.source for record in records if record.pool.source is not None]
        source = source_text(row[-1]) if options.source else next(iter(sources), None)

        pool = Pool(row[0].pool.id, hypotheses, source, stored)
        check_size(hypotheses, row[0].where)
        if stored is not None:
            check_size(stored, (pseudo or records)[0].where)
        per_member = Counter([each.member for each in hypotheses])
        if options.samples:
            sizes.update(per_member.values())
            # In plain text and in our own pools all lists are equally long, so the first sentence
            # already shows whether --samples asks for too many.
            even = (
                record.signature and facts.get("input", "text") == "text"
                for record, facts in zip(records, provenance, strict=True)
            )
            if is_first and all(even):
                _check_reached(sizes, options.samples)
        is_first = False
        yield Sentence(
            pool,
            row[0].where,
            total,
            max(per_member) + 1,
            options.samples or max(per_member.values()),
            _merge_provenance(provenance),
            records,
        )
    if options.samples and sizes:
        _check_reached(sizes, options.samples)
        if short := sizes.total() - sizes[options.samples]:
            logger.warning("%d of %d lists are shorter than --samples", short, sizes.total())


class MemberNumbers:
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
    # `dataclasses.replace` is several times slower, and this runs for every hypothesis.
    return [
        Hypothesis(each.text, each.member + offset, each.logprob, each.score, each.features)
        for each in hypotheses
    ]


def _gather(
    records: Sequence[Record],
    provenance: Sequence[Mapping[str, str]],
    members: MemberNumbers,
    options: InputOptions,
) -> tuple[list[Hypothesis], list[Hypothesis] | None]:
    """The chosen hypotheses of all files, and the references that they store, if any."""
    hypotheses: list[Hypothesis] = []
    references: list[Hypothesis] = []
    for record, pool, known in zip(records, members.renumber(records), provenance, strict=True):
        mixed = (pool.references is None) != (records[0].pool.references is None)
        if mixed and not options.pseudo_references:
            raise WumbrError(
                f"{record.where}: only some of the files have references of their own; rerank "
                "them apart, or give --pseudo-references for all"
            )
        references += pool.references or ()
        if options.samples:
            hypotheses += _first_samples(
                pool.hypotheses, options.samples, known, pool.id, record.where
            )
        else:
            hypotheses += pool.hypotheses
    if options.members:
        if (found := max(each.member for each in hypotheses) + 1) < options.members:
            raise WumbrError(
                f"{records[0].where}: --members {options.members} is more than the {found} that "
                "this sentence has; ask for fewer"
            )
        hypotheses = [each for each in hypotheses if each.member < options.members]
        references = [each for each in references if each.member < options.members]
    return hypotheses, None if records[0].pool.references is None else references


def _first_samples(
    hypotheses: Sequence[Hypothesis],
    count: int,
    provenance: Mapping[str, str],
    seed: int,
    where: str,
) -> list[Hypothesis]:
    """Keep at most `count` hypotheses of each member, without favouring the likely ones.

    Only a pool that we decoded has its samples in the order drawn. Another tool's samples usually
    come sorted by score, so they are shuffled first. Beam lists keep their rank. A smaller `count`
    gives a subset of a larger one.
    """
    imported = "input" in provenance
    if imported and provenance.get("search") not in ("beam", "sampling"):
        raise WumbrError(
            f"{where}: the file does not say how it was decoded, which --samples must know; add "
            "--search beam to keep the order, or --search sampling to shuffle first"
        )
    kept = []
    for member, group in by_member(hypotheses).items():
        if imported and provenance["search"] == "sampling":
            random.Random(f"{seed}:{member}").shuffle(group)
        kept += group[:count]
    return kept


_stored_provenance = lru_cache(maxsize=256)(provenance_of)


def _provenance(record: Record, search: str | None) -> Mapping[str, str]:
    provenance = _stored_provenance(record.signature or "")
    if search is None:
        return provenance
    if provenance.get("search") in {"beam", "sampling"} - {search}:
        raise WumbrError(
            f"{record.where}: the file says that its search was {provenance['search']}; "
            f"drop --search {search}"
        )
    return {**provenance, "search": search}


def _merge_provenance(provenance: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """Merge the files' decoding settings. Where they differ, list the value of each file."""
    merged = {}
    for key in {key: None for each in provenance for key in each}:
        values = [each.get(key, "") for each in provenance]
        merged[key] = values[0] if len(set(values)) == 1 else ",".join(values)
    return merged


def _check_reached(sizes: Counter[int], wanted: int) -> None:
    if wanted not in sizes:
        raise WumbrError(
            f"--samples {wanted} is more than the {max(sizes)} that any member has; ask for fewer"
        )
