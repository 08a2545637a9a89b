"""What a way of choosing gains on sentences that it was not fitted on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.tuning.ascent import Goal, Weights
from fairseq_wumbr.tuning.candidates import Candidates, Indices

FOLDS = 5
RESAMPLES = 1000
AIM = "aim"


@dataclass(frozen=True)
class Gain:
    """With the bounds of its 95% interval, from a paired bootstrap."""

    value: float
    low: float
    high: float


def folds(sentences: int) -> Iterator[NDArray[np.bool_]]:
    """Runs of neighbours, so that a document seldom helps to fit its own sentences."""
    fold = np.arange(sentences) * FOLDS // sentences
    return (fold == number for number in np.unique(fold))


def held_out_winners(dev: Candidates, fit: Callable[[Candidates], Weights]) -> Indices:
    """Each sentence's winner under weights that were fitted on the other folds."""
    rows = np.zeros(len(dev.sizes), dtype=np.intp)
    for held_out in folds(len(rows)):
        rows[held_out] = dev.winners(fit(dev.subset(~held_out)))[held_out]
    return rows


def corpus_scores(dev: Candidates, rows: Indices, goal: Goal) -> dict[str, float]:
    """By metric, and under `AIM` their mix."""
    sums = {name: statistics[rows].sum(axis=0) for name, statistics in dev.statistics.items()}
    scores = {name: float(goal.formulas[name](total)) for name, total in sums.items()}
    return {**scores, AIM: float(goal.value(sums))}


def gains(dev: Candidates, rows: Indices, baseline: Indices, goal: Goal) -> dict[str, Gain]:
    """What `rows` gain over `baseline`, with the keys of `corpus_scores`."""
    size = len(rows)
    random = np.random.RandomState(0)  # whose stream numpy has promised never to change
    chosen = {
        name: np.stack([statistics[rows], statistics[baseline]])
        for name, statistics in dev.statistics.items()
    }
    resampled: dict[str, list[np.ndarray]] = {name: [] for name in chosen}
    for _ in range(RESAMPLES):
        counts = np.bincount(random.randint(size, size=size), minlength=size).astype(float)
        for name, both in chosen.items():
            resampled[name].append(counts @ both)
    sums = {name: np.stack(each) for name, each in resampled.items()}  # [resamples, 2, K]
    scores = {name: goal.formulas[name](each) for name, each in sums.items()}
    scores[AIM] = goal.value(sums)
    ours, theirs = corpus_scores(dev, rows, goal), corpus_scores(dev, baseline, goal)
    return {
        name: Gain(ours[name] - theirs[name], *np.percentile(pairs @ [1, -1], [2.5, 97.5]).tolist())
        for name, pairs in scores.items()
    }
