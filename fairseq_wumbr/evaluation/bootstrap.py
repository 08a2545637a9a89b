"""Bootstrap resampling of sentences (Koehn 2004), for intervals and the paired significance test.

The test draws the same resamples as sacreBLEU's, and so gives the same results.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sacrebleu
from sacrebleu.significance import estimate_ci

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.metrics import Floats, Scores

RESAMPLES = 1000
SEED = 12345  # sacreBLEU's default
# Beyond these, a test would take more than a few minutes.
MAX_RESAMPLES = 1_000_000
MAX_RESAMPLED_LINES = 2_000_000_000


def resample_counts(
    size: int, resamples: int, random: np.random.Generator | np.random.RandomState
) -> Iterator[Floats]:
    """For each resample, how often each of `size` sentences was drawn.

    `counts @ statistics` is then the resample's summed statistics. Drawing one resample at a time
    keeps the memory small, where sacreBLEU holds them all at once.
    """
    for _ in range(resamples):
        yield np.bincount(random.choice(size, size), minlength=size).astype(float)


def resampled_scores(systems: Sequence[Scores], resamples: int, seed: int | None) -> Floats:
    """Each system's score on the same resamples of the sentences: [systems, resamples]."""
    size, random = len(systems[0].statistics), np.random.default_rng(seed)
    scores = np.empty((len(systems), resamples))
    for resample, counts in enumerate(resample_counts(size, resamples, random)):
        scores[:, resample] = [each.from_sum(counts @ each.statistics) for each in systems]
    return scores


def resampled(systems: Mapping[str, Scores]) -> dict[str, Floats]:
    """`resampled_scores` by the systems' names, with the default resamples and seed."""
    scores = resampled_scores(list(systems.values()), RESAMPLES, SEED)
    return dict(zip(systems, scores, strict=True))


def interval(values: Floats) -> tuple[float, float]:
    """The 95% interval of resampled values: their range, once 2.5% are dropped at each end."""
    ordered, dropped = np.sort(values), len(values) // 40
    return float(ordered[dropped]), float(ordered[-1 - dropped])


class Significance(NamedTuple):
    interval: float  # half the width of the 95% confidence interval
    p_value: float | None  # None for the baseline


def paired_bootstrap(systems: Sequence[Scores], resamples: int) -> tuple[list[Significance], str]:
    """Compare each system with the first. Also returns the test's signature."""
    seed = os.environ.get("SACREBLEU_SEED", str(SEED)).lower()
    if not (seed == "none" or seed.isdecimal()):
        raise WumbrError(f"SACREBLEU_SEED must be a whole number or none, not {seed!r}")
    baseline, *others = resampled_scores(systems, resamples, None if seed == "none" else int(seed))

    results = [Significance(float(estimate_ci(baseline)[1]), None)]
    for system, scores in zip(systems[1:], others, strict=True):
        gap, gaps = abs(system.corpus - systems[0].corpus), np.abs(scores - baseline)
        wider = int(np.sum(gaps - gaps.mean() > gap))
        # A copy of the baseline has no wider gap, so sacreBLEU calls it highly significant.
        p_value = (wider + 1) / (resamples + 1) if gap else 1.0
        results.append(Significance(float(estimate_ci(scores)[1]), p_value))
    return results, f"bs:{resamples}|seed:{seed}|version:{sacrebleu.__version__}"
