"""How far the references support each word of the output."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Levenshtein

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.core.scripts import is_long_word, split_words
from fairseq_wumbr.mbr.expected_utility import Estimate


def word_confidence(output: str, estimate: Estimate) -> tuple[Word, ...]:
    """References count with the weights that they have in the expected utility."""
    words = split_words(output)
    shares = estimate.reference_weights()
    # For each word: what the references that doubt it have in its place, with their weight.
    rivals: list[dict[str, float]] = [defaultdict(float) for _ in words]
    for reference, share in zip(estimate.references.texts, shares.tolist(), strict=True):
        if share > 0:
            for place, rival, doubt in _doubts(words, split_words(reference)):
                rivals[place][rival] += share * doubt
    return tuple(map(_word, words, rivals))


def _word(text: str, rivals: dict[str, float]) -> Word:
    if not rivals:
        return Word(text, 1.0)
    confidence = max(0.0, round(1 - sum(rivals.values()), 6))
    return Word(text, confidence, max(rivals, key=rivals.__getitem__))


def _doubts(words: Sequence[str], reference: Sequence[str]) -> Iterator[tuple[int, str, float]]:
    """The place of each word that `reference` doubts, what it has there, and how far it doubts.

    A word that has only moved is supported, and so is one more copy of a short word such as "a".
    One more copy of a long word is half supported.
    """
    edits = Levenshtein.editops(words, reference)
    spare = Counter(reference[edit.dest_pos] for edit in edits if edit.tag != "delete")
    known = set(reference)
    for edit in edits:
        if edit.tag == "insert":
            continue
        word = words[edit.src_pos]
        if spare[word] > 0:
            spare[word] -= 1
        elif word not in known or is_long_word(word):
            rival = reference[edit.dest_pos] if edit.tag == "replace" else ""
            # A comma that happens to stand in a word's place is no alternative to it.
            if rival[:1].isalnum() != word[:1].isalnum():
                rival = ""
            yield edit.src_pos, rival, 0.5 if word in known else 1.0
