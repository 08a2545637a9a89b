"""A dev set's distinct candidates as flat arrays, in which a sentence is a run of rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.core.table import decimals_for
from fairseq_wumbr.mbr.expected_utility import ROUNDING
from fairseq_wumbr.utilities.protocol import Matrix

Indices = NDArray[np.intp]

# A value is an outlier if it lies this many times as far out as nearly all other values do.
OUTLIER = 5
FOLDS = 5


@dataclass(frozen=True)
class Candidates:
    sizes: Indices  # [sentences], the number of rows of each
    features: Mapping[str, Matrix]  # [rows] for each
    #: [rows, K] for each metric. For given scores, a row is (score, 1), or (0, 0) if it has none.
    statistics: Mapping[str, Matrix]
    #: [sentences]: each one's document, numbered in order of appearance, if the input names them.
    documents: Indices | None = None
    texts: Sequence[str] = ()  # [rows]

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    def spread(self, by_sentence: Matrix) -> Matrix:
        """Each sentence's value, repeated for its rows."""
        return np.repeat(by_sentence, self.sizes, axis=0)

    def sums(self, by_row: Matrix) -> Matrix:
        return np.add.reduceat(by_row, self.starts, axis=0)

    def centred(self, by_row: Matrix) -> Matrix:
        """Less each sentence's mean. Taking off its first value beforehand makes ties exactly 0."""
        shifted = by_row - self.spread(by_row[self.starts])
        return shifted - self.spread(self.sums(shifted) / self.sizes)

    def tamed(self, by_row: Matrix) -> Matrix:
        """Centred, with outliers clipped, since one of them could set the scale of a feature."""
        sentence = np.repeat(np.arange(len(self.sizes)), self.sizes)
        in_order = by_row[np.lexsort((by_row, sentence))]
        distances = by_row - self.spread(in_order[self.starts + self.sizes // 2])  # from the median
        if not distances.any():
            return distances
        limit = OUTLIER * np.quantile(np.abs(distances[distances != 0]), 0.98)
        return self.centred(np.clip(distances, -limit, limit))

    def softmax(self, scores: Matrix) -> Matrix:
        """The softmax over the candidates of each sentence."""
        mass = np.exp(scores - self.spread(np.maximum.reduceat(scores, self.starts)))
        return mass / self.spread(self.sums(mass))

    def scores(self, weights: Mapping[str, float]) -> Matrix:
        return np.sum([weight * self.features[name] for name, weight in weights.items()], axis=0)

    def best_rows(self, scores: Matrix) -> Indices:
        """Each sentence's winner. Ties go to the earlier row, as in `Multiset.ranking`."""
        highest = self.spread(np.maximum.reduceat(scores, self.starts))
        best = np.flatnonzero(highest - scores <= ROUNDING * np.abs(highest))
        return best[np.searchsorted(best, self.starts)]

    def winners(self, weights: Mapping[str, float]) -> Indices:
        return self.best_rows(self.scores(weights))

    @cached_property
    def fold_numbers(self) -> Indices:
        """[sentences]: each one's fold of the cross-validation. A document stays in one fold.

        Without documents, a fold is a run of consecutive sentences, so it splits few of them.
        """
        sentences = len(self.sizes)
        if self.documents is None or not self.documents.any():
            return np.arange(sentences) * FOLDS // sentences
        lengths = np.bincount(self.documents)
        middles = np.cumsum(lengths) - lengths / 2
        return (middles * FOLDS // sentences).astype(np.intp)[self.documents]

    def folds(self) -> Iterator[NDArray[np.bool_]]:
        """For each fold, which sentences are in it."""
        return (self.fold_numbers == number for number in np.unique(self.fold_numbers))

    @cached_property
    def is_scored(self) -> NDArray[np.bool_]:
        """[rows]: False for a candidate whose given score is missing."""
        if GIVEN_SCORES not in self.statistics:
            return np.ones(self.sizes.sum(), bool)
        return self.statistics[GIVEN_SCORES][:, 1] > 0

    @property
    def decimals(self) -> int:
        """How many decimals a mean score needs in a report."""
        if GIVEN_SCORES not in self.statistics:
            return 2
        return decimals_for(self.statistics[GIVEN_SCORES][self.is_scored, 0].tolist())

    def comparable(self) -> "Candidates":
        """The scored candidates of the sentences that have two or more of them."""
        counts = np.add.reduceat(self.is_scored.astype(np.intp), self.starts)
        rows = self.is_scored & np.repeat(counts > 1, self.sizes)
        return self._of_rows(rows, counts[counts > 1])

    def subset(self, chosen: NDArray[np.bool_]) -> "Candidates":
        """The sentences that `chosen` [sentences] marks."""
        return self._of_rows(np.repeat(chosen, self.sizes), self.sizes[chosen])

    def _of_rows(self, rows: NDArray[np.bool_], sizes: Indices) -> "Candidates":
        return Candidates(
            sizes,
            {name: values[rows] for name, values in self.features.items()},
            {name: values[rows] for name, values in self.statistics.items()},
        )

    def varying(self, names: Sequence[str]) -> list[str]:
        """The features that differ between candidates, and are no multiple of an earlier one."""
        kept: dict[str, Matrix] = {}
        for name in names:
            values = self.tamed(self.features[name])
            if not values.any():
                continue
            values /= np.abs(values).max()
            # The tolerance lets two computations of one log-probability count as the same.
            distances = (
                np.abs(values - sign * each).max() for each in kept.values() for sign in (1, -1)
            )
            if all(distance > 1e-4 for distance in distances):
                kept[name] = values
        return list(kept)
