"""A report as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Sequence

from fairseq_wumbr.report.document import Block, Cell, Grid, Heading, Paragraph, Strong, one_line

# Some renderers ignore a backslash before these, so they become entities.
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "~": "&#126;", "$": "&#36;"}


def escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|#&<>~$]", lambda m: _ENTITIES.get(m[0], f"\\{m[0]}"), one_line(text))


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * block.level} {escape(block.text)}"
    if isinstance(block, Paragraph):
        return escape(block.text)
    if isinstance(block, Grid):
        rule = "".join("|--:" if letter == "r" else "|---" for letter in block.alignment) + "|"
        body = "\n".join([_row(block.header), rule, *map(_row, block.rows)])
    else:
        body = f"![{escape(block.description)}]({block.name}.svg)"
    return f"{body}\n\n{escape(block.caption)}"


def _row(cells: Sequence[Cell]) -> str:
    return f"| {' | '.join(map(_cell, cells))} |"


def _cell(cell: Cell) -> str:
    return f"**{escape(cell.text)}**" if isinstance(cell, Strong) else escape(cell)
