"""How far the references support each word of the output."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Levenshtein

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.core.scripts import is_long_word, split_words
from fairseq_wumbr.mbr.expected_utility import Estimate


def word_confidence(output: str, estimate: Estimate) -> tuple[Word, ...]:
    """Each word of `output`, with the share of the references that have it.

    References count with the weights that they have in the expected utility.
    """
    words = split_words(output)
    shares = estimate.reference_weights()
    # For each word: what the references that lack it have in its place, with their total weight.
    alternatives: list[dict[str, float]] = [defaultdict(float) for _ in words]
    for reference, share in zip(estimate.references.texts, shares.tolist(), strict=True):
        if share > 0:
            for place, alternative, degree in _disagreements(words, split_words(reference)):
                alternatives[place][alternative] += share * degree
    return tuple(map(_word, words, alternatives))


def _word(text: str, alternatives: dict[str, float]) -> Word:
    if not alternatives:
        return Word(text, 1.0)
    confidence = max(0.0, round(1 - sum(alternatives.values()), 6))
    return Word(text, confidence, max(alternatives, key=alternatives.__getitem__))


def _disagreements(
    words: Sequence[str], reference: Sequence[str]
) -> Iterator[tuple[int, str, float]]:
    """For each word that `reference` lacks: its place, what stands there instead, and a degree.

    The degree is 1, or 0.5 for an extra copy of a long word that the reference does have. A word
    that has only moved is no disagreement, nor is an extra copy of a short word such as "a".
    """
    edits = Levenshtein.editops(words, reference)
    # The reference's words that are not aligned with an equal word. A moved word uses one up.
    spare = Counter(reference[edit.dest_pos] for edit in edits if edit.tag != "delete")
    known = set(reference)
    for edit in edits:
        if edit.tag == "insert":
            continue
        word = words[edit.src_pos]
        if spare[word] > 0:
            spare[word] -= 1
        elif word not in known or is_long_word(word):
            alternative = reference[edit.dest_pos] if edit.tag == "replace" else ""
            # A comma that happens to stand in a word's place is no alternative to it.
            if alternative[:1].isalnum() != word[:1].isalnum():
                alternative = ""
            yield edit.src_pos, alternative, 0.5 if word in known else 1.0
