"""Ids that are names: the order that they stand for, and finding the same one in several files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)

# Kaldi's n-best lists add the rank to the id, and batches of requests the sample's number.
RANKED_ID = re.compile(r"(.+?)(?:[-_](?:sample|hyp|rank)[-_]?|[-_])([0-9]+)")
_NUMBER = re.compile("[0-9]{1,18}")
_DIGITS = "0123456789"


def source_order(
    names: list[str], file: str, options: ReadOptions, are_utterances: bool
) -> list[str]:
    """Ids that differ in one number, as `request-7` does, by that number; others as they came.

    Those that differ in several numbers go by them too, unless they `are_utterances` of a speech
    corpus, whose files have an order of their own.
    With `keep_skipped`, the result also has those that are missing from a count from 0 or 1.
    """
    prefix = _shared_start(names)
    suffix = _shared_start([name[len(prefix) :][::-1] for name in names])[::-1]
    digits = [name[len(prefix) : len(name) - len(suffix)] for name in names]
    if not all(map(_NUMBER.fullmatch, digits)):
        if not are_utterances and len({_NUMBER.sub("0", name) for name in names}) == 1:
            return _by_numbers(names, file)
        if names != sorted(names):
            logger.info("%s: the ids are no count, so its sources keep the file's order", file)
        return names
    numbered = dict(zip(map(int, digits), names, strict=True))
    if len(numbered) < len(names) or not names:
        return names
    ordered, numbers = _by_numbers(names, file), sorted(numbered)

    def spelled(number: int) -> str:
        return f"{prefix}{number:0{min(map(len, digits))}}{suffix}"

    missing = next((low + 1 for low, high in pairwise(numbers) if high > low + 1), None)
    # Numbers that start late or lie far apart are keys, and no count.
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
