"""Expected utility: which pairs to compare, and how to weigh them.

With p_m the distribution over member m's references and w_m its weight, let
e(c, m) = Σ_r p_m(r) u(c, r). Then

    pooled:  score(c) = Σ_m w_m e(c, m)
    blocks:  the same sum, in which a member that did not produce c gives a floor

The floor is the lower of 0 and the lowest utility found in the pool. Were it always 0, a utility
that can be negative would favour the strings that the fewest members produced.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_size
from fairseq_wumbr.mbr.multiset import Multiset
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.protocol import Comparison, Matrix


@dataclass(frozen=True, slots=True)
class Block:
    """Pairs to compare. `shares` turns their utilities into `e[rows, members]`."""

    rows: list[int]
    members: slice
    columns: list[int]
    shares: Matrix  # [references, members]


class Estimate:
    """One pool's candidates and weighted references, which serve any number of utilities."""

    def __init__(self, pool: Pool, settings: Settings):
        self.pool = pool
        self._settings = settings
        self._where = f"sentence {pool.id}"
        self.candidates = self._multiset(pool.hypotheses, "uniform")
        self.references = self.candidates
        if pool.references is not None or settings.weighting == "model":
            references = pool.hypotheses if pool.references is None else pool.references
            self.references = self._multiset(references, settings.weighting)
        #: [members], adding up to 1 over the members that this pool has.
        self.weights = self._member_weights()

        #: Whether the same members give the candidates and the references.
        self.paired = self.candidates.members == self.references.members
        if settings.estimator == "blocks" and not self.paired:
            raise WumbrError(
                f"{self._where}: {settings.flag('estimator')} blocks needs references from each "
                "member and from no others; give one set for each member, or use pooled"
            )
        #: A lone hypothesis only meets itself within its member, which says nothing.
        self.lone = pool.references is None and len(pool.hypotheses) == len(self.weights)
        self.all_pairs = settings.estimator == "pooled" or self.lone

    def blocks(self) -> list[Block]:
        shares = self.references.shares
        if self.all_pairs:
            rows, columns = range(len(self.candidates.texts)), range(len(self.references.texts))
            return [Block(list(rows), slice(None), list(columns), shares.T)]
        blocks = []
        for member, counts in enumerate(self.references.counts):
            own = slice(member, member + 1)
            produced = np.flatnonzero(self.candidates.counts[member]).tolist()
            drawn = np.flatnonzero(counts)
            blocks.append(Block(produced, own, drawn.tolist(), shares[own, drawn].T))
        return blocks

    def reference_weights(self) -> Matrix:
        """Of the distinct references, over all members. They add up to 1."""
        return self.weights @ self.references.shares

    def comparison(self, rows: Sequence[int], columns: Sequence[int]) -> Comparison:
        """Of these distinct candidates with these distinct references."""
        candidates, references = self.candidates.texts, self.references.texts
        return Comparison(
            [candidates[row] for row in rows],
            [references[column] for column in columns],
            self.pool.source,
        )

    def scores(self, expected: Matrix) -> Matrix:
        """Each candidate's expected utility, from e [candidates, members]."""
        if self._settings.estimator == "pooled":
            return expected @ self.weights
        return np.where(self.produced, expected, min(0.0, expected.min())) @ self.weights

    @property
    def produced(self) -> NDArray[np.bool_]:
        """[candidates, members]: whether the member produced the candidate."""
        return self.candidates.counts.T > 0

    @property
    def comparisons(self) -> int:
        """Pairs as the paper counts them, with duplicates."""
        if self._settings.estimator == "pooled":
            return len(self.candidates.index) * len(self.references.index)
        return int(self.candidates.counts.sum(axis=1) @ self.references.counts.sum(axis=1))

    def _multiset(self, hypotheses: Sequence[Hypothesis], weighting: str) -> Multiset:
        check_size(hypotheses, self._where)
        if weighting == "uniform":
            return Multiset.of(hypotheses)
        logprobs = np.array([each.logprob for each in hypotheses], dtype=float)
        if not np.isfinite(logprobs).all():
            raise WumbrError(
                f"{self._where}: {self._settings.flag('weighting')} model needs the "
                'log-probability of every reference (a finite "logprob", which "score" does not '
                "replace), and this input lacks it; add that key, or use uniform"
            )
        return Multiset.of(hypotheses, logprobs)

    def _member_weights(self) -> Matrix:
        members, given = self.references.members, self._settings.member_weights
        if given is None:
            return np.full(len(members), 1 / len(members))
        flag = self._settings.flag("member_weights")
        if members[-1] >= len(given):
            raise WumbrError(
                f"{self._where} has members 0 to {members[-1]}, but {flag} gives {len(given)} "
                "weight(s); give one for each member"
            )
        weights = np.array([given[member] for member in members], dtype=float)
        if not weights.any():
            raise WumbrError(f"{self._where}: {flag} is zero for all its members; raise one")
        # Scaled first, so that equal weights give the same bits as no weights.
        weights /= weights.max()
        return weights / weights.sum()
