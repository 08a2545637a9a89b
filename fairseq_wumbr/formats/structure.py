"""Structure that nearly all of a file's first lines share, and that plain text therefore lacks."""

import ast
import re
import warnings

from fairseq_wumbr.core.pool import MAX_TEXT_CHARACTERS
from fairseq_wumbr.formats.cells import nearly_all
from fairseq_wumbr.formats.guess import Guess, Wanted
from fairseq_wumbr.formats.guess_columns import guess_columns
from fairseq_wumbr.formats.guess_json import guess_json
from fairseq_wumbr.formats.leftovers import find_leftover
from fairseq_wumbr.formats.nbest import SEGMENT_MARK

# A single line of these tells the file's kind.
_MARKS = {
    re.compile(r"\s*<(\?xml|seg[ >]|(tst|ref|src)set[ >])", re.IGNORECASE): (
        "the file is SGML or XML; extract the text of each segment onto a line of its own"
    ),
    re.compile(r"(\[[^]]*\] )?PRED \d+: "): (
        "the file is OpenNMT's verbose log; give the file that its -output wrote"
    ),
    re.compile(r"BEST TRANSLATION: .*\[total="): (
        "the file is Moses's verbose log; give its standard output, or its n-best list"
    ),
    re.compile(r"(\d\d:)?\d\d:\d\d[,.]\d{3} --> \d\d:"): (
        "the file holds subtitles with time codes; extract the text of each onto one line"
    ),
}
# A weak model's line may begin and end with <unk>, which is a word.
_TAGGED = re.compile(r"\s*<(?!unk|UNK)[A-Za-z/!][^<>]*>(.*>)?\s*$")
_PYTHON_OBJECT = re.compile(r"\[?[A-Z]\w+\(\w+=.*\)]?$")


def find_structure(lines: list[str], wanted: Wanted) -> Guess | None:
    """What keeps `lines` from being plain text, if anything does. None of them is blank."""
    if guess := guess_json(lines, wanted):
        return guess
    lines = [line[:MAX_TEXT_CHARACTERS] for line in lines]
    for mark, cause in _MARKS.items():
        if any(map(mark.match, lines)):
            return Guess(cause)
    if nearly_all(lines, _is_tagged):
        return Guess("the lines are in tags, as in SGML, XML or HTML; extract the text from them")
    if nearly_all(lines, _is_python_literal):
        return Guess("the lines are values as Python prints them; write them as JSON")
    if guess := guess_columns(lines, wanted):
        return guess
    if nearly_all(lines, SEGMENT_MARK.search):
        return Guess("the lines have Moses's segment marks, such as |0-2|; remove them")
    return None


def _is_tagged(line: str) -> bool:
    # A model's own tokens, such as <s> and </s>, get a warning later.
    return bool(_TAGGED.match(line)) and not find_leftover([line])


def _is_python_literal(line: str) -> bool:
    if _PYTHON_OBJECT.match(line):
        return True
    if not line.startswith(("[", "{", "(", "b'", 'b"')):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return isinstance(ast.literal_eval(line), list | dict | tuple | bytes)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return False
