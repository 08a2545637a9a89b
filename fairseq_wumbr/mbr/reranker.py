"""Minimum Bayes risk selection: the one implementation behind every command and the API."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.cleaning import PoolCleaner
from fairseq_wumbr.core.decision import Confidence, Decision
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool, is_blank, may_win
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.core.scripts import Script, script_of
from fairseq_wumbr.mbr.expected_utility import Estimate, pool_confidence
from fairseq_wumbr.mbr.feature_names import is_computed
from fairseq_wumbr.mbr.features import Features, Table
from fairseq_wumbr.mbr.objective import Objective, Valuation
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.word_confidence import word_confidence
from fairseq_wumbr.utilities.catalogue import BuildOptions, entry_of
from fairseq_wumbr.utilities.protocol import Matrix

# So many sentences show what a job's text is like.
SAMPLE = 100


class Reranker:
    """Chooses among the hypotheses of each pool.

    The utility is built at once, so a bad name or model fails before any other work. `threads`
    is for lexical utilities, which release the GIL; the default is OpenMP's. `device` is for neural
    models. With `clean`, subword marks and a model's own tokens are taken out of the text first.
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
        # A command has chosen the script for its whole job. Otherwise the pools show it.
        self._script_is_fixed = settings.script is not None
        self._recent_texts: list[str] = []
        self._source_readers = settings.source_readers
        self._rule = settings.fitted_rule
        self._has_terms = bool(settings.terms)
        self._sizes_checked = False
        self._build(settings.build_options(threads, device))
        # What a pool file should gain. It has keys of their own for the model's two scores.
        asked = [name for name in settings.features if name not in ("logprob", "score")]
        self._kept = list(dict.fromkeys([*filter(is_computed, asked), *settings.costly_names]))

    def load_models(self) -> None:
        """Load all models now. Otherwise some wait for a pool that lacks their values."""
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
        # What overflows is refused by `_check_finite`, in one line.
        with np.errstate(over="ignore", invalid="ignore"):
            estimates = [self._estimate(pool) for pool in pools]
            if self._rule is not None and estimates:
                self._check_sizes(self._rule, estimates)
            valuations = self._objective.values(estimates, matrices)
            tables = self._features.tables(estimates, [each.terms for each in valuations])
            return list(map(self._decision, estimates, valuations, tables))

    def _build(self, options: BuildOptions) -> None:
        self._options = options
        self._objective = Objective(self.settings, options)
        self._features = Features(self.settings, options)

    def _follow_script(self, pools: Sequence[Pool]) -> None:
        """No text may be compared under a tokenizer that cannot find its words."""
        if not self._script_is_fixed:
            for start in range(0, len(pools), SAMPLE):
                lists = [pool.hypotheses for pool in pools[start : start + SAMPLE]]
                found = script_of(h.text for own in lists for h in own[:: len(own) // 4 + 1])
                if not (self.settings.script or Script.SPACED).serves(found):
                    self._take_script(found)
            return
        self._recent_texts += [pool.hypotheses[0].text for pool in pools if pool.hypotheses]
        if len(self._recent_texts) >= SAMPLE:
            check_script(self.settings, self._recent_texts[::5], f"up to sentence {pools[-1].id}")
            self._recent_texts.clear()

    def _take_script(self, script: Script) -> None:
        """Build the utilities again, but load no model twice."""
        self.settings = replace(self.settings, script=script)
        options = self.settings.build_options(self._options.threads, self._options.device)
        kept = self._options.built.keys() - {"bleu", "ter", "wer"}
        options.built.update({name: self._options.built[name] for name in kept})
        self._build(options)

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

    def _check_finite(self, pool: Pool, confidence: Confidence) -> None:
        values = confidence.best, confidence.mean, confidence.disagreement or 0
        if not all(map(math.isfinite, values)):
            raise WumbrError(
                f"sentence {pool.id}: the values of {self.settings.flag('utility')} are too large "
                "to add up; scale them down"
            )

    def _decision(self, estimate: Estimate, valuation: Valuation, table: Table) -> Decision:
        pool, candidates = estimate.pool, estimate.candidates
        utilities, expected = valuation.utilities, valuation.expected

        def by_hypothesis(values: Matrix) -> tuple[float, ...]:
            return tuple(values[candidates.index].tolist())

        scores = None if self._rule is None else rule_scores(self._rule, table, pool)
        if scores is None and not self._has_terms:
            ranking = candidates.ranking(utilities, rounding=0)  # model scores are no sums of ours
        else:
            ranking = candidates.ranking(utilities if scores is None else scores)
        if scores is not None and not may_win(pool, pool.hypotheses[ranking[0]].text):
            ranking = tuple(sorted(ranking, key=lambda i: not pool.hypotheses[i].text.strip()))
        winner = candidates.index[ranking[0]]
        best = float(utilities.max() if scores is None else utilities[winner])
        if expected is None:
            own_scores = [each.score for each in pool.hypotheses]
            values = utilities[candidates.index] if self._has_terms else np.array(own_scores, float)
            confidence, support = Confidence(best, _mean(values)), {}
        else:
            confidence = pool_confidence(estimate, expected, best)
            support = dict(zip(estimate.references.members, expected[winner].tolist(), strict=True))
        self._check_finite(pool, confidence)

        words = None
        if self.settings.word_confidence:
            words = word_confidence(candidates.texts[winner], estimate)
        if self._rule is not None:
            own = {name: float(values[winner]) for name, values in table.items()}
            is_certain = is_blank(pool.source, candidates.texts[winner])
            predicted = 100.0 if is_certain else self._rule.predict(own)
            confidence = replace(confidence, predicted=predicted)

        features = {name: by_hypothesis(values) for name, values in table.items()}
        known = valuation.terms | table
        kept = {name: by_hypothesis(known[name]) for name in self._kept if name in known}
        matrix = valuation.matrix
        return Decision(
            _with_features(pool, kept),
            by_hypothesis(utilities),
            ranking,
            confidence,
            valuation.comparisons,
            None if scores is None else by_hypothesis(scores),
            features,
            words,
            support,
            None if matrix is None else matrix[np.ix_(candidates.index, estimate.references.index)],
            rule=self._rule,
        )


def check_script(settings: Settings, texts: Sequence[str], where: str) -> None:
    """Refuse `texts` that the tokenizer which was chosen for the job cannot split."""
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
    has_help = settings.rule or settings.member_weights or settings.weighting == "model"
    # A scorer, or a model that reads the source, can tell them apart. So may a user's function.
    is_blind = all(
        (entry := entry_of(term.name)) and not (entry.scorer or entry.needs_source)
        for term in settings.terms
    )
    if has_two and settings.terms and is_blind and not has_help:
        raise WumbrError(
            f"{where}: each of two systems agrees with the other as much, so the choice would be "
            f"arbitrary; fit a rule with `wumbr tune`, add a third system, or give {advice}"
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


def rule_scores(rule: Rule, table: Table, pool: Pool) -> Matrix:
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


# MBR over lists of strings.


Member = Sequence[str | Hypothesis]


def rerank(
    *members: Member,
    source: str | None = None,
    references: Member | None = None,
    utility: str | Callable[..., Any] = "bleu",
    estimator: str = "pooled",
    weighting: str = "uniform",
    member_weights: Sequence[float] | None = None,
    tokenize: str | None = None,
    comet_model: str = Settings.comet_model,
    embedding_model: str = Settings.embedding_model,
    bertscore_model: str = Settings.bertscore_model,
    cometqe_model: str = Settings.cometqe_model,
    mbrs_config: str | None = None,
    neural_precision: str = Settings.neural_precision,
    rule: StrPath | None = None,
    word_confidence: bool = False,
    approximate: str = Settings.approximate,
    matrix: bool = False,
    features: Sequence[str] = (),
    clean: bool = True,
) -> Decision:
    """Choose among the translations of one sentence, given as one list for each member.

    Keep duplicates: they are votes. Model weighting needs `Hypothesis` objects with a `logprob`
    in place of strings. The options are those of `wumbr rerank`. `matrix` asks for
    `Decision.matrix`. Without `clean`, subword marks and a model's own tokens stay in the text.
    The utility is built on each call, so for a neural one or for many sentences use a `Reranker`.

    >>> rerank(["Thanks", "Thank you", "Thank you"]).output
    'Thank you'
    """
    settings = Settings(
        utility=utility,
        estimator=estimator,
        weighting=weighting,
        member_weights=member_weights,
        tokenize=tokenize,
        comet_model=comet_model,
        embedding_model=embedding_model,
        bertscore_model=bertscore_model,
        cometqe_model=cometqe_model,
        mbrs_config=mbrs_config,
        neural_precision=neural_precision,
        rule=rule,
        features=features,
        word_confidence=word_confidence,
        approximate=approximate,
        flag_prefix="",
    )
    hypotheses = [
        replace(hypothesis, member=number)
        for number, member in enumerate(members)
        for hypothesis in _hypotheses(member, f"member {number}")
    ]
    separate = None if references is None else _hypotheses(references, "references")
    count = max((each.member + 1 for each in separate or hypotheses), default=0)
    if member_weights is not None and len(member_weights) != count:
        raise WumbrError(f"member_weights needs one weight for each of {count} member(s)")
    pool = Pool(0, hypotheses, source, separate)
    check_choice(pool, settings, "rerank", "references or member_weights")
    return Reranker(settings, clean=clean).decide([pool], matrices=matrix)[0]


def _hypotheses(member: Member, name: str) -> list[Hypothesis]:
    # A string is a sequence too, and would pass as a list of letters.
    items = [] if isinstance(member, str) else list(member)
    if not items or not all(isinstance(item, str | Hypothesis) for item in items):
        raise WumbrError(
            f"{name} must be a list of one or more strings; pass several members as "
            "rerank(first, second), and call once for each sentence"
        )
    return [Hypothesis(item) if isinstance(item, str) else item for item in items]
