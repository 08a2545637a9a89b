"""Keeps fitted weights only if they beat the baselines on held-out sentences."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.rule import GIVEN_SCORES
from fairseq_wumbr.evaluation.bootstrap import RESAMPLES, resample_counts
from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.tuning.baselines import BUILT_IN, MBR, Baselines
from fairseq_wumbr.tuning.candidates import Candidates, Indices
from fairseq_wumbr.tuning.weights import Goal, Weights, fit_weights, keep_length, rounded

logger = logging.getLogger(__name__)

# With fewer sentences, a bootstrap interval cannot be trusted.
MIN_SENTENCES = 20
# The key of the metrics' weighted mix, in tables that have a key for each metric.
AIM = "aim"


@dataclass(frozen=True)
class Gain:
    """A difference in a corpus score, with its 95% interval from a paired bootstrap."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ChosenWeights:
    weights: Weights
    #: If no gain was shown, the name of the baseline whose weights these are.
    fallback: str | None
    #: Each sentence's winner under cross-validation. None if nothing was fitted.
    held_out: Indices | None
    #: What those winners gain, by baseline and then by metric.
    gains: dict[str, dict[str, Gain]]


def choose_weights(
    dev: Candidates, names: Sequence[str], baselines: Baselines, goal: Goal
) -> ChosenWeights:
    """Fitted weights for the features `names`, or a baseline's if those are not clearly better."""
    sentences = len(dev.sizes)
    rivals = dict(baselines.weights)
    if sentences >= MIN_SENTENCES and goal.length_of is not None:
        # The rule has to keep a given length, so plain MBR is compared at that length too.
        rivals[MBR] = rounded(keep_length(dev, rivals[MBR], goal.length_of))
    to_beat = baselines.best_member or _baseline_to_beat(dev, rivals, baselines.for_length, goal)

    if GIVEN_SCORES in goal.aim and names and len(dev.comparable().sizes) < MIN_SENTENCES:
        _warn_of_fallback(to_beat, f"under {MIN_SENTENCES} sentences have two scored hypotheses")
        return ChosenWeights(rivals[to_beat], to_beat, None, {})
    if sentences < MIN_SENTENCES or not names:
        reason = f"{sentences} sentence(s) are too few" if names else "no feature varies"
        _warn_of_fallback(to_beat, reason)
        return ChosenWeights(rivals[to_beat], to_beat, None, {})

    def fit(part: Candidates) -> Weights:
        weights = fit_weights(part, names, goal)
        return rounded(keep_length(part, weights, goal.length_of) if goal.length_of else weights)

    held_out = held_out_winners(dev, fit)
    over_baselines = {
        name: gains(dev, held_out, dev.winners(weights), goal)
        for name, weights in baselines.weights.items()
        if _can_compare(dev, held_out, dev.winners(weights))
    }
    rival = dev.winners(rivals[to_beat])
    if not _can_compare(dev, held_out, rival):
        _warn_of_fallback(
            to_beat, "too few sentences have a score for both its and the rule's output"
        )
        return ChosenWeights(rivals[to_beat], to_beat, held_out, over_baselines)
    lead = gains(dev, held_out, rival, goal)
    fallen = _fallen_metric(lead, goal)
    if lead[AIM].low > 0 and fallen is None:
        return ChosenWeights(fit(dev), None, held_out, over_baselines)

    gain, metric = lead[fallen or AIM], f" {AIM_TITLES[fallen]}" if fallen else ""
    style = f"+.{dev.decimals}f"
    bounds = f"[{gain.low:{style}}, {gain.high:{style}}]"
    _warn_of_fallback(to_beat, f"fitted weights gain {gain.value:{style}}{metric} {bounds} over it")
    return ChosenWeights(rivals[to_beat], to_beat, held_out, over_baselines)


def held_out_winners(dev: Candidates, fit: Callable[[Candidates], Weights]) -> Indices:
    """Each sentence's winner under weights that were fitted on the other folds."""
    rows = np.zeros(len(dev.sizes), dtype=np.intp)
    for held_out in dev.folds():
        rows[held_out] = dev.winners(fit(dev.subset(~held_out)))[held_out]
    return rows


def corpus_scores(dev: Candidates, rows: Indices, goal: Goal) -> dict[str, float]:
    """The score of the winners `rows` under each metric, and under `AIM` the metrics' mix."""
    sums = {name: statistics[rows].sum(axis=0) for name, statistics in dev.statistics.items()}
    scores = {name: float(goal.formulas[name](total)) for name, total in sums.items()}
    return {**scores, AIM: float(goal.value(sums))}


def gains(dev: Candidates, rows: Indices, baseline: Indices, goal: Goal) -> dict[str, Gain]:
    """What the winners `rows` gain over the winners `baseline`, keyed as `corpus_scores` is.

    A sentence counts only if both of its winners have a score.
    """
    paired = dev.is_scored[rows] & dev.is_scored[baseline]
    rows, baseline = rows[paired], baseline[paired]
    both = {
        name: np.stack([statistics[rows], statistics[baseline]])  # [2, sentences, K]
        for name, statistics in dev.statistics.items()
    }
    units = resampling_units(dev, paired)
    # numpy has promised never to change this generator's stream, so a dev set keeps its rule.
    random = np.random.RandomState(0)
    resampled: dict[str, list[np.ndarray]] = {name: [] for name in both}
    for counts in resample_counts(units.max() + 1, RESAMPLES, random):
        for name, statistics in both.items():
            resampled[name].append(counts[units] @ statistics)
    sums = {name: np.stack(each) for name, each in resampled.items()}  # [resamples, 2, K]
    scores = {name: goal.formulas[name](each) for name, each in sums.items()}
    scores[AIM] = goal.value(sums)

    ours, theirs = corpus_scores(dev, rows, goal), corpus_scores(dev, baseline, goal)
    result = {}
    for name, pairs in scores.items():
        low, high = np.percentile(pairs[:, 0] - pairs[:, 1], [2.5, 97.5]).tolist()
        result[name] = Gain(ours[name] - theirs[name], low, high)
    return result


def resampling_units(dev: Candidates, chosen: NDArray[np.bool_]) -> Indices:
    """For each chosen sentence, the unit that the bootstrap draws it with, numbered from 0.

    That is its document, since a document's sentences share their topic and often their rater.
    Where there are too few documents to resample, each sentence is drawn on its own.
    """
    if dev.documents is not None:
        documents, units = np.unique(dev.documents[chosen], return_inverse=True)
        if len(documents) >= MIN_SENTENCES:
            return units
    return np.arange(chosen.sum())


def _can_compare(dev: Candidates, rows: Indices, others: Indices) -> bool:
    return bool((dev.is_scored[rows] & dev.is_scored[others]).sum() >= MIN_SENTENCES)


def _baseline_to_beat(
    dev: Candidates, rivals: dict[str, Weights], preferred: str, goal: Goal
) -> str:
    """The baseline with the best score, unless it is significantly worse in one of the metrics.

    The built-in rule has won on other data, so it takes a significant lead to displace it.
    """
    winners = {name: dev.winners(weights) for name, weights in rivals.items()}
    scores = {name: corpus_scores(dev, rows, goal)[AIM] for name, rows in winners.items()}
    best = max(scores, key=lambda name: (scores[name], name == preferred))
    usual = BUILT_IN if BUILT_IN in rivals else preferred
    if not dev.is_scored.all():
        # Each baseline's mean is then over other sentences, so only a paired gain can be trusted.
        leads = {
            name: gains(dev, rows, winners[usual], goal)[AIM].low
            for name, rows in winners.items()
            if _can_compare(dev, rows, winners[usual])
        }
        return max(
            (name for name in leads if leads[name] > 0), key=leads.__getitem__, default=usual
        )
    if best == usual or len(dev.sizes) < MIN_SENTENCES:
        return BUILT_IN if usual == BUILT_IN else best
    lead = gains(dev, winners[best], winners[usual], goal)
    if _fallen_metric(lead, goal) or (usual == BUILT_IN and lead[AIM].low <= 0):
        return usual
    return best


def _fallen_metric(lead: Mapping[str, Gain], goal: Goal) -> str | None:
    """A metric of the aim that falls significantly. No gain in another metric makes up for it."""
    return next((name for name in goal.aim if lead[name].high < 0), None)


def _warn_of_fallback(baseline: str, reason: str) -> None:
    logger.warning(
        "no gain can be shown, so the rule stays with %s (%s); a larger dev "
        "set, more candidates or more features may show one",
        baseline,
        reason,
    )
