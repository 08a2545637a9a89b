"""sacreBLEU's paired bootstrap test (Koehn 2004), run on the statistics of any of our metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sacrebleu.metrics.base import Score, Signature
from sacrebleu.significance import PairedTest

from fairseq_wumbr.evaluation.metrics import Scores

# sacreBLEU holds every resample's statistics at once: 80 bytes for each line of each, with chrF.
MAX_RESAMPLED_LINES = 50_000_000


class Outcome(NamedTuple):
    interval: float  # half the width of the 95% confidence interval
    p_value: float | None  # None for the baseline


def paired_bootstrap(systems: Sequence[Scores], resamples: int) -> tuple[list[Outcome], str]:
    """Compare each system with the first. Also returns the test's signature."""
    named: Any = [(str(index), scores.statistics) for index, scores in enumerate(systems)]
    metric: Any = _Precomputed(systems[0])
    test = PairedTest(named, {"": metric}, None, test_type="bs", n_samples=resamples)
    signatures, table = test()
    results: Any = table[systems[0].metric]

    outcomes = [Outcome(float(results[0].ci), None)]
    for result in results[1:]:
        # sacreBLEU counts resamples that differ by strictly more, so it finds a copy of the
        # baseline highly significant.
        tied = result.score == results[0].score
        outcomes.append(Outcome(float(result.ci), 1.0 if tied else result.p_value))
    return outcomes, str(signatures[systems[0].metric])


class _Precomputed:
    """The part of a sacreBLEU metric that its test calls. The "hypotheses" are statistics."""

    def __init__(self, scores: Scores) -> None:
        self._scores = scores

    def _extract_corpus_statistics(self, statistics: Any, _references: None) -> Any:
        return statistics

    def _aggregate_and_compute(self, statistics: Any) -> Score:
        return self._compute_score_from_stats(statistics.sum(axis=0))

    def _compute_score_from_stats(self, total: Any) -> Score:
        return Score(self._scores.metric, self._scores.from_sum(total))

    def get_signature(self) -> Signature:
        return Signature({"num_refs": None})
