"""Builds the utilities and scorers that a name such as `bleu:0.5,chrf:0.5` stands for."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from fairseq_wumbr.utilities.catalogue import BuildOptions, Term, entry_of
from fairseq_wumbr.utilities.custom import Custom, CustomScorer, import_function
from fairseq_wumbr.utilities.protocol import Comparison, Matrix, Scorer, Utility


class Mix:
    """Σ weight × utility, with the weights as given: they need not add up to 1."""

    def __init__(self, parts: Sequence[tuple[float, Utility]]):
        self._parts = parts

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        sums = [np.zeros((len(each.candidates), len(each.references))) for each in batch]
        for weight, utility in self._parts:
            for total, matrix in zip(sums, utility.matrices(batch), strict=True):
                matrix *= weight
                total += matrix
        return sums


def build_term(term: Term, options: BuildOptions, label: str) -> Utility | Scorer:
    """Build one term, without its weight. `label` is what an error calls a user's function."""
    if term.name not in options.built:
        if term.function is None and (entry := entry_of(term.name)):
            options.built[term.name] = entry.build(options)
        else:
            function = term.function or import_function(term.name, label)
            kind = CustomScorer if CustomScorer.suits(function) else Custom
            options.built[term.name] = kind(function, label)
    return options.built[term.name]


def build_utility(terms: Sequence[Term], options: BuildOptions, flag: str) -> Utility:
    """The weighted sum of one or more `terms`, which `flag` named. They must not be scorers."""
    parts = []
    for term in terms:
        utility = cast(Utility, build_term(term, options, f"{flag} {term.name}"))
        parts.append((term.weight, utility))
    if len(parts) == 1 and terms[0].weight == 1:
        return parts[0][1]
    return Mix(parts)
