from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Texts: TypeAlias = Sequence[Sequence[int]]

def edits(batch: Sequence[tuple[_Texts, _Texts]], threads: int) -> list[NDArray[np.float64]]:
    """A [candidates, references] array for each (candidates, references).

    A text is a list of its words' numbers, which should be small. 0 threads means OpenMP's default.
    """
