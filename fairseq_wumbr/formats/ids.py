"""Puts records in id order, and notices an id that is missing or repeated."""

import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, TypeVar, cast

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import advice_for
from fairseq_wumbr.formats.record import Record, skipped_record

logger = logging.getLogger(__name__)

Extra = TypeVar("Extra")

ADVICE = "finish the run, or join all its shards (`wumbr merge` for pools, `cat` for logs)"
MAX_SHARDS = 10_000


def in_id_order(
    records: Iterable[Record], advice: str = ADVICE, one_shard: bool = False
) -> Iterator[Record]:
    """Yield records in the order 0, 1, 2, … `advice` ends the error for a missing id.

    With `one_shard`, the records may be just those of one `--shard-id`. Placeholders then fill the
    gaps.
    """
    items = ((each, None) for each in records)
    return (record for record, _ in with_extras_in_id_order(items, advice, one_shard))


def with_extras_in_id_order(
    items: Iterable[tuple[Record, Extra]], advice: str = ADVICE, one_shard: bool = False
) -> Iterator[tuple[Record, Extra]]:
    """Like `in_id_order`, for pairs of a record and any other value.

    Records that come before their turn wait in a private temporary file. fairseq sorts by length,
    so nearly all of them would otherwise wait in memory.
    """
    waiting: dict[int, tuple[int, str]] = {}  # id: offset in `spill`, place in the user's file
    wanted = 0
    with_total: Record | None = None  # the first record to state the total
    with tempfile.SpooledTemporaryFile(max_size=1_000_000) as spill:
        for item in items:
            record = item[0]
            if record.total is not None:
                with_total = with_total or record
            _check_total(record, with_total)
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

        total = None if with_total is None else with_total.total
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
    if with_total is not None and wanted != with_total.total:
        raise WumbrError(
            f"{record.where}: the input ends here, but id {wanted} is missing from a total of "
            f"{with_total.total}; {advice}"
        )


def _shards(ids: list[int], total: int | None) -> int | None:
    """The number of shards, if the sorted `ids` are exactly one whole shard, and otherwise None."""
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


def _check_total(record: Record, with_total: Record | None) -> None:
    if with_total is None or with_total.total is None:
        return
    if record.total not in (None, with_total.total):
        raise WumbrError(
            f"{record.where}: the total is {record.total}, but {with_total.total} in "
            f"{with_total.where}; use files from one data set"
        )
    if record.pool.id >= with_total.total:
        raise WumbrError(
            f"{record.where}: id {record.pool.id} is past the total of {with_total.total}; "
            "ids count from 0"
        )
