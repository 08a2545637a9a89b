"""Computes e(c, m) of `estimate.py` exactly, from every pair, in calls of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.mbr.estimate import Block, Estimate
from fairseq_wumbr.utilities.protocol import Matrix, Utility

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
