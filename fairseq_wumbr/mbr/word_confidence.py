"""How far the references support each word of the output, and how likely each is to be wrong."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from rapidfuzz.distance import Levenshtein

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.core.scripts import is_long_word, split_words
from fairseq_wumbr.mbr.expected_utility import Estimate

# A word's risk adds up three signs of an error: the share of the references that lack the word,
# how far they rewrite the words around it, and the word's length. These numbers were chosen on
# raters' error spans, on the dev documents of benchmarks/quality/human.py.
CONTEXT_WEIGHT = 3.0
# Good translations often differ in half of their words, so only a share near 1 may count for much.
CONTEXT_POWER = 4
# A neighbour this many words away counts 1/e as much as the word itself.
CONTEXT_WORDS = 12
LENGTH_WEIGHT = 0.1

#: "insert", "delete" or "replace", with the place in the output and that in the reference.
Edit = tuple[str, int, int]


@dataclass(frozen=True, slots=True)
class Alignment:
    """One reference, with the edits that turn the output's words into its words."""

    text: str
    words: list[str]
    #: The reference's weight, as in the expected utility.
    share: float
    edits: list[Edit]


@dataclass(frozen=True, slots=True)
class AlignedOutput:
    text: str
    words: list[str]
    references: list[Alignment]


def align(output: str, estimate: Estimate) -> AlignedOutput:
    words, alignments = split_words(output), []
    shares = estimate.reference_weights().tolist()
    for reference, share in zip(estimate.references.texts, shares, strict=True):
        if share > 0:
            own = split_words(reference)
            edits = cast(list[Edit], Levenshtein.editops(words, own).as_list())
            alignments.append(Alignment(reference, own, share, edits))
    return AlignedOutput(output, words, alignments)


def word_confidence(output: AlignedOutput) -> tuple[Word, ...]:
    """Each word of the output, with the share of the references that have it, and its risk."""
    # For each word: what the references that lack it have in its place, with their total weight.
    alternatives: list[dict[str, float]] = [defaultdict(float) for _ in output.words]
    # For each word: the share of the references that change it, even if they only move it.
    rewritten = [0.0] * len(output.words)
    for reference in output.references:
        for place, alternative, degree in _disagreements(output.words, reference):
            alternatives[place][alternative] += reference.share * degree
        for tag, place, _ in reference.edits:
            if tag != "insert":
                rewritten[place] += reference.share
    return tuple(map(_word, output.words, alternatives, smoothed(rewritten)))


def _word(text: str, alternatives: dict[str, float], rewritten_nearby: float) -> Word:
    doubt = sum(alternatives.values())
    signs = doubt + CONTEXT_WEIGHT * rewritten_nearby**CONTEXT_POWER
    signs += LENGTH_WEIGHT * math.log(len(text))
    return Word(
        text,
        confidence=max(0.0, round(1.0 - doubt, 6)),
        alternative=max(alternatives, key=alternatives.__getitem__, default=None),
        risk=round(signs / (1 + signs), 6),
    )


def smoothed(values: Sequence[float]) -> list[float]:
    """For each place, the mean of all `values`, weighted by exp(-distance / CONTEXT_WORDS)."""
    totals, weights = _sums_by_distance(values), _sums_by_distance([1.0] * len(values))
    return [total / weight for total, weight in zip(totals, weights, strict=True)]


def _sums_by_distance(values: Sequence[float]) -> list[float]:
    """One pass from each end adds what lies on that side, so a long text takes linear time."""
    decay, sums = math.exp(-1 / CONTEXT_WORDS), list(values)
    for places in (range(len(values)), reversed(range(len(values)))):
        behind = 0.0
        for place in places:
            sums[place] += behind
            behind = decay * (behind + values[place])
    return sums


def _disagreements(words: Sequence[str], reference: Alignment) -> Iterator[tuple[int, str, float]]:
    """For each word that `reference` lacks: its place, what stands there instead, and a degree.

    The degree is 1, or 0.5 for an extra copy of a long word that the reference does have. A word
    that has only moved is no disagreement, nor is an extra copy of a short word such as "a".
    """
    # The reference's words that are not aligned with an equal word. A moved word uses one up.
    spare = Counter(reference.words[own] for tag, _, own in reference.edits if tag != "delete")
    known = set(reference.words)
    for tag, place, own in reference.edits:
        if tag == "insert":
            continue
        word = words[place]
        if spare[word] > 0:
            spare[word] -= 1
        elif word not in known or is_long_word(word):
            alternative = reference.words[own] if tag == "replace" else ""
            # A comma that happens to stand in a word's place is no alternative to it.
            if alternative[:1].isalnum() != word[:1].isalnum():
                alternative = ""
            yield place, alternative, 0.5 if word in known else 1.0
