"""Several files side by side, as one pool for each sentence."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_count, check_size
from fairseq_wumbr.core.signature import provenance_of
from fairseq_wumbr.formats.feature_file import parse_feature_files, with_feature
from fairseq_wumbr.formats.joining import SubwordJoiner
from fairseq_wumbr.formats.members import MemberNumbers
from fairseq_wumbr.formats.reader import Input
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.subset import first_samples

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputOptions:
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
    feature_file: Sequence[str] = ()
    # No flag: set where a rule or features are in play, so that other runs do not parse them.
    named_scores: bool = False

    @property
    def feature_files(self) -> dict[str, list[str]]:
        return parse_feature_files(self.feature_file, len(self.files))

    @property
    def paths(self) -> list[str]:
        features = [path for paths in self.feature_files.values() for path in paths]
        source = [self.source] if self.source else []
        return [*self.files, *self.pseudo_references, *features, *source]


@dataclass(frozen=True)
class Sentence:
    """A pool, with what its signature and its record in a pool file need to say.

    `records` has what each file of candidates held, before any of the options applied.
    """

    pool: Pool
    where: str
    total: int | None
    members: int
    samples: int
    provenance: Mapping[str, str]
    records: Sequence[Record]

    @property
    def checkpoints(self) -> tuple[CheckpointId, ...]:
        """Those that made the candidates; none unless every file names its own."""
        if not all(record.checkpoints for record in self.records):
            return ()
        return tuple(each for record in self.records for each in record.checkpoints)


def read_sentences(options: InputOptions) -> Iterator[Sentence]:
    """The pools in source order. Memory does not grow with their number."""
    count = len(options.files)
    candidates, references = MemberNumbers(), MemberNumbers()
    subwords = SubwordJoiner(options.remove_bpe) if options.remove_bpe else None
    sizes: Counter[int] = Counter()
    warned = False
    for row in _side_by_side(_open_all(options)):
        records, pseudo = row[:count], row[count : count + len(options.pseudo_references)]
        provenance = [_provenance(record, options.search) for record in records]
        hypotheses, stored = _gather(records, provenance, candidates, options)
        if pseudo:
            stored = [each for part in references.renumber(pseudo) for each in part.hypotheses]

        sources = [record.pool.source for record in records if record.pool.source is not None]
        if len(set(sources)) > 1 and not warned:
            warned = True
            logger.warning("%s: the files' sources differ; are they aligned?", records[0].where)
        source = row[-1].pool.hypotheses[0].text if options.source else next(iter(sources), None)

        pool = Pool(row[0].pool.id, hypotheses, source, stored)
        check_size(hypotheses, row[0].where)
        if stored is not None:
            check_size(stored, (pseudo or records)[0].where)
        per_member = Counter([each.member for each in hypotheses])
        if options.samples:
            sizes.update(per_member.values())
            # Plain text and our own pools are even, so their first sentence speaks for all.
            even = (
                r.signature and f.get("input", "text") == "text"
                for r, f in zip(records, provenance, strict=True)
            )
            if pool.id == 0 and all(even):
                _check_reached(sizes, options.samples)
        yield Sentence(
            subwords.remove(pool, row[0].where) if subwords else pool,
            row[0].where,
            next((record.total for record in row if record.total is not None), None),
            max(per_member) + 1,
            options.samples or max(per_member.values()),
            _merge_provenance(provenance),
            records,
        )
    if options.samples:
        _check_reached(sizes, options.samples)
        if short := sizes.total() - sizes[options.samples]:
            logger.warning("%d of %d lists are shorter than --samples", short, sizes.total())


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
            hypotheses += first_samples(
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


def _open_all(options: InputOptions) -> list[Iterator[Record]]:
    """The candidates' files, then the pseudo-references, then the source."""
    if options.paths.count("-") > 1:
        raise WumbrError("standard input (-) can be read only once; name files for the others")
    files = [Input.open(path, options.format) for path in options.files]
    pseudo = [Input.open(path) for path in options.pseudo_references]
    for flag, size, inputs in (("-n", options.n, files), ("-r", options.r, pseudo)):
        if size is not None:
            check_count(size, f"{flag} {size}")
            if all(each.format != "text" for each in inputs):
                raise WumbrError(f"{flag} is for plain text, and no such file was given; drop it")
    streams = [each.records(options.n or 1, "-n", options.named_scores) for each in files]
    for name, paths in options.feature_files.items():
        streams = [
            with_feature(each, name, path) for each, path in zip(streams, paths, strict=True)
        ]
    for path, each in zip(options.pseudo_references, pseudo, strict=True):
        size = options.r or (_references_per_source(path, options) if each.format == "text" else 1)
        streams.append(each.records(size, "-r"))
    if options.source:
        streams.append(Input.open(options.source, "text").records())
    return streams


def _references_per_source(path: str, options: InputOptions) -> int:
    """Lines divided by sentences. Counting reads both files twice, which a pipe does not allow."""
    first = options.files[0]
    if any(name == "-" or not os.path.isfile(name) for name in (first, path)):
        raise WumbrError("with a pipe, give -r, the number of pseudo-references for each source")
    sentences = sum(1 for _ in Input.open(first, options.format).records(options.n or 1))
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
    """A fact on which the files differ lists each file's value."""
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
