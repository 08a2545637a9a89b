"""The one style of table that the commands print."""

import math
from collections.abc import Sequence

from tabulate import tabulate

from fairseq_wumbr.core.errors import printable


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The first column is aligned left, and the others right."""
    cells = [list(map(printable, row)) for row in rows]
    alignments = ["left"] + ["right"] * (len(cells[0]) - 1)
    return tabulate(cells, tablefmt="plain", colalign=alignments, disable_numparse=True)


def decimals_for(scores: Sequence[float]) -> int:
    """Enough decimals to show small differences in the mean of `scores`: 2, or 4 for COMET's."""
    extent = max(scores) - min(scores)
    return max(2, 4 - math.ceil(math.log10(extent / 2))) if 0 < extent < 20 else 2
