"""N-best lists: Moses's and Marian's `id ||| text ||| features ||| score`, and Nematus's."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise
from operator import attrgetter
from typing import NamedTuple

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_count, check_length
from fairseq_wumbr.formats.record import Record

logger = logging.getLogger(__name__)

# With -report-segmentation, Moses ends each phrase with the span of its source.
SEGMENT_MARK = re.compile(r"\|[0-9]+-[0-9]+(,[^|]{0,2000})?\|")

_ID = re.compile(r"\s*[0-9]{1,18}\s*")
_OPENING = re.compile(r"\s*[0-9]{1,18} ?\|\|\|")
_BARE_CARRIAGE_RETURN = re.compile(r"\r[0-9]+ ?\|\|\|")
_MARIAN_LOG = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\]")
# Marian puts these between the text and the features when asked for them.
_MARIAN_EXTRA = re.compile(r"\s*(WordScores=|\d+-\d+(\s|$)|[\d.e-]+,[\d.e-]+)")
# With one model, Marian's only feature is the log-probability, before length normalisation.
# Anything else is a weighted mixture of features, and not a probability.
_MARIAN_LOGPROB = re.compile(r"\s*F0= (\S+)\s*")

# The lists that we write use HTML escapes for ||| and carriage returns, at which other readers
# would cut the text.
_OUR_FEATURES = " ||| utility= "
_OUR_ENTRY = re.compile(r"([0-9]{1,18}) \|\|\| (.*) \|\|\| (utility= \S+) \|\|\| (\S+)")
_TO_ESCAPE = re.compile(r"\|{3,}|\r(?!\n)|&(?=#x(7C|D|26);)")
_ESCAPED = re.compile(r"&#x(7C|D|26);")

# How many entries we look at to tell whether the scores are costs.
_HEAD = 1000


class _Entry(NamedTuple):
    id: int
    line: int
    hypothesis: Hypothesis
    has_features: bool


def recognises(lines: Sequence[str]) -> bool:
    """Whether the lines are an n-best list.

    One entry with named features is enough. An entry without them could be an ordinary sentence, so
    then most lines must look like entries.
    """
    opening = [line for line in lines if _OPENING.match(line)]
    is_most = 2 * len(opening) > len(lines)
    for line in opening[:20]:
        entry = _parse_line(line, 0, named_scores=True)
        if entry and (is_most or set(entry.hypothesis.features) - {"feature"}):
            return True
    return False


def has_extra_field(line: str) -> bool:
    entry = _parse_line(line, 0, named_scores=False)
    return entry is not None and "|||" in entry.hypothesis.text and _OUR_FEATURES not in line


def needs_escape(text: str) -> bool:
    return bool(_TO_ESCAPE.search(text))


def format_entry(id: int, text: str, utility: float, score: float) -> str:
    text = _TO_ESCAPE.sub(lambda match: "".join(f"&#x{ord(each):X};" for each in match[0]), text)
    return f"{id} ||| {text}{_OUR_FEATURES}{utility:.6f} ||| {score:.6f}"


def parse_nbest(
    lines: Iterable[str], file: str, named_scores: bool = False, better: str | None = None
) -> Iterator[Record]:
    """One record for each run of lines with the same id.

    With `named_scores`, the list's named scores become features. `better` says whether `higher` or
    `lower` scores are better; by default that is inferred.
    """
    entries = _entries(lines, file, named_scores)
    head = list(islice(entries, 1))
    if better is None and head and not head[0].has_features:
        head += islice(entries, _HEAD)
        better = _direction(head, file)
    for identifier, group in groupby(chain(head, entries), key=attrgetter("id")):
        hypotheses: list[Hypothesis] = []
        for _, number, hypothesis, _ in group:
            if not hypotheses:
                first = number
            if better == "lower" and hypothesis.score is not None:
                hypothesis = replace(hypothesis, score=-hypothesis.score)
            elif better == "unknown":
                hypothesis = replace(hypothesis, score=None)
            hypotheses.append(hypothesis)
            check_count(len(hypotheses), f"{file}, line {number}")
        yield Record(Pool(identifier, tuple(hypotheses)), file, first, signature="input:nbest")


def _direction(entries: Sequence[_Entry], file: str) -> str:
    """Infer whether `higher` or `lower` scores are better, since each list starts with its best."""
    scores = [entry.hypothesis.score or 0 for entry in entries]
    if max(scores) <= 0:
        return "higher"
    rises = {
        after > before
        for (before, one), (after, other) in pairwise(zip(scores, entries, strict=True))
        if one.id == other.id and after != before
    }
    if rises == {False}:
        return "higher"
    if rises == {True}:
        logger.info("%s: the scores rise within each list, so they are read as costs", file)
        return "lower"
    logger.warning(
        "%s: the scores are left out, since they may be costs or not; to use them, add "
        "--better-scores lower (as for Nematus) or --better-scores higher",
        file,
    )
    return "unknown"


def _entries(lines: Iterable[str], file: str, named_scores: bool) -> Iterator[_Entry]:
    first = None
    for number, line in enumerate(lines, 1):
        if not line.strip() or _MARIAN_LOG.match(line):
            continue
        where = f"{file}, line {number}"
        if "\r" in line and _BARE_CARRIAGE_RETURN.search(line):
            raise WumbrError(
                f"{where}: lines end in a bare carriage return; save the file with \\n"
            )
        entry = _parse_line(line, number, named_scores)
        first = first or entry
        if entry is None or first is None or entry.has_features != first.has_features:
            features = " ||| features" if first is None or first.has_features else ""
            raise WumbrError(
                f"{where}: expected `id ||| text{features} ||| score`; the list is cut short, or "
                "needs another --format"
            )
        check_length(len(entry.hypothesis.text), where)
        yield entry


def _parse_line(line: str, number: int, named_scores: bool) -> _Entry | None:
    if _OUR_FEATURES in line and (ours := _OUR_ENTRY.fullmatch(line)):
        text = _ESCAPED.sub(lambda match: chr(int(match[1], 16)), ours[2])
        features = _named_scores(ours[3]) if named_scores else {}
        hypothesis = Hypothesis(text, 0, None, _number(ours[4]), features)
        return _Entry(int(ours[1]), number, hypothesis, True)
    fields = line.split("|||", maxsplit=100)
    if len(fields) < 3 or not _ID.fullmatch(fields[0]):
        return None
    # The score is the first number after the features; Moses may put alignments behind it.
    at = next((i for i in range(3, len(fields)) if _number(fields[i]) is not None), None)
    if at is None:
        # Nematus gives one score for each model of an ensemble.
        scores = [_number(word) for word in fields[2].split()]
        if len(fields) > 3 or not scores or None in scores:
            return None
        hypothesis = Hypothesis(fields[1].strip(" "), score=sum(filter(None, scores), 0.0))
        return _Entry(int(fields[0]), number, hypothesis, False)
    # Marian does not escape |||, so any field that is not one of its extras is part of the text.
    end = at - 1
    while end > 2 and (not fields[end - 1].strip() or _MARIAN_EXTRA.match(fields[end - 1])):
        end -= 1
    text = "|||".join(fields[1:end]).strip(" ")
    if text.endswith("|") and SEGMENT_MARK.search(text):
        text = " ".join(filter(None, SEGMENT_MARK.sub("", text).split(" ")))
    marian = _MARIAN_LOGPROB.fullmatch(fields[at - 1])
    logprob = _number(marian[1]) if marian else None
    features = _named_scores(fields[at - 1]) if named_scores else {}
    hypothesis = Hypothesis(text, 0, logprob, _number(fields[at]), features)
    return _Entry(int(fields[0]), number, hypothesis, True)


def _named_scores(field: str) -> dict[str, float]:
    """`LM0= -3 TM0= -1 -2` gives LM0, TM0_0 and TM0_1. So do `LM0: -3` and `LM0=-3`."""
    groups: dict[str, list[float]] = {}
    name = "feature"  # of numbers that no name precedes
    for word in field.replace("=", "= ").split():
        if (value := _number(word)) is None:
            name = word.rstrip("=:")
        else:
            groups.setdefault(name, []).append(value)
    return {
        name if len(values) == 1 else f"{name}_{place}": value
        for name, values in groups.items()
        for place, value in enumerate(values)
    }


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return None if math.isnan(value) else value
