"""Hypotheses with duplicates, as one distribution for each member over the distinct strings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.utilities.protocol import Matrix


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

    def ranking(self, scores: Matrix) -> tuple[int, ...]:
        """The first copies by falling `scores` [texts]. Ties go to the earlier one."""
        # Equal sums can differ in their last bits, which must not break a tie.
        rounded = np.rint(scores / (np.abs(scores).max() or 1.0) * 1e12)
        first_copies = self.first_copies()
        return tuple(first_copies[text] for text in np.argsort(-rounded, kind="stable").tolist())
