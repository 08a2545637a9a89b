"""A report as one HTML file that needs nothing else, and runs no script."""

import base64
import html
from collections.abc import Sequence

from fairseq_wumbr.report.document import Block, Cell, Grid, Heading, Paragraph, Strong, one_line

_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f23; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
div { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.6rem; text-align: left; vertical-align: top }
th { border-bottom: 2px solid #1b1f23 }
tbody tr:nth-child(even) { background: #f3f5f7 }
img { max-width: 100% }
.l { white-space: nowrap }
.r { text-align: right; white-space: nowrap }
.caption { font-size: 0.9em }
.p { width: 100%; min-width: 16rem; overflow-wrap: anywhere; unicode-bidi: plaintext }
</style>"""


def escape(text: str) -> str:
    return html.escape(one_line(text))


def to_html(blocks: Sequence[Block]) -> str:
    title = next((block.text for block in blocks if isinstance(block, Heading)), "Report")
    opening = [_HEAD, f"<title>{escape(title)}</title>", "</head>", "<body>"]
    return "\n".join([*opening, *map(_block, blocks), "</body>", "</html>", ""])


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h{block.level}>{escape(block.text)}</h{block.level}>"
    if isinstance(block, Paragraph):
        return f"<p>{escape(block.text)}</p>"
    if isinstance(block, Grid):
        head = _row("th", block.header, block.alignment)
        body = "\n".join(_row("td", row, block.alignment) for row in block.rows)
        shown = f"<div><table>\n<thead>{head}</thead>\n<tbody>\n{body}\n</tbody>\n</table></div>"
    else:
        data = base64.b64encode(block.svg).decode()
        shown = f'<img alt="{escape(block.description)}" src="data:image/svg+xml;base64,{data}">'
    return f'{shown}\n<p class="caption">{escape(block.caption)}</p>'


def _row(tag: str, cells: Sequence[Cell], alignment: str) -> str:
    pairs = zip(cells, alignment, strict=True)
    content = "".join(f'<{tag} class="{kind}">{_cell(cell)}</{tag}>' for cell, kind in pairs)
    return f"<tr>{content}</tr>"


def _cell(cell: Cell) -> str:
    return f"<strong>{escape(cell.text)}</strong>" if isinstance(cell, Strong) else escape(cell)
