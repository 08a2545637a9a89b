"""Evaluates what `--utility` names: a weighted sum of utilities and scorers, or `none`.

The utilities' sum is averaged over the references, exactly or by an approximation. A scorer reads
no references, so its scores are simply added to that average, under either estimator.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.mbr.approximation import approximate
from fairseq_wumbr.mbr.expected_utility import (
    Estimate,
    empty_matrix,
    expectations_by_member,
    expected_utilities,
)
from fairseq_wumbr.mbr.option_values import Approximation
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.building import build_term, build_utility
from fairseq_wumbr.utilities.catalogue import BuildOptions, Term, entry_of
from fairseq_wumbr.utilities.protocol import Aggregating, Matrix, Query, Scorer, Utility


@dataclass(frozen=True, slots=True)
class Valuation:
    """What the objective says about one pool's distinct candidates."""

    #: [candidates], what plain MBR ranks by.
    utilities: Matrix
    #: The number of pairs that were compared.
    comparisons: int = 0
    #: e [candidates, members]. None under an approximation, or if no pairs were compared.
    by_member: Matrix | None = None
    #: The exact, unweighted values of single terms, where known. Features reuse them.
    terms: dict[str, Matrix] = field(default_factory=dict)
    #: [candidates, references], if it was asked for.
    matrix: Matrix | None = None


class Objective:
    """Utilities are built at once. A neural scorer is loaded when a pool lacks its scores."""

    def __init__(self, settings: Settings, options: BuildOptions):
        self._settings, self._options = settings, options
        self._approximation = settings.approximation
        flag = settings.flag("utility")
        terms = [TermValues(term, options, f"{flag} {term.name}") for term in settings.terms]
        self._scorers = [each for each in terms if each.is_scorer]
        self._utility_terms = [each.term for each in terms if not each.is_scorer]
        self._utility = None
        if self._utility_terms:
            self._utility = build_utility(self._utility_terms, options, flag)
        self._check_settings()

    def load_models(self) -> None:
        for scorer in self._scorers:
            scorer.load()

    def values(self, estimates: Sequence[Estimate], matrices: bool) -> list[Valuation]:
        """One valuation for each pool. With `matrices`, each has the utility of every pair."""
        if matrices:
            self._check_has_matrix()
        if not self._settings.terms:
            return [Valuation(self._model_scores(each)) for each in estimates]
        if self._utility is None:
            valuations = [Valuation(np.zeros(len(each.candidates.texts))) for each in estimates]
        elif self._approximation:
            valuations = self._approximated(self._approximation, self._utility, estimates)
        else:
            valuations = self._exact(self._utility, estimates, matrices)
        for scorer in self._scorers:
            for valuation, scores in zip(valuations, scorer.values(estimates), strict=True):
                valuation.terms[scorer.term.name] = scores
                # Each of these has a row for each candidate, and is changed in place.
                for sums in (valuation.utilities[:, None], valuation.by_member, valuation.matrix):
                    if sums is not None:
                        sums += scorer.term.weight * scores[:, None]
        return valuations

    def _exact(
        self, utility: Utility, estimates: Sequence[Estimate], matrices: bool
    ) -> list[Valuation]:
        kept = [empty_matrix(each) for each in estimates] if matrices else []
        first, *others = self._utility_terms
        valuations = []
        for pool, by_member in enumerate(expectations_by_member(utility, estimates, kept)):
            estimate = estimates[pool]
            utilities = expected_utilities(estimate, by_member)
            terms = {first.name: utilities.copy()} if first.weight == 1 and not others else {}
            matrix = kept[pool] if matrices else None
            valuations.append(Valuation(utilities, estimate.pair_count, by_member, terms, matrix))
        return valuations

    def _approximated(
        self, approximation: Approximation, utility: Utility, estimates: Sequence[Estimate]
    ) -> list[Valuation]:
        chrf = build_utility([Term("chrf")], self._options, "chrf")
        # One pool at a time, so that its embeddings are still cached in its later rounds.
        results = (approximate(approximation, utility, each, chrf) for each in estimates)
        return [Valuation(each.utilities, each.pair_count) for each in results]

    def _model_scores(self, estimate: Estimate) -> Matrix:
        """Under `none` there is no MBR: a string's utility is its highest model score."""
        pool, candidates = estimate.pool, estimate.candidates
        scores = np.array([each.score for each in pool.hypotheses], dtype=float)
        if not np.isfinite(scores).all():
            raise WumbrError(
                f"sentence {pool.id}: {self._settings.flag('utility')} none needs the model score "
                'of every hypothesis (a finite "score", which "logprob" does not replace), and '
                "this input lacks it; add that key, or choose another utility"
            )
        best = np.full(len(candidates.texts), -np.inf)
        np.maximum.at(best, candidates.index, scores)
        return best

    def _check_settings(self) -> None:
        """The checks that `Settings` cannot make, because they need the utilities to be built."""
        settings, approximation = self._settings, self._approximation
        if approximation and self._scorers:
            raise WumbrError(
                f"{settings.flag('approximate')} cannot serve the scorer "
                f"{self._scorers[0].term.name}, which compares no pairs; drop one of them"
            )
        aggregates = approximation and approximation.name == "aggregate"
        if aggregates and not isinstance(self._utility, Aggregating):
            raise WumbrError(
                f"{settings.flag('approximate')} aggregate serves only {settings.flag('utility')} "
                "bertscore, alone and without a weight; use prune or shortlist"
            )
        if self._utility is None and settings.rule is None:
            unused = ["estimator"]
            if not (settings.word_confidence or settings.features):
                unused += ["weighting", "member_weights"]
            settings.refuse_changed(unused)

    def _check_has_matrix(self) -> None:
        if self._utility is None:
            raise WumbrError(
                f"{self._settings.flag('utility')} {self._settings.utility} compares no pairs, so "
                "it has no matrix; choose a utility that reads references"
            )
        if self._approximation:
            raise WumbrError(
                f"{self._settings.flag('approximate')} scores only some pairs, so it has no "
                "matrix; drop one of them"
            )


class TermValues:
    """The values of one term, without its weight: a scorer's scores, or expected utilities.

    A neural term reuses the values that a pool file has stored, and loads its model only for a pool
    that has none. `label` is what an error calls the term.
    """

    def __init__(self, term: Term, options: BuildOptions, label: str):
        self.term, self._options, self._label = term, options, label
        entry = entry_of(term.name) if term.function is None else None
        self._is_neural = entry is not None and entry.neural
        self.is_scorer = entry.scorer if entry and entry.neural else isinstance(self.load(), Scorer)

    def load(self) -> Utility | Scorer:
        return build_term(self.term, self._options, self._label)

    def values(self, estimates: Sequence[Estimate]) -> list[Matrix]:
        """For each pool, one value for each distinct candidate."""
        stored = [self._stored(each) for each in estimates]
        lacking = [each for each, own in zip(estimates, stored, strict=True) if own is None]
        computed = iter(self._computed(lacking) if lacking else ())
        return [next(computed) if own is None else own for own in stored]

    def _stored(self, estimate: Estimate) -> Matrix | None:
        if not self._is_neural:
            return None
        copies = (estimate.pool.hypotheses[place] for place in estimate.candidates.first_copies())
        values = np.array([each.features.get(self.term.name) for each in copies], float)
        return values if np.isfinite(values).all() else None

    def _computed(self, estimates: Sequence[Estimate]) -> list[Matrix]:
        built = self.load()
        if isinstance(built, Scorer):
            return built.scores([Query(e.candidates.texts, e.pool.source) for e in estimates])
        return list(map(expected_utilities, estimates, expectations_by_member(built, estimates)))
