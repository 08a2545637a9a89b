"""A report as LaTeX. Each table can be pasted into any paper; each figure needs only graphicx."""

from collections.abc import Iterable, Sequence

from fairseq_wumbr.report.document import Block, Cell, Grid, Heading, Paragraph, Picture, Strong
from fairseq_wumbr.report.latex_text import escape

PREAMBLE = r"""\documentclass[10pt]{article}
\usepackage[a4paper,margin=18mm]{geometry}
\usepackage{graphicx,iftex}
\ifPDFTeX\usepackage[T1]{fontenc}\fi
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
% Here a table or figure stays under its heading, which numbers it. Nothing below depends on this.
\makeatletter
\renewenvironment{table}{\par\def\@captype{table}\minipage{\linewidth}}{\endminipage\par}
\renewenvironment{figure}{\par\def\@captype{figure}\minipage{\linewidth}}{\endminipage\par}
\renewcommand{\@makecaption}[2]{\smallskip{\raggedright#2\par}}
\makeatother
\setlength{\parindent}{0pt}
\setlength{\parskip}{6pt}
\begin{document}
\raggedright"""

# Past this a row would outgrow a page, and then TeX's largest length.
MAX_CELL_CHARACTERS = 1000
# A table cannot break across pages, so more text than this is set as a list.
MAX_TABLE_CHARACTERS = 2500
# The text of the class `article` is 345 pt wide. That holds so many characters in \footnotesize.
LINE_CHARACTERS = 82
# The space between two columns, in characters.
GAP = 2

_TEXT_COLUMNS = (
    r"p{\dimexpr0.3\linewidth-2\tabcolsep\relax}p{\dimexpr0.7\linewidth-2\tabcolsep\relax}"
)


def to_latex(blocks: Iterable[Block]) -> str:
    return "\n\n".join([PREAMBLE, *map(_block, blocks), "\\end{document}\n"])


def tables_to_paste(blocks: Iterable[Block]) -> str:
    """The tables alone, with no preamble."""
    return "\n\n".join(_block(block) for block in blocks if isinstance(block, Grid)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return rf"\{'sub' * (block.level - 1)}section*{{{escape(block.text)}}}"
    if isinstance(block, Paragraph):
        return escape(block.text)
    if isinstance(block, Picture):
        size = r"width=\linewidth,height=0.35\textheight,keepaspectratio"
        picture = rf"\includegraphics[{size}]{{{block.name}.pdf}}"
        return _float("figure", picture, block.caption, f"fig:{block.name}")
    if "p" in block.alignment:
        return _text_table(block)
    return "\n\n".join(
        _number_table(block, columns, part) for part, columns in enumerate(_parts(block), 1)
    )


def _float(kind: str, body: str, caption: str, label: str) -> str:
    lines = [rf"\begin{{{kind}}}", r"\centering", body]
    lines += [rf"\caption{{{escape(caption)}}}", rf"\label{{{label}}}", rf"\end{{{kind}}}"]
    return "\n".join(lines)


def _tabular(columns: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (" & ".join(cells) + r" \\" for cells in (header, *rows))
    lines = [r"\footnotesize\setlength{\tabcolsep}{4pt}", rf"\begin{{tabular}}{{{columns}}}"]
    return "\n".join([*lines, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _parts(grid: Grid) -> list[list[int]]:
    """The columns of each table that a wide grid is cut into. All repeat its labels."""
    widths = [GAP + max(map(len, map(str, c))) for c in zip(grid.header, *grid.rows, strict=True)]
    labels = list(range(grid.alignment.count("l")))
    starts = sorted({len(labels), *grid.cuts})
    parts = [labels]
    for start, end in zip(starts, [*starts[1:], len(widths)], strict=True):
        group = list(range(start, end))
        if parts[-1] == labels or sum(widths[i] for i in parts[-1] + group) <= LINE_CHARACTERS:
            parts[-1] = parts[-1] + group
        else:
            parts.append(labels + group)
    return parts


def _number_table(grid: Grid, columns: Sequence[int], part: int) -> str:
    def cell(value: Cell, column: int) -> str:
        text = str(value)
        if grid.alignment[column] == "r":
            text = text.replace("-", "−")
        return rf"\textbf{{{_short(text)}}}" if isinstance(value, Strong) else _short(text)

    body = _tabular(
        "".join(grid.alignment[column] for column in columns),
        [_short(grid.header[column]) for column in columns],
        ([cell(row[column], column) for column in columns] for row in grid.rows),
    )
    label = f"tab:{grid.name}" if part == 1 else f"tab:{grid.name}-part{part}"
    return _float("table", body, grid.caption_of(columns), label)


def _text_table(grid: Grid) -> str:
    rows = [[_short(str(cell)) for cell in row] for row in grid.rows]
    if sum(len(cell) for row in rows for cell in row) > MAX_TABLE_CHARACTERS:
        items = (rf"\item \emph{{{label}}}: {text}" for label, text in rows)
        opening = [escape(grid.caption), r"\begin{itemize}\raggedright"]
        return "\n".join([*opening, *items, r"\end{itemize}"])
    # \raggedright changes \\, so it must end before the row does.
    ragged = [[rf"\parbox[t]{{\linewidth}}{{\raggedright {c}\strut}}" for c in row] for row in rows]
    body = _tabular(_TEXT_COLUMNS, [_short(title) for title in grid.header], ragged)
    return _float("table", body, grid.caption, f"tab:{grid.name}")


def _short(text: str) -> str:
    if len(text) > MAX_CELL_CHARACTERS:
        text = f"{text[:MAX_CELL_CHARACTERS]} [cut short]"
    return escape(text)
