"""A weighted sum of utilities."""

from collections.abc import Sequence

import numpy as np

from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Utility


class Mix:
    """Σ weight × utility, with the weights as given: they need not add up to 1."""

    def __init__(self, parts: Sequence[tuple[float, Utility]]):
        self._parts = parts

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        sums = [np.zeros((len(each.candidates), len(each.references))) for each in batch]
        for weight, utility in self._parts:
            for total, matrix in zip(sums, utility.matrices(batch), strict=True):
                matrix *= weight
                total += matrix
        return sums
