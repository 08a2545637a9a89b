"""Minimum Bayes risk decoding, from a pool of hypotheses to a choice and its confidence.

The equations are numbered as in "Uncertainty-Aware Decoding with Minimum Bayes Risk" (ICLR 2025).
The paper writes sums where we compute means, which rank alike. Member m is one search, H_m is the
multiset of its hypotheses, w_m is its weight, and u(c, r) is the utility of the candidate c against
the pseudo-reference r. The steps follow each other in this file:

1. The multiset: count the copies of each distinct string (`Multiset`, `Estimate`).
2. The utility matrix: compute u(c, r) once for each distinct pair (`utility_matrices`).
3. The expectation: average over each member's references (`expectations_by_member`), and then over
   the members (`expected_utilities`, Eq. 12).
4. The choice: the highest expected utility wins (`rank_candidates`).
5. The confidence: how far the hypotheses agree (`pool_confidence`, Eq. 13 to 16).

Token-level combination (Eq. 8 and 9) happens during the search, and arrives here as one member.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_size
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Utility

#: The most pairs in one call to the utility. Their matrix takes 128 MB.
MAX_PAIRS = 4096 * 4096
#: Scores that differ by less than this share of their size are a tie. Sums that are equal on paper
#: can differ in their last bits.
ROUNDING = 1e-12


# 1. The multiset


@dataclass(frozen=True, slots=True)
class Multiset:
    """Hypotheses with duplicates, as one distribution p_m over the distinct strings per member.

    uniform weighting:  p_m(r) = (copies of r in H_m) / |H_m|
    model weighting:    p_m(r) = P(r) / Σ P(r′), over the distinct strings r′ in H_m
    """

    texts: list[str]  # the distinct strings, in order of first appearance
    index: list[int]  # for each hypothesis, its place in `texts`
    members: list[int]  # the member numbers, in rising order
    counts: Matrix  # [members, texts], the number of copies
    shares: Matrix  # [members, texts], p_m; each row adds up to 1

    @classmethod
    def of(cls, hypotheses: Sequence[Hypothesis], logprobs: Matrix | None = None) -> "Multiset":
        """With `logprobs` [hypotheses] the weighting is by the model, and otherwise uniform."""
        places: dict[str, int] = {}
        index = [places.setdefault(each.text, len(places)) for each in hypotheses]
        numbers = [each.member for each in hypotheses]
        members = sorted(set(numbers))
        shape = len(members), len(places)
        # Each hypothesis's place in the flattened [members, texts].
        cells = np.searchsorted(members, numbers) * len(places) + index
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
        mass = counts
        if logprobs is not None:
            # Copies can differ in their subword segmentation. Only the most probable one counts.
            logs = np.full(shape, -np.inf)
            np.maximum.at(logs.reshape(-1), cells, logprobs)
            mass = np.exp(logs - logs.max(axis=1, keepdims=True))
        shares = mass / mass.sum(axis=1, keepdims=True)
        return cls(list(places), index, members, counts, shares)

    def first_copies(self) -> list[int]:
        """For each distinct string, the position of the first hypothesis that has it."""
        first_copy: dict[int, int] = {}
        for position, text in enumerate(self.index):
            first_copy.setdefault(text, position)
        return list(first_copy.values())


class Estimate:
    """One pool, prepared for estimating expected utilities under any number of utilities.

    The hypotheses are both the candidates and the references, unless the pool has separate
    references. A hypothesis is also compared with itself.
    """

    def __init__(self, pool: Pool, settings: Settings):
        self.pool = pool
        self._settings = settings
        self._where = f"sentence {pool.id}"
        self.candidates = self._multiset(pool.hypotheses, "uniform")
        self.references = self.candidates
        if pool.references is not None or settings.weighting == "model":
            references = pool.hypotheses if pool.references is None else pool.references
            self.references = self._multiset(references, settings.weighting)
        #: [members], w_m. They add up to 1 over the members that have references in this pool.
        self.member_weights = self._member_weights()

        #: True for the pooled estimator, and False for blocks.
        self.is_pooled = settings.estimator == "pooled"
        #: True if the candidates and the references come from the same members.
        self.same_members = self.candidates.members == self.references.members
        if not (self.is_pooled or self.same_members):
            raise WumbrError(
                f"{self._where}: {settings.flag('estimator')} blocks needs references from each "
                "member and from no others; give one set for each member, or use pooled"
            )
        #: True if each member gave one hypothesis, as in system combination. Confidence then
        #: compares across members, because a hypothesis always agrees with itself.
        self.one_per_member = pool.references is None and (
            len(pool.hypotheses) == len(self.member_weights)
        )
        #: True if the whole utility matrix is needed, and not only the pairs within each member.
        self.all_pairs = self.is_pooled or self.one_per_member

    def reference_weights(self) -> Matrix:
        """[references]: Σ_m w_m p_m(r) for each distinct reference. They add up to 1."""
        return self.member_weights @ self.references.shares

    def comparison(self, rows: Sequence[int], columns: Sequence[int]) -> Comparison:
        """The texts of these distinct candidates and references, as a utility takes them."""
        candidates, references = self.candidates.texts, self.references.texts
        return Comparison(
            [candidates[row] for row in rows],
            [references[column] for column in columns],
            self.pool.source,
        )

    @property
    def produced(self) -> NDArray[np.bool_]:
        """[candidates, members]: whether the member produced the candidate."""
        return self.candidates.counts.T > 0

    @property
    def pair_count(self) -> int:
        """The comparisons as the paper counts them, with duplicates: (M·N)², or M·N² in blocks."""
        if self.is_pooled:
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
            raise WumbrError(
                f"{self._where}: {flag} is zero for all of this sentence's members; give one of "
                "them a weight above zero"
            )
        # Dividing by the largest first makes equal weights give exactly the result of no weights.
        weights /= weights.max()
        return weights / weights.sum()


# 2. The utility matrix


@dataclass(frozen=True, slots=True)
class Block:
    """A part of one pool's utility matrix, and the members whose references it holds."""

    pool: int  # the pool's place in the batch
    rows: list[int]  # distinct candidates
    columns: list[int]  # distinct references
    members: slice
    shares: Matrix  # [columns, members], p_m(r)


def utility_matrices(
    utility: Utility, estimates: Sequence[Estimate]
) -> Iterator[tuple[Block, Matrix]]:
    """Each block that the pools' estimators need, with u(c, r) as a matrix [rows, columns]."""
    for batch in _batches_of_blocks(estimates):
        comparisons = [estimates[each.pool].comparison(each.rows, each.columns) for each in batch]
        yield from zip(batch, utility.matrices(comparisons), strict=True)


def _blocks(estimate: Estimate, pool: int) -> list[Block]:
    """The whole matrix as one block, or one block for each member's own pairs."""
    candidates, references = estimate.candidates, estimate.references
    if estimate.all_pairs:
        rows, columns = list(range(len(candidates.texts))), list(range(len(references.texts)))
        return [Block(pool, rows, columns, slice(None), references.shares.T)]
    blocks = []
    for member, counts in enumerate(references.counts):
        own = slice(member, member + 1)
        produced, drawn = np.flatnonzero(candidates.counts[member]), np.flatnonzero(counts)
        shares = references.shares[own, drawn].T
        blocks.append(Block(pool, produced.tolist(), drawn.tolist(), own, shares))
    return blocks


def _batches_of_blocks(estimates: Sequence[Estimate]) -> Iterator[list[Block]]:
    """All blocks, in batches of at most `MAX_PAIRS` pairs. A larger block is cut between rows."""
    batch: list[Block] = []
    pairs = 0
    for pool, estimate in enumerate(estimates):
        for block in _blocks(estimate, pool):
            height = MAX_PAIRS // len(block.columns)
            for start in range(0, len(block.rows), height):
                band = replace(block, rows=block.rows[start : start + height])
                size = len(band.rows) * len(band.columns)
                if pairs + size > MAX_PAIRS:
                    yield batch
                    batch, pairs = [], 0
                batch.append(band)
                pairs += size
    if batch:
        yield batch


def empty_matrix(estimate: Estimate) -> Matrix:
    """[candidates, references] of NaN, for a caller who wants to keep the utility matrix."""
    candidates, references = estimate.candidates, estimate.references
    if len(candidates.index) * len(references.index) > MAX_PAIRS:
        raise WumbrError(
            f"sentence {estimate.pool.id}: its matrix has more than the limit of {MAX_PAIRS:,} "
            "pairs; use fewer hypotheses, or do not ask for the matrix"
        )
    return np.full((len(candidates.texts), len(references.texts)), np.nan)


# 3. The expectation


def expectations_by_member(
    utility: Utility, estimates: Sequence[Estimate], kept: Sequence[Matrix] = ()
) -> list[Matrix]:
    """For each pool, e [candidates, members]: the expected utility under each member.

        e(c, m) = Σ_r p_m(r) u(c, r)

    The blocks estimator does not compare c with a member that did not produce it. There e(c, m) is
    a floor: 0, or the pool's lowest utility if that is negative. With a fixed floor of 0, negative
    utilities would favour the strings that the fewest members produced.

    If `kept` has an `empty_matrix` for each pool, the utilities of the pairs are written to it.
    """
    by_member = [
        np.zeros((len(each.candidates.texts), len(each.member_weights))) for each in estimates
    ]
    floors = [0.0] * len(estimates)
    for block, matrix in utility_matrices(utility, estimates):
        by_member[block.pool][block.rows, block.members] = matrix @ block.shares
        if kept:
            kept[block.pool][np.ix_(block.rows, block.columns)] = matrix
        if not estimates[block.pool].all_pairs:
            floors[block.pool] = min(floors[block.pool], matrix.min())
    for estimate, values, floor in zip(estimates, by_member, floors, strict=True):
        if floor < 0:
            values[~estimate.produced] = floor
    return by_member


def expected_utilities(estimate: Estimate, by_member: Matrix) -> Matrix:
    """[candidates]: the expected utility U(c) of each, from e [candidates, members].

    The pooled estimator is the paper's Eq. 12. Every hypothesis of every member is a candidate:

        U(c) = Σ_m w_m e(c, m)
             = 1/M Σ_m 1/|H_m| Σ_{r ∈ H_m} u(c, r)      with equal weights

    The blocks estimator has the same sum, but a member that did not produce c adds only the floor.
    """
    if estimate.is_pooled:
        return by_member @ estimate.member_weights
    floor = min(0.0, by_member.min())
    return np.where(estimate.produced, by_member, floor) @ estimate.member_weights


# 4. The choice


def rank_candidates(
    candidates: Multiset, scores: Matrix, rounding: float = ROUNDING
) -> tuple[int, ...]:
    """The position of each candidate's first copy, by falling `scores` [candidates].

    The first is the output, argmax_c U(c). A tie goes to the earlier hypothesis. Two neighbours
    tie if they differ by at most `rounding` times their own size, so that one huge score elsewhere
    in the pool cannot make all the others tie.
    """
    order = np.argsort(-scores, kind="stable").tolist()
    values, first_copies = scores.tolist(), candidates.first_copies()
    # A sum near 0 still has the rounding errors of its larger terms, so its size is rounded up.
    least_size = min(1.0, max(abs(values[order[0]]), abs(values[order[-1]])))
    rank, previous, ranked = 0, values[order[0]], []
    for text in order:
        if previous - values[text] > rounding * max(abs(previous), least_size):
            rank += 1
        previous = values[text]
        ranked.append((rank, first_copies[text]))
    return tuple(copy for _, copy in sorted(ranked))


# 5. The confidence


def pool_confidence(estimate: Estimate, by_member: Matrix, best_utility: float) -> Confidence:
    """The scores for selective prediction, from e [candidates, members] and the winner's U(c).

    With A(a, b) the mean utility of member a's hypotheses against member b's references:

        best          max_c U(c)                                              Eq. 13 and 14
        mean          Σ_a Σ_b w_a w_b A(a, b), over all pairs                 Eq. 15
                      Σ_m w_m A(m, m), over the pairs within each member      Eq. 16
        disagreement  Eq. 16, less the weighted mean of A(a, b) over a ≠ b

    Where a rule picks another winner, `best` is that winner's U(c).

    The two forms of `mean` are equal for one member. For several we take Eq. 16, unless each has
    a single hypothesis.
    """
    weights = estimate.member_weights
    agreement = estimate.candidates.shares @ by_member  # A [members, members]
    if not estimate.same_members:
        # No pair lies within a member, so this is Eq. 15 and each member weighs the same.
        return Confidence(best=best_utility, mean=float(agreement.mean(axis=0) @ weights))

    within_members = float(agreement.diagonal() @ weights)  # Eq. 16
    mean_utility = within_members
    if estimate.one_per_member:
        mean_utility = float(weights @ agreement @ weights)  # Eq. 15

    pair_weights = np.outer(weights, weights)
    np.fill_diagonal(pair_weights, 0)
    disagreement = None
    if estimate.all_pairs and pair_weights.any():
        across_members = float(np.vdot(agreement, pair_weights) / pair_weights.sum())
        disagreement = within_members - across_members
    return Confidence(best=best_utility, mean=mean_utility, disagreement=disagreement)
