"""A report as a LaTeX document. Each table is a plain `tabular`, ready to copy into a paper."""

import unicodedata
from collections.abc import Iterable, Sequence

from fairseq_wumbr.report.document import Block, Grid, Heading, Paragraph, one_line

PREAMBLE = r"""\documentclass[10pt]{article}
\usepackage[a4paper,margin=18mm]{geometry}
\usepackage{graphicx,iftex,lmodern,longtable}
% pdfLaTeX stops at a character that it has no glyph for, so it prints the code point instead.
\ifPDFTeX
  \usepackage[T1]{fontenc}
  \newcommand{\unichar}[1]{{\footnotesize\texttt{[U+#1]}}\allowbreak}
\else
  \newcommand{\unichar}[1]{\symbol{"#1}}
\fi
% Shrinks a table or figure that is wider than the page.
\newsavebox{\fitted}
\newcommand{\fit}[1]{\sbox{\fitted}{#1}%
  \ifdim\wd\fitted>\linewidth\resizebox{\linewidth}{!}{\usebox{\fitted}}\else\usebox{\fitted}\fi}
\setlength{\parindent}{0pt}
\setlength{\parskip}{6pt}
\begin{document}
\raggedright"""

# Past this a row would outgrow a page, and then TeX's largest length.
MAX_CELL_CHARACTERS = 1000

_SPECIAL = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # In braces, these neither open an argument of \\ nor join their neighbours in a ligature.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{character: f"{character}{{}}" for character in "-,"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}\allowbreak{}",
    '"': r"\textquotedbl{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "≈": r"$\approx$",
    "−": "$-$",
}
# Beyond ASCII, what the T1 and TS1 encodings can set.
_PRINTABLE = (set(map(chr, range(0xA1, 0x17F))) - set("ĦħĸĿŀŉŦŧ")) | set("–—‘’‚“”„…€")


def escape(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))


def to_latex(blocks: Iterable[Block]) -> str:
    return "\n\n".join([PREAMBLE, *map(_block, blocks), "\\end{document}\n"])


def _character(character: str) -> str:
    if character.isascii() or character in _PRINTABLE or character in _SPECIAL:
        return _SPECIAL.get(character, character)
    return rf"\unichar{{{ord(character):04X}}}"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return rf"\{'sub' * (block.level - 1)}section*{{{escape(block.text)}}}"
    if isinstance(block, Paragraph):
        return escape(block.text)
    if not isinstance(block, Grid):
        return rf"\fit{{\includegraphics{{{block.name}.pdf}}}}"
    lines = [r"\hline", _row(block.header), r"\hline", *map(_row, block.rows), r"\hline"]
    body = "\n".join(lines)
    if "p" in block.alignment:
        columns = block.alignment.replace("p", r"p{0.55\linewidth}")
        return f"\\begin{{longtable}}[l]{{{columns}}}\n{body}\n\\end{{longtable}}"
    return f"\\fit{{\\begin{{tabular}}{{{block.alignment}}}\n{body}\n\\end{{tabular}}}}"


def _row(cells: Sequence[str]) -> str:
    most = MAX_CELL_CHARACTERS
    cut = (cell if len(cell) <= most else f"{cell[:most]} [cut short]" for cell in cells)
    return " & ".join(map(escape, cut)) + r" \\"
