"""TER as in sacreBLEU, and WER and CER as in jiwer. As utilities they are max(0, 100 − rate)."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from fairseq_wumbr.utilities.lexical import usable_threads
from fairseq_wumbr.utilities.protocol import Comparison, Matrix
from fairseq_wumbr_native import ter

# A comparison's candidates and references, each as the numbers of its words or characters.
Numbered = tuple[list[list[int]], list[list[int]]]

_SEVERAL_SPACES = re.compile(r"\s{2,}")


class EditRate(ABC):
    """100 × the edits that turn a candidate into a reference, over the reference's length."""

    def __init__(self, threads: int | None = None):
        self._threads = usable_threads(threads)

    @abstractmethod
    def _split(self, text: str) -> Sequence[Hashable]: ...

    def _edits(self, batch: Sequence[Numbered]) -> list[Matrix]:
        # Starting threads takes longer than a small pool does.
        return [
            cdist(
                candidates,
                references,
                scorer=Levenshtein.distance,
                dtype=np.float64,
                workers=(self._threads or -1) if len(candidates) * len(references) > 10**5 else 1,
            )
            for candidates, references in batch
        ]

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
        return text.lower().split()

    def _edits(self, batch: Sequence[Numbered]) -> list[Matrix]:
        return ter.edits(batch, self._threads)


class Wer(EditRate):
    def _split(self, text: str) -> list[str]:
        # As in jiwer, a lone tab or no-break space is part of its word.
        text = _SEVERAL_SPACES.sub(" ", text).strip()
        return text.split(" ") if text else []


class Cer(EditRate):
    def _split(self, text: str) -> str:
        return text.strip()


EDIT_RATES: dict[str, type[Ter | Wer | Cer]] = {"ter": Ter, "wer": Wer, "cer": Cer}


def error_rate(name: str, sums: Matrix) -> Matrix:
    """From rows [..., 2] of `statistics`, or their sums. Lower is better, and it may pass 100."""
    edits, length = sums[..., 0], sums[..., 1]
    # Against no words at all, sacreBLEU counts one error and jiwer each insertion.
    against_nothing = np.minimum(edits, 1) if name == "ter" else edits
    return 100 * np.where(length > 0, edits / np.where(length > 0, length, 1), against_nothing)
