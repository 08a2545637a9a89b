"""Fits the weights, and keeps them only if they beat the baselines on held-out sentences."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.tuning.ascent import Goal, Weights, fit_weights, keep_length
from fairseq_wumbr.tuning.candidates import Candidates, Indices
from fairseq_wumbr.tuning.choices import BUILT_IN, MBR, Baselines
from fairseq_wumbr.tuning.validation import AIM, Gain, corpus_scores, gains, held_out_winners

logger = logging.getLogger(__name__)

# With fewer, the bootstrap's interval cannot be trusted.
MIN_SENTENCES = 20
SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class Tuned:
    """`fallback` names the baseline that `weights` stand for, where no gain was shown.

    `held_out` has the winners of the cross-validation, and `gains` what they gain over each
    baseline. Both are empty if nothing was fitted.
    """

    weights: Weights
    fallback: str | None
    held_out: Indices | None
    gains: dict[str, dict[str, Gain]]


def tune(dev: Candidates, names: Sequence[str], baselines: Baselines, goal: Goal) -> Tuned:
    """`names` are the features to weigh, which all vary."""
    sentences = len(dev.sizes)
    rivals = dict(baselines.weights)
    if sentences >= MIN_SENTENCES and goal.length_of is not None:
        # Plain MBR may score higher only by its length, which the rule must not take over.
        rivals[MBR] = rounded(keep_length(dev, rivals[MBR], goal.length_of))
    better = _baseline_to_beat(dev, rivals, baselines.for_length, goal)

    if sentences < MIN_SENTENCES or not names:
        reason = f"{sentences} sentence(s) are too few" if names else "no feature varies"
        return _fall_back(Tuned(rivals[better], better, None, {}), reason)

    def fit(part: Candidates) -> Weights:
        weights = fit_weights(part, names, goal)
        return rounded(keep_length(part, weights, goal.length_of) if goal.length_of else weights)

    held_out = held_out_winners(dev, fit)
    found = {
        name: gains(dev, held_out, dev.winners(weights), goal)
        for name, weights in baselines.weights.items()
    }
    over_better = gains(dev, held_out, dev.winners(rivals[better]), goal)
    fallen = _fallen_metric(over_better, goal)
    if over_better[AIM].low > 0 and fallen is None:
        return Tuned(fit(dev), None, held_out, found)
    gain, metric = over_better[fallen or AIM], f" {AIM_TITLES[fallen]}" if fallen else ""
    reason = (
        f"fitted weights gain {gain.value:+.2f}{metric} [{gain.low:+.2f}, {gain.high:+.2f}] over it"
    )
    return _fall_back(Tuned(rivals[better], better, held_out, found), reason)


def _baseline_to_beat(
    dev: Candidates, rivals: dict[str, Weights], preferred: str, goal: Goal
) -> str:
    """The built-in rule has won on other data, so it takes a significant lead to displace it."""
    winners = {name: dev.winners(weights) for name, weights in rivals.items()}
    scores = {name: corpus_scores(dev, rows, goal)[AIM] for name, rows in winners.items()}
    best = max(scores, key=lambda name: (scores[name], name == preferred))
    usual = BUILT_IN if BUILT_IN in rivals else preferred
    if best == usual or len(dev.sizes) < MIN_SENTENCES:
        return BUILT_IN if usual == BUILT_IN else best
    lead = gains(dev, winners[best], winners[usual], goal)
    if _fallen_metric(lead, goal) or (usual == BUILT_IN and lead[AIM].low <= 0):
        return usual
    return best


def _fallen_metric(found: Mapping[str, Gain], goal: Goal) -> str | None:
    """A metric of the aim that falls significantly, which no gain in another makes up for."""
    return next((name for name in goal.aim if found[name].high < 0), None)


def rounded(weights: Weights) -> Weights:
    """Readable, and the same whatever the last bits of a processor's sums."""
    return {name: float(f"{weight:.{SIGNIFICANT_DIGITS}g}") for name, weight in weights.items()}


def _fall_back(tuned: Tuned, reason: str) -> Tuned:
    logger.warning(
        "no gain can be shown, so the rule stays with %s (%s); a larger dev "
        "set, more candidates or more features may show one",
        tuned.fallback,
        reason,
    )
    return tuned
