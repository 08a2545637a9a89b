"""Minimum Bayes risk selection: the one implementation behind every command and the API."""

from collections.abc import Iterable

import numpy as np

from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool
from fairseq_wumbr.mbr.confidence import pool_confidence
from fairseq_wumbr.mbr.estimate import Estimate
from fairseq_wumbr.mbr.expectation import expectations
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.building import build_utility
from fairseq_wumbr.utilities.catalogue import BuildOptions
from fairseq_wumbr.utilities.protocol import Matrix


class Reranker:
    """Chooses among the hypotheses of each pool.

    The utility is built at once, so a bad name or model fails before any other work. `threads`
    is for lexical utilities, which release the GIL; the default is OpenMP's. `device` is for COMET.
    """

    def __init__(self, settings: Settings, threads: int | None = None, device: str | None = None):
        self.settings = settings
        self._source_readers = settings.source_readers
        self._utility = None
        if settings.terms:
            options = BuildOptions(
                settings.tokenize, settings.flag("tokenize"), settings.comet_model, threads, device
            )
            self._utility = build_utility(settings.terms, options, settings.flag("utility"))

    def decide(self, pools: Iterable[Pool]) -> list[Decision]:
        """One decision for each pool, in order. Many pools at once keep all threads busy."""
        estimates = [self._estimate(pool) for pool in pools]
        if self._utility is None:
            return [self._by_score(estimate) for estimate in estimates]
        return list(map(self._by_utility, estimates, expectations(self._utility, estimates)))

    def _estimate(self, pool: Pool) -> Estimate:
        if self._source_readers and pool.source is None:
            flag = self.settings.flag
            raise WumbrError(
                f"sentence {pool.id}: {flag('utility')} {self._source_readers[0]} needs the source "
                f"text; give it with {flag('source')}"
            )
        return Estimate(pool, self.settings)

    def _by_utility(self, estimate: Estimate, expected: Matrix) -> Decision:
        candidates, utilities = estimate.candidates, estimate.scores(expected)
        return Decision(
            estimate.pool,
            tuple(utilities[candidates.index].tolist()),
            candidates.ranking(utilities),
            pool_confidence(estimate, expected, float(utilities.max())),
            estimate.comparisons,
        )

    def _by_score(self, estimate: Estimate) -> Decision:
        """No MBR: a string's utility is its highest model score."""
        pool, candidates = estimate.pool, estimate.candidates
        scores = np.array([each.score for each in pool.hypotheses], dtype=float)
        if not np.isfinite(scores).all():
            raise WumbrError(
                f"sentence {pool.id}: {self.settings.flag('utility')} none needs the model score "
                "of every hypothesis, which this input lacks; choose another utility"
            )
        best = np.full(len(candidates.texts), -np.inf)
        np.maximum.at(best, candidates.index, scores)
        confidence = Confidence(float(scores.max()), float(scores.mean()))
        utilities = tuple(best[candidates.index].tolist())
        return Decision(pool, utilities, candidates.ranking(best), confidence, 0)
