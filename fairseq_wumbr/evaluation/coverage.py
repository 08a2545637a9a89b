"""Quality against coverage: how good the outputs are when only the most confident are kept."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.evaluation.metrics import Floats, Scores

PERCENTS = range(1, 101)
SHUFFLES = 100


@dataclass(frozen=True)
class Curve:
    quality: Floats  # [100]: the corpus score of what is kept, at a coverage of 1%, 2%, ... 100%

    def at(self, percent: int) -> float:
        return float(self.quality[percent - 1])

    @property
    def area(self) -> float:
        return float(self.quality.mean())


def curves(signals: Mapping[str, Floats], scores: Scores) -> dict[str, Curve]:
    """One curve for each signal (higher is more confident), then `random` and `oracle`."""
    rng = np.random.default_rng(0)
    size = len(scores.sentences)
    # Test sets are often sorted, by document or by length, so position must not break ties.
    tie_break = rng.random(size)
    kept = np.array([-(-percent * size // 100) for percent in PERCENTS])

    def quality(signal: Floats) -> Floats:
        totals = scores.statistics[np.lexsort((tie_break, -signal))].cumsum(axis=0)
        return np.array([scores.from_sum(total) for total in totals[kept - 1]])

    result = {name: Curve(quality(signal)) for name, signal in signals.items()}
    result["random"] = Curve(np.mean([quality(rng.random(size)) for _ in range(SHUFFLES)], axis=0))
    result["oracle"] = Curve(quality(scores.sentences))
    return result


def auroc(inside: Floats, outside: Floats) -> float:
    """The chance that a value of `inside` is above one of `outside`; a tie counts half."""
    ordered = np.sort(outside)
    below = np.searchsorted(ordered, inside, "left") + np.searchsorted(ordered, inside, "right")
    return float(below.mean() / (2 * len(outside)))
