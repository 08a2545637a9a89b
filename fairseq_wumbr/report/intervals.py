"""95% bootstrap intervals of scores, and of the difference between two systems' scores."""

from collections.abc import Mapping

import numpy as np

from fairseq_wumbr.evaluation.metrics import Floats, Scores

RESAMPLES = 1000
SEED = 12345  # sacreBLEU's, so that the resamples are those of its own test


def resampled(systems: Mapping[str, Scores]) -> dict[str, Floats]:
    """Each system's score on the same resamples of the sentences: [RESAMPLES]."""
    size = len(next(iter(systems.values())).statistics)
    generator = np.random.default_rng(SEED)
    found = {name: np.empty(RESAMPLES) for name in systems}
    for resample in range(RESAMPLES):
        counts = np.bincount(generator.choice(size, size), minlength=size).astype(float)
        for name, scores in systems.items():
            found[name][resample] = scores.from_sum(counts @ scores.statistics)
    return found


def interval(values: Floats) -> tuple[float, float]:
    """The least and the greatest, once 2.5% are dropped at each end."""
    ordered, dropped = np.sort(values), len(values) // 40
    return float(ordered[dropped]), float(ordered[-1 - dropped])
