"""Fits a rule's predicted score: a ridge regression of sentence scores on the outputs' features."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.rule import Predictor
from fairseq_wumbr.tuning.candidates import OUTLIER
from fairseq_wumbr.utilities.protocol import Matrix

# The ridge penalty on standardised features. On a dev set of this many sentences, it would halve
# the weight of a single feature.
RIDGE = 10.0


def fit_predictor(metric: str, features: Mapping[str, Matrix], scores: Matrix) -> Predictor:
    """`features` and `scores` have one value for each sentence."""
    usual = np.all([np.ones(len(scores), bool), *map(_is_usual, features.values())], axis=0)
    if 2 * usual.sum() > len(scores):
        features, scores = {name: values[usual] for name, values in features.items()}, scores[usual]
    names = [name for name, values in features.items() if values.min() < values.max()]
    if not names:
        return Predictor(metric, float(scores.mean()), {})
    columns = np.stack([features[name] for name in names], axis=1)
    centres = columns.mean(axis=0)
    largest = np.abs(columns - centres).max(axis=0)
    scales = largest * ((columns - centres) / largest).std(axis=0)
    standard = (columns - centres) / scales
    gram = standard.T @ standard + RIDGE * np.eye(len(names))
    weights = np.linalg.solve(gram, standard.T @ (scores - scores.mean())) / scales
    intercept = float(scores.mean() - centres @ weights)
    return Predictor(metric, intercept, dict(zip(names, weights.tolist(), strict=True)))


def _is_usual(values: Matrix) -> NDArray[np.bool_]:
    """False for outliers, since one of them would shrink its feature's weight to nothing."""
    low, high = np.quantile(values, [0.02, 0.98])
    reach = OUTLIER * (high - low) if high > low else np.inf
    return (low - reach <= values) & (values <= high + reach)


def held_out_correlation(
    features: Mapping[str, Matrix], scores: Matrix, folds: Iterable[NDArray[np.bool_]]
) -> float:
    """Spearman's correlation between the scores and their predictions from the other folds."""
    predicted = np.zeros(len(scores))
    for held_out in folds:
        others = {name: values[~held_out] for name, values in features.items()}
        predictor = fit_predictor("", others, scores[~held_out])
        for row in np.flatnonzero(held_out):
            predicted[row] = predictor.predict({name: own[row] for name, own in features.items()})
    return spearman(predicted, scores)


def spearman(first: Matrix, second: Matrix) -> float:
    """Spearman's rank correlation, or 0 if either side is constant."""
    one, other = _centred_ranks(first), _centred_ranks(second)
    return float(one @ other / (np.sqrt((one @ one) * (other @ other)) or 1.0))


def _centred_ranks(values: Matrix) -> Matrix:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks - ranks.mean()
