"""Plain text: the same number of consecutive lines for each source."""

import logging
from collections.abc import Iterable, Iterator

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS, Hypothesis, Pool, check_length
from fairseq_wumbr.formats.cells import is_log_message
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)


def parse_plain_text(lines: Iterable[str], file: str, size: int, flag: str) -> Iterator[Record]:
    """Pools of `size` lines, as `flag` asked. An empty line is an empty hypothesis."""
    hypotheses: list[Hypothesis] = []
    warned = False
    for number, line in enumerate(lines, 1):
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
