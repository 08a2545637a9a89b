"""Names the members, and counts how often each one's hypothesis won."""

import os
from collections.abc import Sequence

from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.explanation.account import Totals
from fairseq_wumbr.formats.record import Record


def member_names(records: Sequence[Record]) -> list[str]:
    """By member number, from one record of each file. Files and folders are named where needed."""
    short = [os.path.basename(record.file) for record in records]
    files = short if len(set(short)) == len(short) else [record.file for record in records]
    names = []
    for file, record in zip(files, records, strict=True):
        count = max(each.member for each in record.pool.hypotheses) + 1
        prefix = f"{file}: " if len(records) > 1 else ""
        names += [file] if count == 1 else [prefix + own for own in _searches(record, count)]
    return names


def _searches(record: Record, count: int) -> list[str]:
    """The members of one pool file: checkpoints, their draws, or else just numbers."""
    checkpoints = [each.name for each in record.checkpoints]
    if len(checkpoints) == count:
        return checkpoints
    draws = parse_signature(record.signature or "").get("draws")
    if checkpoints and draws == str(count // len(checkpoints)):
        prefixes = [f"{name}, " for name in checkpoints] if len(checkpoints) > 1 else [""]
        return [f"{prefix}draw {draw}" for prefix in prefixes for draw in range(int(draws))]
    return [f"member {member}" for member in range(count)]


def wins_table(totals: Totals, names: Sequence[str]) -> list[list[str]]:
    """A header, then a row for each member."""
    wins, alone = totals.wins, totals.wins_alone
    rows = [
        [
            name_of(member, names),
            f"{wins[member]:,}",
            f"{wins[member] / totals.sentences:.0%}",
            f"{alone[member]:,}",
        ]
        for member in range(max(len(names), max(wins) + 1))
    ]
    return [["member", "wins", "share", "wins alone"], *rows]


def name_of(member: int, names: Sequence[str]) -> str:
    """A later pool of a file may have more members than the first, which gave the names."""
    return names[member] if member < len(names) else f"member {member}"
