"""Fits a threshold on a dev pool, and says what it does there."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.core.checkpoint_id import CheckpointId
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.threshold import NEEDS, SIGNS, Threshold, best_signal
from fairseq_wumbr.evaluation.calibration import CUTS, cut_for_coverage, cut_for_quality
from fairseq_wumbr.evaluation.metrics import Floats, Scores
from fairseq_wumbr.evaluation.signals import mixed_settings, signals
from fairseq_wumbr.evaluation.systems import RecordSummary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DevSet:
    """One confidence score of a dev pool, signed so that higher is safer."""

    score: str
    signature: str
    confidence: Floats
    checkpoints: tuple[CheckpointId, ...] = ()

    @classmethod
    def of(cls, records: Sequence[RecordSummary], score: str | None = None) -> "DevSet":
        """Without a `score`, the best that the records have."""
        first, available = records[0], signals(records)
        if not first.signature:
            raise WumbrError(
                f'{first.where}: the record has no "signature" to bind a threshold to; '
                "add one with `wumbr rerank --output`"
            )
        if mixed := mixed_settings(records):
            raise WumbrError(
                f"{mixed}; use the records of one run, and `wumbr rerank --samples` to even out N"
            )
        score = score or best_signal(first.signature, available, agreement="mean")
        if score not in available:
            raise WumbrError(f"--score {score} needs {NEEDS[score]}; choose another score")
        return cls(score, first.signature, available[score], first.checkpoints)

    def fit_coverage(
        self, coverage: float, force: bool = False
    ) -> tuple[Threshold, dict[str, object]]:
        """The threshold, and the facts to store with it."""
        cut = cut_for_coverage(self.confidence, coverage)
        size, kept = len(self.confidence), int((self.confidence >= cut).sum())
        if kept > (coverage + 0.05) * size + 1 and not force:
            above = int((self.confidence > self.confidence[self.confidence >= cut].min()).sum())
            raise WumbrError(
                f"{kept - above:,} of {size:,} sentences have the same {self.score} score, so a "
                f"threshold passes {above / size:.0%} or {kept / size:.0%} of them, and not "
                f"--coverage {coverage:g}; ask for such a share, use another --score or more "
                "hypotheses, or give --force"
            )
        return self._result(cut, {"coverage": coverage})

    def fit_quality(
        self, scores: Scores, minimum: float, level: float
    ) -> tuple[Threshold, dict[str, object]]:
        # The test needs scores from 0 to 100.
        quality = np.maximum(scores.sentences, 0)
        cut = cut_for_quality(self.confidence, quality, minimum, level)
        if cut is None:
            top = quality[self.confidence >= cut_for_coverage(self.confidence, 1 / CUTS)]
            raise WumbrError(
                f"no threshold can be shown to reach --min-quality {minimum:g} with --confidence "
                f"{level:g}: of {len(quality):,} dev sentences, the {len(top):,} most confident "
                f"have a mean {scores.metric} of {top.mean():.1f}; lower either flag, or use a "
                "larger dev set"
            )
        mean = float(scores.sentences[self.confidence >= cut].mean())
        if quality[self.confidence >= cut].mean() - mean > 0.1:
            raise WumbrError(
                f"many {scores.metric} scores are below 0, and --min-quality can vouch only for a "
                "metric from 0 to 100; use another --metric or model, or --coverage"
            )
        logger.info("the dev sentences that pass have a mean %s of %.2f", scores.metric, mean)
        facts = {
            "min_quality": minimum,
            "confidence": level,
            "metric": scores.metric,
            "metric_signature": scores.signature,
            "dev_quality": mean,
        }
        return self._result(cut, facts)

    def _result(self, cut: float, facts: dict[str, object]) -> tuple[Threshold, dict[str, object]]:
        size, kept = len(self.confidence), int((self.confidence >= cut).sum())
        threshold = Threshold(self.score, SIGNS[self.score] * cut, self.signature, self.checkpoints)
        logger.info(
            "the threshold rejects a %s score %s %.4g, and passes %d of %d dev sentences (%.1f%%)",
            self.score,
            "below" if SIGNS[self.score] > 0 else "above",
            threshold.value,
            kept,
            size,
            100 * kept / size,
        )
        return threshold, {**facts, "dev_sentences": size, "dev_coverage": kept / size}
