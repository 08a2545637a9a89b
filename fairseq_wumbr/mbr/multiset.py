"""Hypotheses with duplicates, as one distribution for each member over the distinct strings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.utilities.protocol import Matrix

# Equal sums can differ in their last bits, which must not break a tie.
ROUNDING = 1e-12


@dataclass(frozen=True, slots=True)
class Multiset:
    texts: list[str]  # distinct, in order of first appearance
    index: list[int]  # for each hypothesis, its place in `texts`
    members: list[int]  # member numbers, rising
    counts: Matrix  # [members, texts]
    shares: Matrix  # [members, texts]; each row adds up to 1

    @classmethod
    def of(cls, hypotheses: Sequence[Hypothesis], logprobs: Matrix | None = None) -> "Multiset":
        """Strings are weighed by how often they occur, or by `logprobs` [hypotheses] if given."""
        places: dict[str, int] = {}
        index = [places.setdefault(each.text, len(places)) for each in hypotheses]
        numbers = [each.member for each in hypotheses]
        members = sorted(set(numbers))
        shape = len(members), len(places)
        cells = np.searchsorted(members, numbers) * len(places) + index
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
        mass = counts
        if logprobs is not None:
            # A string counts once. Of its segmentations, the likeliest stands for it.
            logs = np.full(shape, -np.inf)
            np.maximum.at(logs.reshape(-1), cells, logprobs)
            mass = np.exp(logs - logs.max(axis=1, keepdims=True))
        shares = mass / mass.sum(axis=1, keepdims=True)
        return cls(list(places), index, members, counts, shares)

    def first_copies(self) -> list[int]:
        """For each distinct string, the position of the first hypothesis that has it."""
        first_copy: dict[int, int] = {}
        for position, text in enumerate(self.index):
            first_copy.setdefault(text, position)
        return list(first_copy.values())

    def ranking(self, scores: Matrix, rounding: float = ROUNDING) -> tuple[int, ...]:
        """The first copies by falling `scores` [texts]. Ties go to the earlier one.

        Neighbours tie if they differ by no more than `rounding` times their size. Their own size
        counts, so that one huge score cannot make all the others tie.
        """
        order = np.argsort(-scores, kind="stable").tolist()
        values, first_copies = scores.tolist(), self.first_copies()
        # A sum near 0 has the rounding errors of its larger terms.
        least_size = min(1.0, max(abs(values[order[0]]), abs(values[order[-1]])))
        place, above, placed = 0, values[order[0]], []
        for text in order:
            if above - values[text] > rounding * max(abs(above), least_size):
                place += 1
            above = values[text]
            placed.append((place, first_copies[text]))
        return tuple(copy for _, copy in sorted(placed))
