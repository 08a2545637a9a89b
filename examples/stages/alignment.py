"""Checks that two files translate each other line by line, going by the lengths of their lines."""

from collections.abc import Sequence

import numpy as np
from log_warnings import warn
from numpy.typing import NDArray

from fairseq_wumbr.core.errors import WumbrError

# Lines are judged in runs of so many, and for a shift of up to so many lines.
RUN, MOST_SHIFT = 100, 5
# A sentence and its translation are long or short together; two other sentences are not.
UNRELATED, RELATED = 0.3, 0.7
# Crawled corpora have a few shifted documents, which do little harm.
TOLERATED_SHARE = 0.05


def check_alignment(names: Sequence[object], lengths: Sequence[Sequence[int]]) -> None:
    """`lengths` has the length of each line, for each of the two files."""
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

    first, second = (np.log1p(np.asarray(side, float)) for side in lengths)
    starts = range(0, counts[0] - RUN + 1, RUN)
    shifts = {start: shift for start in starts if (shift := _shift(first, second, start))}
    if shifts:
        start, shift = next(iter(shifts.items()))
        message = (
            f"{names[0]} and {names[1]} are out of step: in lines {start + 1:,} to "
            f"{start + RUN:,}, each translation seems to be {abs(shift)} line(s) too "
            f"{'late' if shift > 0 else 'early'}; look there and just before for a line that was "
            "split, added or lost"
        )
        if len(shifts) > TOLERATED_SHARE * len(starts):
            raise WumbrError(message)
        warn(message)
    elif starts and _correlation(first, second) < UNRELATED:
        warn(
            f"the lengths of the lines of {names[0]} and {names[1]} hardly go together; check that "
            "they translate each other, in the same order"
        )


def _shift(first: NDArray[np.float64], second: NDArray[np.float64], start: int) -> int:
    """How many lines later the second file has these lines' translations."""
    own = first[start : start + RUN], second[start : start + RUN]
    if not _correlation(*own) < UNRELATED:
        return 0
    for distance in range(1, MOST_SHIFT + 1):
        if _correlation(own[0][:-distance], own[1][distance:]) > RELATED:
            return distance
        if _correlation(own[0][distance:], own[1][:-distance]) > RELATED:
            return -distance
    return 0


def _correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """NaN if all the lines of one side are equally long."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return np.nan
    return float(np.corrcoef(first, second)[0, 1])
