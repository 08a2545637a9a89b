"""Plain text as LaTeX that compiles in any document: it needs no package and no macro of ours."""

import re
import unicodedata
from itertools import groupby

from fairseq_wumbr.report.document import one_line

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
# Beyond ASCII, what the T1 and TS1 encodings can set.
PRINTABLE = (set(map(chr, range(0xA1, 0x17F))) - set("ĦħĸĿŀŉŦŧ")) | set("–—‘’‚“”„…€")
# Of those, what LaTeX's default encoding lacks.
_ONLY_IN_T1 = set("«»ÐÞðþĄąĐđĘęĮįŊŋŲų‚„")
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
