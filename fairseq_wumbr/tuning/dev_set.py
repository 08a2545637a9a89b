"""From a dev set's pools and references to the arrays that the fit works on."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from tqdm import tqdm

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool, may_win
from fairseq_wumbr.core.rule import VARYING
from fairseq_wumbr.mbr.reranker import Reranker, pool_sizes
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.corpus_metrics import CorpusMetric
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

BATCH_SENTENCES = 64
# No score of a model comes near this, and sums and squares of such numbers stay finite.
MAX_FEATURE = 1e100


def gather_candidates(
    pools: Sequence[Pool],
    references: Sequence[Sequence[str]],
    reranker: Reranker,
    metrics: Mapping[str, CorpusMetric],
    lowercase: bool = False,
) -> Candidates:
    """`references` has each pool's own. The features are those that `reranker` computes.

    With `lowercase`, the `metrics` ignore case.
    """
    sizes = []
    features: dict[str, list[float]] = {name: [] for name in reranker.settings.feature_names}
    statistics: dict[str, list[Matrix]] = {name: [] for name in metrics}
    starts = range(0, len(pools), BATCH_SENTENCES)
    for start in tqdm(starts, "features", unit=" batches", disable=None, delay=2, leave=False):
        comparisons = []
        batch = slice(start, start + BATCH_SENTENCES)
        for decision, own in zip(reranker.decide(pools[batch]), references[batch], strict=True):
            pool, distinct = decision.pool, sorted(decision.ranking)
            distinct = [place for place in distinct if may_win(pool, pool.hypotheses[place].text)]
            sizes.append(len(distinct))
            for name, values in features.items():
                values += [decision.features[name][place] for place in distinct]
            texts = [pool.hypotheses[place].text for place in distinct]
            if lowercase:
                texts, own = [text.lower() for text in texts], [text.lower() for text in own]
            comparisons.append(Comparison(texts, own, pool.source))
        for name, metric in metrics.items():
            statistics[name] += metric.statistics(comparisons)
    for name, values in features.items():
        if max(map(abs, values)) > MAX_FEATURE:
            raise WumbrError(
                f"the feature {name} has values beyond {MAX_FEATURE:g}; scale them down, or leave "
                "it out of --features"
            )
    return Candidates(
        np.array(sizes),
        {name: np.array(values) for name, values in features.items()},
        {name: np.concatenate(rows) for name, rows in statistics.items()},
    )


def usual_sizes(pools: Sequence[Pool]) -> dict[str, int | str | None]:
    """M, N and refs for a rule's signature: the largest, if half of the pools reach it."""
    sizes = [pool_sizes(pool) for pool in pools]
    usual: dict[str, int | str | None] = {}
    for key in sizes[0]:
        counts = Counter(each[key] or 0 for each in sizes)
        largest = max(counts)
        usual[key] = (largest or None) if 2 * counts[largest] >= len(pools) else VARYING
    return usual
