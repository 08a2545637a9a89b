"""Utilities and scorers by name: what each says about the distinct candidates of a pool."""

from collections.abc import Sequence

import numpy as np

from fairseq_wumbr.mbr.estimate import Estimate
from fairseq_wumbr.mbr.expectation import expectations
from fairseq_wumbr.utilities.building import build_term
from fairseq_wumbr.utilities.catalogue import BuildOptions, entry_of
from fairseq_wumbr.utilities.names import Term
from fairseq_wumbr.utilities.protocol import Matrix, Query, Scorer, Utility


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
