"""What MBR needs from a utility."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Comparison:
    """Every candidate against every reference. Neither list is empty or repeats a string."""

    candidates: Sequence[str]
    references: Sequence[str]
    source: str | None = None


class Utility(Protocol):
    """u(candidate, reference), for many pools at once. Built-in utilities are scaled to 100."""

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        """One new [candidates, references] array for each comparison."""
        ...
