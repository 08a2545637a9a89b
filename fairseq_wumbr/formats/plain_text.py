"""Plain text: the same number of consecutive lines for each source."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from fairseq_wumbr.core.alignment import list_length
from fairseq_wumbr.core.cleaning import is_reasoning_tag
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS, Hypothesis, Pool, check_length
from fairseq_wumbr.formats.layout import is_log_message, is_nearly_all
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record

# So many lines show whether some of them are a header or stand between lists.
_HEAD = 1000
_HEADER = re.compile(
    r"(?i:hyp|hypothes[ie]s|prediction|output|translation|candidate|reference|source)s?[_\d]*"
    r"|(mt|sys|system|ref|src|tgt|target|text|sentence|pred)s?[_\d]*|\w+_text"
)


def parse_plain_text(
    lines: Iterable[str], file: str, size: int, flag: str, options: ReadOptions
) -> Iterator[Record]:
    """Pools of `size` lines, as `flag` asked. An empty line is an empty hypothesis.

    Empty lines after the last whole list are ignored.
    """
    if not options.is_verbatim:
        lines = _checked(lines, file, size, flag, options)
    hypotheses: list[Hypothesis] = []
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_TEXT_CHARACTERS:
            check_length(len(line), f"{file}, line {number}")
        hypotheses.append(Hypothesis(line))
        if len(hypotheses) == size:
            pool = Pool(number // size - 1, tuple(hypotheses))
            yield Record(pool, file, number - size + 1, signature="input:text")
            hypotheses.clear()
    if any(each.text.strip() for each in hypotheses):
        raise WumbrError(
            f"{file}, line {number}: the file ends here, and {flag} {size} does not divide its "
            f"{number} lines; check {flag}, and that the file is whole"
        )


def _checked(
    lines: Iterable[str], file: str, size: int, flag: str, options: ReadOptions
) -> Iterator[str]:
    """Refuses lines that are no hypotheses, and so would shift the rest."""

    def refusal(number: int, cause: str) -> WumbrError:
        return WumbrError(
            f"{file}, line {number}: {cause}. To take each line as it stands, give "
            f"{options.flag('format')} text"
        )

    lines = iter(lines)
    head = list(islice(lines, _HEAD))
    sentences = sum(len(line) > 20 or " " in line for line in head[1:])
    if is_nearly_all(sentences, head[1:]) and _HEADER.fullmatch(head[0].strip()):
        raise refusal(1, f"{head[0]!r} looks like a header, which would count as text; remove it")
    for step in (size + 1, size) if size > 1 else ():
        if _has_divider(head, step):
            raise refusal(
                step,
                f"the line {head[step - 1][:20]!r} comes after every {step - 1} lines, and would "
                f"count as a hypothesis; remove those lines, and give {flag} {step - 1}",
            )
    if size > 1 and not options.force and (length := list_length(head)) not in (None, size):
        raise WumbrError(
            f"{file} seems to have {length} lines for each source, and not {size}; give {flag} "
            f"{length}, or --force"
        )
    for number, line in enumerate(chain(head, lines), 1):
        # Nearly every line lacks these two, which is far quicker to see.
        if (":" in line or "|" in line) and is_log_message(line):
            raise refusal(
                number, "this is a message of a log, which would count as text; remove it"
            )
        if line.startswith("<") and is_reasoning_tag(line):
            raise refusal(
                number,
                "a model's reasoning is spread over lines here; write the outputs as JSON Lines",
            )
        yield line


def _has_divider(head: list[str], step: int) -> bool:
    """Whether each `step`th line is the same one, with no letters, and no other line is."""
    marks = [line.strip() for line in head]
    while marks[-2:] == ["", ""]:
        marks.pop()
    between = marks[step - 1 :: step]
    if len(set(between)) != 1 or any(map(str.isalnum, between[0])):
        return False
    # One such line shows it only if a whole list follows.
    is_repeated = len(between) > 1 or len(marks) == 2 * step - 1 > 3
    return is_repeated and marks.count(between[0]) == len(between)
