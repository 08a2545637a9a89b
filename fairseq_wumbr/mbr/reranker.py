"""Runs MBR on pools of hypotheses: the one implementation behind every command and the API.

`rerank` takes the strings of one sentence, and a `Reranker` takes many pools. The equations are in
`expected_utility.py`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fairseq_wumbr.core.cleaning import PoolCleaner
from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, is_blank, may_win
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.scripts import Script, script_of
from fairseq_wumbr.mbr.error_spans import words_and_spans
from fairseq_wumbr.mbr.expected_utility import Estimate, pool_confidence, rank_candidates
from fairseq_wumbr.mbr.feature_catalogue import SEARCH_FEATURES, is_computed
from fairseq_wumbr.mbr.features import Features, FeatureTable
from fairseq_wumbr.mbr.objective import Objective, Valuation
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.catalogue import BuildOptions, depends_on_script, entry_of
from fairseq_wumbr.utilities.protocol import Matrix

#: The number of sentences from which the script of the text is judged.
SCRIPT_SAMPLE = 100


def rerank(
    *members: Sequence[str | Hypothesis],
    source: str | None = None,
    references: Sequence[str | Hypothesis] | None = None,
    matrix: bool = False,
    clean: bool = True,
    **options: Any,
) -> Decision:
    """Choose among the translations of one sentence, given as one list for each member.

    Keep duplicates: they are votes. `options` are the fields of `Settings`, such as `utility`,
    `estimator`, `member_weights` and `rule`. Model weighting needs `Hypothesis` objects with a
    `logprob` in place of strings. `matrix` asks for `Decision.matrix`. Without `clean`, subword
    marks and a model's special tokens stay in the text.

    The utility is built on each call, so for a neural one or for many sentences use a `Reranker`.

    >>> rerank(["Thanks", "Thank you", "Thank you"]).output
    'Thank you'
    """
    settings = Settings(**options, flag_prefix="")
    hypotheses = [
        replace(hypothesis, member=number)
        for number, member in enumerate(members)
        for hypothesis in _as_hypotheses(member, f"member {number}")
    ]
    separate = None if references is None else _as_hypotheses(references, "references")
    count = max((each.member + 1 for each in separate or hypotheses), default=0)
    weights = options.get("member_weights")
    if weights is not None and len(weights) != count:
        raise WumbrError(f"member_weights needs one weight for each of {count} member(s)")
    pool = Pool(0, hypotheses, source, separate)
    check_choice(pool, settings, "rerank", "references or member_weights")
    return Reranker(settings, clean=clean).decide([pool], matrices=matrix)[0]


def _as_hypotheses(given: Sequence[str | Hypothesis], name: str) -> list[Hypothesis]:
    # A string is a sequence too, and would pass as a list of letters.
    items = [] if isinstance(given, str) else list(given)
    if not items or not all(isinstance(item, str | Hypothesis) for item in items):
        raise WumbrError(
            f"{name} must be a list of one or more strings; pass several members as "
            "rerank(first, second), and call once for each sentence"
        )
    return [Hypothesis(item) if isinstance(item, str) else item for item in items]


class Reranker:
    """Chooses among the hypotheses of each pool.

    The utility is built at once, so a bad name or model fails before any other work. `threads`
    is for lexical utilities, which release the GIL; the default is OpenMP's. `device` is for neural
    models. With `clean`, subword marks and special tokens are taken out of the text first.
    """

    def __init__(
        self,
        settings: Settings,
        threads: int | None = None,
        device: str | None = None,
        *,
        clean: bool = True,
    ):
        self.settings = settings
        self._clean = clean
        # A command chooses one script for its whole job. Otherwise we judge it from the pools.
        self._script_is_fixed = settings.script is not None
        self._recent_texts: list[str] = []
        self._source_readers = settings.source_readers
        self._rule = settings.fitted_rule
        self._by_model_score = not settings.terms
        self._sizes_checked = False
        self._build(settings.build_options(threads, device))
        # The computed features that each hypothesis keeps, so that a pool file stores them.
        asked = [name for name in settings.features if name not in SEARCH_FEATURES]
        self._kept = list(dict.fromkeys([*filter(is_computed, asked), *settings.neural_names]))

    def load_models(self) -> None:
        """Load all models now. Otherwise some wait for a pool that lacks their stored values."""
        self._objective.load_models()
        self._features.load_models()

    def decide(self, pools: Iterable[Pool], *, matrices: bool = False) -> list[Decision]:
        """One decision for each pool, in order. Many pools at once keep all threads busy.

        With `matrices`, each has its `Decision.matrix`.
        """
        pools = list(pools)
        if self._clean:
            pools = list(map(PoolCleaner().seeing(pools).clean, pools))
        if self.settings.follows_script:
            self._follow_script(pools)
        # An overflow is reported below as one clear error, so NumPy need not warn of it.
        with np.errstate(over="ignore", invalid="ignore"):
            estimates = [self._estimate(pool) for pool in pools]
            if self._rule is not None and estimates:
                self._check_sizes(self._rule, pools)
            valuations = self._objective.values(estimates, matrices)
            tables = self._features.tables(estimates, [each.terms for each in valuations])
            return list(map(self._decision, estimates, valuations, tables))

    def _estimate(self, pool: Pool) -> Estimate:
        if self._source_readers and pool.source is None:
            flag, name = self.settings.flag, self._source_readers[0]
            is_term = any(term.name == name for term in self.settings.terms)
            raise WumbrError(
                f"sentence {pool.id}: {flag('utility') if is_term else 'the feature'} {name} needs "
                f"the source text; give it with {flag('source')}"
            )
        return Estimate(pool, self.settings)

    def _decision(self, estimate: Estimate, valuation: Valuation, table: FeatureTable) -> Decision:
        pool, candidates = estimate.pool, estimate.candidates
        totals = None if self._rule is None else rule_scores(self._rule, table, pool)
        ranking = self._ranking(estimate, valuation.utilities, totals)
        winner = candidates.index[ranking[0]]
        confidence = self._confidence(estimate, valuation, table, winner)

        words = spans = None
        if self.settings.word_confidence:
            output, threshold = candidates.texts[winner], self.settings.span_threshold
            words, spans = words_and_spans(output, estimate, threshold, self._rule)
        support = {}
        if valuation.by_member is not None:
            support = member_support(estimate, valuation.by_member, winner)
        matrix = valuation.matrix
        if matrix is not None:
            matrix = matrix[np.ix_(candidates.index, estimate.references.index)]

        def by_hypothesis(values: Matrix) -> tuple[float, ...]:
            """Repeats each distinct candidate's value for all of its copies."""
            return tuple(values[candidates.index].tolist())

        known = valuation.terms | table
        kept = {name: by_hypothesis(known[name]) for name in self._kept if name in known}
        return Decision(
            pool=_with_features(pool, kept),
            utilities=by_hypothesis(valuation.utilities),
            ranking=ranking,
            confidence=confidence,
            comparisons=valuation.comparisons,
            scores=None if totals is None else by_hypothesis(totals),
            features={name: by_hypothesis(values) for name, values in table.items()},
            words=words,
            spans=spans,
            support=support,
            matrix=matrix,
            rule=self._rule,
        )

    def _ranking(
        self, estimate: Estimate, utilities: Matrix, totals: Matrix | None
    ) -> tuple[int, ...]:
        """By the rule's `totals` if there is a rule, and otherwise by the `utilities`."""
        pool, candidates = estimate.pool, estimate.candidates
        if totals is not None:
            ranking = rank_candidates(candidates, totals)
            if may_win(pool, pool.hypotheses[ranking[0]].text):
                return ranking
            # An empty hypothesis came first, and may not win. All empty ones move to the end.
            return tuple(sorted(ranking, key=lambda i: not pool.hypotheses[i].text.strip()))
        if self._by_model_score:
            # These come straight from the input, so there is no rounding of ours to allow for.
            return rank_candidates(candidates, utilities, rounding=0)
        return rank_candidates(candidates, utilities)

    def _confidence(
        self, estimate: Estimate, valuation: Valuation, table: FeatureTable, winner: int
    ) -> Confidence:
        pool, candidates, utilities = estimate.pool, estimate.candidates, valuation.utilities
        # A rule's winner need not have the highest expected utility.
        best_utility = float(utilities.max() if self._rule is None else utilities[winner])
        if valuation.by_member is not None:
            confidence = pool_confidence(estimate, valuation.by_member, best_utility)
        else:
            # There is no exact utility matrix, so `mean` is the average of what was ranked.
            values = utilities[candidates.index]
            if self._by_model_score:
                values = np.array([each.score for each in pool.hypotheses], float)
            confidence = Confidence(best=best_utility, mean=_mean_without_overflow(values))

        numbers = confidence.best, confidence.mean, confidence.disagreement or 0
        if not all(map(math.isfinite, numbers)):
            raise WumbrError(
                f"sentence {pool.id}: the values of {self.settings.flag('utility')} are too large "
                "to add up; scale them down"
            )
        if self._rule is None:
            return confidence
        if is_blank(pool.source, candidates.texts[winner]):
            return replace(confidence, predicted=self._rule.predictor.highest)
        features = {name: float(values[winner]) for name, values in table.items()}
        return replace(confidence, predicted=self._rule.predict(features))

    def _check_sizes(self, rule: Rule, pools: Sequence[Pool]) -> None:
        """Refuse pools of another size than the rule was fitted on.

        A search may return a short list now and then. So no pool may be larger, but only one pool
        of the first batch has to reach the full size.
        """
        sizes = [pool_sizes(pool) for pool in pools]
        for each in sizes:
            rule.check_sizes(each, allow_smaller=True)
        if not self._sizes_checked:
            largest = {key: max(each[key] or 0 for each in sizes) or None for key in sizes[0]}
            rule.check_sizes(largest)
            self._sizes_checked = True

    def _follow_script(self, pools: Sequence[Pool]) -> None:
        """Make sure that the tokenizer can find the words of these pools.

        If the job has fixed its script, text in another one is refused. Otherwise we switch.
        """
        if self._script_is_fixed:
            self._recent_texts += [pool.hypotheses[0].text for pool in pools if pool.hypotheses]
            if len(self._recent_texts) >= SCRIPT_SAMPLE:
                where = f"up to sentence {pools[-1].id}"
                check_script(self.settings, self._recent_texts[::5], where)
                self._recent_texts.clear()
            return
        for start in range(0, len(pools), SCRIPT_SAMPLE):
            lists = [pool.hypotheses for pool in pools[start : start + SCRIPT_SAMPLE]]
            # Up to four hypotheses of each pool, spread over its list.
            found = script_of(h.text for own in lists for h in own[:: len(own) // 4 + 1])
            if not (self.settings.script or Script.SPACED).serves(found):
                self._switch_script(found)

    def _switch_script(self, script: Script) -> None:
        """Build the utilities that split words again. The others keep their loaded models."""
        self.settings = replace(self.settings, script=script)
        options = self.settings.build_options(self._options.threads, self._options.device)
        for name, built in self._options.built.items():
            if not depends_on_script(name):
                options.built[name] = built
        self._build(options)

    def _build(self, options: BuildOptions) -> None:
        self._options = options
        self._objective = Objective(self.settings, options)
        self._features = Features(self.settings, options)


def rule_scores(rule: Rule, table: FeatureTable, pool: Pool) -> Matrix:
    """What a rule ranks by: Σ weight × feature, for each candidate."""
    scores: Matrix = np.sum([weight * table[name] for name, weight in rule.weights.items()], 0)
    if not np.isfinite(scores).all():
        raise WumbrError(
            f"sentence {pool.id}: the weighted features of {rule.origin} are too large to add up; "
            "check the input's scores"
        )
    return scores


def member_support(estimate: Estimate, by_member: Matrix, winner: int) -> dict[int, float]:
    """By member number, the winner's mean utility against that member's references."""
    return dict(zip(estimate.references.members, by_member[winner].tolist(), strict=True))


def pool_sizes(pool: Pool) -> dict[str, int | None]:
    """M, N and the number of separate references, under their names in a signature."""
    per_member = Counter(each.member for each in pool.hypotheses)
    references = None if pool.references is None else len(pool.references)
    return {"M": max(per_member) + 1, "N": max(per_member.values()), "refs": references}


def check_script(settings: Settings, texts: Sequence[str], where: str) -> None:
    """Refuse `texts` whose words the job's tokenizer cannot find."""
    found = script_of(texts, share=0.5)
    if settings.follows_script and not (settings.script or Script.SPACED).serves(found):
        raise WumbrError(
            f"{where}, much of the text is {found.value}, but the job began with the tokenizer "
            f"{settings.tokenizer}; give {settings.flag('tokenize')} {found.tokenizer}, or the one "
            "that you want for all of it"
        )


def check_choice(pool: Pool, settings: Settings, where: str, advice: str) -> None:
    """Refuse to choose between two systems that would only be compared with each other."""
    has_two = [each.member for each in pool.hypotheses] == [0, 1] and pool.references is None
    has_tie_breaker = settings.rule or settings.member_weights or settings.weighting == "model"
    # A scorer, or a model that reads the source, can tell them apart. So may a user's function.
    only_compares = all(
        (entry := entry_of(term.name)) and not (entry.scorer or entry.needs_source)
        for term in settings.terms
    )
    if has_two and settings.terms and only_compares and not has_tie_breaker:
        raise WumbrError(
            f"{where}: two systems can only be compared with each other, so the choice would be "
            f"arbitrary; fit a rule with `wumbr tune`, add a third system, or give {advice}"
        )


def _mean_without_overflow(values: Matrix) -> float:
    """The mean of finite `values`, which is finite even if their sum is not."""
    mean = float(values.mean())
    if math.isfinite(mean):
        return mean
    size = np.abs(values).max()
    return float((values / size).mean() * size)


def _with_features(pool: Pool, features: dict[str, tuple[float, ...]]) -> Pool:
    """The pool with `features` added to its hypotheses, from where a pool file is written."""
    if not features:
        return pool
    hypotheses = []
    for place, hypothesis in enumerate(pool.hypotheses):
        computed = {name: values[place] for name, values in features.items()}
        hypotheses.append(replace(hypothesis, features={**hypothesis.features, **computed}))
    return replace(pool, hypotheses=hypotheses)
