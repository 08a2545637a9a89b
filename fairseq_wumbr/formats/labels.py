"""Reads what raters, or a metric, said about each hypothesis: a score, and its error spans.

They come from a field of the input, or from a file with one line for each hypothesis. Either kind
of label may be missing for some hypotheses.
"""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.record import Offsets, Record
from fairseq_wumbr.formats.schema import is_number

# What spreadsheets, pandas, R and JSON write for a value that is not known, in lower case.
_MISSING = {"", "none", "null", "nan", "na", "n/a", "#n/a", "<na>"}
# Sums and squares of scores up to this size stay finite.
MAX_SCORE = 1e100


def parse_score(value: Any, where: str) -> float | None:
    """A score from a line, a cell or a JSON value. None if it is missing."""
    if _is_missing(value):
        return None
    try:
        score = float(value) if isinstance(value, str) or is_number(value) else math.inf
    except ValueError:
        score = math.inf
    if not abs(score) <= MAX_SCORE:
        raise WumbrError(
            f"{where}: expected one score such as -2.5, not {str(value)[:40]!r}; correct it, or "
            "leave it empty if the score is missing"
        )
    return score


def parse_spans(value: Any, where: str) -> tuple[Offsets, ...] | None:
    """Error spans from JSON text or a JSON value. None if the hypothesis was not labelled.

    A span is a list that begins with its start and end, or an object with those two keys.
    """
    if _is_missing(value):
        return None
    try:
        listed = json.loads(value) if isinstance(value, str) else value
        if not isinstance(listed, list):
            raise ValueError
        return tuple(map(_offsets, listed))
    except (LookupError, RecursionError, TypeError, ValueError):
        raise WumbrError(
            f"{where}: expected a JSON list of spans such as [[4, 9], [15, 20]], each with its "
            f"start and end, not {str(value)[:40]!r}; write [] for no errors, or leave it empty "
            "if the hypothesis was not labelled"
        ) from None


def _offsets(span: Any) -> Offsets:
    start, end = (span["start"], span["end"]) if isinstance(span, dict) else span[:2]
    if not (type(start) is type(end) is int and 0 <= start <= end):
        raise ValueError
    return start, end


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _MISSING
    return value is None or (isinstance(value, float) and math.isnan(value))


def lines_by_record(
    lines: Sequence[str], file: str, records: Sequence[Record]
) -> list[list[tuple[str, str]]]:
    """Share out the `lines` of `file` among `records`, one for each hypothesis.

    Each line comes with its place in the file, for messages. A skipped source has no lines.
    """
    translated = [record for record in records if not record.skipped]
    for before, record in pairwise(translated):
        if record.line < before.line:
            # The lines might follow either the ids or the file, and nothing would show which.
            raise WumbrError(
                f"{record.where}: the sentences are not in the order of their ids, so {file} "
                "cannot be matched with them; sort them first with `wumbr rerank --output`"
            )
    count = sum(len(record.pool.hypotheses) for record in translated)
    # An editor may leave empty lines at the end of either file.
    needed = count
    while translated and translated[-1].is_blank_line:
        needed -= len(translated.pop().pool.hypotheses)
    if len(lines) < needed or any(line.strip() for line in lines[count:]):
        raise WumbrError(
            f"{file} has {len(lines):,} line(s), but there are {count:,} hypotheses in "
            f"{records[0].file}; give one line for each hypothesis, duplicates included, and an "
            "empty line where its label is missing"
        )

    padded = [*lines, *[""] * (count - len(lines))]
    placed = ((line, f"{file}, line {number}") for number, line in enumerate(padded, 1))
    return [
        [] if record.skipped else [next(placed) for _ in record.pool.hypotheses]
        for record in records
    ]
