"""Checks that two files translate each other line by line, going by the lengths of their lines."""

from collections.abc import Sequence

import numpy as np
from log_warnings import warn

from fairseq_wumbr.core.alignment import (
    RUN,
    UNRELATED,
    covering_runs,
    length_correlation,
    shift_by_lengths,
)
from fairseq_wumbr.core.errors import WumbrError

# Crawled training text has a few shifted documents, which do little harm. A line that
# was lost shifts all the rest, and so shows at the end.
TOLERATED_SHARE = 0.05


def check_alignment(
    names: Sequence[object], lengths: Sequence[Sequence[int]], split: str, force: bool
) -> None:
    """`lengths` has the length of each line, for each of the two files of a `split`.

    With `force`, only the numbers of lines are compared.
    """
    counts = [len(side) for side in lengths]
    if counts[0] != counts[1]:
        longer = int(counts[1] > counts[0])
        advice = "the two sides must be aligned line by line"
        if not any(lengths[longer][min(counts) :]):
            advice = f"remove the empty line(s) at the end of {names[longer]}"
        raise WumbrError(
            f"{names[0]} has {counts[0]:,} lines, and {names[1]} has {counts[1]:,}; {advice}"
        )
    if not any(lengths[0]) or not any(lengths[1]):
        raise WumbrError(f"{names[int(any(lengths[0]))]} has no text; give one sentence a line")

    if force or counts[0] < RUN // 2:
        return

    first, second = map(np.asarray, lengths)
    runs = [slice(run.start, run.stop) for run in covering_runs(counts[0], RUN)]
    # How much the ratio of two lengths would vary if the lines had nothing to do with each other.
    by_chance = np.log1p(first).var() + np.log1p(second).var()
    faults = {}
    for run in runs:
        start = run.start
        where = f"in lines {start + 1:,} to {run.stop:,}"
        # In a corpus that is sorted by length, a run's lines are all about as long.
        varies = (np.log1p(first[run]) - np.log1p(second[run])).var() > by_chance / 2
        if shift := shift_by_lengths(first[run], second[run]):
            late = "late" if shift > 0 else "early"
            faults[start] = f"{where}, each translation seems to be {abs(shift)} line(s) too {late}"
        elif varies and length_correlation(first[run], second[run]) < UNRELATED:
            faults[start] = f"{where}, the lengths of their lines hardly go together"
    if not faults:
        return
    message = (
        f"{names[0]} and {names[1]} are out of step: {faults[min(faults)]}; look there and just "
        "before for a line that was split, added or lost"
    )
    is_minor = len(faults) <= TOLERATED_SHARE * len(runs) and runs[-1].start not in faults
    if not (split.startswith("train") and is_minor):
        raise WumbrError(f"{message}. If they are right, --set check_alignment=0")
    warn(message)
