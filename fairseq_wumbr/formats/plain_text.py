"""Plain text: the same number of consecutive lines for each source."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS, Hypothesis, Pool, check_length
from fairseq_wumbr.formats.cells import is_log_message, nearly_all
from fairseq_wumbr.formats.guess import name_rank
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)

# So many lines show whether some of them are a header or stand between lists.
_HEAD = 1000


def parse_plain_text(lines: Iterable[str], file: str, size: int, flag: str) -> Iterator[Record]:
    """Pools of `size` lines, as `flag` asked. An empty line is an empty hypothesis."""
    hypotheses: list[Hypothesis] = []
    warned = False
    for number, line in enumerate(_with_head_checked(lines, file, size, flag), 1):
        if not warned and (warned := is_log_message(line)):
            logger.warning(
                "%s, line %d: this looks like a message of a log, but counts as text", file, number
            )
        if len(line) > MAX_TEXT_CHARACTERS:
            check_length(len(line), f"{file}, line {number}")
        hypotheses.append(Hypothesis(line))
        if len(hypotheses) == size:
            pool = Pool(number // size - 1, tuple(hypotheses))
            yield Record(pool, file, number - size + 1, signature="input:text")
            hypotheses.clear()
    if hypotheses and not any(each.text.strip() for each in hypotheses):
        raise WumbrError(
            f"{file}, line {number}: the last line is empty, and counts as a hypothesis, so {flag} "
            f"{size} does not divide the {number} lines; remove the empty line(s) at the end"
        )
    if hypotheses:
        raise WumbrError(
            f"{file}, line {number}: the file ends here, and {flag} {size} does not divide its "
            f"{number} lines; check {flag}, and that the file is whole"
        )


def _with_head_checked(lines: Iterable[str], file: str, size: int, flag: str) -> Iterator[str]:
    """No line is held back, since a pipe's next one may wait for our answer."""
    lines, head = iter(lines), []
    for line in islice(lines, _HEAD):
        head.append(line)
        yield line
    _warn_of_extra_lines(head, file, size, flag)
    yield from lines


def _warn_of_extra_lines(head: list[str], file: str, size: int, flag: str) -> None:
    """Of lines that are no hypotheses, and so shift the rest."""
    between = head[size :: size + 1]
    is_rule = len(set(between)) == 1 and not any(map(str.isalnum, between[0]))
    if size > 1 and is_rule and 1 < len(between) == head.count(between[0]):
        logger.warning(
            "%s: after every %d lines comes the line %r, which %s counts as a hypothesis, so the "
            "lists shift; remove those lines",
            file,
            size,
            between[0][:20],
            flag,
        )
    first, *rest = head or [""]
    roles = ("hypothesis", "reference", "source")
    is_name = first.islower() and any(name_rank(first, role) is not None for role in roles)
    if is_name and nearly_all(rest, lambda line: " " in line):
        logger.warning("%s, line 1: %r looks like a header, but counts as text", file, first)
