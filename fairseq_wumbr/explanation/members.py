"""Names the members, and counts how often each one's hypothesis won."""

import os
from collections import Counter
from collections.abc import Sequence

from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.explanation.account import Account
from fairseq_wumbr.formats.record import Record


def member_names(records: Sequence[Record]) -> list[str]:
    """By member number, from one record of each file. Folders are named only where needed."""
    short = [os.path.basename(record.file) for record in records]
    files = short if len(set(short)) == len(short) else [record.file for record in records]
    names = []
    for file, record in zip(files, records, strict=True):
        count = max(each.member for each in record.pool.hypotheses) + 1
        names += [file] if count == 1 else [f"{file}: {own}" for own in _searches(record, count)]
    return names


def _searches(record: Record, count: int) -> list[str]:
    """The members of one pool file: checkpoints, their draws, or else just numbers."""
    checkpoints = [each.name for each in record.checkpoints]
    if len(checkpoints) == count:
        return checkpoints
    draws = parse_signature(record.signature or "").get("draws")
    if checkpoints and draws == str(count // len(checkpoints)):
        return [f"{name}, draw {draw}" for name in checkpoints for draw in range(int(draws))]
    return [f"member {member}" for member in range(count)]


def wins_table(accounts: Sequence[Account], names: Sequence[str]) -> list[list[str]]:
    """A header, then a row for each member. A win is shared by all that produced the output."""
    wins = Counter(member for each in accounts for member in each.candidates[0].members)
    alone = Counter(own[0] for each in accounts if len(own := each.candidates[0].members) == 1)
    rows = [
        [
            name_of(member, names),
            f"{wins[member]:,}",
            f"{wins[member] / len(accounts):.0%}",
            f"{alone[member]:,}",
        ]
        for member in range(max(len(names), max(wins) + 1))
    ]
    return [["member", "wins", "share", "wins alone"], *rows]


def name_of(member: int, names: Sequence[str]) -> str:
    """A later pool of a file may have more members than the first, which gave the names."""
    return names[member] if member < len(names) else f"member {member}"
