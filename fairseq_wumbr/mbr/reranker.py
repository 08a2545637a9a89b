"""Minimum Bayes risk selection: the one implementation behind every command and the API."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.mbr.decision import Confidence, Decision
from fairseq_wumbr.mbr.estimators import Block, Estimate, rank
from fairseq_wumbr.mbr.pool import Pool, check_size
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.utility import build_utility
from fairseq_wumbr.utilities.protocol import Comparison, Utility

# The most pairs in one call to the utility (128 MB). A larger pool is cut into bands of rows.
MAX_PAIRS = 4096 * 4096


class Reranker:
    """Chooses among the hypotheses of each pool.

    The utility is built at once, so a bad name or model fails before any other work. `threads`
    is for lexical utilities, which release the GIL; the default is OpenMP's. `device` is for COMET.
    """

    def __init__(self, settings: Settings, threads: int | None = None, device: str | None = None):
        self.settings = settings
        self._utility = build_utility(settings, threads, device)
        self._needs_source = settings.uses("comet")

    def decide(self, pools: Iterable[Pool]) -> list[Decision]:
        """One decision for each pool, in order. Many pools at once keep all threads busy."""
        if self._utility is None:
            return [self._by_score(pool) for pool in pools]
        estimates = [Estimate(pool, self.settings) for pool in pools]
        for batch in _batches(estimates):
            self._compare(self._utility, batch)
        return [estimate.decision() for estimate in estimates]

    def _compare(self, utility: Utility, batch: list[tuple[Estimate, Block]]) -> None:
        comparisons = []
        for estimate, block in batch:
            pool, texts = estimate.pool, estimate.candidates.texts
            if self._needs_source and pool.source is None:
                raise WumbrError(
                    f"sentence {pool.id}: {self.settings.flag('utility')} comet needs the source "
                    f"text; give it with {self.settings.flag('source')}"
                )
            candidates = [texts[row] for row in block.rows]
            comparisons.append(Comparison(candidates, block.references, pool.source))
        for (estimate, block), matrix in zip(batch, utility.matrices(comparisons), strict=True):
            estimate.add(block, matrix)

    def _by_score(self, pool: Pool) -> Decision:
        """No MBR: a string's utility is its highest model score."""
        check_size(pool.hypotheses, f"sentence {pool.id}")
        scores = np.array([each.score for each in pool.hypotheses], dtype=float)
        if not np.isfinite(scores).all():
            raise WumbrError(
                f"sentence {pool.id}: {self.settings.flag('utility')} none needs the model score "
                "of every hypothesis, which this input lacks; choose another utility"
            )
        places: dict[str, int] = {}
        index = [places.setdefault(each.text, len(places)) for each in pool.hypotheses]
        best = np.full(len(places), -np.inf)
        np.maximum.at(best, index, scores)
        confidence = Confidence(float(scores.max()), float(scores.mean()))
        return Decision(pool, tuple(best[index].tolist()), rank(pool, index, best), confidence, 0)


def _batches(estimates: list[Estimate]) -> Iterator[list[tuple[Estimate, Block]]]:
    """Every block of every pool, in groups of at most `MAX_PAIRS` pairs."""
    batch: list[tuple[Estimate, Block]] = []
    pairs = 0
    for estimate in estimates:
        for block in estimate.blocks():
            height = MAX_PAIRS // len(block.references)
            for start in range(0, len(block.rows), height):
                band = replace(block, rows=block.rows[start : start + height])
                size = len(band.rows) * len(band.references)
                if pairs + size > MAX_PAIRS:
                    yield batch
                    batch, pairs = [], 0
                batch.append((estimate, band))
                pairs += size
    if batch:
        yield batch
