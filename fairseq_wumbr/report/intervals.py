"""95% bootstrap intervals of scores, and of the difference between two systems' scores."""

from collections.abc import Mapping

import numpy as np

from fairseq_wumbr.evaluation.metrics import Floats, Scores
from fairseq_wumbr.evaluation.significance import resampled_scores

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
