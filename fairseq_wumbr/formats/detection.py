"""Detects a file's format from its first lines.

A file that is in none of our formats is plain text, unless nearly all its lines share a layout such
as JSON, tags or columns. Then we stop and name the flags that describe it, because ids and scores
would otherwise be taken for part of the translations.
"""

import json
import re
from collections.abc import Sequence

from fairseq_wumbr.core.cleaning import Cleaner
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats import fairseq_log, nbest
from fairseq_wumbr.formats.pool_file import is_pool_record
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.schema import list_keys

# The share of lines that counts as nearly all. The rest may be a header, or a job's messages.
NEARLY_ALL = 0.75

_LOG_MESSAGE = re.compile(
    r"\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d"
    r"(\] (\[|Best translation|Total time|Loading|Using)|.{0,60}\b(INFO|WARNING|DEBUG|ERROR)\b)"
    r"|\[?(INFO|WARNING|DEBUG|ERROR)(:[\w.]+[:\]]| \d\d-\d\d \d\d:)|(srun|slurmstepd): \w+:"
    r"|/\S{1,200}\.py:\d+: \w+Warning: |.{0,60}\d%\|.{0,200}\| \d+/\d+ \["
)
# _DECIMAL matches a number that may be a score. _SCORE matches one that is unlikely to be part of a
# sentence.
_DECIMAL = r"(?:-\d+\.\d+|0\.\d+|\d+\.\d{4,})(?:e-?\d+)?"
_SCORE = (
    rf"(?:-\d+\.\d{{3,}}(?:e-?\d+)?|(?:\(?(?i:score|logprob|tensor)[=:(] ?|[(\[]){_DECIMAL}[)\]]?)"
)
# Such as talk7_1, rec01-0001, clip.wav and utt7, but not COVID-19 or Q1.
_ID = (
    r"(?:[\w./\\:-]{0,99}(?:_\d|\d_|[A-Za-z-]0\d\d|\.(?:wav|flac|mp3))[\w./\\:-]{0,99}"
    r"|[a-z]{1,12}-?\d[\d-]*)"
)
# Tags that may enclose a line of ordinary text, as in subtitles or web pages.
_INLINE_TAG = r"(?:unk|UNK|i|b|u|em|strong|font|span|a|g|x)\b"

_NAME_COLUMN = "give {text_field} with the number or name of the text's column"
_NAME_SEPARATOR = _NAME_COLUMN + ", and {separator}"
_NAME_RANGE = (
    "give {separator} space, and {text_field} with the range of the text's words, such as "
)
_EXTRACT = "extract each text onto a line of its own"

# The layouts that we refuse to take for plain text. Each has a pattern, the share of lines that
# must match it, how many different numbers the matches must contain, and advice for the user.
_LAYOUTS: dict[str, tuple[str, float, int, str]] = {
    "SGML, XML or HTML tags": (
        rf"^\s*<(?!{_INLINE_TAG})[A-Za-z/!?][^<>]*>(.*>)?\s*$",
        0.75,
        1,
        _EXTRACT,
    ),
    "subtitles with time codes": (r"^\[?(\d\d:)+\d\d[,.]\d{3} --> \d\d:", 0.2, 2, _EXTRACT),
    "OpenNMT's verbose log": (r"^(\[[^]]*\] )?PRED \d+: ", 0.1, 1, "give its -output file"),
    "Moses's verbose log": (r"^BEST TRANSLATION: .*\[total=", 0.05, 1, "give its n-best list"),
    "values as Python prints them": (
        r"""^([\[({]+(\d+, )?['"].*[\])}]|b'.*'|\[?[A-Z]\w+\(\w+=.*\)]?)$""",
        0.75,
        1,
        "write them as JSON",
    ),
    "columns with tabs between them": (r"\S[ \t]*\t[ \t]*\S", 0.51, 1, _NAME_COLUMN),
    "columns with ||| between them": (r"\|\|\|", 0.75, 1, _NAME_COLUMN),
    "text with Moses's segment marks": (nbest.SEGMENT_MARK.pattern, 0.75, 1, "remove them"),
    "columns with an arrow between them": (r"[.!?。] (=>|->|→) ", 0.6, 1, _NAME_SEPARATOR),
    "columns with commas, semicolons, colons or bars between them": (
        rf'^"[^"]*"[,;]"|^({_ID}|{_DECIMAL}|\d+)(?=[,;|:][^\s\d]|[,;|]\d+[,;|]| ?\| )',
        0.75,
        2,
        _NAME_SEPARATOR,
    ),
    "scores before the text": (
        rf"^({_SCORE},? \S|{_DECIMAL},? [A-Z])",
        0.75,
        3,
        _NAME_RANGE + "2:",
    ),
    "scores after the text": (rf"(\S {_SCORE}|[.!?。] {_DECIMAL})$", 0.75, 3, _NAME_RANGE + "1:-2"),
    "ids before the text": (rf"^{_ID} (?!{_ID} )", 0.75, 2, _NAME_RANGE + "2:, with {id_field} 1"),
    "ids after the text": (
        rf" \({_ID}( \S+)?\)$",
        0.75,
        2,
        _NAME_RANGE + "1:-2, with {id_field} -1",
    ),
    "text after a label": (
        r"^(0|Translation|Output|Prediction|Hypothesis|[Aa]ssistant|\S+\.(txt|out|log|hyp)): ?\D",
        0.75,
        1,
        "remove it",
    ),
}
# A CSV header: names between commas or semicolons, at least one of them a usual column name.
_HEADER = re.compile(
    r"(?=.*(?i:\b|_)(?i:id|text|source|src|mt|hyp\w*|output|translation|prediction|ref\w*|score)\b)"
    r'"?\w{0,30}"?([,;])(?:"?\w{1,30}"?\1)*"?\w{1,30}"?'
)
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([\[{"]|$)|".*"\s*$)')
_HAS_SEPARATOR = re.compile(r'\t|^"[^"]*"[,;]|\|\|\|.*[^\]}]$')
_POOL_START = re.compile(r'\s*\{("version": ?\d+, ?"id"|"id": ?\d+,.*"hypotheses": ?\[\{)')
_OBJECT_START = re.compile(r'\s*\{\s*"[^"]*"\s*:')
# The patterns need only a line's ends, and some would be slow on a very long one.
_END_CHARACTERS = 500


def detect_format(head: list[str], name: str, options: ReadOptions) -> str:
    """The format of the file `name`, whose first lines are `head`."""
    lines = [line for line in head if line.strip()]
    data = [line for line in lines if not is_log_message(line)]
    layout: tuple[str, str] | None
    # A log's progress bars have carriage returns too, but only in some of its lines.
    if is_nearly_all(sum("\r" in line.rstrip() for line in lines), lines):
        layout = "text whose lines end in a bare carriage return", "save it with \\n or \\r\\n"
    elif options.text_field is not None:
        return "json" if _is_json(data) else "columns"
    elif _is_pool_file(data):
        return "pool"
    elif fairseq_log.recognises(lines):
        return "fairseq"
    elif nbest.recognises(data):
        if not is_nearly_all(sum(map(nbest.has_extra_field, data)), data):
            return "nbest"
        layout = (
            "an n-best list with an extra field after the text",
            "give {id_field} 1 and {text_field} 2",
        )
    else:
        layout = find_layout(data) if data else None
    if layout is None or options.takes_any_text:
        return "text"
    kind, advice = layout
    raise WumbrError(
        f"{name} looks like {kind}, as in {(data or lines)[0][:80]!r}; {options.spell(advice)}. "
        f"To take each line as it stands, give {options.flag('format')} text"
    )


def _is_pool_file(lines: list[str]) -> bool:
    """Damaged pool files count too, so that the pool reader can report the bad line."""
    records = [line for line in lines if line.lstrip().startswith("{")]
    if 2 * len(records) < len(lines):
        return False
    return any(is_pool_record(line) or _POOL_START.match(line) for line in records[:5])


def _is_json(lines: list[str]) -> bool:
    """Tell JSON from columns, which may also begin with a quote or bracket but have a separator."""
    if any(map(_OBJECT_START.match, lines[:3])):
        return True
    return any(
        _JSON_START.match(line) and not _HAS_SEPARATOR.search(line.strip()) for line in lines[:1]
    )


def is_log_message(line: str) -> bool:
    return bool(_LOG_MESSAGE.match(line))


def is_nearly_all(count: int, lines: Sequence[str]) -> bool:
    return count >= max(1, NEARLY_ALL * len(lines))


def find_layout(lines: Sequence[str]) -> tuple[str, str] | None:
    """Describe the layout of these non-blank lines and give advice, or return None for plain text.

    The advice names options in braces, for `ReadOptions.spell` to fill in.
    """
    if keys := _json_keys(lines):
        return (
            f"JSON{keys}",
            "give {text_field} with the path to the text",
        )
    for place, line in enumerate(lines[:5]):
        header, rows = _HEADER.fullmatch(line[:_END_CHARACTERS]), lines[place + 1 :]
        if header and is_nearly_all(sum(header[1] in row for row in rows), rows):
            return "columns under a header", f"{_NAME_SEPARATOR} '{header[1]}'"
    # Remove special tokens such as </s> first, so that they are not taken for XML tags.
    cleaner = Cleaner(tokens=True, reasoning=True)
    ends = [cleaner.without_tokens(_ends(line)) for line in lines]
    for name, (pattern, share, kinds, advice) in _LAYOUTS.items():
        found = [match for match in map(re.compile(pattern).search, ends) if match]
        # The hypotheses of one source may share a number, whereas ids and scores differ.
        values = {re.sub(r"\D", "", match[0]) or match[0] for match in found}
        if len(found) >= share * len(lines) and len(values) >= kinds:
            if name.startswith("columns"):
                return name + _other_columns(found[0].string), advice
            return name, advice
    return None


def _other_columns(line: str) -> str:
    """A remark for the message if some column holds scores or word alignments."""
    cells = [cell.strip() for cell in re.split(r"\t|\|+|[,;]", line)]
    if any(re.fullmatch(r"-?\d+\.\d+(e-?\d+)?", cell) for cell in cells):
        return ", one of them scores"
    has_alignments = any(re.fullmatch(r"\d+-\d+( \d+-\d+)+", cell) for cell in cells)
    return ", one of them alignments" if has_alignments else ""


def _ends(line: str) -> str:
    if len(line) <= 2 * _END_CHARACTERS:
        return line
    return line[:_END_CHARACTERS] + "\t" * ("\t" in line.strip()) + line[-_END_CHARACTERS:]


def _json_keys(lines: Sequence[str]) -> str | None:
    """The first record's keys, for a message, if the lines are JSON."""
    values = [value for value in map(_parsed, lines) if value is not None]
    # One quoted line after another is dialogue, unless some have JSON's escapes.
    if len(values) < len(lines) or not any("\\" in line for line in lines):
        values = [value for value in values if not isinstance(value, str)]
    if 2 * len(values) <= len(lines):
        is_spread = re.match(r'\s*[\[{]\s*\n\s*[\[{"]', "\n".join(lines[:2]))
        if not is_spread:
            return None
        values = [_parsed("\n".join(lines))]
    first = values[0][0] if isinstance(values[0], list) and values[0] else values[0]
    if not isinstance(first, dict):
        return " records"
    return f" records with the keys {list_keys(first)}"


def _parsed(text: str) -> object:
    if not text.lstrip().startswith(("{", "[", '"')):
        return None
    try:
        value = json.loads(text)
    except (RecursionError, ValueError):
        return [] if _OBJECT_START.match(text) else None  # a record that is damaged
    # A footnote's mark, such as [1], is valid JSON too.
    return value if '"' in text else None
