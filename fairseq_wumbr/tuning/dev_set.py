"""Chooses the features of a dev set, and computes the arrays that the fit works on."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool, may_win
from fairseq_wumbr.core.rule import GIVEN_SCORES, VARYING
from fairseq_wumbr.evaluation.given_scores import (
    GivenScores,
    check_direction,
    check_order,
)
from fairseq_wumbr.formats.sentences import Sentence
from fairseq_wumbr.mbr.feature_catalogue import is_computed, is_member_feature
from fairseq_wumbr.mbr.features import stored_names
from fairseq_wumbr.mbr.reranker import Reranker, pool_sizes
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.tuning.candidates import Candidates, Indices
from fairseq_wumbr.tuning.corpus_metrics import CorpusMetric
from fairseq_wumbr.tuning.metric_names import Aim
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

logger = logging.getLogger(__name__)

BATCH_SENTENCES = 64
# No score of a model comes near this, and sums and squares of such numbers stay finite.
MAX_FEATURE = 1e100
# The check of given scores uses no more features than this, since each may raise a false alarm.
MAX_CLUES = 5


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
    if len(first.records) > 1 or first.records[0].member_names:
        names += member_features(sentences)
    return list(dict.fromkeys([*names, *others]))


def member_features(sentences: Sequence[Sentence]) -> list[str]:
    return [f"member{member}" for member in range(max(each.members for each in sentences))]


def members_are_systems(sentences: Sequence[Sentence]) -> bool:
    """Whether there are several members, of which one may be better than another throughout.

    That is not so for the posterior samples of one checkpoint, which are all alike.
    """
    first = sentences[0]
    are_samples = first.provenance.get("draws", "0") != "0" and len(first.records) == 1
    return any(each.members > 1 for each in sentences) and not are_samples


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
    sizes, all_texts = [], []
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
            all_texts += texts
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
        texts=all_texts,
    )


def with_given_scores(dev: Candidates, given: GivenScores) -> Candidates:
    """`dev` with the user's scores as its only metric. Equal texts share the mean of theirs."""
    scores = given.by_text()
    rows = [(scores[key], 1.0) if key in scores else (0.0, 0.0) for key in _row_keys(dev)]
    if not any(count for _, count in rows):
        raise WumbrError("none of the candidates has a score; check --members and --samples")
    return replace(dev, statistics={GIVEN_SCORES: np.array(rows)})


def check_scores(dev: Candidates, given: GivenScores, names: Sequence[str]) -> None:
    """Refuse scores that seem to be out of order, going by the features `names` and by length."""
    rows = rows_of_hypotheses(dev, given)

    def clue(name: str) -> Matrix:
        return np.where(rows >= 0, dev.features[name][rows], np.nan)

    # These say little about quality, or nothing that chrF does not.
    weak = ("bleu", "repeats", "rank")
    others = [name for name in names if name not in weak and not is_member_feature(name)]
    clues = list(dict.fromkeys(["chrf", "length", *others]))[:MAX_CLUES]
    check_order(given, {name: clue(name) for name in clues})
    check_direction(given, clue("chrf"))


def rows_of_hypotheses(dev: Candidates, given: GivenScores) -> Indices:
    """For each hypothesis of `given`, its row of `dev`, or -1 if it is not a candidate."""
    row_of = {key: row for row, key in enumerate(_row_keys(dev))}
    keys = zip(given.sentences.tolist(), given.texts, strict=True)
    return np.array([row_of.get(key, -1) for key in keys])


def _row_keys(dev: Candidates) -> Iterator[tuple[int, str]]:
    """Each row's sentence and text."""
    return zip(np.repeat(range(len(dev.sizes)), dev.sizes).tolist(), dev.texts, strict=True)


def usual_sizes(pools: Sequence[Pool]) -> dict[str, int | str | None]:
    """M, N and refs for a rule's signature: each the largest found, or `var` if that is rare."""
    sizes = [pool_sizes(pool) for pool in pools]
    usual: dict[str, int | str | None] = {}
    for key in sizes[0]:
        counts = Counter(each[key] or 0 for each in sizes)
        largest = max(counts)
        usual[key] = (largest or None) if 2 * counts[largest] >= len(pools) else VARYING
    return usual
