"""Puts records in id order, and notices an id that is missing or repeated."""

import logging
import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import IO, TypeVar, cast

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import advice_for
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record, skipped_record

logger = logging.getLogger(__name__)

Extra = TypeVar("Extra")

ADVICE = "finish the run, or join all its shards (`wumbr merge` for pools, `cat` for logs)"
MAX_SHARDS = 10_000


def in_id_order(
    records: Iterable[Record], advice: str = ADVICE, one_shard: bool = False
) -> Iterator[Record]:
    """Records 0, 1, 2, … from records in any order. `advice` is for an id that is missing.

    With `one_shard`, they may be just those of one `--shard-id`. Stand-ins then fill the gaps.
    """
    items = ((each, None) for each in records)
    return (record for record, _ in with_extras_in_id_order(items, advice, one_shard))


def with_extras_in_id_order(
    items: Iterable[tuple[Record, Extra]], advice: str = ADVICE, one_shard: bool = False
) -> Iterator[tuple[Record, Extra]]:
    """The same, for records that each carry something along.

    Those that come early wait in a private temporary file, since fairseq's order by length
    would otherwise keep nearly all of them in memory.
    """
    waiting: dict[int, tuple[int, str]] = {}  # id: offset in `spill`, place in the user's file
    wanted = 0
    sized: Record | None = None  # the first record to state the total
    with tempfile.SpooledTemporaryFile(max_size=1_000_000) as spill:
        for item in items:
            record = item[0]
            if record.total is not None:
                sized = sized or record
            _check_total(record, sized)
            number = record.pool.id
            if number < wanted or number in waiting:
                raise WumbrError(
                    f"{record.where}: id {number} appears a second time; give each sentence once"
                )
            if number > wanted:
                waiting[number] = _set_aside(item, spill), record.where
                continue
            yield item
            wanted += 1
            while wanted in waiting:
                spill.seek(waiting.pop(wanted)[0])
                yield pickle.load(spill)
                wanted += 1

        total = None if sized is None else sized.total
        if one_shard and wanted <= 1 and (shards := _shards([0] * wanted + sorted(waiting), total)):
            shard = 0 if wanted else min(waiting)
            logger.info("%s is shard %d of %d", record.file, shard, shards)
            for number in range(wanted, total or max(waiting) + 1):
                if number in waiting:
                    spill.seek(waiting[number][0])
                    yield pickle.load(spill)
                else:
                    stand_in = skipped_record(number, record.file, record.line, total)
                    yield replace(stand_in, in_other_shard=True), cast(Extra, None)
            return

    if waiting:
        after = min(waiting)
        if wanted == 0:
            advice = f"ids count from 0, so renumber them, or {advice}"
        raise WumbrError(
            f"{waiting[after][1]}: id {after} is here, but id {wanted} is missing; {advice}"
        )
    if sized is not None and wanted != sized.total:
        raise WumbrError(
            f"{record.where}: the input ends here, but id {wanted} is missing from a total of "
            f"{sized.total}; {advice}"
        )


def _shards(ids: list[int], total: int | None) -> int | None:
    """The number of shards, if the rising `ids` are all of one shard. A file cut short is not."""
    if not ids or (total is None and len(ids) < 3):
        return None
    end = total or ids[-1] + 1
    shards = ids[1] - ids[0] if len(ids) > 1 else end
    if not ids[0] < shards <= MAX_SHARDS or shards == 1:
        return None
    expected = range(ids[0], end, shards)
    return shards if ids[-1] + shards >= end and list(expected[: len(ids) + 1]) == ids else None


def _set_aside(item: object, spill: IO[bytes]) -> int:
    """Append `item`, and return where it starts."""
    try:
        offset = spill.seek(0, 2)
        pickle.dump(item, spill)
        spill.flush()
    except OSError as error:
        with suppress(OSError):
            spill.close()
        advice = advice_for(error, "set TMPDIR to a folder with room for the input")
        raise WumbrError(
            f"cannot sort the records in a temporary file: {error.strerror}; {advice}"
        ) from None
    return offset


def _check_total(record: Record, sized: Record | None) -> None:
    if sized is None or sized.total is None:
        return
    if record.total not in (None, sized.total):
        raise WumbrError(
            f"{record.where}: the total is {record.total}, but {sized.total} in {sized.where}; "
            "use files from one data set"
        )
    if record.pool.id >= sized.total:
        raise WumbrError(
            f"{record.where}: id {record.pool.id} is past the total of {sized.total}; "
            "ids count from 0"
        )


# Ids that are names: the order that they stand for, and finding the same one in several files.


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
