"""`wumbr merge`: join the pool files of a sharded run into one, in id order."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from fairseq_wumbr.cli.flags import refuse_empty_values
from fairseq_wumbr.core.atomic import refuse_replacing_input
from fairseq_wumbr.core.consistency import listed
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool
from fairseq_wumbr.core.signature import SIZES, parse_signature
from fairseq_wumbr.formats.ids import with_extras_in_id_order
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.outputs import print_lines
from fairseq_wumbr.formats.pool_file import MAX_RECORD_CHARACTERS, parse_pool_file, pool_writer
from fairseq_wumbr.formats.record import Record, warn_of_skipped

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARD", help="pool files, in any order")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="write to FILE instead of printing; it is created only if no sentence is missing, and "
        "gzipped if its name ends in .gz",
    )


def run(args: argparse.Namespace) -> None:
    refuse_empty_values(args)
    refuse_replacing_input(args.output, "--output", args.shards)
    count, has_total, skipped = 0, False, []
    with pool_writer(args.output) if args.output else nullcontext() as writer:
        # Lines are passed on as they are, so that keys we do not know survive.
        for record, line in with_extras_in_id_order(_of_one_run(args.shards)):
            count, has_total = count + 1, has_total or record.total is not None
            if record.skipped:
                skipped.append(record.where)
            if writer:
                writer.write_line(line)
            else:
                print_lines([line])
        if count == 0:
            raise WumbrError(f"no records in {', '.join(args.shards)}; give the shards' pool files")
    warn_of_skipped(skipped, "their records hold their places")
    if not has_total:
        logger.warning('no record has a "total", so any ids after %d would go unnoticed', count - 1)


def _of_one_run(shards: Sequence[str]) -> Iterator[tuple[Record, str]]:
    """Yield each shard's records with their lines, and refuse shards from different runs."""
    first = None
    skipped: set[int] = set()
    for path in shards:
        lines = read_lines(path, MAX_RECORD_CHARACTERS)
        for record, line in parse_pool_file(lines, display_name(path)):
            if record.skipped:
                # Every shard knows the inputs that fairseq skipped, and may list them all.
                if record.pool.id in skipped:
                    continue
                skipped.add(record.pool.id)
            else:
                first = first or record
                if record.signature != first.signature:
                    _check_settings(record, first)
                if record.checkpoints != first.checkpoints:
                    raise WumbrError(
                        f"{record.where} was decoded by {listed(record.checkpoints)}, but "
                        f"{first.where} by {listed(first.checkpoints)}; merge only the shards of "
                        "one run"
                    )
            # Drop the hypotheses, which the line holds too, so that sorting does not write them
            # twice.
            yield replace(record, pool=Pool(record.pool.id, ()), utilities=None), line


def _check_settings(record: Record, first: Record) -> None:
    """Refuse different signatures. Only pools imported from another tool may differ in size."""
    ours, theirs = (parse_signature(each.signature or "") for each in (record, first))
    decoded_by_us = "input" not in theirs
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key) and (decoded_by_us or key not in SIZES):
            raise WumbrError(
                f"{record.where}: {key} is {ours.get(key, 'not set')}, but "
                f"{theirs.get(key, 'not set')} in {first.where}; merge only the shards of one run"
            )
