"""Fits a rule's predicted score: a ridge regression of sentence scores on a candidate's features.

A metric such as chrF is regressed as it stands. Scores that the user gives may have any scale and a
long tail, as summed MQM penalties do. For those, the regression is from the features' percentiles
to the scores' percentiles, and an isotonic regression then maps its result to the scores' scale.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.rule import GIVEN_SCORES, Curve, Predictor
from fairseq_wumbr.evaluation.metrics import centred_ranks
from fairseq_wumbr.mbr.feature_catalogue import is_member_feature
from fairseq_wumbr.tuning.candidates import OUTLIER
from fairseq_wumbr.tuning.weights import rounded, to_significant_digits
from fairseq_wumbr.utilities.protocol import Matrix

Features = Mapping[str, Matrix]

# The ridge penalty on standardised features. On a dev set of this many sentences, it would halve
# the weight of a single feature. People's scores are noisier than a metric, so they get more.
RIDGE = 10.0
RIDGE_FOR_GIVEN_SCORES = 25.0
# A curve has a point for every tenth of the dev set.
PIECES = 10


def fit_predictor(metric: str, features: Features, scores: Matrix) -> Predictor:
    """A linear predictor of `metric`. `features` and `scores` have one value for each sentence."""
    usual = np.all([np.ones(len(scores), bool), *map(_is_usual, features.values())], axis=0)
    if 2 * usual.sum() > len(scores):
        features, scores = _rows(features, usual), scores[usual]
    return _ridge_regression(metric, features, scores, RIDGE)


def fit_score_predictor(features: Features, scores: Matrix, rows_per_sentence: float) -> Predictor:
    """A predictor of the user's own `scores`, from one row for each scored hypothesis."""
    percentiles = {
        name: _percentile_curve(values)
        for name, values in features.items()
        if not is_member_feature(name) and values.min() < values.max()
    }
    inputs = {
        **features,
        **{name: _apply(each, features[name]) for name, each in percentiles.items()},
    }
    targets = 0.5 + centred_ranks(scores) / len(scores)
    ridge = RIDGE_FOR_GIVEN_SCORES * rows_per_sentence
    linear = _ridge_regression(GIVEN_SCORES, inputs, targets, ridge)

    totals = np.full(len(scores), linear.intercept)
    for name, weight in linear.weights.items():
        totals += weight * inputs[name]
    # Every input lies between 0 and 1, so no total can lie outside these.
    lowest = linear.intercept + sum(min(weight, 0) for weight in linear.weights.values())
    highest = linear.intercept + sum(max(weight, 0) for weight in linear.weights.values())
    calibration = _calibration_curve(totals, scores, lowest, highest)
    return replace(linear, percentiles=percentiles, calibration=calibration)


def held_out_predictions(
    features: Features,
    scores: Matrix,
    folds: Iterable[NDArray[np.bool_]],
    fit: Callable[[Features, Matrix], Predictor],
) -> Matrix:
    """Each row's score, as predicted from the other folds."""
    predicted = np.zeros(len(scores))
    for held_out in folds:
        predictor = fit(_rows(features, ~held_out), scores[~held_out])
        for row in np.flatnonzero(held_out):
            predicted[row] = predictor.predict({name: own[row] for name, own in features.items()})
    return predicted


def _ridge_regression(metric: str, features: Features, targets: Matrix, ridge: float) -> Predictor:
    names = [name for name, values in features.items() if values.min() < values.max()]
    if not names:
        return Predictor(metric, to_significant_digits(targets.mean()), {})
    columns = np.stack([features[name] for name in names], axis=1)
    centres = columns.mean(axis=0)
    largest = np.abs(columns - centres).max(axis=0)
    scales = largest * ((columns - centres) / largest).std(axis=0)
    standard = (columns - centres) / scales
    gram = standard.T @ standard + ridge * np.eye(len(names))
    weights = np.linalg.solve(gram, standard.T @ (targets - targets.mean())) / scales
    intercept = to_significant_digits(targets.mean() - centres @ weights)
    return Predictor(metric, intercept, rounded(dict(zip(names, weights, strict=True))))


def _percentile_curve(values: Matrix) -> Curve:
    """From a value to the share of `values` below it. Ties count half."""
    ordered = np.sort(values)
    deciles = np.quantile(ordered, np.linspace(0, 1, PIECES + 1), method="nearest")
    below = np.searchsorted(ordered, deciles, "left") + np.searchsorted(ordered, deciles, "right")
    return _curve(zip(deciles, below / (2 * len(values)), strict=True))


def _calibration_curve(totals: Matrix, scores: Matrix, lowest: float, highest: float) -> Curve:
    """From a total to the mean score of the rows with about that total. It never falls.

    It reaches from `lowest` to `highest`, so that the best outputs do not tie, nor the worst.
    """
    # Pool adjacent violators: a group whose mean score does not rise joins the one before it.
    groups: list[NDArray[np.intp]] = []
    for rows in np.array_split(np.argsort(totals, kind="stable"), min(PIECES, len(totals))):
        while groups and any(
            values[rows].mean() <= values[groups[-1]].mean() for values in (totals, scores)
        ):
            rows = np.concatenate([groups.pop(), rows])
        groups.append(rows)
    points = [(totals[rows].mean(), scores[rows].mean()) for rows in groups]
    if len(points) > 1:
        # Go on at the mean slope, but stay within the scores that were seen.
        (left, low), (right, high) = points[0], points[-1]
        slope = (high - low) / (right - left)
        points.insert(0, (lowest, max(scores.min(), low - slope * (left - lowest))))
        points.append((highest, min(scores.max(), high + slope * (highest - right))))
    return _curve(points)


def _curve(points: Iterable[tuple[float, float]]) -> Curve:
    """Rounded, and with one point for each x."""
    distinct = {to_significant_digits(x): to_significant_digits(y) for x, y in points}
    return tuple(sorted(distinct.items()))


def _apply(curve: Curve, values: Matrix) -> Matrix:
    xs, ys = zip(*curve, strict=True)
    return np.interp(values, xs, ys)


def _rows(features: Features, chosen: NDArray[np.bool_]) -> Features:
    return {name: values[chosen] for name, values in features.items()}


def _is_usual(values: Matrix) -> NDArray[np.bool_]:
    """False for outliers, since one of them would shrink its feature's weight to nothing."""
    low, high = np.quantile(values, [0.02, 0.98])
    reach = OUTLIER * (high - low) if high > low else np.inf
    return (low - reach <= values) & (values <= high + reach)
