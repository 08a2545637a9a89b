"""Plain text: the same number of consecutive lines for each source."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from fairseq_wumbr.core.alignment import find_lists
from fairseq_wumbr.core.cleaning import is_reasoning_tag
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS, Hypothesis, Pool, check_length
from fairseq_wumbr.formats.detection import is_log_message, is_nearly_all
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record

# Lines are checked in blocks of _BLOCK. The slower check that the lists have the stated length runs
# on the first block, the last, and every _STRIDE-th between.
_BLOCK = 1000
_STRIDE = 100
# A line between two lists: one with no letters, or a numbered heading like `=== Sentence 7 ===`.
_DIVIDER = re.compile(r"\W*|\W*[A-Za-z]+\W*0\W*")
_HEADER = re.compile(
    r"(?i:hyp|hypothes[ie]s|prediction|output|translation|candidate|reference|source)s?[_\d]*"
    r"|(mt|sys|system|ref|src|tgt|target|text|sentence|pred)s?[_\d]*|\w+_text"
)


def parse_plain_text(
    lines: Iterable[str], file: str, size: int, flag: str, options: ReadOptions
) -> Iterator[Record]:
    """One record for every `size` lines. Errors call that number `flag`.

    An empty line is an empty hypothesis, but empty lines after the last whole list are ignored.
    """
    if not options.is_verbatim:
        lines = chain.from_iterable(_checked_blocks(iter(lines), file, size, flag, options))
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


def _checked_blocks(
    lines: Iterator[str], file: str, size: int, flag: str, options: ReadOptions
) -> Iterator[list[str]]:
    """Yield the lines in blocks. Refuse headers, dividers and log lines, which shift the rest."""

    def refusal(number: int, cause: str) -> WumbrError:
        return WumbrError(
            f"{file}, line {number}: {cause}. To take each line as it stands, give "
            f"{options.flag('format')} text"
        )

    block, first = list(islice(lines, _BLOCK)), 1
    if fault := _header_or_divider(block, size, flag):
        raise refusal(*fault)
    while block:
        following = list(islice(lines, _BLOCK))
        # Once the lists are shifted they stay so, so a few blocks are enough to check.
        if size > 1 and not options.force and (first % (_BLOCK * _STRIDE) == 1 or not following):
            _check_lists(block, first, file, size, flag)
        # A stray line has one of these characters. Testing for them is far quicker than the
        # patterns.
        for line in [each for each in block if ":" in each or "|" in each or "<" in each]:
            if cause := _stray_line(line):
                raise refusal(first + block.index(line), cause)
        yield block
        block, first = following, first + _BLOCK


def _check_lists(block: list[str], first: int, file: str, size: int, flag: str) -> None:
    """Refuse a block, from line `first` on, whose runs of similar lines are not `size` long."""
    for skipped in dict.fromkeys((0, len(block) // 2)):
        found = find_lists(block[skipped:])
        if found is None:
            continue
        length, start = found
        start += first + skipped
        # A multiple of `size` is accepted, since neighbouring sources may be nearly the same.
        if length % size:
            raise WumbrError(
                f"{file} seems to have {length} lines for each source, and not {size}; give {flag} "
                f"{length}, or --force"
            )
        if (start - 1) % size:
            raise WumbrError(
                f"{file}, line {start}: a list seems to begin here, and so out of step with {flag} "
                f"{size}; look near here and before for a line that was added or lost, or give "
                "--force"
            )


def _header_or_divider(head: list[str], size: int, flag: str) -> tuple[int, str] | None:
    """Find a header, or a divider between lists, and return its line number and a complaint."""
    sentences = sum(len(line) > 20 or " " in line for line in head[1:])
    if is_nearly_all(sentences, head[1:]) and _HEADER.fullmatch(head[0].strip()):
        return 1, f"{head[0]!r} looks like a header, which would count as text; remove it"
    for step in (size + 1, size) if size > 1 else ():
        for place in {step - 1, 0}:
            if _has_divider(head, step, place):
                return place + 1, (
                    f"the line {head[place][:20]!r} stands between lists of {step - 1}, and would "
                    f"count as a hypothesis; remove those lines, and give {flag} {step - 1}"
                )
    return None


def _stray_line(line: str) -> str | None:
    if is_log_message(line):
        return "this is a message of a log, which would count as text; remove it"
    if is_reasoning_tag(line):
        return "a model's reasoning is spread over lines here; write the outputs as JSON Lines"
    return None


def _has_divider(head: list[str], step: int, place: int) -> bool:
    """Whether each `step`th line from `place` on is the same divider, and no other line is."""
    marks = [re.sub(r"\d+", "0", line.strip()) for line in head]
    while marks[-2:] == ["", ""]:
        marks.pop()
    between = marks[place::step]
    if len(set(between)) != 1 or not _DIVIDER.fullmatch(between[0]):
        return False
    # A single divider counts only if a whole list follows it.
    is_repeated = len(between) > 1 or (place > 0 and len(marks) == 2 * step - 1 > 3)
    return is_repeated and marks.count(between[0]) == len(between)
