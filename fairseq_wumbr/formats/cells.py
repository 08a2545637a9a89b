"""Tells what a column holds: numbers, ids or text. Sentences may hold any of them now and then."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

from fairseq_wumbr.formats.guess import NAMES, name_rank

Item = TypeVar("Item")

# The share of lines that counts as nearly all. The rest may be a header, or a job's messages.
NEARLY_ALL = 0.75
# So many different values at the edge of nearly every line are no coincidence.
_MANY = 10

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?|inf)")
_MANY_DECIMALS = re.compile(r"-[0-9]+\.[0-9]{4}")
# Such as `score=-1.5` and `tensor(-1.5)`.
_NAMED_SCORE = re.compile(r"[A-Za-z_]{3,20}[=:(](-?[0-9]+\.[0-9e-]+)")
# A percentage, a time, or a number with a decimal comma, which is told from 1,000 by its start.
_FIGURE = re.compile(r"[0-9.]+%|(-[0-9]+|0),[0-9]+|([0-9]+:)+[0-9]{2}[.,][0-9]+|[0-9]+\.[0-9]+s")
_WHOLE = re.compile(r"[0-9]{1,18}")
_NAME = re.compile(r"(?=.*[0-9_])[A-Za-z0-9_./#][A-Za-z0-9_./#:+=\\-]{0,200}")
# No word has a padded number or an underscore beside a number, so one such name is enough.
_SURE_NAME = re.compile(r"(?=.*[A-Za-z]).*((?<![0-9.:])0[0-9]{2}|_[0-9])")
_LABEL = re.compile(r"[0-9]{1,4}:")
_HEADING = re.compile(r"[\w .-]{0,40}")
_LOG_MESSAGE = re.compile(
    r"\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\]|.{0,60}\b(INFO|WARNING|DEBUG|ERROR)\b)"
    r"|\[?(INFO|WARNING|DEBUG|ERROR)(:[\w.]+[:\]]| \d\d-\d\d )"
)


def nearly_all(items: Sequence[Item], test: Callable[[Item], object]) -> bool:
    allowed = len(items) * (1 - NEARLY_ALL)
    for item in items:
        if not test(item):
            allowed -= 1
            if allowed < 0:
                return False
    return bool(items)


def is_log_message(line: str) -> bool:
    return bool(_LOG_MESSAGE.match(line))


def bare(cell: str) -> str:
    """An id or a number without its name, the brackets around it, or the colon after it."""
    cell = cell.strip().removesuffix(":").lstrip("([{").rstrip(")]}")
    return named[1] if (named := _NAMED_SCORE.fullmatch(cell)) else cell


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(bare(cell)))


def is_score(cell: str) -> bool:
    return is_number(cell) and not is_whole(cell)


def is_figure(cell: str) -> bool:
    return bool(_FIGURE.fullmatch(bare(cell)))


def is_whole(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(bare(cell).removesuffix(".")))


def is_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(bare(cell))) and not is_number(cell.removesuffix("."))


def is_sure_name(cell: str) -> bool:
    return is_name(cell) and bool(_SURE_NAME.match(bare(cell)))


def edge_kind(words: Sequence[str], others: Sequence[str], distinct_lines: int) -> str | None:
    """`score`, `number` or `id`, if the lines' first or last `words` are that and not their text.

    `others` are the words beside them; where they look alike, the text is made of such.
    Hypotheses of one source often share a number at the edge, so the values must also vary.
    """
    for test in (is_score, is_figure, is_whole, is_name):
        if not nearly_all(words, test) or 2 * sum(map(test, others)) >= len(others):
            continue
        values = [word for word in words if test(word)]
        if test in (is_whole, is_name):
            return "id" if _are_ids(values) else None
        changes = len(list(groupby(values)))
        varies = changes > max(1, distinct_lines / 2) or len(set(values)) > _MANY
        if not (varies or all(map(_MANY_DECIMALS.search, values))):
            return None
        return "score" if test is is_score else "number"
    return None


def _are_ids(values: Sequence[str]) -> bool:
    if all(is_sure_name(value) or _LABEL.fullmatch(value) for value in values):
        return True
    counts = Counter(values)
    if not 1 < len(counts) < _MANY:
        return len(counts) > 1
    # Each id has its lines together, or as many as every other.
    if len(list(groupby(values))) > len(counts) and len(set(counts.values())) > 1:
        return False
    if not is_whole(values[0]):
        return _are_alike(list(counts))
    digits = [bare(value).removesuffix(".") for value in counts]
    numbers = sorted(map(int, digits))
    counting = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    padded = all(each.startswith("0") and len(each) > 2 for each in digits)
    return padded or (counting and (numbers[0] <= 1 or len(numbers) > 2))


def _are_alike(names: Sequence[str]) -> bool:
    """Whether a few names are of one series, unlike `COVID-19` and `Covid-19`."""
    if all("_" in name for name in names):
        return True
    if len({re.sub(r"[^0-9]", "", name) for name in names}) < 2:
        return False
    stems = {re.sub(r"[0-9]+", "0", name) for name in names}
    shapes = {re.sub(r"[A-Za-z0-9]", "w", name) for name in names}
    is_long = min(map(len, names)) >= 8
    return len(stems) == 1 or is_long or (len(shapes) == 1 and len(names) > 2 and len(names[0]) > 3)


def is_known_name(cell: str) -> bool:
    return any(name_rank(cell, part) is not None for part in NAMES)


def has_header(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row names the columns of the others."""
    if len(rows) < 2 or len(first := rows[0]) < 2:
        return False
    if not all(_HEADING.fullmatch(cell) and not is_number(cell) for cell in first):
        return False
    if 2 * sum(map(is_known_name, first)) > len(first):
        return True
    columns = zip(*(row for row in rows[1:] if len(row) == len(first)), strict=True)
    return any(all(map(is_number, column)) for column in columns)
