"""Computes the features of each pool's candidates. `feature_catalogue.py` has the built-in ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.mbr.expected_utility import Estimate
from fairseq_wumbr.mbr.feature_catalogue import (
    MODEL_FEATURES,
    POOL_FEATURES,
    SEARCH_FEATURES,
    pool_feature,
)
from fairseq_wumbr.mbr.objective import TermValues
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.catalogue import BuildOptions, Term, entry_of, is_function_name
from fairseq_wumbr.utilities.protocol import Matrix

#: One pool's features: by name, a value for each distinct candidate.
FeatureTable = dict[str, Matrix]


class Features:
    """Computes the features that `settings` and its rule name."""

    def __init__(self, settings: Settings, options: BuildOptions):
        self._settings = settings
        self._names = settings.feature_names
        # The features that are utilities or scorers.
        self._terms = {
            name: TermValues(Term(name), options, f"the feature {name}")
            for name in self._names
            if is_function_name(name) or entry_of(name)
        }

    def load_models(self) -> None:
        """Load the neural models now, rather than at the first pool that lacks their values."""
        for term in self._terms.values():
            term.load()

    def tables(
        self, estimates: Sequence[Estimate], known: Sequence[FeatureTable]
    ) -> list[FeatureTable]:
        """One table for each pool. `known` has the values that MBR itself has already computed."""
        if not self._names:
            return [{} for _ in estimates]
        pools = [Candidates(estimate, self._settings) for estimate in estimates]
        for name in self._names:
            if all(name in each for each in known):
                column = [each[name] for each in known]
            elif name in self._terms:
                column = self._terms[name].values(estimates)
            elif feature := pool_feature(name):
                column = [np.asarray(feature.compute(each), float) for each in pools]
            else:
                column = [each.stored(name) for each in pools]
            for pool, values in zip(pools, column, strict=True):
                pool.table[name] = values
        return [pool.table for pool in pools]


class Candidates:
    """What a feature can read about one pool's distinct candidates, in the order of `texts`."""

    def __init__(self, estimate: Estimate, settings: Settings):
        self.pool = estimate.pool
        self.texts = estimate.candidates.texts
        #: The features that have been computed so far.
        self.table: FeatureTable = {}
        self._multiset = estimate.candidates
        self._settings = settings
        self._best_copies = _best_copies(estimate)

    def has(self, name: str) -> bool:
        """Whether the input gives every candidate the feature `name`."""
        return all(name in each.features for each in self._best_copies)

    def stored(self, name: str) -> Matrix:
        """The input's values of a feature. Of several copies, the best-scoring one counts."""
        values = np.array([stored_features(each).get(name) for each in self._best_copies], float)
        if not np.isfinite(values).all():
            raise self._missing(name)
        return values

    def produced_by(self, member: int) -> Matrix:
        """1 for the candidates that `member` produced, and 0 for the rest."""
        members = self._multiset.members
        if member not in members:
            return np.zeros(len(self.texts))
        return (self._multiset.counts[members.index(member)] > 0).astype(float)

    def _missing(self, name: str) -> WumbrError:
        rule, flag = self._settings.fitted_rule, self._settings.flag("features")
        asker = rule.origin if rule and name not in self._settings.features else flag
        if name in MODEL_FEATURES:
            advice = f"decode with --mbr-features {name}"
        else:
            stored = stored_names(self.pool.hypotheses)
            computed = [each for each in POOL_FEATURES if each not in SEARCH_FEATURES]
            advice = f"it has {', '.join([*stored, *computed])} and the utilities"
        return WumbrError(
            f"sentence {self.pool.id}: {asker} needs a finite value of the feature {name} for "
            f"every hypothesis, which this input lacks; {advice}"
        )


def stored_features(hypothesis: Hypothesis) -> Mapping[str, float | None]:
    """All the numbers that the input gives a hypothesis, by name."""
    return {**hypothesis.features, "logprob": hypothesis.logprob, "score": hypothesis.score}


def stored_names(hypotheses: Sequence[Hypothesis]) -> list[str]:
    """The features for which the input gives all of `hypotheses` a finite value."""
    rows = [stored_features(each) for each in hypotheses]
    return [name for name in rows[0] if all(_is_finite(row.get(name)) for row in rows)]


def _is_finite(value: float | None) -> bool:
    return value is not None and abs(value) < np.inf


def _best_copies(estimate: Estimate) -> list[Hypothesis]:
    """For each distinct string, the copy with the highest score."""
    best: dict[int, Hypothesis] = {}
    for text, copy in zip(estimate.candidates.index, estimate.pool.hypotheses, strict=True):
        held = best.setdefault(text, copy)
        if copy.score is not None and held.score is not None and copy.score > held.score:
            best[text] = copy
    return list(best.values())
