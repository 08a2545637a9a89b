"""Gathers the rows of columns, or of another tool's JSON, into one pool for each source."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import (
    MAX_MEMBERS,
    Hypothesis,
    Pool,
    check_count,
    check_length,
    check_size,
)
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Offsets, Record, skipped_record

logger = logging.getLogger(__name__)

# Kaldi's n-best lists end each id in a rank, and batches of API requests in a sample number.
_RANKED_ID = re.compile(r"(.+?)(?:[-_](?:sample|hyp|rank)[-_]?|[-_])([0-9]+)")
_NUMBER = re.compile("[0-9]{1,18}")
_DIGITS = "0123456789"


@dataclass(slots=True)
class Row:
    """The fields found in one line or JSON record. It has no hypotheses if the request failed."""

    hypotheses: list[Hypothesis]
    line: int
    name: str | None = None
    source: str | None = None
    document: str | None = None
    # Each of these has a value for each hypothesis, or is empty if no field was named for it.
    systems: list[str] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)
    spans: list[tuple[Offsets, ...] | None] = field(default_factory=list)

    def extend(self, other: "Row") -> None:
        """Take in the hypotheses of another row of the same source."""
        self.hypotheses += other.hypotheses
        self.systems += other.systems
        self.scores += other.scores
        self.spans += other.spans


def oriented(score: float | None, options: ReadOptions, where: str) -> float | None:
    """Negate a score that is a cost, so that higher is always better."""
    if score is None:
        return None
    if options.better_scores == "lower":
        return -score
    if score > 0 and options.better_scores is None:
        raise WumbrError(
            f"{where}: the score {score:g} is positive, so it may be a cost; add --better-scores "
            "lower (as for Sockeye and Nematus) or --better-scores higher"
        )
    return score


def gather_rows(
    rows: Iterable[Row], file: str, format: str, options: ReadOptions, size: int, flag: str
) -> Iterator[Record]:
    """Yield one record for each source. Rows that share an id form a pool.

    Without ids, every `size` hypotheses form one. A `size` of 1 also allows a whole list in a row.
    """
    if options.id_field is None and options.records_field is None:
        pools = _by_count(rows, file, size)
    else:
        pools = _by_name(list(rows), file, format, options, size)
    members = {name: number for number, name in enumerate(options.member_names)}
    for number, row in enumerate(pools):
        where = f"{file}, line {row.line}"
        if not row.hypotheses:
            yield skipped_record(number, file, row.line, original_id=row.name)
            continue
        if size not in (1, len(row.hypotheses)):
            raise WumbrError(
                f"{where}: this source has {len(row.hypotheses)} text(s), which {flag} {size} does "
                f"not fit; check that the file is whole, or drop {flag} if its ids or lists tell"
            )
        check_size(row.hypotheses, where)
        check_length(len(row.source or ""), where)
        if row.systems:
            _number_members(row, members, options, where)
        yield Record(
            Pool(number, tuple(row.hypotheses), row.source),
            file,
            row.line,
            signature=f"input:{format}",
            original_id=row.name,
            member_names=tuple(members),
            document=row.document,
            scores=tuple(row.scores),
            labelled_spans=tuple(row.spans),
        )


def _number_members(row: Row, members: dict[str, int], options: ReadOptions, where: str) -> None:
    """Give each hypothesis the number of its system. A new name is added to `members`."""
    for name in sorted(set(row.systems) - members.keys()):
        if options.member_names:
            raise WumbrError(
                f"{where}: the rule was fitted on the systems {', '.join(members)}, and not on "
                f"{name[:80]}; leave that one out, or run `wumbr tune` again"
            )
        if len(members) == MAX_MEMBERS:
            raise WumbrError(
                f"{where}: --member-field names more systems than the limit of {MAX_MEMBERS:,}; "
                "name another field"
            )
        members[name] = len(members)
    pairs = zip(row.hypotheses, row.systems, strict=True)
    row.hypotheses = [replace(each, member=members[name]) for each, name in pairs]


def _by_count(rows: Iterable[Row], file: str, size: int) -> Iterator[Row]:
    pool = None
    for row in rows:
        if pool is None:
            pool = row
        elif not row.hypotheses:
            raise WumbrError(f"{file}, line {row.line}: a text is missing from its list; add it")
        else:
            pool.extend(row)
        if len(pool.hypotheses) >= size or not pool.hypotheses:
            yield pool
            pool = None
    if pool is not None:
        yield pool


def _by_name(
    rows: list[Row], file: str, format: str, options: ReadOptions, size: int
) -> Iterator[Row]:
    if rows and rows[0].name is None:
        yield from _by_count(rows, file, size)
        return
    pools: dict[str, Row] = {}
    for row in rows:
        where = f"{file}, line {row.line}"
        if not row.name:
            raise WumbrError(
                f"{where}: the id is empty; fix it, or name another {options.flag('id_field')}"
            )
        if options.ranked_ids:
            if not (ranked := _RANKED_ID.fullmatch(row.name)):
                raise WumbrError(f"{where}: the id {row.name} ends in no rank; drop --ranked-ids")
            row.name = ranked[1]
        if (pool := pools.setdefault(row.name, row)) is not row:
            if None not in (pool.source, row.source) and pool.source != row.source:
                raise WumbrError(
                    f"{where}: the id {row.name} has another source in line {pool.line}; name an "
                    "--id-field that tells the sources apart"
                )
            pool.extend(row)
            check_count(len(pool.hypotheses), where)
    # Speech corpora leave out utterances, whereas a batch of requests has one for each source.
    are_utterances = format == "columns" and not all(name.isdecimal() for name in pools)
    names = source_order(list(pools), file, options, are_utterances)
    ordered = [pools.get(name) or Row([], rows[-1].line, name) for name in names]
    # If each sample had its own request, the ids give only the order, and `size` makes the pools.
    are_samples = size > 1 and all(len(row.hypotheses) <= 1 for row in ordered)
    if are_samples and (failed := next((row for row in ordered if not row.hypotheses), None)):
        raise WumbrError(f"{file}: the id {failed.name} has no text, so its list is short; add one")
    if are_samples or all(name == str(number) for number, name in enumerate(names)):
        ordered = [replace(row, name=None) for row in ordered]
    yield from _by_count(ordered, file, size) if are_samples else ordered


def source_order(
    names: list[str], file: str, options: ReadOptions, are_utterances: bool
) -> list[str]:
    """Sort another tool's ids into the order of the sources.

    Ids that differ in one number, such as `request-7`, are sorted by it. Ids that differ in several
    numbers are sorted by all of them, unless they `are_utterances` of a speech corpus, whose files
    have an order of their own. Any other ids keep the file's order.

    With `keep_skipped`, the result also has the ids that are missing from a count from 0 or 1.
    """
    prefix = _shared_start(names)
    suffix = _shared_start([name[len(prefix) :][::-1] for name in names])[::-1]
    digits = [name[len(prefix) : len(name) - len(suffix)] for name in names]
    if not all(map(_NUMBER.fullmatch, digits)):
        if not are_utterances and len({_NUMBER.sub("0", name) for name in names}) == 1:
            return _by_numbers(names, file)
        if names != sorted(names):
            logger.info("%s: the ids are not numbered, so the sources keep the file's order", file)
        return names
    numbered = dict(zip(map(int, digits), names, strict=True))
    if len(numbered) < len(names) or not names:
        return names
    ordered, numbers = _by_numbers(names, file), sorted(numbered)

    def spelled(number: int) -> str:
        return f"{prefix}{number:0{min(map(len, digits))}}{suffix}"

    missing = next((low + 1 for low, high in pairwise(numbers) if high > low + 1), None)
    # A gap matters only if the numbers count the sources. Those that start late or lie far apart
    # are arbitrary keys.
    if missing is not None and numbers[0] <= 1 and numbers[-1] <= 2 * len(numbers) + 1:
        if options.keep_skipped:
            return [numbered.get(i) or spelled(i) for i in range(numbers[0], numbers[-1] + 1)]
        if not (are_utterances and options.force):
            advice = "add it"
            if not options.for_references:
                advice += ", or give --keep-skipped for an empty line in its place"
            if are_utterances:
                advice += "; if the corpus has no such utterance, give --force"
            raise WumbrError(f"{file}: the id {spelled(missing)} is missing; {advice}")
    return ordered


def _by_numbers(names: list[str], file: str) -> list[str]:
    ordered = sorted(names, key=lambda name: list(map(int, _NUMBER.findall(name))))
    if ordered != names:
        logger.info("%s: the sources are put in the order of their ids", file)
    return ordered


def _shared_start(names: list[str]) -> str:
    """The prefix that the names share, up to the number in which they differ."""
    return os.path.commonprefix(names).rstrip(_DIGITS)  # noqa: RUF071 (these are not paths)
