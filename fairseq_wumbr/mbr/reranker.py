"""Minimum Bayes risk selection: the one implementation behind every command and the API."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Pool
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.mbr.confidence import pool_confidence
from fairseq_wumbr.mbr.estimate import Estimate
from fairseq_wumbr.mbr.expectation import expectations
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.features import Features, Table
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.word_confidence import word_confidence
from fairseq_wumbr.utilities.building import build_utility
from fairseq_wumbr.utilities.catalogue import UTILITIES, BuildOptions
from fairseq_wumbr.utilities.protocol import Matrix


class Reranker:
    """Chooses among the hypotheses of each pool.

    The utility is built at once, so a bad name or model fails before any other work. `threads`
    is for lexical utilities, which release the GIL; the default is OpenMP's. `device` is for COMET.
    """

    def __init__(self, settings: Settings, threads: int | None = None, device: str | None = None):
        self.settings = settings
        self._source_readers = settings.source_readers
        self._rule = settings.fitted_rule
        self._sizes_checked = False
        options = BuildOptions(
            settings.tokenize, settings.flag("tokenize"), settings.comet_model, threads, device
        )
        self._utility = None
        if settings.terms:
            self._utility = build_utility(settings.terms, options, settings.flag("utility"))
        self._features = Features(settings, options)
        costly = [name for name, entry in UTILITIES.items() if entry.costly]
        # What a pool file should gain. It has keys of their own for the model's two scores.
        self._kept = [
            name
            for name in filter(is_computed, settings.feature_names)
            if (name in settings.features or name in costly) and name not in ("logprob", "score")
        ]

    def load_models(self) -> None:
        """Load the features' models now. Otherwise each waits for a pool that lacks its values."""
        self._features.load_models()

    def decide(self, pools: Iterable[Pool]) -> list[Decision]:
        """One decision for each pool, in order. Many pools at once keep all threads busy."""
        # What overflows is refused by `_check_finite`, in one line.
        with np.errstate(over="ignore", invalid="ignore"):
            return self._decide([self._estimate(pool) for pool in pools])

    def _decide(self, estimates: Sequence[Estimate]) -> list[Decision]:
        if self._rule is not None and estimates:
            self._check_sizes(self._rule, estimates)
        expected: Sequence[Matrix | None] = [None] * len(estimates)
        if self._utility is None:
            utilities = [self._model_scores(estimate) for estimate in estimates]
        else:
            expected = matrices = expectations(self._utility, estimates)
            utilities = [each.scores(e) for each, e in zip(estimates, matrices, strict=True)]
        tables = self._features.tables(estimates, utilities)
        return list(map(self._decision, estimates, expected, utilities, tables))

    def _estimate(self, pool: Pool) -> Estimate:
        if self._source_readers and pool.source is None:
            flag, name = self.settings.flag, self._source_readers[0]
            is_term = any(term.name == name for term in self.settings.terms)
            raise WumbrError(
                f"sentence {pool.id}: {flag('utility') if is_term else 'the feature'} {name} needs "
                f"the source text; give it with {flag('source')}"
            )
        return Estimate(pool, self.settings)

    def _check_sizes(self, rule: Rule, estimates: Sequence[Estimate]) -> None:
        """A search may return a short list now and then, so only the first pools must reach N."""
        sizes = [pool_sizes(each.pool) for each in estimates]
        for each in sizes:
            rule.check_sizes(each, allow_smaller=True)
        if not self._sizes_checked:
            rule.check_sizes(
                {key: max(each[key] or 0 for each in sizes) or None for key in sizes[0]}
            )
            self._sizes_checked = True

    def _model_scores(self, estimate: Estimate) -> Matrix:
        """No MBR: a string's utility is its highest model score."""
        pool, candidates = estimate.pool, estimate.candidates
        scores = np.array([each.score for each in pool.hypotheses], dtype=float)
        if not np.isfinite(scores).all():
            raise WumbrError(
                f"sentence {pool.id}: {self.settings.flag('utility')} none needs the model score "
                'of every hypothesis (a finite "score", which "logprob" does not replace), and '
                "this input lacks it; add that key, or choose another utility"
            )
        best = np.full(len(candidates.texts), -np.inf)
        np.maximum.at(best, candidates.index, scores)
        return best

    def _check_finite(self, pool: Pool, confidence: Confidence) -> None:
        values = confidence.best, confidence.mean, confidence.disagreement or 0
        if not all(map(math.isfinite, values)):
            raise WumbrError(
                f"sentence {pool.id}: the values of {self.settings.flag('utility')} are too large "
                "to add up; scale them down"
            )

    def _decision(
        self, estimate: Estimate, expected: Matrix | None, utilities: Matrix, table: Table
    ) -> Decision:
        """`utilities` and the table's columns have one value for each distinct candidate."""
        pool, candidates = estimate.pool, estimate.candidates

        def by_hypothesis(values: Matrix) -> tuple[float, ...]:
            return tuple(values[candidates.index].tolist())

        scores = None if self._rule is None else _rule_scores(self._rule, table, pool)
        if scores is None and expected is None:
            ranking = candidates.ranking(utilities, rounding=0)  # model scores are no sums of ours
        else:
            ranking = candidates.ranking(utilities if scores is None else scores)
        winner = candidates.index[ranking[0]]
        best = float(utilities.max() if scores is None else utilities[winner])
        if expected is None:
            mean = _mean(np.array([each.score for each in pool.hypotheses], dtype=float))
            confidence, support = Confidence(best, mean), {}
        else:
            confidence = pool_confidence(estimate, expected, best)
            support = dict(zip(estimate.references.members, expected[winner].tolist(), strict=True))
        self._check_finite(pool, confidence)

        words = None
        if self.settings.word_confidence:
            words = word_confidence(candidates.texts[winner], estimate)
        if self._rule is not None:
            own = {name: float(values[winner]) for name, values in table.items()}
            confidence = replace(confidence, predicted=self._rule.predictor.predict(own))

        features = {name: by_hypothesis(values) for name, values in table.items()}
        return Decision(
            _with_features(pool, {name: features[name] for name in self._kept}),
            by_hypothesis(utilities),
            ranking,
            confidence,
            0 if expected is None else estimate.comparisons,
            None if scores is None else by_hypothesis(scores),
            features,
            words,
            support,
        )


def pool_sizes(pool: Pool) -> dict[str, int | None]:
    """M, N and refs, as a signature has them."""
    per_member = Counter(each.member for each in pool.hypotheses)
    references = None if pool.references is None else len(pool.references)
    return {"M": max(per_member) + 1, "N": max(per_member.values()), "refs": references}


def _mean(values: Matrix) -> float:
    """Finite, even where the sum is not."""
    mean = float(values.mean())
    if math.isfinite(mean):
        return mean
    size = np.abs(values).max()
    return float((values / size).mean() * size)


def _rule_scores(rule: Rule, table: Table, pool: Pool) -> Matrix:
    scores: Matrix = np.sum([weight * table[name] for name, weight in rule.weights.items()], 0)
    if not np.isfinite(scores).all():
        raise WumbrError(
            f"sentence {pool.id}: the weighted features of {rule.origin} are too large to add up; "
            "check the input's scores"
        )
    return scores


def _with_features(pool: Pool, features: dict[str, tuple[float, ...]]) -> Pool:
    """The pool with `features` on its hypotheses, where a pool file finds them."""
    if not features:
        return pool
    hypotheses = []
    for place, hypothesis in enumerate(pool.hypotheses):
        computed = {name: values[place] for name, values in features.items()}
        hypotheses.append(replace(hypothesis, features={**hypothesis.features, **computed}))
    return replace(pool, hypotheses=hypotheses)
