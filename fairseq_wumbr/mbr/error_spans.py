"""The stretches of an output that a reviewer should check, and the places that lack something."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from fairseq_wumbr.core.decision import Span, Word
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.scripts import is_unspaced_character, word_spans
from fairseq_wumbr.mbr.expected_utility import Estimate
from fairseq_wumbr.mbr.word_confidence import AlignedOutput, Alignment, align, word_confidence

# A word joins a span from this risk on. benchmarks/quality/human.py measures both numbers.
DEFAULT_THRESHOLD = 0.4
# An omission is marked where most references have this many words that the output lacks.
MISSING_WORDS = 3


def words_and_spans(
    output: str, estimate: Estimate, threshold: float | None, rule: Rule | None
) -> tuple[tuple[Word, ...], tuple[Span, ...]]:
    """Without a `threshold`, the spans use the one that the `rule` fitted, or else the default."""
    aligned = align(output, estimate)
    words = word_confidence(aligned)
    threshold = threshold or (rule.span_threshold if rule else None) or DEFAULT_THRESHOLD
    return words, error_spans(aligned, words, threshold)


def error_spans(
    aligned: AlignedOutput, words: Sequence[Word], threshold: float
) -> tuple[Span, ...]:
    """The runs of `words` whose risk reaches `threshold`, and the omissions, in order."""
    offsets, spans = word_spans(aligned.text), []
    risks = bridged(words)
    for is_risky, run in groupby(range(len(words)), key=lambda place: risks[place] >= threshold):
        if is_risky:
            places = list(run)
            risk = max(risks[place] for place in places)
            spans.append(Span(offsets[places[0]][0], offsets[places[-1]][1], risk))
    starts = [start for start, _ in offsets] + [len(aligned.text)]
    for place, share, missing in _omissions(aligned):
        spans.append(Span(starts[place], starts[place], round(share, 6), missing))
    return tuple(sorted(spans, key=lambda span: (span.start, span.end)))


def bridged(words: Sequence[Word]) -> list[float]:
    """The words' risks, raised so that one safe word does not cut a span in two."""
    padded = [0.0, *(word.risk or 0.0 for word in words), 0.0]
    neighbours = zip(padded, padded[1:], padded[2:], strict=False)
    return [max(own, min(before, after)) for before, own, after in neighbours]


def _omissions(aligned: AlignedOutput) -> Iterator[tuple[int, float, str]]:
    """The word before which something is missing, the share of references that say so, and what."""
    found: dict[int, list[tuple[Alignment, list[int]]]] = defaultdict(list)
    in_output = set(aligned.words)
    for alignment in aligned.references:
        for place, missing in _missing_words(alignment, in_output).items():
            if 0 <= place <= len(aligned.words):
                found[place].append((alignment, missing))
    shares = {place: sum(each.share for each, _ in own) for place, own in found.items()}
    places = sorted(place for place, share in shares.items() if round(share, 6) > 0.5)

    # Consecutive places are one omission, which is marked where most words are missing.
    for _, run in groupby(enumerate(places), key=lambda pair: pair[1] - pair[0]):
        neighbours = [place for _, place in run]
        place = max(neighbours, key=lambda each: (shares[each], _insertions(found[each], each)))
        # As an example, show the reference that lacks a middling number of words.
        ordered = sorted(found[place], key=lambda pair: len(pair[1]))
        alignment, missing = ordered[len(ordered) // 2]
        offsets = word_spans(alignment.text)
        yield place, shares[place], alignment.text[offsets[missing[0]][0] : offsets[missing[-1]][1]]


def _missing_words(alignment: Alignment, in_output: set[str]) -> dict[int, list[int]]:
    """The places of the output near which this reference has `MISSING_WORDS` new words or more.

    Each comes with those words' places in the reference. Alignments differ a little from one
    reference to the next, so a missing word counts for the neighbouring places too.
    """
    near = defaultdict(list)
    for tag, place, own_place in alignment.edits:
        if tag == "insert":
            word = alignment.words[own_place]
            if word not in in_output and word[0].isalnum():
                for each in (place - 1, place, place + 1):
                    near[each].append(own_place)
    return {
        place: missing
        for place, missing in near.items()
        if len(missing) >= MISSING_WORDS
        and sum(_size(alignment.words[each]) for each in missing) >= MISSING_WORDS
    }


def _size(word: str) -> float:
    """In a script without spaces, each "word" is one character, and two make about a word."""
    return 0.5 if is_unspaced_character(word) else 1.0


def _insertions(found: Sequence[tuple[Alignment, list[int]]], place: int) -> int:
    """How many words these references have at exactly this place of the output."""
    edits = (edit for alignment, _ in found for edit in alignment.edits)
    return sum(tag == "insert" and at == place for tag, at, _ in edits)
