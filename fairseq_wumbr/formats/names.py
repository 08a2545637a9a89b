"""Ids that are names: the order that they stand for, and finding the same one in several files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)

# Kaldi's n-best lists add the rank to the id.
RANKED_ID = re.compile(r"(.+)[-_]([0-9]+)")
_DIGITS = "0123456789"


def source_order(
    names: list[str], file: str, keep_skipped: bool, gaps_are_usual: bool
) -> list[str]:
    """Ids that differ in one number, as `request-7` does, by that number; others as they came.

    With `keep_skipped`, the result also has those that are missing from a count from 0 or 1.
    """
    prefix = _shared_start(names)
    suffix = _shared_start([name[len(prefix) :][::-1] for name in names])[::-1]
    digits = [name[len(prefix) : len(name) - len(suffix)] for name in names]
    if not all(re.fullmatch("[0-9]{1,18}", each) for each in digits):
        if names != sorted(names):
            logger.info("%s: the ids are no count, so its sources keep the file's order", file)
        return names
    numbered = dict(zip(map(int, digits), names, strict=True))
    if len(numbered) < len(names) or not names:
        return names
    numbers = sorted(numbered)
    if numbers != list(numbered):
        logger.info("%s: the sources are put in the order of their ids", file)

    def spelled(number: int) -> str:
        return f"{prefix}{number:0{min(map(len, digits))}}{suffix}"

    missing = next((low + 1 for low, high in pairwise(numbers) if high > low + 1), None)
    # Numbers that start late or lie far apart are keys, and no count.
    if missing is not None and numbers[0] <= 1 and numbers[-1] <= 2 * len(numbers) + 1:
        if keep_skipped:
            numbers = list(range(numbers[0], numbers[-1] + 1))
        elif gaps_are_usual:
            logger.warning("%s: the id %s is missing, and gets no line", file, spelled(missing))
        else:
            raise WumbrError(
                f"{file}: the id {spelled(missing)} is missing; add it, or give --keep-skipped "
                "for an empty line in its place"
            )
    return [numbered.get(number) or spelled(number) for number in numbers]


def _shared_start(names: list[str]) -> str:
    """Up to the number in which they differ."""
    return os.path.commonprefix(names).rstrip(_DIGITS)  # noqa: RUF071 (these are no paths)


def matched_by_name(streams: Sequence[Iterator[Record]]) -> Iterator[list[Record | None]]:
    """One record of each stream at a time, or None for a stream that has ended.

    Files with ids of their own follow the order of the first of them. The rest go by position.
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
    """The record with the id of `leader`. Those that come before it join the `waiting`."""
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
