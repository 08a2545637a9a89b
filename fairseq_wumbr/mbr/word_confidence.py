"""How far the references support each word of the output."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from fairseq_wumbr.core.decision import Word
from fairseq_wumbr.core.words import split_words
from fairseq_wumbr.mbr.estimate import Estimate


def word_confidence(output: str, estimate: Estimate) -> tuple[Word, ...]:
    """References count with the weights that they have in the expected utility."""
    words = split_words(output)
    shares = estimate.weights @ estimate.references.shares
    # For each word: what the references that lack it have in its place, with their weight.
    rivals: list[dict[str, float]] = [defaultdict(float) for _ in words]
    for reference, share in zip(estimate.references.texts, shares.tolist(), strict=True):
        if share > 0:
            for place, rival in _unsupported(words, split_words(reference)):
                rivals[place][rival] += share
    return tuple(
        Word(word, max(0.0, round(1 - sum(own.values()), 6)), max(own, key=own.__getitem__))
        if own
        else Word(word, 1.0)
        for word, own in zip(words, rivals, strict=True)
    )


def _unsupported(words: Sequence[str], reference: Sequence[str]) -> list[tuple[int, str]]:
    """The places of the words that `reference` lacks, each with the word that it has there.

    A word that has only moved is supported. Each word of the reference supports one at most, so
    a word that the output repeats too often is doubted where it is out of place.
    """
    edits = Levenshtein.editops(words, reference)
    spare = Counter(reference[edit.dest_pos] for edit in edits if edit.tag != "delete")
    missing = []
    for edit in edits:
        if edit.tag == "insert":
            continue
        place = edit.src_pos
        if spare[words[place]] > 0:
            spare[words[place]] -= 1
        else:
            missing.append((place, reference[edit.dest_pos] if edit.tag == "replace" else ""))
    return missing
