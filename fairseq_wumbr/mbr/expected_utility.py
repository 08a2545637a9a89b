"""Hypotheses with duplicates, as one distribution for each member over the distinct strings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.decision import Confidence
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, check_size
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Utility

# Equal sums can differ in their last bits, which must not break a tie.
ROUNDING = 1e-12


@dataclass(frozen=True, slots=True)
class Multiset:
    texts: list[str]  # distinct, in order of first appearance
    index: list[int]  # for each hypothesis, its place in `texts`
    members: list[int]  # member numbers, rising
    counts: Matrix  # [members, texts]
    shares: Matrix  # [members, texts]; each row adds up to 1

    @classmethod
    def of(cls, hypotheses: Sequence[Hypothesis], logprobs: Matrix | None = None) -> "Multiset":
        """Strings are weighed by how often they occur, or by `logprobs` [hypotheses] if given."""
        places: dict[str, int] = {}
        index = [places.setdefault(each.text, len(places)) for each in hypotheses]
        numbers = [each.member for each in hypotheses]
        members = sorted(set(numbers))
        shape = len(members), len(places)
        cells = np.searchsorted(members, numbers) * len(places) + index
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(float)
        mass = counts
        if logprobs is not None:
            # A string counts once. Of its segmentations, the likeliest stands for it.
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

    def ranking(self, scores: Matrix, rounding: float = ROUNDING) -> tuple[int, ...]:
        """The first copies by falling `scores` [texts]. Ties go to the earlier one.

        Neighbours tie if they differ by no more than `rounding` times their size. Their own size
        counts, so that one huge score cannot make all the others tie.
        """
        order = np.argsort(-scores, kind="stable").tolist()
        values, first_copies = scores.tolist(), self.first_copies()
        # A sum near 0 has the rounding errors of its larger terms.
        least_size = min(1.0, max(abs(values[order[0]]), abs(values[order[-1]])))
        place, above, placed = 0, values[order[0]], []
        for text in order:
            if above - values[text] > rounding * max(abs(above), least_size):
                place += 1
            above = values[text]
            placed.append((place, first_copies[text]))
        return tuple(copy for _, copy in sorted(placed))


# Expected utility: which pairs to compare, and how to weigh them.
#
# With p_m the distribution over member m's references and w_m its weight, let
# e(c, m) = Σ_r p_m(r) u(c, r). Then
#
#     pooled:  score(c) = Σ_m w_m e(c, m)
#     blocks:  the same sum, in which a member that did not produce c gives a floor
#
# The floor is the lower of 0 and the lowest utility found in the pool. Were it always 0, a utility
# that can be negative would favour the strings that the fewest members produced.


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


# Computes e(c, m) of `estimate.py` exactly, from every pair, in calls of bounded size.


# The most pairs in one call to the utility (128 MB). A larger pool is cut into bands of rows.
MAX_PAIRS = 4096 * 4096


def empty_matrix(estimate: Estimate) -> Matrix:
    """[candidates, references] of NaN, for `expectations` to fill."""
    candidates, references = estimate.candidates, estimate.references
    if len(candidates.index) * len(references.index) > MAX_PAIRS:
        raise WumbrError(
            f"sentence {estimate.pool.id}: its matrix has more than the limit of {MAX_PAIRS:,} "
            "pairs; use fewer hypotheses, or do not ask for the matrix"
        )
    return np.full((len(candidates.texts), len(references.texts)), np.nan)


def expectations(
    utility: Utility, estimates: Sequence[Estimate], kept: Sequence[Matrix | None] = ()
) -> list[Matrix]:
    """Each pool's e [candidates, members]. What the estimator leaves out gets the floor.

    The utilities of the pairs are written to each pool's matrix in `kept`, if it has one.
    """
    expected = [np.zeros((len(each.candidates.texts), len(each.weights))) for each in estimates]
    floors = [0.0] * len(estimates)
    for batch in _batches(estimates):
        comparisons = [estimates[n].comparison(block.rows, block.columns) for n, block in batch]
        for (number, block), matrix in zip(batch, utility.matrices(comparisons), strict=True):
            expected[number][block.rows, block.members] = matrix @ block.shares
            if kept and (whole := kept[number]) is not None:
                whole[np.ix_(block.rows, block.columns)] = matrix
            if not estimates[number].all_pairs:
                floors[number] = min(floors[number], matrix.min())
    for estimate, values, floor in zip(estimates, expected, floors, strict=True):
        if floor < 0:
            values[~estimate.produced] = floor
    return expected


def _batches(estimates: Sequence[Estimate]) -> Iterator[list[tuple[int, Block]]]:
    """Every block, with the number of its estimate, in groups of at most `MAX_PAIRS` pairs."""
    batch: list[tuple[int, Block]] = []
    pairs = 0
    for number, estimate in enumerate(estimates):
        for block in estimate.blocks():
            height = MAX_PAIRS // len(block.columns)
            for start in range(0, len(block.rows), height):
                band = replace(block, rows=block.rows[start : start + height])
                size = len(band.rows) * len(band.columns)
                if pairs + size > MAX_PAIRS:
                    yield batch
                    batch, pairs = [], 0
                batch.append((number, band))
                pairs += size
    if batch:
        yield batch


# The paper's confidence scores, which follow from the expected utilities alone.


def pool_confidence(estimate: Estimate, expected: Matrix, best: float) -> Confidence:
    """From e [candidates, members]. `best` is the winner's expected utility."""
    weights = estimate.weights
    # [a, b] is the mean utility of member a's hypotheses against member b's references.
    between = estimate.candidates.shares @ expected
    if not estimate.paired:
        return Confidence(best, float(between.mean(axis=0) @ weights))
    within = float(between.diagonal() @ weights)
    mean = float(weights @ between @ weights) if estimate.lone else within
    pairs = np.outer(weights, weights)
    np.fill_diagonal(pairs, 0)
    if not (estimate.all_pairs and pairs.any()):
        return Confidence(best, mean)
    across = float(np.vdot(between, pairs) / pairs.sum())
    return Confidence(best, mean, within - across)
