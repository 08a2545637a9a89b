"""Expected utility and confidence: which pairs to compare, and how to weigh them.

With p_m the distribution over member m's references and w_m its weight, let
e(c, m) = Σ_r p_m(r) u(c, r). Then

    pooled:  score(c) = Σ_m w_m e(c, m)
    blocks:  the same sum, over only the members that produced c
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.mbr.decision import Confidence, Decision
from fairseq_wumbr.mbr.pool import Hypothesis, Pool, check_size
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.protocol import Matrix


@dataclass(frozen=True, slots=True)
class Multiset:
    """Hypotheses as a distribution for each member over the distinct strings."""

    texts: list[str]  # distinct, in order of first appearance
    index: list[int]  # for each hypothesis, its place in `texts`
    members: list[int]  # member numbers, rising
    counts: Matrix  # [members, texts]
    shares: Matrix  # [members, texts]; each row adds up to 1


@dataclass(frozen=True, slots=True)
class Block:
    """Pairs to compare. `shares` turns their utilities into `e[rows, members]`."""

    rows: list[int]
    members: slice
    references: list[str]
    shares: Matrix  # [references, members]


def rank(pool: Pool, index: Sequence[int], scores: Matrix) -> tuple[int, ...]:
    """The first copy of each distinct hypothesis, best first. Ties go to the earlier one."""
    first = dict(zip(reversed(index), range(len(pool.hypotheses) - 1, -1, -1), strict=True))
    # Equal sums can differ in their last bits, which must not break a tie.
    rounded = np.rint(scores / (np.abs(scores).max() or 1.0) * 1e12)
    return tuple(first[text] for text in np.argsort(-rounded, kind="stable").tolist())


class Estimate:
    """One pool's expected utilities, filled in block by block."""

    def __init__(self, pool: Pool, settings: Settings):
        self.pool = pool
        self._settings = settings
        self._where = f"sentence {pool.id}"
        self.candidates = self._multiset(pool.hypotheses, "uniform")
        self.references = self.candidates
        if pool.references is not None or settings.weighting == "model":
            references = pool.hypotheses if pool.references is None else pool.references
            self.references = self._multiset(references, settings.weighting)
        self._weights = self._member_weights()

        self._paired = self.candidates.members == self.references.members
        if settings.estimator == "blocks" and not self._paired:
            raise WumbrError(
                f"{self._where}: {settings.flag('estimator')} blocks needs references from each "
                "member and from no others; give one set for each member, or use pooled"
            )
        # A lone hypothesis only meets itself within its member, which says nothing.
        self._lone = pool.references is None and len(pool.hypotheses) == len(self._weights)
        self._all_pairs = settings.estimator == "pooled" or self._lone
        self._expected = np.zeros((len(self.candidates.texts), len(self._weights)))

    def blocks(self) -> list[Block]:
        texts, shares = self.references.texts, self.references.shares
        if self._all_pairs:
            return [Block(list(range(len(self._expected))), slice(None), texts, shares.T)]
        blocks = []
        for member, counts in enumerate(self.references.counts):
            columns = np.flatnonzero(counts)
            rows = np.flatnonzero(self.candidates.counts[member]).tolist()
            references = [texts[column] for column in columns]
            own = slice(member, member + 1)
            blocks.append(Block(rows, own, references, shares[own, columns].T))
        return blocks

    def add(self, block: Block, utilities: Matrix) -> None:
        """Take a block's [rows, references] utilities."""
        self._expected[block.rows, block.members] = utilities @ block.shares

    def decision(self) -> Decision:
        """The result, once every block has been added."""
        candidates, references = self.candidates, self.references
        if self._settings.estimator == "pooled":
            scores = self._expected @ self._weights
            comparisons = len(candidates.index) * len(references.index)
        else:
            scores = (self._expected * (candidates.counts.T > 0)) @ self._weights
            comparisons = int(candidates.counts.sum(axis=1) @ references.counts.sum(axis=1))
        return Decision(
            self.pool,
            tuple(scores[candidates.index].tolist()),
            rank(self.pool, candidates.index, scores),
            self._confidence(float(scores.max())),
            comparisons,
        )

    def _confidence(self, best: float) -> Confidence:
        weights = self._weights
        # [a, b] is the mean utility of member a's hypotheses against member b's references.
        between = self.candidates.shares @ self._expected
        if not self._paired:
            return Confidence(best, float(between.mean(axis=0) @ weights))
        within = float(between.diagonal() @ weights)
        mean = float(weights @ between @ weights) if self._lone else within
        pairs = np.outer(weights, weights)
        np.fill_diagonal(pairs, 0)
        if not (self._all_pairs and pairs.any()):
            return Confidence(best, mean)
        return Confidence(best, mean, within - float(np.vdot(between, pairs) / pairs.sum()))

    def _multiset(self, hypotheses: Sequence[Hypothesis], weighting: str) -> Multiset:
        check_size(hypotheses, self._where)
        places: dict[str, int] = {}
        index = [places.setdefault(each.text, len(places)) for each in hypotheses]
        numbers = [each.member for each in hypotheses]
        members = sorted(set(numbers))
        shape = len(members), len(places)
        cells = np.searchsorted(members, numbers) * len(places) + index
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
        mass = counts
        if weighting == "model":
            # A string counts once. Of its segmentations, the likeliest stands for it.
            logs = np.full(shape, -np.inf)
            np.maximum.at(logs.reshape(-1), cells, self._logprobs(hypotheses))
            mass = np.exp(logs - logs.max(axis=1, keepdims=True))
        shares = mass / mass.sum(axis=1, keepdims=True)
        return Multiset(list(places), index, members, counts, shares)

    def _logprobs(self, hypotheses: Sequence[Hypothesis]) -> Matrix:
        logprobs = np.array([each.logprob for each in hypotheses], dtype=float)
        if not np.isfinite(logprobs).all():
            raise WumbrError(
                f"{self._where}: {self._settings.flag('weighting')} model needs the "
                "log-probability of every reference, which this input lacks; use uniform"
            )
        return logprobs

    def _member_weights(self) -> Matrix:
        """[members], adding up to 1 over the members that this pool has."""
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
