"""Fits a rule's weights by gradient ascent on the expected corpus score (minimum risk training).

Each sentence takes its candidates in the proportions of a softmax over their scores, which makes
the metric smooth in the weights. An L2 penalty keeps the softmax from sharpening, so that the
weights do not overfit single sentences.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.metric_names import Aim
from fairseq_wumbr.utilities.protocol import Matrix

Weights = dict[str, float]

STEPS = 120
RATE = 0.3
# The L2 penalty on standardised weights, in points of the metric. It is divided by the number of
# sentences, so it matters less on a larger dev set.
PENALTY = 5.0
# Given scores are rescaled to this standard deviation among the candidates of a sentence.
SCORE_SPREAD = 10.0
SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class Goal:
    """What the weights are fitted for."""

    aim: Aim
    #: For each metric, the function from summed statistics to the corpus score.
    formulas: Mapping[str, Callable[[Matrix], Matrix]]
    #: If given, the winners' total length must equal that of the winners under these weights.
    length_of: Weights | None

    def value(self, sums: Mapping[str, Matrix]) -> Matrix:
        return np.sum([w * self.formulas[name](sums[name]) for name, w in self.aim.items()], axis=0)


def fit_weights(dev: Candidates, names: Sequence[str], goal: Goal) -> Weights:
    """A weight for each of the features `names`, which must vary, on that feature's own scale."""
    if GIVEN_SCORES in goal.aim:
        dev = _with_standard_scores(dev)
        if not len(dev.sizes):
            return dict.fromkeys(names, 0.0)
    columns = np.stack([dev.tamed(dev.features[name]) for name in names], axis=1)
    scales = np.array([_root_mean_square(column) for column in columns.T])
    scales[scales == 0] = 1  # a fold may lack the few sentences in which a feature varies
    columns /= scales
    # The column of the length, if its weight is set by the constraint rather than by the gradient.
    held = names.index("length") if goal.length_of is not None and "length" in names else None
    if held is not None:
        assert goal.length_of is not None
        target = columns[dev.winners(goal.length_of), held].sum()

    weights, moment, power = np.zeros((3, len(names)))
    penalty = PENALTY / len(dev.sizes)
    for step in range(1, STEPS + 1):
        shares = dev.softmax(columns @ weights)
        gradient = _slope(dev, columns, shares, _gains(dev, shares, goal))
        if held is not None:
            # Project the gradient onto the directions that keep the total length, and correct
            # any drift of that length by one step of Newton's method.
            lengthening = _slope(dev, columns, shares, columns[:, held])
            steepness = max(lengthening[held], 1e-9)
            gradient -= gradient[held] / steepness * lengthening
            weights[held] += np.clip((target - shares @ columns[:, held]) / steepness, -1, 1)
        gradient -= 2 * penalty * weights
        if held is not None:
            gradient[held] = 0
        # Adam, with a rate that falls to 0.
        moment = 0.8 * moment + 0.2 * gradient
        power = 0.99 * power + 0.01 * gradient**2
        direction = moment / (1 - 0.8**step) / (np.sqrt(power / (1 - 0.99**step)) + 1e-9)
        weights += RATE * (1 - step / STEPS) * direction
    return dict(zip(names, (weights / scales).tolist(), strict=True))


def _with_standard_scores(dev: Candidates) -> Candidates:
    """The candidates that can be compared by their given scores, on a scale like a metric's.

    The penalty is in points of a metric, so it would otherwise depend on the scores' unit.
    """
    dev = dev.comparable()
    if not len(dev.sizes):
        return dev
    differences = dev.centred(dev.statistics[GIVEN_SCORES][:, 0])
    scores = 50 + SCORE_SPREAD * differences / (_root_mean_square(differences) or 1)
    return replace(dev, statistics={GIVEN_SCORES: np.stack([scores, np.ones(len(scores))], axis=1)})


def spreads(dev: Candidates, names: Sequence[str]) -> Matrix:
    """Each feature's standard deviation among the candidates of a sentence."""
    return np.array([_root_mean_square(dev.tamed(dev.features[name])) for name in names])


def keep_length(dev: Candidates, weights: Weights, length_of: Weights) -> Weights:
    """Adjust the weight of `length` until the winners are as long in all as under `length_of`."""
    lengths = dev.features["length"]
    target = lengths[dev.winners(length_of)].sum()
    scores = dev.scores(weights)

    def excess(change: float) -> float:
        return float(lengths[dev.best_rows(scores + change * lengths)].sum() - target)

    if excess(0) == 0:
        return weights
    # The total length rises with the weight, so bisect. At these bounds, one word outweighs all
    # the other features.
    high = 2 * float(np.abs(dev.tamed(scores)).max()) + 1e-9
    low = -high
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if excess(middle) < 0 else (low, middle)
    change = min((0.0, low, high), key=lambda each: abs(excess(each)))
    return {**weights, "length": weights.get("length", 0.0) + change}


def rounded(weights: Mapping[str, float]) -> Weights:
    """Rounded, so that they are readable and the same on every processor."""
    return {name: to_significant_digits(weight) for name, weight in weights.items()}


def to_significant_digits(value: float) -> float:
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")


def _root_mean_square(values: Matrix) -> float:
    largest = np.abs(values).max()  # divided by this first, since the squares might overflow
    return float(largest * np.sqrt(np.mean((values / largest) ** 2))) if largest else 0.0


def _gains(dev: Candidates, shares: Matrix, goal: Goal) -> Matrix:
    """The derivative of the aim by each row's share, from finite differences of the formulas."""
    gains = np.zeros(len(shares))
    for name, weight in goal.aim.items():
        statistics, formula = dev.statistics[name], goal.formulas[name]
        sums = shares @ statistics
        nudges = 1e-6 * np.abs(sums) + 1e-12
        slopes = (formula(sums + np.diag(nudges)) - formula(sums)) / nudges
        gains += weight * (statistics @ np.where(sums == 0, 0, slopes))
    return gains


def _slope(dev: Candidates, columns: Matrix, shares: Matrix, values: Matrix) -> Matrix:
    """The gradient of Σ shares × values by the weights, where `shares` is their softmax."""
    return (shares * (values - dev.spread(dev.sums(shares * values)))) @ columns
