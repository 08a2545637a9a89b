"""Tables for a terminal."""

from collections.abc import Sequence

from fairseq_wumbr.core.errors import printable


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. The first column is aligned left, and the others right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([label.ljust(widths[0]), *padded]).rstrip())
    return "\n".join(lines)
