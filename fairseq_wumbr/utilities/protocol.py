"""What MBR needs from a utility, and from a scorer, which reads no references."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Comparison:
    """Every candidate against every reference. Neither list is empty or repeats a string."""

    candidates: Sequence[str]
    references: Sequence[str]
    source: str | None = None

    @property
    def texts(self) -> list[str]:
        """The candidates, and then the references."""
        return [*self.candidates, *self.references]


@dataclass(frozen=True, slots=True)
class Query:
    """A scorer's input: the translations of one source. There are some, and none repeats."""

    candidates: Sequence[str]
    source: str | None = None


class Utility(Protocol):
    """u(candidate, reference), for many pools at once. Built-in utilities are scaled to 100."""

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        """One new [candidates, references] array for each comparison."""
        ...


@runtime_checkable
class Aggregating(Protocol):
    """A utility that can merge all references into one."""

    def aggregated(self, comparison: Comparison, shares: Matrix, size: int) -> Matrix:
        """[candidates]: the utility of each against one merged reference of `size` tokens.

        `shares` [references] are the weights with which the references are merged.
        """
        ...


@runtime_checkable
class Scorer(Protocol):
    """s(candidate, source), for many pools at once. Built-in scorers are scaled to 100."""

    def scores(self, batch: Sequence[Query]) -> list[Matrix]:
        """One new [candidates] array for each query."""
        ...
