"""Approximates the expected utilities of one large pool, without scoring every pair.

    prune:N      All candidates are scored against N sampled references. The best of them go on to
                 a larger sample, and so on, until the finalists are scored against all references.
    shortlist:K  The K best candidates by expected chrF are scored against K sampled references.
    aggregate:K  All candidates are scored against one merged reference of K tokens.

A candidate that drops out early still gets a value, but only a rough one.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.mbr.expected_utility import Estimate, expectations_by_member, expected_utilities
from fairseq_wumbr.mbr.option_values import Approximation
from fairseq_wumbr.utilities.protocol import Aggregating, Matrix, Utility

Indices = NDArray[np.intp]

SEED = 0
# Each round of pruning keeps one candidate in `THINNING`, and draws `GROWTH` times the references.
THINNING = 5
GROWTH = 4
FINALISTS = 8
# References with less weight are left out of a merger, since float32 might round it to 0.
NEGLIGIBLE = 1e-30


@dataclass(frozen=True, slots=True)
class Approximated:
    utilities: Matrix  # [candidates]
    pair_count: int  # how many pairs were scored


def approximate(
    how: Approximation, utility: Utility, estimate: Estimate, chrf: Utility
) -> Approximated:
    """The pooled estimator's expected utilities, approximately. `chrf` ranks for a shortlist."""
    if how.name == "aggregate":
        return _aggregate(cast(Aggregating, utility), estimate, how.size)
    pairs = _Pairs(utility, estimate)
    if how.name == "prune":
        utilities = _prune(pairs, how.size)
    else:
        (by_member,) = expectations_by_member(chrf, [estimate])
        utilities = _shortlist(pairs, how.size, expected_utilities(estimate, by_member))
    return Approximated(utilities, pairs.count)


def _aggregate(utility: Aggregating, estimate: Estimate, size: int) -> Approximated:
    """The utility merges all references into one, so each candidate costs one comparison."""
    rows, weights = range(len(estimate.candidates.texts)), estimate.reference_weights()
    columns = np.flatnonzero(weights > NEGLIGIBLE)
    comparison = estimate.comparison(rows, columns.tolist())
    return Approximated(utility.aggregated(comparison, weights[columns], size), len(rows))


def _prune(pairs: "_Pairs", draws: int) -> Matrix:
    """Successive halving, which starts with `draws` references."""
    rows = np.arange(pairs.candidates)
    rounds = []
    while len(rows) > FINALISTS and pairs.can_sample(draws):
        means = pairs.means(rows, pairs.sample(draws))
        order = np.argsort(-means, kind="stable")
        kept = max(FINALISTS, math.ceil(len(rows) / THINNING))
        rounds.append((rows[order], means[order], kept))
        rows, draws = rows[order[:kept]], draws * GROWTH

    utilities = np.empty(pairs.candidates)
    utilities[rows] = pairs.means(rows, pairs.weights)
    # A round's small sample shifts all candidates' means by about the same error. The survivors'
    # later values show that error, which is then taken off the means of those that dropped out.
    for ranked, means, kept in reversed(rounds):
        error = means[:kept].mean() - utilities[ranked[:kept]].mean()
        utilities[ranked[kept:]] = means[kept:] - error
    return utilities


def _shortlist(pairs: "_Pairs", size: int, chrf: Matrix) -> Matrix:
    """`chrf` [candidates] is the expected chrF. The utility never sees the other candidates."""
    order = np.argsort(-chrf, kind="stable")
    rows, others = order[:size], order[size:]
    utilities = np.empty(pairs.candidates)
    weights = pairs.sample(size) if pairs.can_sample(size) else pairs.weights
    utilities[rows] = pairs.means(rows, weights)
    # The others rank below the whole shortlist, in the order of their chrF.
    utilities[others] = utilities[rows].min() - (chrf[rows[-1]] - chrf[others])
    return utilities


class _Pairs:
    """Scores pairs as they are needed, each only once.

    Each call of `means` must ask for a subset of the previous call's candidates.
    """

    def __init__(self, utility: Utility, estimate: Estimate):
        self._utility, self._estimate = utility, estimate
        self.candidates = len(estimate.candidates.texts)
        self.weights = estimate.reference_weights()
        self.count = 0
        self._columns: Indices = np.empty(0, np.intp)
        self._rows: Indices = np.arange(self.candidates)
        self._known = np.empty((self.candidates, 0))  # [_rows, _columns]

    def can_sample(self, draws: int) -> bool:
        """Whether a sample is worth it, because it has under half as many references."""
        return 2 * draws < np.count_nonzero(self.weights)

    def sample(self, draws: int) -> Matrix:
        """Each reference's share of the draws. A larger sample begins with the smaller one."""
        random = np.random.RandomState(SEED)  # NumPy promises never to change this stream
        drawn = random.choice(len(self.weights), draws, p=self.weights)
        return np.bincount(drawn, minlength=len(self.weights)) / draws

    def means(self, rows: Indices, weights: Matrix) -> Matrix:
        """The mean utility of the candidates `rows`, under `weights` [references]."""
        places = np.empty(self.candidates, np.intp)
        places[self._rows] = np.arange(len(self._rows))
        self._rows, self._known = rows, self._known[places[rows]]
        new = np.setdiff1d(np.flatnonzero(weights), self._columns)
        if len(new):
            comparison = self._estimate.comparison(rows.tolist(), new.tolist())
            self._known = np.hstack([self._known, *self._utility.matrices([comparison])])
            self._columns = np.concatenate([self._columns, new])
            self.count += len(rows) * len(new)
        return self._known @ weights[self._columns]
