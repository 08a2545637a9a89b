"""Moses and Marian n-best lists: `id ||| text ||| features ||| score`."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_count, check_length
from fairseq_wumbr.formats.record import Record

_ID = re.compile(r"\s*[0-9]{1,18}\s*")
_BARE_CARRIAGE_RETURN = re.compile(r"\r[0-9]+ ?\|\|\|")
_MARIAN_LOG = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\]")
# Marian puts these between the text and the features when asked for them.
_MARIAN_EXTRA = re.compile(r"\s*(WordScores=|\d+-\d+(\s|$)|[\d.e-]+,[\d.e-]+)")
# With one model, Marian's only feature is the log-probability, before length normalisation.
# Anything else is a weighted mixture of features, which is no probability.
_MARIAN_LOGPROB = re.compile(r"\s*F0= (\S+)\s*")


def parse_nbest(lines: Iterable[str], file: str, named_scores: bool = False) -> Iterator[Record]:
    """One record for each run of lines with the same id. `named_scores` become features."""
    entries = (
        (number, *_parse_line(line, f"{file}, line {number}", named_scores))
        for number, line in enumerate(lines, 1)
        if line.strip() and not _MARIAN_LOG.match(line)
    )
    for identifier, group in groupby(entries, key=lambda entry: entry[1]):
        hypotheses: list[Hypothesis] = []
        for number, _, hypothesis in group:
            if not hypotheses:
                first = number
            hypotheses.append(hypothesis)
            check_count(len(hypotheses), f"{file}, line {number}")
        yield Record(Pool(identifier, tuple(hypotheses)), file, first, signature="input:nbest")


def _parse_line(line: str, where: str, named_scores: bool) -> tuple[int, Hypothesis]:
    if _BARE_CARRIAGE_RETURN.search(line):
        raise WumbrError(f"{where}: lines end in a bare carriage return; save the file with \\n")
    fields = line.split("|||", maxsplit=100)
    # The score is the first number after the features; Moses may put alignments behind it.
    at = next((i for i in range(3, len(fields)) if _number(fields[i]) is not None), None)
    if at is None or not _ID.fullmatch(fields[0]):
        raise WumbrError(
            f"{where}: expected `id ||| text ||| features ||| score`; the list is cut short, or "
            "needs another --format"
        )
    # Marian does not escape the separator, so whatever is no extra field belongs to the text.
    end = at - 1
    while end > 2 and (not fields[end - 1].strip() or _MARIAN_EXTRA.match(fields[end - 1])):
        end -= 1
    text = "|||".join(fields[1:end]).strip(" ")
    check_length(len(text), where)
    marian = _MARIAN_LOGPROB.fullmatch(fields[at - 1])
    logprob = _number(marian[1]) if marian else None
    features = _named_scores(fields[at - 1]) if named_scores else {}
    return int(fields[0]), Hypothesis(text, 0, logprob, _number(fields[at]), features)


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
