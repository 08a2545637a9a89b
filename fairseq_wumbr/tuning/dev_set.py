"""Chooses the features of a dev set, and computes the arrays that the fit works on."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from tqdm import tqdm

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool, may_win
from fairseq_wumbr.core.rule import VARYING
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.features import stored_names
from fairseq_wumbr.mbr.reranker import Reranker, pool_sizes
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.tuning.candidates import Candidates
from fairseq_wumbr.tuning.corpus_metrics import CorpusMetric
from fairseq_wumbr.tuning.metric_names import Aim
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

logger = logging.getLogger(__name__)

BATCH_SENTENCES = 64
# No score of a model comes near this, and sums and squares of such numbers stay finite.
MAX_FEATURE = 1e100


def default_features(sentences: Sequence[Sentence], settings: Settings, aim: Aim) -> list[str]:
    """The lexical features, and every score that the input gives for all its hypotheses."""
    first = sentences[0]
    hypotheses = [each for sentence in sentences for each in sentence.pool.hypotheses]
    stored = stored_names(hypotheses)
    model_scores = [name for name in ("logprob", "score") if name in stored]
    others = [name for name in stored if not is_computed(name)]
    if partial := {name for each in hypotheses for name in each.features}.difference(stored):
        logger.warning(
            "these features are left out, since some hypotheses lack a finite value: %s",
            ", ".join(sorted(partial)[:10]) + (", …" if len(partial) > 10 else ""),
        )
    utilities = [term.name for term in settings.terms]
    names = ["bleu", "chrf", *utilities, *model_scores, "length", "repeats"]
    # On our decoder's pools, these two were measured to add nothing to the rest. Another tool's
    # score may hold more than its log-probability does.
    if "aggregation" in first.provenance and "logprob" in model_scores and "chrf" in aim:
        names = [name for name in names if name not in ("bleu", "score")]
    # Without model scores, only the order of an n-best list shows what the model preferred.
    if not model_scores and first.provenance.get("search") != "sampling":
        names.append("rank")
    if len(first.records) > 1:
        names += [f"member{member}" for member in range(first.members)]
    return list(dict.fromkeys([*names, *others]))


def gather_candidates(
    pools: Sequence[Pool],
    references: Sequence[Sequence[str]],
    reranker: Reranker,
    metrics: Mapping[str, CorpusMetric],
    lowercase: bool = False,
) -> Candidates:
    """Each distinct candidate, with the features of `reranker` and the statistics of `metrics`.

    `references` has the human translations for each pool. With `lowercase`, metrics ignore case.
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
    """M, N and refs for a rule's signature: each the largest found, or `var` if that is rare."""
    sizes = [pool_sizes(pool) for pool in pools]
    usual: dict[str, int | str | None] = {}
    for key in sizes[0]:
        counts = Counter(each[key] or 0 for each in sizes)
        largest = max(counts)
        usual[key] = (largest or None) if 2 * counts[largest] >= len(pools) else VARYING
    return usual
