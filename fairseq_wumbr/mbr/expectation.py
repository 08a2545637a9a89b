"""Computes e(c, m) of `estimate.py` exactly, from every pair, in calls of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fairseq_wumbr.mbr.estimate import Block, Estimate
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Utility

# The most pairs in one call to the utility (128 MB). A larger pool is cut into bands of rows.
MAX_PAIRS = 4096 * 4096


def expectations(utility: Utility, estimates: Sequence[Estimate]) -> list[Matrix]:
    """Each pool's e [candidates, members]. What the estimator leaves out gets the floor."""
    expected = [np.zeros((len(each.candidates.texts), len(each.weights))) for each in estimates]
    floors = [0.0] * len(estimates)
    for batch in _batches(estimates):
        comparisons = []
        for number, block in batch:
            estimate = estimates[number]
            candidates = [estimate.candidates.texts[row] for row in block.rows]
            comparisons.append(Comparison(candidates, block.references, estimate.pool.source))
        for (number, block), matrix in zip(batch, utility.matrices(comparisons), strict=True):
            expected[number][block.rows, block.members] = matrix @ block.shares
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
            height = MAX_PAIRS // len(block.references)
            for start in range(0, len(block.rows), height):
                band = replace(block, rows=block.rows[start : start + height])
                size = len(band.rows) * len(band.references)
                if pairs + size > MAX_PAIRS:
                    yield batch
                    batch, pairs = [], 0
                batch.append((number, band))
                pairs += size
    if batch:
        yield batch
