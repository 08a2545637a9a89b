"""The paired bootstrap test (Koehn 2004), with the resamples and results of sacreBLEU's."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sacrebleu
from sacrebleu.significance import estimate_ci

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.metrics import Floats, Scores

# Beyond these, a test would take more than a few minutes.
MAX_RESAMPLES = 1_000_000
MAX_RESAMPLED_LINES = 2_000_000_000


class Outcome(NamedTuple):
    interval: float  # half the width of the 95% confidence interval
    p_value: float | None  # None for the baseline


def resampled_scores(systems: Sequence[Scores], resamples: int, seed: int | None) -> Floats:
    """Each system's score on the same resamples of the sentences: [systems, resamples].

    sacreBLEU holds the statistics of all resamples at once, so we draw them one by one.
    """
    random = np.random.default_rng(seed)
    size = len(systems[0].statistics)
    scores = np.empty((len(systems), resamples))
    for resample in range(resamples):
        counts = np.bincount(random.choice(size, size), minlength=size).astype(float)
        scores[:, resample] = [each.from_sum(counts @ each.statistics) for each in systems]
    return scores


def paired_bootstrap(systems: Sequence[Scores], resamples: int) -> tuple[list[Outcome], str]:
    """Compare each system with the first. Also returns the test's signature."""
    seed = os.environ.get("SACREBLEU_SEED", "12345").lower()
    if not (seed == "none" or seed.isdecimal()):
        raise WumbrError(f"SACREBLEU_SEED must be a whole number or none, not {seed!r}")
    resampled = resampled_scores(systems, resamples, None if seed == "none" else int(seed))

    outcomes = [Outcome(float(estimate_ci(resampled[0])[1]), None)]
    for system, scores in zip(systems[1:], resampled[1:], strict=True):
        gap, gaps = abs(system.corpus - systems[0].corpus), np.abs(scores - resampled[0])
        wider = int(np.sum(gaps - gaps.mean() > gap))
        # Counting only wider gaps, sacreBLEU finds a copy of the baseline highly significant.
        p_value = (wider + 1) / (resamples + 1) if gap else 1.0
        outcomes.append(Outcome(float(estimate_ci(scores)[1]), p_value))
    return outcomes, f"bs:{resamples}|seed:{seed}|version:{sacrebleu.__version__}"


# 95% bootstrap intervals of scores, and of the difference between two systems' scores.


RESAMPLES = 1000
SEED = 12345  # sacreBLEU's, so that the resamples are those of its own test


def resampled(systems: Mapping[str, Scores]) -> dict[str, Floats]:
    """Each system's score on the same resamples of the sentences: [RESAMPLES]."""
    scores = resampled_scores(list(systems.values()), RESAMPLES, SEED)
    return dict(zip(systems, scores, strict=True))


def interval(values: Floats) -> tuple[float, float]:
    """The least and the greatest, once 2.5% are dropped at each end."""
    ordered, dropped = np.sort(values), len(values) // 40
    return float(ordered[dropped]), float(ordered[-1 - dropped])
