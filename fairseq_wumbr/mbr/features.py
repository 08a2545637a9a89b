"""The named numbers that describe each distinct candidate. docs/tune.md defines them."""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.core.scripts import count_repeats, count_word_repeats, count_words
from fairseq_wumbr.mbr.expected_utility import Estimate
from fairseq_wumbr.mbr.feature_names import (
    MODEL_FEATURES,
    POOL_FEATURES,
    SOURCE_FEATURES,
    member_of,
)
from fairseq_wumbr.mbr.objective import Measure
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.catalogue import BuildOptions, Term, entry_of, is_function_name
from fairseq_wumbr.utilities.protocol import Matrix

# One pool's features: by name, a value for each distinct candidate.
Table = dict[str, Matrix]


class Features:
    """Computes the features that `settings` and its rule name."""

    def __init__(self, settings: Settings, options: BuildOptions):
        self._settings = settings
        self._names = settings.feature_names
        self._measures: dict[str, Measure] = {}
        for name in self._names:
            if is_function_name(name) or entry_of(name):
                self._measures[name] = Measure(Term(name), options, f"the feature {name}")

    def load_models(self) -> None:
        """Load them now, where no input will bring their values along."""
        for measure in self._measures.values():
            measure.load()

    def tables(self, estimates: Sequence[Estimate], known: Sequence[Table]) -> list[Table]:
        """One for each pool. `known` has the columns that the settings' utility has computed."""
        if not self._names:
            return [{} for _ in estimates]
        copies = [_best_copies(estimate) for estimate in estimates]
        columns = {}
        for name in self._names:
            if all(name in each for each in known):
                columns[name] = [each[name] for each in known]
            elif name in self._measures:
                columns[name] = self._measures[name].values(estimates)
            else:
                pools = zip(estimates, copies, strict=True)
                columns[name] = [self._of_pool(name, estimate, best) for estimate, best in pools]
        return [{name: columns[name][i] for name in self._names} for i in range(len(estimates))]

    def _of_pool(self, name: str, estimate: Estimate, copies: list[Hypothesis]) -> Matrix:
        candidates = estimate.candidates
        if name == "length":
            return np.array([count_words(text) for text in candidates.texts], float)
        if name == "repeats":
            return np.array([count_repeats(text) for text in candidates.texts], float)
        if name == "word_repeats":
            return np.array([count_word_repeats(text) for text in candidates.texts], float)
        if name in SOURCE_FEATURES:
            characters = np.array([len(text) for text in candidates.texts])
            ratio = np.log((characters + 1) / (len(estimate.pool.source or "") + 1))
            return ratio if name == "ratio" else ratio**2
        if name == "scaled_score":
            return self._scaled_scores(estimate, copies)
        if name == "log_surprisal":
            return np.log1p(np.abs(self._scaled_scores(estimate, copies)))
        if name == "rank":
            return _ranks(estimate)
        if (member := member_of(name)) is not None:
            if member not in candidates.members:
                return np.zeros(len(copies))
            return (candidates.counts[candidates.members.index(member)] > 0).astype(float)
        return self._stored(name, estimate, copies)

    def _scaled_scores(self, estimate: Estimate, copies: list[Hypothesis]) -> Matrix:
        """The log-probability that each candidate would have at the pool's usual length.

        The search's score is the log-probability over a power of the length, so their ratio gives
        that divisor without a count of tokens. The ensemble's scores count, if the pool has them.
        """
        joint = all(name in each.features for each in copies for name in MODEL_FEATURES)
        names = MODEL_FEATURES if joint else ("logprob", "score")
        logprobs, scores = (self._stored(name, estimate, copies) for name in names)
        divisors = logprobs[scores != 0] / scores[scores != 0]
        return scores * median(divisors.tolist() or [1.0])

    def _stored(self, name: str, estimate: Estimate, copies: list[Hypothesis]) -> Matrix:
        values = np.array([stored_features(each).get(name) for each in copies], float)
        if not np.isfinite(values).all():
            raise self._missing(name, estimate)
        return values

    def _missing(self, name: str, estimate: Estimate) -> WumbrError:
        rule, flag = self._settings.fitted_rule, self._settings.flag("features")
        asker = rule.origin if rule and name not in self._settings.features else flag
        if name in MODEL_FEATURES:
            advice = f"decode with --mbr-features {name}"
        else:
            stored = stored_names(estimate.pool.hypotheses)
            ours = [each for each in POOL_FEATURES if each not in ("logprob", "score")]
            advice = f"it has {', '.join([*stored, *ours])} and the utilities"
        return WumbrError(
            f"sentence {estimate.pool.id}: {asker} needs a finite value of the feature {name} for "
            f"every hypothesis, which this input lacks; {advice}"
        )


def stored_features(hypothesis: Hypothesis) -> Mapping[str, float | None]:
    return {**hypothesis.features, "logprob": hypothesis.logprob, "score": hypothesis.score}


def stored_names(hypotheses: Sequence[Hypothesis]) -> list[str]:
    """The features that all of `hypotheses` bring along."""
    rows = [stored_features(each) for each in hypotheses]
    return [name for name in rows[0] if all(_is_finite(row.get(name)) for row in rows)]


def _is_finite(value: float | None) -> bool:
    return value is not None and abs(value) < np.inf


def _best_copies(estimate: Estimate) -> list[Hypothesis]:
    """For each distinct string, the copy with the highest score, whose numbers stand for it."""
    best: dict[int, Hypothesis] = {}
    for text, copy in zip(estimate.candidates.index, estimate.pool.hypotheses, strict=True):
        held = best.setdefault(text, copy)
        if copy.score is not None and held.score is not None and copy.score > held.score:
            best[text] = copy
    return list(best.values())


def _ranks(estimate: Estimate) -> Matrix:
    """Each string's earliest place in any member's list, from 0."""
    ranks = np.full(len(estimate.candidates.texts), np.inf)
    seen: dict[int, int] = {}
    for text, copy in zip(estimate.candidates.index, estimate.pool.hypotheses, strict=True):
        seen[copy.member] = place = seen.get(copy.member, -1) + 1
        ranks[text] = min(ranks[text], place)
    return ranks
