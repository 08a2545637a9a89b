"""What the LaTeX templates need: text that compiles anywhere, and tables that fit a page.

The result uses no package and no macro of ours, so a table can be pasted into any paper.
"""

import re
import unicodedata
from itertools import groupby

from fairseq_wumbr.report.blocks import Grid, one_line

# A longer cell would make its row higher than a page.
MAX_CELL_CHARACTERS = 1000
# A table cannot break across pages, so one with more text than this is set as a list.
MAX_TABLE_CHARACTERS = 2500
# So many characters in \footnotesize fit on a line of the class `article`, which is 345 pt wide.
LINE_CHARACTERS = 82
# The space between two columns, in characters.
GAP = 2

_SPECIAL = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # In braces, these cannot open an argument of \\ or \item.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}\allowbreak{}",
    '"': r"\texttt{\symbol{34}}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "≈": r"$\approx$",
    "±": r"$\pm$",
    "−": "$-$",
}
# The characters beyond ASCII that LaTeX's encodings T1 and TS1 have.
PRINTABLE = (set(map(chr, range(0xA1, 0x17F))) - set("ĦħĸĿŀŉŦŧ")) | set("–—‘’‚“”„…€")
# Those of them that its default encoding lacks.
_ONLY_IN_T1 = set("«»ÐÞðþĄąĐđĘęĮįŊŋŲų‚„")
# TeX would join -- into a dash, and ,, into a quotation mark.
_LIGATURE = re.compile(r"([-,])(?=\1)")


def escape(text: str) -> str:
    parts = []
    for kind, characters in groupby(unicodedata.normalize("NFC", one_line(text)), _kind):
        run = "".join(characters)
        if kind == "usual":
            parts.append(_LIGATURE.sub(r"\1{}", "".join(_SPECIAL.get(c, c) for c in run)))
        elif kind == "T1":
            parts.append(_by_engine(run, rf"{{\fontencoding{{T1}}\selectfont {run}}}"))
        else:
            codes = (rf"\texttt{{[U+{ord(each):04X}]}}\allowbreak{{}}" for each in run)
            parts.append(_by_engine(run, "".join(codes)))
    return "".join(parts)


def _kind(character: str) -> str:
    if character in _ONLY_IN_T1:
        return "T1"
    if character.isascii() or character in PRINTABLE or character in _SPECIAL:
        return "usual"
    return "other"


def _by_engine(text: str, for_pdftex: str) -> str:
    """XeTeX and LuaTeX take any character. pdfTeX stops at one that it has no glyph for."""
    return rf"\ifdefined\Umathchar{{}}{text}\else{{}}{for_pdftex}\fi{{}}"


def shorten(cell: str) -> str:
    if len(cell) > MAX_CELL_CHARACTERS:
        return f"{cell[:MAX_CELL_CHARACTERS]} [cut short]"
    return cell


def is_too_long(grid: Grid) -> bool:
    cells = (escape(shorten(cell)) for row in grid.rows for cell in row)
    return sum(map(len, cells)) > MAX_TABLE_CHARACTERS


def split_columns(grid: Grid) -> list[list[int]]:
    """Cut a wide table into parts that fit the page. Every part repeats the columns of labels."""
    widths = [GAP + max(map(len, column)) for column in zip(grid.header, *grid.rows, strict=True)]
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
