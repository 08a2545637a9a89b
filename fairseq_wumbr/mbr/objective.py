"""The utility that the settings name: a weighted sum of utilities and scorers.

The utilities' sum is averaged over the references. The scorers' is added to that, whichever the
estimator, since a score does not depend on which members produced a candidate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.mbr.approximation import approximate
from fairseq_wumbr.mbr.expected_utility import Estimate, empty_matrix, expectations
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities.building import build_term, build_utility
from fairseq_wumbr.utilities.catalogue import BuildOptions, Term, entry_of
from fairseq_wumbr.utilities.protocol import Aggregating, Matrix, Query, Scorer, Utility

# Utilities and scorers by name: what each says about the distinct candidates of a pool.


class Measure:
    """A scorer's scores, or a utility's expected values. `label` is what a message calls it.

    A costly one takes the values that a pool brings along, and loads its model only for a pool
    that has none.
    """

    def __init__(self, term: Term, options: BuildOptions, label: str):
        self.term, self._options, self._label = term, options, label
        entry = entry_of(term.name) if term.function is None else None
        self.costly = entry is not None and entry.costly
        self.is_scorer = entry.scorer if entry and entry.costly else isinstance(self.load(), Scorer)

    def load(self) -> Utility | Scorer:
        return build_term(self.term, self._options, self._label)

    def values(self, estimates: Sequence[Estimate]) -> list[Matrix]:
        """For each pool, one for each distinct candidate."""
        stored = [self._stored(each) for each in estimates]
        lacking = [each for each, own in zip(estimates, stored, strict=True) if own is None]
        computed = iter(self._computed(lacking) if lacking else ())
        return [next(computed) if own is None else own for own in stored]

    def _stored(self, estimate: Estimate) -> Matrix | None:
        if not self.costly:
            return None
        copies = (estimate.pool.hypotheses[place] for place in estimate.candidates.first_copies())
        values = np.array([each.features.get(self.term.name) for each in copies], float)
        return values if np.isfinite(values).all() else None

    def _computed(self, estimates: Sequence[Estimate]) -> list[Matrix]:
        built = self.load()
        if isinstance(built, Scorer):
            return built.scores([Query(e.candidates.texts, e.pool.source) for e in estimates])
        expected = expectations(built, estimates)
        return [estimate.scores(e) for estimate, e in zip(estimates, expected, strict=True)]


@dataclass(frozen=True, slots=True)
class Valuation:
    """Of one pool's distinct candidates. `expected` is None unless it was computed exactly.

    `terms` has the exact, unweighted values of the terms that were computed apart from the others.
    """

    utilities: Matrix  # [candidates]
    comparisons: int = 0
    expected: Matrix | None = None  # e [candidates, members]
    terms: dict[str, Matrix] = field(default_factory=dict)
    matrix: Matrix | None = None  # [candidates, references]


class Objective:
    """Utilities are built at once. A costly scorer waits for a pool that lacks its scores."""

    def __init__(self, settings: Settings, options: BuildOptions):
        self._settings, flag = settings, settings.flag("utility")
        measures = [Measure(term, options, f"{flag} {term.name}") for term in settings.terms]
        self._scorers = [each for each in measures if each.is_scorer]
        self._terms = [each.term for each in measures if not each.is_scorer]
        self._utility = build_utility(self._terms, options, flag) if self._terms else None
        self._approximation, self._options = settings.approximation, options
        if self._approximation and self._scorers:
            raise WumbrError(
                f"{settings.flag('approximate')} cannot serve the scorer "
                f"{self._scorers[0].term.name}, which compares no pairs; drop one of them"
            )
        merges = self._approximation and self._approximation.name == "aggregate"
        if merges and not isinstance(self._utility, Aggregating):
            raise WumbrError(
                f"{settings.flag('approximate')} aggregate serves only {flag} bertscore, alone "
                "and without a weight; use prune or shortlist"
            )
        if self._utility is None and settings.rule is None:
            # Only now is it known whether a user's function reads references.
            others_read = settings.word_confidence or settings.features
            weights = () if others_read else ("weighting", "member_weights")
            settings.refuse_changed(["estimator", *weights])

    def load_models(self) -> None:
        for scorer in self._scorers:
            scorer.load()

    def values(self, estimates: Sequence[Estimate], matrices: bool) -> list[Valuation]:
        """With `matrices`, each has the utility of every pair."""
        if matrices and self._utility is None:
            raise WumbrError(
                f"{self._settings.flag('utility')} {self._settings.utility} compares no pairs, so "
                "it has no matrix; choose a utility that reads references"
            )
        if matrices and self._approximation:
            raise WumbrError(
                f"{self._settings.flag('approximate')} scores only some pairs, so it has no "
                "matrix; drop one of them"
            )
        if not self._settings.terms:
            return [Valuation(self._model_scores(each)) for each in estimates]
        if self._utility is None:
            valuations = [Valuation(np.zeros(len(each.candidates.texts))) for each in estimates]
        elif self._approximation:
            # Pool by pool, so that a pool's embeddings are still remembered in its later rounds.
            how, utility = self._approximation, self._utility
            chrf = build_utility([Term("chrf")], self._options, "chrf")  # built once, and kept
            found = (approximate(how, utility, each, chrf) for each in estimates)
            valuations = [Valuation(each.utilities, each.pairs) for each in found]
        else:
            kept = [empty_matrix(each) if matrices else None for each in estimates]
            expected = expectations(self._utility, estimates, kept)
            valuations = list(map(self._of_pairs, estimates, expected, kept))
        for scorer in self._scorers:
            for valuation, scores in zip(valuations, scorer.values(estimates), strict=True):
                valuation.terms[scorer.term.name] = scores
                for sums in (valuation.utilities[:, None], valuation.expected, valuation.matrix):
                    if sums is not None:
                        sums += scorer.term.weight * scores[:, None]
        return valuations

    def _of_pairs(self, estimate: Estimate, expected: Matrix, matrix: Matrix | None) -> Valuation:
        utilities, terms = estimate.scores(expected), {}
        if len(self._terms) == 1 and self._terms[0].weight == 1:
            terms[self._terms[0].name] = utilities.copy()
        return Valuation(utilities, estimate.comparisons, expected, terms, matrix)

    def _model_scores(self, estimate: Estimate) -> Matrix:
        """No MBR: a string's utility is its highest model score."""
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
