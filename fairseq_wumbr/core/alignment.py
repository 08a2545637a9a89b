"""Statistical checks that two plain texts are aligned line by line.

They are for files that have no ids to match. A check stops the command only on evidence that the
lines fit somewhere else, so a weak system, whose lines fit nowhere, passes. The benchmark
false_alarms.py counts how often they stop good files.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import regex
from numpy.typing import ArrayLike
from rapidfuzz.distance.Indel import normalized_similarity as similarity

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.scripts import UNSPACED

INSIST = "If the files are right, give --force"

# Two texts in one language are compared in blocks of BLOCK lines, looking for a shift of up to
# MOST_SHIFT lines.
BLOCK, MOST_SHIFT = 20, 10
# Texts in two languages are compared by line length. That is weaker evidence than shared words, so
# it takes longer runs of lines.
RUN = 100
# The lengths of sentences and of their translations correlate. A correlation below UNRELATED means
# that the lines are not aligned, and one above RELATED means that they are.
UNRELATED, RELATED = 0.3, 0.7
# How many of the badly fitting lines we search for in the whole of the other file.
PROBES = 40
# The fewest n-best lists from which we infer their length. With fewer, the pattern may be chance.
FEWEST_LISTS = 8

# Text without Asian letters is split with `re`, which is much quicker than `regex`.
_ASIAN_LETTER = re.compile("[\u0900-\u1cff\u2e80-\U0010ffff]")
_PLAIN_WORD = re.compile(r"\w{4,}|\d+")
_WORD = regex.compile(rf"[^\W{UNSPACED}]{{4,}}|\p{{Hangul}}{{2,}}|\d+")
_UNSPACED_PAIR = regex.compile(f"[{UNSPACED}]{{2}}")
_ANY_WORD = regex.compile(rf"[^\W\d{UNSPACED}]+|[{UNSPACED}]")
# What Moses's tokenizer and its like leave: escapes, and a space before a comma or a final period.
_TOKENISED = re.compile(r"&apos;|@-@|[^\s.] (?:,(?: |$)|\.$)")
_RAW = re.compile(r"\w(?:, |\.$)")


@dataclass(frozen=True)
class Lines:
    """One text for each sentence, starting at sentence number `first`. `name` is for messages."""

    name: str
    texts: Sequence[str]
    first: int = 1


def check_references(
    systems: Sequence[Lines], references: Lines, sources: Sequence[str] | None, ignores_case: bool
) -> None:
    """Refuse references against which the scores of the `systems` would mean nothing."""
    # The references are in the right language if any system matches them, since a single system may
    # just copy the source.
    if all(_in_other_language(outputs, references, sources) for outputs in systems):
        raise _other_language(systems[0], references)
    for outputs in systems:
        check_in_step(outputs, references)
        check_same_form(outputs, references, ignores_case)


def check_same_language(outputs: Lines, references: Lines) -> None:
    """Refuse references that are in another language than the outputs."""
    if _in_other_language(outputs, references, None):
        raise _other_language(outputs, references)


def check_in_step(one: Lines, other: Lines) -> None:
    """Refuse two translations of one text whose lines are shifted or in different orders."""
    misfits: list[int] = []
    for block in covering_runs(len(one.texts), BLOCK):
        if _fits(one, other, block):
            continue
        misfits += block
        if shift := _shift_by_words(one, other, block):
            raise _out_of_step(one, other, block, shift)
    if moved := _found_elsewhere(one, other, misfits[:: max(1, len(misfits) // PROBES)]):
        raise WumbrError(
            f"{one.name} and {other.name} are in different orders: sentence "
            f"{one.first + moved[0]:,} of the first fits sentence {other.first + moved[1]:,} of "
            f"the second; sort both by source (fairseq-generate prints by length). {INSIST}"
        )


def check_lengths_in_step(sources: Lines, translations: Lines) -> None:
    """Refuse sources and translations whose line lengths show that they are shifted."""
    lengths = [[len(text) for text in each.texts] for each in (sources, translations)]
    count = len(lengths[0])
    if count < RUN // 2:
        return
    for run in covering_runs(count, RUN):
        if shift := shift_by_lengths(*(side[run.start : run.stop] for side in lengths)):
            raise _out_of_step(sources, translations, run, shift)


def check_same_form(outputs: Lines, references: Lines, ignores_case: bool) -> None:
    """Refuse tokenised or lower-cased text beside raw text."""
    for one, other in ((outputs, references), (references, outputs)):
        if (
            _share(_TOKENISED, _RAW, one.texts) > 0.9
            and _share(_RAW, _TOKENISED, other.texts) > 0.9
        ):
            raise WumbrError(
                f"{one.name} is tokenised and {other.name} is not, so their words would not match; "
                "detokenise it, as `--tokenizer moses` does in fairseq-generate, or `sacremoses "
                f"detokenize` does for a text file. {INSIST}"
            )
        if not ignores_case and _is_lower_case(one.texts) and _has_capitals(other.texts):
            raise WumbrError(
                f"{one.name} is in lower case and {other.name} is not; give --lowercase to ignore "
                f"case, or restore it. {INSIST}"
            )


def find_lists(texts: Sequence[str]) -> tuple[int, int] | None:
    """Detect n-best lists in plain text, where runs of consecutive lines translate one source.

    Returns the length of the lists and the index of a line at which one starts, or None if the text
    shows no clear pattern.
    """
    words = list(map(_words, texts))
    # How much each line shares with the next, which is little at the end of a list.
    links = np.array(list(map(_overlap, words, words[1:])))
    if len(links) < 2 * FEWEST_LISTS or links.mean() < 0.12:
        return None
    for size in range(2, len(links) // FEWEST_LISTS + 1):
        table = links[: len(links) // size * size].reshape(-1, size)  # [lists, places]
        means = table.mean(axis=0)
        last = int(means.argmin())
        if means[last] < 0.35 * np.delete(means, last).min():
            inner = np.delete(table, last, axis=1)
            # Many sizes and places are tried, so the gap must be far beyond chance.
            if inner.mean() - means[last] > 5 * inner.std() / len(table) ** 0.5:
                return size, (last + 1) % size
    return None


def covering_runs(count: int, size: int) -> list[range]:
    """Cover `count` lines with ranges of `size`. The last overlaps, so that it is not shorter."""
    starts = [*range(0, count - size, size), max(0, count - size)]
    return [range(start, min(start + size, count)) for start in starts]


def shift_by_lengths(first: ArrayLike, second: ArrayLike) -> int:
    """By how many lines `second` lags `first`, judging by their lengths. 0 if no shift shows."""
    one, other = np.asarray(first), np.asarray(second)
    if not length_correlation(one, other) < UNRELATED:
        return 0
    for distance in range(1, MOST_SHIFT + 1):
        if length_correlation(one[:-distance], other[distance:]) > RELATED:
            return distance
        if length_correlation(one[distance:], other[:-distance]) > RELATED:
            return -distance
    return 0


def length_correlation(first: ArrayLike, second: ArrayLike) -> float:
    """The correlation of log line lengths, or NaN if one side's lines are all equally long."""
    one, other = (np.log1p(np.asarray(side, float)) for side in (first, second))
    if np.ptp(one) == 0 or np.ptp(other) == 0:
        return np.nan
    return float(np.corrcoef(one, other)[0, 1])


def _words(text: str) -> set[str]:
    """A line's words of four letters or more, or its character pairs if it has no spaces.

    Short words are left out because unrelated sentences share them too.
    """
    text = text.lower()
    if not _ASIAN_LETTER.search(text):
        return set(_PLAIN_WORD.findall(text))
    return {*_WORD.findall(text), *_UNSPACED_PAIR.findall(text, overlapped=True)}


def _overlap(one: set[str], other: set[str]) -> float:
    """Dice's coefficient."""
    return 2 * len(one & other) / (len(one) + len(other) or 1)


def _fits(one: Lines, other: Lines, block: range) -> bool:
    """Whether most lines share more with their own partners than with the lines before those."""
    ours, theirs = ([_words(side.texts[i]) for i in block] for side in (one, other))
    wins = sum(
        _overlap(own, theirs[i]) > _overlap(own, theirs[i - 1]) for i, own in enumerate(ours)
    )
    return wins > 0.6 * len(block)


def _shift_by_words(one: Lines, other: Lines, block: range) -> int:
    """The shift at which at least half of the block's lines find their best match, or 0."""
    near = range(max(0, block.start - MOST_SHIFT), min(len(other.texts), block.stop + MOST_SHIFT))
    theirs = {j: _words(other.texts[j]) for j in near}
    votes: Counter[int] = Counter()
    for i in block:
        ours = _words(one.texts[i])
        overlaps = {j: _overlap(ours, theirs[j]) for j in near if abs(j - i) <= MOST_SHIFT}
        best = max(overlaps, key=overlaps.__getitem__)
        if overlaps[best] > overlaps[i]:
            votes[best - i] += 1
    for shift, count in votes.most_common(1):
        if count >= max(6, len(block) / 2):
            return shift
    return 0


def _found_elsewhere(one: Lines, other: Lines, probes: Sequence[int]) -> tuple[int, int] | None:
    """Look for the lines numbered `probes` anywhere in the other text.

    If a quarter of them have one clear match elsewhere, return the places of one such pair.
    """
    if len(probes) < BLOCK:
        return None
    ours = {i: _words(one.texts[i]) for i in probes}
    best_two = {i: [(0.0, i), (0.0, i)] for i in probes}
    for j, text in enumerate(other.texts):
        theirs = _words(text)
        for i, words in ours.items():
            if (overlap := _overlap(words, theirs)) > best_two[i][1][0]:
                best_two[i] = sorted([best_two[i][0], (overlap, j)], reverse=True)
    found = {}
    for i, ((overlap, j), (second, _)) in best_two.items():
        own = _overlap(ours[i], _words(other.texts[i]))
        if len(ours[i]) >= 3 and overlap >= max(0.4, 1.3 * second, 3 * own):
            found[j] = i, j
    return min(found.values()) if 4 * len(found) >= len(probes) else None


def _out_of_step(one: Lines, other: Lines, where: range, shift: int) -> WumbrError:
    return WumbrError(
        f"{one.name} and {other.name} are out of step: among sentences {one.first + where.start:,} "
        f"to {one.first + where.stop - 1:,}, the second is {abs(shift)} line(s) "
        f"{'behind' if shift > 0 else 'ahead'}; look there and before for a line that was split, "
        f"added or lost. {INSIST}"
    )


def _other_language(outputs: Lines, references: Lines) -> WumbrError:
    return WumbrError(
        f"{references.name} is in another language than {outputs.name}, as its sources would be; "
        f"give the file in the target language. {INSIST}"
    )


def _in_other_language(outputs: Lines, references: Lines, sources: Sequence[str] | None) -> bool:
    sample = range(0, len(outputs.texts), len(outputs.texts) // 1000 + 1)
    ours, theirs = ([side.texts[i] for i in sample] for side in (outputs, references))
    if sources is not None:
        copies = [similarity(sources[i].lower(), references.texts[i].lower()) for i in sample]
        # In a task such as correcting grammar, the outputs have the sources' words too.
        if fmean(copies) > 0.8 and _known_share(ours, theirs) < 0.7:
            return True
    # Otherwise the sign of another language is that lengths correlate but common words differ.
    if len(ours) < BLOCK or not length_correlation([*map(len, ours)], [*map(len, theirs)]) > 0.6:
        return False
    return max(_shared_usage(ours, theirs), _shared_usage(theirs, ours)) < 0.25


def _known_share(texts: Sequence[str], others: Sequence[str]) -> float:
    """The share of the words of `texts` that `others` have too."""
    known = set(_ANY_WORD.findall(" ".join(others).lower()))
    return fmean([word in known for word in _ANY_WORD.findall(" ".join(texts).lower())] or [1])


def _shared_usage(texts: Sequence[str], others: Sequence[str]) -> float:
    """The share of the 30 commonest words of `texts` that `others` use a third as often or more."""
    ours, theirs = (Counter(_ANY_WORD.findall(" ".join(side).lower())) for side in (texts, others))
    scale = theirs.total() / (ours.total() or 1)
    shared = [3 * theirs[word] >= scale * count for word, count in ours.most_common(30)]
    return fmean(shared) if len(shared) == 30 else 1  # too few words to judge by


def _share(form: re.Pattern[str], rival: re.Pattern[str], texts: Sequence[str]) -> float:
    """The share of lines that match `form`, among those that match just one of the two patterns.

    It is 0 unless at least a third of all lines, and at least 3, match `form`.
    """
    sample = texts[:: max(1, len(texts) // 1000)]
    count = sum(bool(form.search(text)) and not rival.search(text) for text in sample)
    rivals = sum(bool(rival.search(text)) and not form.search(text) for text in sample)
    return count / (count + rivals) if count >= max(3, len(sample) / 3) else 0


def _is_lower_case(texts: Sequence[str]) -> bool:
    lower, mixed = _count_cases(texts)
    return lower >= max(5, len(texts) / 2) and 50 * mixed < lower


def _has_capitals(texts: Sequence[str]) -> bool:
    return 2 * _count_cases(texts)[1] > len(texts)


def _count_cases(texts: Sequence[str]) -> tuple[int, int]:
    """Count the lines that are all lower case, and those that have a capital."""
    return sum(map(str.islower, texts)), sum(text != text.lower() for text in texts)
