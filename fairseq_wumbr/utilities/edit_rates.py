"""TER as in sacreBLEU, and WER and CER as in jiwer. As utilities they are max(0, 100 − rate)."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import product

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from fairseq_wumbr.core.scripts import OTHER_UNSPACED
from fairseq_wumbr.utilities.lexical import usable_threads
from fairseq_wumbr.utilities.protocol import Comparison, Matrix
from fairseq_wumbr_native import ter

# A comparison's candidates and references, each as the numbers of its words or characters.
Numbered = tuple[list[list[int]], list[list[int]]]

# The words or characters on each side of a tile. One tile takes a third of a second on one core.
TILE_SIDE = 80_000
# The fixed cost of a text, counted as extra words or characters.
TEXT_COST = 8

_OTHER_LETTER = regex.compile(f"[{OTHER_UNSPACED}]")
_SEVERAL_SPACES = re.compile(r"\s{2,}")


class EditRate(ABC):
    """100 × the edits that turn a candidate into a reference, over the reference's length.

    With `asian`, words are split as by sacreBLEU's `--ter-normalized --ter-asian-support`.
    """

    def __init__(self, threads: int | None = None, asian: bool = False):
        self._threads = usable_threads(threads)
        self._asian = asian

    @abstractmethod
    def _split(self, text: str) -> Sequence[Hashable]: ...

    def _edits(self, batch: Sequence[Numbered]) -> list[Matrix]:
        return [self._distances(candidates, references) for candidates, references in batch]

    def _distances(self, candidates: list[list[int]], references: list[list[int]]) -> Matrix:
        """Ctrl-C cannot interrupt rapidfuzz, so it gets a large matrix one tile at a time."""
        edits = np.empty((len(candidates), len(references)))
        # Starting threads takes longer than a small pool does.
        workers = (self._threads or -1) if edits.size > 10**5 else 1
        for rows, columns in product(_tile_sides(candidates), _tile_sides(references)):
            edits[rows, columns] = cdist(
                candidates[rows], references[columns], scorer=Levenshtein.distance, workers=workers
            )
        return edits

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        return [
            np.maximum(0, 100 - 100 * (edits / np.maximum(lengths, 1)))
            for edits, lengths in self._measured(batch)
        ]

    def statistics(self, batch: Sequence[Comparison]) -> list[Matrix]:
        """For each candidate: its fewest edits to any reference, and their mean length."""
        return [
            np.stack([edits.min(axis=1), np.full(len(edits), lengths.mean())], axis=1)
            for edits, lengths in self._measured(batch)
        ]

    def _measured(self, batch: Sequence[Comparison]) -> list[tuple[Matrix, Matrix]]:
        """The edits [candidates, references] and the lengths [references] of each comparison."""
        numbered = [self._numbered(each) for each in batch]
        lengths = [np.array([len(each) for each in side], float) for _, side in numbered]
        return list(zip(self._edits(numbered), lengths, strict=True))

    def _numbered(self, comparison: Comparison) -> Numbered:
        numbers: dict[Hashable, int] = {}
        rows = {
            text: [numbers.setdefault(unit, len(numbers)) for unit in self._split(text)]
            for text in dict.fromkeys(comparison.texts)
        }
        return [rows[c] for c in comparison.candidates], [rows[r] for r in comparison.references]


class Ter(EditRate):
    """Ignores case, and counts the move of a block of words as one edit."""

    def _split(self, text: str) -> list[str]:
        return _asian_words(text.lower()) if self._asian else text.lower().split()

    def _edits(self, batch: Sequence[Numbered]) -> list[Matrix]:
        return ter.edits(batch, self._threads)


class Wer(EditRate):
    def _split(self, text: str) -> list[str]:
        if self._asian:
            return _asian_words(text)
        # As in jiwer, a lone tab or no-break space is part of its word.
        text = _SEVERAL_SPACES.sub(" ", text).strip()
        return text.split(" ") if text else []


class Cer(EditRate):
    def _split(self, text: str) -> str:
        return text.strip()


def _tile_sides(texts: list[list[int]]) -> list[slice]:
    """Cuts `texts` into runs of about `TILE_SIDE` words or characters."""
    sides, start, size = [], 0, 0
    for end, text in enumerate(texts, 1):
        size += len(text) + TEXT_COST
        if size >= TILE_SIDE or end == len(texts):
            sides.append(slice(start, end))
            start, size = end, 0
    return sides


def _asian_words(text: str) -> list[str]:
    """sacreBLEU splits only Chinese and Japanese. We split other unspaced scripts by letter."""
    return _OTHER_LETTER.sub(r" \g<0> ", _tercom()(text)).split()


@cache
def _tercom() -> Callable[[str], str]:
    from sacrebleu.tokenizers.tokenizer_ter import TercomTokenizer

    return TercomTokenizer(normalized=True, asian_support=True, case_sensitive=True)


EDIT_RATES: dict[str, type[Ter | Wer | Cer]] = {"ter": Ter, "wer": Wer, "cer": Cer}


def error_rate(name: str, sums: Matrix) -> Matrix:
    """The rate in percent, from rows [..., 2] of `statistics` or their sums. It may exceed 100."""
    edits, length = sums[..., 0], sums[..., 1]
    # Against an empty reference, sacreBLEU counts one error and jiwer counts each insertion.
    against_nothing = np.minimum(edits, 1) if name == "ter" else edits
    return 100 * np.where(length > 0, edits / np.where(length > 0, length, 1), against_nothing)
