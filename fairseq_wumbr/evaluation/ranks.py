"""Ranks, and Spearman's rank correlation."""

import numpy as np

from fairseq_wumbr.utilities.protocol import Matrix


def centred_ranks(values: Matrix) -> Matrix:
    """Each value's rank, less the mean rank. Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks - ranks.mean()


def spearman(first: Matrix, second: Matrix) -> float:
    """Spearman's rank correlation, or 0 if either side is constant."""
    one, other = centred_ranks(first), centred_ranks(second)
    return float(one @ other / (np.sqrt((one @ one) * (other @ other)) or 1.0))
