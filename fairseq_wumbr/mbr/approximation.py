"""Expected utility from few pairs, for one large pool.

Under `prune` and `shortlist`, the good candidates get most of the pairs. The others get rough
values, which keep them behind.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.mbr.expected_utility import Estimate, expectations
from fairseq_wumbr.mbr.settings import Approximation
from fairseq_wumbr.utilities.protocol import Aggregating, Matrix, Utility

Indices = NDArray[np.intp]

SEED = 0
# Each round of pruning keeps one candidate in `THINNING`, and draws `GROWTH` times the references.
THINNING = 5
GROWTH = 4
FINALISTS = 8
# A reference's weight that a model's float32 might round to 0.
NEGLIGIBLE = 1e-30


@dataclass(frozen=True, slots=True)
class Approximated:
    utilities: Matrix  # [candidates]
    pairs: int  # how many were scored


def approximate(
    how: Approximation, utility: Utility, estimate: Estimate, chrf: Utility
) -> Approximated:
    """Under the pooled estimator. `chrf` draws up a shortlist."""
    if how.name == "aggregate":
        return _aggregate(cast(Aggregating, utility), estimate, how.size)
    pairs = _Pairs(utility, estimate)
    if how.name == "prune":
        utilities = _prune(pairs, how.size)
    else:
        (expected,) = expectations(chrf, [estimate])
        utilities = _shortlist(pairs, how.size, estimate.scores(expected))
    return Approximated(utilities, pairs.count)


def _aggregate(utility: Aggregating, estimate: Estimate, size: int) -> Approximated:
    """Each candidate meets one reference, into which the utility merges them all."""
    rows, weights = range(len(estimate.candidates.texts)), estimate.reference_weights()
    columns = np.flatnonzero(weights > NEGLIGIBLE)
    comparison = estimate.comparison(rows, columns.tolist())
    return Approximated(utility.aggregated(comparison, weights[columns], size), len(rows))


def _prune(pairs: "_Pairs", draws: int) -> Matrix:
    """Successive halving: all candidates meet a few references, and the finalists meet them all."""
    rows = np.arange(pairs.candidates)
    rounds = []
    while len(rows) > FINALISTS and pairs.can_sample(draws):
        means = pairs.means(rows, pairs.sample(draws))
        order = np.argsort(-means, kind="stable")
        kept = max(FINALISTS, -(-len(rows) // THINNING))
        rounds.append((rows[order], means[order], kept))
        rows, draws = rows[order[:kept]], draws * GROWTH

    utilities = np.empty(pairs.candidates)
    utilities[rows] = pairs.means(rows, pairs.weights)
    # A round's references flatter or wrong all candidates alike. Those that went on show how much.
    for ranked, means, kept in reversed(rounds):
        error = means[:kept].mean() - utilities[ranked[:kept]].mean()
        utilities[ranked[kept:]] = means[kept:] - error
    return utilities


def _shortlist(pairs: "_Pairs", size: int, chrf: Matrix) -> Matrix:
    """The `size` best by expected chrF meet `size` draws. The utility sees no other string."""
    order = np.argsort(-chrf, kind="stable")
    rows, others = order[:size], order[size:]
    utilities = np.empty(pairs.candidates)
    weights = pairs.sample(size) if pairs.can_sample(size) else pairs.weights
    utilities[rows] = pairs.means(rows, weights)
    utilities[others] = utilities[rows].min() - (chrf[rows[-1]] - chrf[others])
    return utilities


class _Pairs:
    """Scores pairs as they are needed, each once. Later rows must be among the earlier ones."""

    def __init__(self, utility: Utility, estimate: Estimate):
        self._utility, self._estimate = utility, estimate
        self.candidates = len(estimate.candidates.texts)
        self.weights = estimate.reference_weights()
        self.count = 0
        self._columns: Indices = np.empty(0, np.intp)
        self._rows: Indices = np.arange(self.candidates)
        self._known = np.empty((self.candidates, 0))  # [_rows, _columns]

    def can_sample(self, draws: int) -> bool:
        """Otherwise all references cost little more than the sample."""
        return 2 * draws < np.count_nonzero(self.weights)

    def sample(self, draws: int) -> Matrix:
        """Each reference's share of the draws. A larger sample begins with the smaller one."""
        random = np.random.RandomState(SEED)  # whose stream numpy has promised never to change
        drawn = random.choice(len(self.weights), draws, p=self.weights)
        return np.bincount(drawn, minlength=len(self.weights)) / draws

    def means(self, rows: Indices, weights: Matrix) -> Matrix:
        """Of each of `rows`, against the references that have `weights`."""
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
