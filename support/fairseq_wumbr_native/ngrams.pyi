from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

class Metric:
    BLEU_13A: ClassVar[Metric]
    BLEU_TOKENIZED: ClassVar[Metric]
    CHRF: ClassVar[Metric]
    CHRF_PLUS_PLUS: ClassVar[Metric]

def matrices(
    batch: Sequence[tuple[Sequence[str], Sequence[str]]], metric: Metric, threads: int
) -> list[NDArray[np.float64]]:
    """A [candidates, references] array for each item. 0 threads means OpenMP's default."""

def statistics(
    batch: Sequence[tuple[Sequence[str], Sequence[str]]], metric: Metric, threads: int
) -> list[NDArray[np.float64]]:
    """For each candidate, sacreBLEU's row of statistics against all the references together."""
