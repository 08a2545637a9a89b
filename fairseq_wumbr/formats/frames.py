"""What the texts of different sources have in common, and so is no part of any translation.

Within one source it may well be: all its hypotheses can begin with `Note:`. So this compares
sources, after a file was read, and only ever warns.
"""

import re
from collections import Counter
from collections.abc import Iterable

from fairseq_wumbr.formats.cells import NEARLY_ALL

# Each finds a mark that few sentences have there, with the label before it, if any.
_PLACES = {
    "begin with": re.compile(
        r"""^\s*((\w+ ){0,3}\w*[:=<(\[{|#"]|(\w+ ){1,3}\d+ -|b?'|[-*>`](?!\d))"""
    ),
    "end with": re.compile(r"([\])}>|]|_[A-Z]+)\s*$"),
    "hold": re.compile(r'((?<= )(\||=>|->|→|::|#+)(?= )|([,;]"|[.!?][,;])(?=\w))'),
}
_NUMBER = re.compile(r"\d+")
_LEAST_SOURCES = 3


def find_frame(texts: Iterable[str]) -> str | None:
    """A warning if nearly all `texts`, one for each source, share a label, bracket or separator."""
    texts = [text for text in dict.fromkeys(texts) if text.strip()]
    if len(texts) < _LEAST_SOURCES:
        return None
    for place, mark in _PLACES.items():
        found = [match[1] for match in map(mark.search, texts) if match]
        shapes = Counter(_NUMBER.sub("0", each) for each in found)
        for shape, count in shapes.most_common(1):
            if count >= NEARLY_ALL * len(texts):
                shown = next(each for each in found if _NUMBER.sub("0", each) == shape)
                return (
                    f"nearly all sources' texts {place} the like of {shown!r}, which is scored "
                    "with them; if it belongs to the file's layout, remove it first"
                )
    return None
