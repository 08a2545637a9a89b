"""Gains in sacreBLEU's scores, averaged over seeds, with paired bootstrap intervals."""

from collections.abc import Sequence

import numpy as np

from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions

METRICS = ("bleu", "chrf")
RESAMPLES = 1000


def paired_gain(
    metric: str,
    ours: Sequence[Sequence[str]],
    theirs: Sequence[Sequence[str]],
    references: Sequence[str],
    tokenize: str = "13a",
) -> tuple[float, str]:
    """The mean score of `theirs`, and the mean gain of `ours` with its 95% interval.

    Both have one list of lines for each seed. Sentences are resampled, the same for all of them.
    """
    scores = make_scorer(metric, [references], None, MetricOptions(tokenize))([*ours, *theirs])
    size = len(references)
    counts = np.random.RandomState(1).multinomial(size, np.full(size, 1 / size), RESAMPLES)
    weights = np.vstack([np.ones(size), counts])
    table = np.array(
        [[each.from_sum(sums) for sums in weights @ each.statistics] for each in scores]
    )
    baseline = table[len(ours) :].mean(axis=0)
    gain, *resampled = table[: len(ours)].mean(axis=0) - baseline
    low, high = np.percentile(resampled, [2.5, 97.5])
    return baseline[0], f"{gain:+.2f} [{low:+.2f}, {high:+.2f}]"
