"""Fits a threshold on a dev set's confidence scores. Inputs at or above the cut are answered.

The paper's selective prediction (Eq. 13 to 16) ranks inputs within the test set. A deployed system
sees one input at a time, so it needs a cut that is fixed beforehand. There are two ways to set it:

- For a coverage, the cut is a quantile of the dev set's confidence scores.
- For a minimum mean quality, it follows Learn then Test (Angelopoulos et al. 2021,
  arXiv:2110.01052): each of several cuts gets a hypothesis test, under a Bonferroni correction.
  The test is the betting test for a bounded mean of Waudby-Smith and Ramdas (2024,
  arXiv:2010.09686), which assumes nothing about the distribution of the scores.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.core.threshold import NEEDS, SIGNS, Threshold, best_signal
from fairseq_wumbr.evaluation.coverage import mixed_settings, signals
from fairseq_wumbr.evaluation.metrics import Floats, Scores
from fairseq_wumbr.evaluation.systems import RecordSummary

logger = logging.getLogger(__name__)

# A cut stays this far from a dev sentence's confidence, so that rounding cannot move it across.
SLACK = 1e-4
# Values that differ by this share of their size, as float32 sums may, are one value.
ROUNDING = 1e-6
# The cuts tried for a minimum quality keep 1/20, 2/20, ... of the dev set.
CUTS = 20
# The test's stakes are chosen for sentence scores with these standard deviations. That choice
# affects the test's power, but not its validity.
SPREADS = np.array([5.0, 10.0, 20.0, 40.0])


def cut_for_coverage(confidence: Floats, coverage: float) -> float:
    """Keep the top ⌈coverage · n⌉, and whatever ties with the last of them."""
    # In floating point 0.07 * 100 is above 7.
    kept = math.ceil(Fraction(str(coverage)) * len(confidence))
    last = float(np.sort(confidence)[-kept])
    return last - _slack(confidence, last)


def cut_for_quality(
    confidence: Floats, quality: Floats, minimum: float, level: float
) -> float | None:
    """The lowest cut at which the expected quality of an answer is shown to exceed `minimum`.

    Over dev sets drawn like the future inputs, the chance of returning a cut that falls short is at
    most 1 − `level`, for any distribution of `quality` ≥ 0. None means that no cut could be shown.

    Each cut is tested at 1/CUTS of that risk (Bonferroni), so quality need not rise with
    confidence. A cut lies just above the confidence of one dev sentence, which is left out of its
    test. The sentences above it are then a fair sample of the inputs that the cut lets through.
    If ties would make the lowest cut equal to the next, it lies just below all sentences instead.
    """
    ordered = np.sort(confidence)
    values = [float(ordered[step * len(ordered) // CUTS]) for step in range(CUTS)]
    cuts = [value + _slack(ordered, value) for value in values]
    if len(ordered) > 1 and max(values[1], ordered[1]) <= cuts[0]:
        cuts[0] = values[0] - _slack(ordered, values[0])
    needed = math.log(CUTS / (1 - level))
    for cut in cuts:
        if log_evidence(quality[confidence >= cut], minimum, needed) >= needed:
            return cut
    return None


def _slack(confidence: Floats, value: float) -> float:
    """How far a cut lies from `value`: SLACK, or less if that would step over other scores."""
    largest = float(np.abs(confidence).max())
    # A difference near 0 has the rounding errors of its larger terms.
    rounding = min(SLACK, ROUNDING * max(abs(value), ROUNDING * min(largest, 100)))
    within_slack = (value - SLACK <= confidence) & (confidence <= value + SLACK)
    spans_others = (np.abs(confidence[within_slack] - value) > rounding).any()
    return rounding if spans_others or 0 < largest < 100 * SLACK else SLACK


def log_evidence(quality: Floats, minimum: float, needed: float) -> float:
    """The log of an e-value against "the expected quality is `minimum` or less".

    This is Waudby-Smith and Ramdas's capital process W = ∏ (1 + λ (qᵢ − minimum)): the wealth of
    someone who bets on each score qᵢ to exceed the minimum, averaged over a few stakes λ. With
    q ≥ 0 and λ < 1 / minimum, W is positive; under the hypothesis E[W] ≤ 1; so by Markov's
    inequality W reaches 1/δ with a chance of at most δ. The stakes must not look at `quality`:
    each is the one that reaches exp(`needed`) soonest for one of the SPREADS.
    """
    if len(quality) == 0:
        return 0.0
    stakes = np.minimum(math.sqrt(2 * needed / len(quality)) / SPREADS, 0.9 / minimum)
    log_wealth = np.log1p(stakes[:, None] * (quality - minimum)).sum(axis=1)
    return float(np.logaddexp.reduce(log_wealth) - math.log(len(stakes)))


@dataclass(frozen=True)
class DevConfidence:
    """The values of one confidence score on a dev set, signed so that higher is safer."""

    score: str
    signature: str
    confidence: Floats
    checkpoints: tuple[CheckpointId, ...] = ()

    @classmethod
    def of(
        cls, records: Sequence[RecordSummary], score: str | None = None, for_metric: bool = False
    ) -> "DevConfidence":
        """`score` names the confidence score. The default is the best one that the records have.

        People count more errors in a longer output, so they agree better with `mismatch`. A metric
        does not, so `for_metric` says that quality will be measured against references.
        """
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
        agreement = "mismatch" if "mismatch" in available and not for_metric else "mean"
        score = score or best_signal(first.signature, available, agreement)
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
            raise self._out_of_reach(quality, scores.metric, minimum, level)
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

    def fit_given_quality(
        self, scores: Floats, minimum: float, level: float
    ) -> tuple[Threshold, dict[str, object]]:
        """As `fit_quality`, for the user's own `scores`, whose range is not known beforehand.

        The test needs a lower bound, so the promise is for scores that are cut off at the lowest
        one in the dev set.
        """
        worst, best = float(scores.min()), float(scores.max())
        if not worst < minimum < best:
            raise WumbrError(
                f"--min-quality must lie between the outputs' lowest and highest scores, {worst:g} "
                f"and {best:g}, not at {minimum:g}; with --lower-is-better, scores are negated"
            )
        scale = 100 / (best - worst)
        quality = (scores - worst) * scale
        cut = cut_for_quality(self.confidence, quality, (minimum - worst) * scale, level)
        if cut is None:
            raise self._out_of_reach(scores, "score", minimum, level)
        mean = float(scores[self.confidence >= cut].mean())
        logger.info("the dev sentences that pass have a mean score of %.4g", mean)
        facts = {
            "min_quality": minimum,
            "confidence": level,
            "metric": GIVEN_SCORES,
            "worst_score": worst,
            "dev_quality": mean,
        }
        return self._result(cut, facts)

    def _out_of_reach(
        self, quality: Floats, metric: str, minimum: float, level: float
    ) -> WumbrError:
        top = quality[self.confidence >= cut_for_coverage(self.confidence, 1 / CUTS)]
        return WumbrError(
            f"no threshold can be shown to reach --min-quality {minimum:g} with --confidence "
            f"{level:g}: of {len(quality):,} dev sentences, the {len(top):,} most confident "
            f"have a mean {metric} of {top.mean():.3g}; lower either flag, or use a larger dev set"
        )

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
