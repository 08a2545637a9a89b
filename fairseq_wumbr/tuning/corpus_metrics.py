"""Corpus metrics as functions of summed statistics, for many sums at once.

The sums need not be whole numbers, so the metric of a weighted choice of candidates is defined too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.utilities.catalogue import BuildOptions
from fairseq_wumbr.utilities.edit_rates import EDIT_RATES, error_rate
from fairseq_wumbr.utilities.lexical import Bleu, Chrf
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

_CHRF_BETA = 2


@dataclass(frozen=True)
class CorpusMetric:
    """`statistics` gives [candidates, K] for each comparison, against all of its references.

    `corpus` turns sums [..., K] into scores [...], and `sentence` does that for single rows.
    """

    statistics: Callable[[Sequence[Comparison]], list[Matrix]]
    corpus: Callable[[Matrix], Matrix]
    sentence: Callable[[Matrix], Matrix]


def corpus_metric(name: str, options: BuildOptions) -> CorpusMetric:
    """The metric of that name. An error rate is taken from 100, so that higher is better."""
    if name == "bleu":
        statistics = Bleu(options.tokenize, options.threads, options.tokenize_flag).statistics
        return CorpusMetric(statistics, bleu, lambda rows: bleu(rows, effective_order=True))
    if name in EDIT_RATES:
        return CorpusMetric(
            EDIT_RATES[name](options.threads, options.asian).statistics,
            lambda sums: 100 - error_rate(name, sums),
            lambda rows: np.maximum(0, 100 - error_rate(name, rows)),
        )
    if name == "comet":
        return CorpusMetric(_comet_statistics(options), mean, mean)
    return CorpusMetric(Chrf(name == "chrf++", options.threads).statistics, chrf, chrf)


def bleu(sums: Matrix, effective_order: bool = False) -> Matrix:
    """sacreBLEU's BLEU. A row has two lengths, four counts of matches and four of n-grams."""
    length, reference, matches, totals = sums[..., 0], sums[..., 1], sums[..., 2:6], sums[..., 6:]
    present = totals > 0
    # Exponential smoothing: the orders without a match count 1/2, 1/4 and so on.
    smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches <= 0, axis=-1))
    logs = np.where(present, np.log(smoothed / np.where(present, totals, 1)), 0)
    orders = present.sum(-1)
    brevity = np.minimum(0, 1 - _ratio(reference, length))
    score = 100 * np.exp(brevity + logs.sum(-1) / np.maximum(orders, 1))
    defined = (matches[..., 0] > 0) & (effective_order | (orders == 4))
    return np.where(defined, score, 0.0)


def chrf(sums: Matrix) -> Matrix:
    """sacreBLEU's chrF. For each order, a row has the n-grams of both sides and their matches."""
    own, reference, matches = sums[..., 0::3], sums[..., 1::3], sums[..., 2::3]
    orders = ((own > 0) & (reference > 0)).sum(-1)
    precision = _ratio(_ratio(matches, own).sum(-1), orders)
    recall = _ratio(_ratio(matches, reference).sum(-1), orders)
    factor = _CHRF_BETA**2
    return 100 * _ratio((1 + factor) * precision * recall, factor * precision + recall)


def mean(sums: Matrix) -> Matrix:
    """The mean of sentence scores. A row has their sum and their number."""
    return _ratio(sums[..., 0], sums[..., 1])


def _ratio(top: Matrix, bottom: Matrix) -> Matrix:
    """0 where `bottom` is 0."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), 0.0)


def _comet_statistics(options: BuildOptions) -> Callable[[Sequence[Comparison]], list[Matrix]]:
    from fairseq_wumbr.utilities.comet import Comet

    model = Comet(options.comet_model, options.device, options.neural_precision)

    def statistics(batch: Sequence[Comparison]) -> list[Matrix]:
        scores = [matrix.mean(axis=1) for matrix in model.matrices(batch)]
        return [np.stack([each, np.ones_like(each)], axis=1) for each in scores]

    return statistics
