"""The statistics of human.py, each with a 95% interval from resampled documents."""

from collections.abc import Callable

import numpy as np

from fairseq_wumbr.evaluation.bootstrap import RESAMPLES, SEED, interval, resample_counts

# A function of how often each row counts.
Statistic = Callable[[np.ndarray], float]

# With fewer documents, as in the TED talks, sentences are resampled instead.
MIN_DOCUMENTS = 20
# Outputs are "of like length" if they are in the same tenth by length.
LENGTH_BINS = 10


class Bootstrap:
    """`documents` has each sentence's document, and `sentences` each row's sentence."""

    def __init__(self, documents: np.ndarray, sentences: np.ndarray | None = None):
        units = documents if documents.max() + 1 >= MIN_DOCUMENTS else np.arange(len(documents))
        size = units.max() + 1
        self._counts = [
            np.ones(size),
            *resample_counts(size, RESAMPLES, np.random.default_rng(SEED)),
        ]
        self._units = units if sentences is None else units[sentences]
        self._known: dict[Statistic, np.ndarray] = {}

    def value(self, statistic: Statistic) -> float:
        return statistic(np.ones(len(self._units)))

    def values(self, statistic: Statistic) -> np.ndarray:
        """On the data as it is, and then on each resample."""
        if statistic not in self._known:
            found = [statistic(counts[self._units]) for counts in self._counts]
            self._known[statistic] = np.array(found)
        return self._known[statistic]

    def cell(self, statistic: Statistic, less: Statistic | None = None, digits: int = 3) -> str:
        if less is None:
            return self.describe(self.values(statistic), digits)
        return self.describe(self.values(statistic) - self.values(less), digits, sign="+")

    @staticmethod
    def describe(values: np.ndarray, digits: int, sign: str = "") -> str:
        style, (low, high) = f"{sign}.{digits}f", interval(values[1:])
        return f"{values[0]:{style}} [{low:{style}}, {high:{style}}]"


def mean_of(values: np.ndarray, among: np.ndarray | bool = True) -> Statistic:
    return lambda weights: (weights * among) @ values / max((weights * among).sum(), 1)


def spearman_of(first: np.ndarray, second: np.ndarray) -> Statistic:
    """Spearman's correlation. A row with a weight of 2 counts as two tied rows."""
    places = [np.unique(values, return_inverse=True)[1] for values in (first, second)]

    def statistic(weights: np.ndarray) -> float:
        one, other = (_centred_ranks(each, weights) for each in places)
        size = np.sqrt((weights @ one**2) * (weights @ other**2))
        return weights @ (one * other) / (size or 1)

    return statistic


def _centred_ranks(places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    counts = np.bincount(places, weights)
    return (np.cumsum(counts) - counts / 2 - weights.sum() / 2)[places]


def like_length_spearman(values: np.ndarray, scores: np.ndarray, lengths: np.ndarray) -> Statistic:
    """The mean of Spearman's correlation within each bin of lengths."""
    bins = np.array_split(np.argsort(lengths, kind="stable"), LENGTH_BINS)
    parts = [(rows, spearman_of(values[rows], scores[rows])) for rows in bins]
    return lambda weights: np.mean([statistic(weights[rows]) for rows, statistic in parts])


def average_precision(values: np.ndarray, is_error: np.ndarray) -> Statistic:
    """As scikit-learn's `average_precision_score`, but sorted only once for all resamples."""
    places = np.unique(-values, return_inverse=True)[1]

    def statistic(weights: np.ndarray) -> float:
        errors, words = np.bincount(places, weights * is_error), np.bincount(places, weights)
        return errors @ (np.cumsum(errors) / np.maximum(np.cumsum(words), 1)) / errors.sum()

    return statistic
