"""The one style of table that the commands print."""

from collections.abc import Sequence

from tabulate import tabulate

from fairseq_wumbr.core.errors import printable


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The first column is aligned left, and the others right."""
    cells = [list(map(printable, row)) for row in rows]
    alignments = ["left"] + ["right"] * (len(cells[0]) - 1)
    return tabulate(cells, tablefmt="plain", colalign=alignments, disable_numparse=True)
