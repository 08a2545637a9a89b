"""Notices columns in lines that might pass for text, and guesses which of them holds what."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats import cells
from fairseq_wumbr.formats.cells import nearly_all
from fairseq_wumbr.formats.columns import split_rows, trimmed
from fairseq_wumbr.formats.guess import Guess, Wanted, id_options, name_rank, score_options

Rows = Sequence[Sequence[str]]

_PUNCTUATION = (", ", ",", ";", "|", ":")
_ALIGNMENTS = re.compile(r"\d+-\d+( \d+-\d+)*")
# Such as `lm: -3.2` or `tm_0=-4.2`, or a score for each token.
_FEATURES = re.compile(r"\w+[=:] ?-?\d.*|(-?\d[\d.e-]*[ ,])+-?\d[\d.e-]*")
_QUOTED = re.compile(r'"[^"]*"[,;]"')
_REST_OF_NUMBER = re.compile(r"\d+([ .]|$)")
# As grep puts the name of a file, or the number of a line, before each line.
_FILE_LABEL = re.compile(r"[\w./-]+\.(txt|out|log|hyp):\S")
_GLUED_LABEL = re.compile(r"[\w./-]{2,}:[^\s\\/]|\d:\S")
_ID_CHARACTER = re.compile(r"[0-9_]")
_FILLER = re.compile(r"[-|:=>#]+|[(\[]\w+[:=]")
_LABEL = re.compile(r"[A-Za-z]+( [0-9]+:|: -?[0-9]+\.[0-9]+)")
# How many lines show what the words of the text look like.
_SAMPLE = 50
_TITLE_LINES = 10


def guess_columns(lines: list[str], wanted: Wanted) -> Guess | None:
    # Sentences hardly ever hold tabs, and a last column may often be empty.
    if 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        return guess_table(lines, "\t", "columns with tabs between them", wanted)
    if nearly_all(lines, lambda line: "|||" in line):
        return guess_table(lines, "|||", "columns with ||| between them", wanted)
    if guess := _guess_titled(lines):
        return guess
    for separator in _PUNCTUATION:
        if _is_table(lines, separator):
            return guess_table(lines, separator, f"columns with {separator!r} between them", wanted)
    return _guess_edges(lines, wanted)


def guess_table(lines: list[str], separator: str, called: str, wanted: Wanted) -> Guess:
    rows = [row for row in _rows(lines, separator) if len(row) > 1]
    if not rows:
        return Guess(f"the lines have {called}, and broken quotes; mend them")
    header = rows.pop(0) if cells.has_header(rows) else None
    width = len(header) if header else _usual_width(rows, separator)
    ragged = any(len(row) != width for row in rows)
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    kinds = [_kind(column) for column in columns]
    cause = f"the lines have {called} ({', '.join(header or kinds)[:200]})"
    names = header or [""] * width
    is_nbest = separator == "|||" and kinds[:1] == ["id"]
    texts = _text_columns(columns, kinds, names, wanted, first_wins=is_nbest)
    if not texts:
        return Guess(f"{cause}, and none of them is text")

    def field(place: int) -> str:
        if header and header[place]:
            return header[place]
        return str(place - width if ragged and place > texts[0] else place + 1)

    options: dict[str, str | bool] = {"text_field": ",".join(map(field, texts))}
    if ragged and not header and len(texts) == 1:
        options["text_field"] = _span(texts[0], width - texts[0] - 1)
    if separator not in ("\t", "|||"):
        options["separator"] = separator
    if (place := _id_column(columns, kinds, names)) is not None:
        options |= id_options(field(place), columns[place], wanted)
    if len(texts) == 1 and "score" in kinds:
        place = kinds.index("score")
        options |= score_options(field(place), names[place], _numbers(columns[place]))
    for place, name in enumerate(names):
        if name.lower() in ("source", "src") and place not in texts:
            options["source_field"] = field(place)
    return Guess(cause, options, columns[texts[0]][0])


def _span(before: int, after: int) -> str:
    """The field for all columns but so many `before` and `after` them."""
    return f"{before + 1}:{-after - 1 if after else ''}"


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    rows = []
    try:
        for _, row in split_rows(lines, separator, ""):
            rows.append(trimmed(row, separator))
    except WumbrError:
        pass  # the head may end inside a quoted cell
    return rows


def _usual_width(rows: Rows, separator: str) -> int:
    # Sentences often hold punctuation, so there the narrowest row is the one without any.
    widths = Counter(map(len, rows))
    return min(widths) if separator in _PUNCTUATION else widths.most_common(1)[0][0]


def _is_table(lines: list[str], separator: str) -> bool:
    """Sentences have these separators too, so it takes a header, quotes, ids or scores as well."""
    if not nearly_all(lines[:2], lambda line: separator in line):
        return False
    # With a space after it, a colon ends a label, which is left to `_guess_edges`.
    if separator == ":" and not nearly_all(lines, _GLUED_LABEL.match):
        return False
    rows = _rows(lines, separator)
    if not nearly_all(rows, lambda row: len(row) > 1):
        return False
    if cells.has_header(rows) and f"{separator.strip()} " not in lines[0]:
        return nearly_all(rows, lambda row: len(row) == len(rows[0]))
    if nearly_all(lines, (_FILE_LABEL if separator == ":" else _QUOTED).match):
        return True
    rows = [row for row in rows if len(row) > 1]
    # In 1,000, 3,5 and 12:30 the separator is part of a number.
    if separator in (",", ":") and nearly_all(rows, lambda row: _REST_OF_NUMBER.match(row[1])):
        return False
    first = [row[0] for row in rows], [cell for row in rows[:_SAMPLE] for cell in row[1:]]
    last = [row[-1] for row in rows], [cell for row in rows[:_SAMPLE] for cell in row[:-1]]
    distinct = len(set(lines))
    return bool(cells.edge_kind(*first, distinct)) or cells.edge_kind(*last, distinct) == "score"


def _guess_titled(lines: list[str]) -> Guess | None:
    """A spreadsheet's export may have a title or comments above its header."""
    for start, line in enumerate(lines[:_TITLE_LINES]):
        for separator in ",;":
            names = [name.strip('"') for name in line.split(separator)]
            known = [name for name in names if cells.is_known_name(name) and name == name.strip()]
            if len(known) < 2 or not _is_table(lines[start:], separator):
                continue
            if start == 0:
                return None
            return Guess(
                f"the lines have columns with {separator!r} between them, and others stand above "
                f"the header {line[:60]!r}; remove those"
            )
    return None


def _kind(column: Sequence[str]) -> str:
    filled = [cell for cell in column if cell]
    if not filled:
        return "nothing"
    if all(map(cells.is_number, filled)) and any(map(cells.is_score, filled)):
        return "score"
    if all(map(_ALIGNMENTS.fullmatch, filled)) and any(" " in cell for cell in filled):
        return "alignments"
    if all(cells.is_whole(cell) or cells.is_name(cell) for cell in filled):
        return "id"
    return "features" if nearly_all(filled, _FEATURES.fullmatch) else "text"


def _text_columns(
    columns: Rows, kinds: list[str], names: Sequence[str], wanted: Wanted, first_wins: bool
) -> list[int]:
    """All the references; or of several texts the one that varies most, as a source does not."""
    texts = [place for place, kind in enumerate(kinds) if kind == "text"]
    ranks = {place: name_rank(names[place], wanted.role) for place in range(len(kinds))}
    if named := {place: rank for place, rank in ranks.items() if rank is not None}:
        return [place for place, rank in named.items() if rank == min(named.values())]
    texts = [place for place in texts if name_rank(names[place], "source") is None]
    if any(" " in cell for place in texts for cell in columns[place]):
        texts = [place for place in texts if any(" " in cell for cell in columns[place])]
    if wanted.role == "reference" or not texts:
        return texts
    return [max(texts if first_wins else texts[::-1], key=lambda place: len(set(columns[place])))]


def _id_column(columns: Rows, kinds: list[str], names: Sequence[str]) -> int | None:
    """One that the header calls so. Otherwise one that stays the same over a list, or varies."""
    for place, name in enumerate(names):
        if name_rank(name, "id") is not None and place < len(columns):
            return place
    varying = [i for i, kind in enumerate(kinds) if kind == "id" and len(set(columns[i])) > 1]
    for place in varying:
        if len(list(groupby(columns[place]))) == len(set(columns[place])) < len(columns[place]):
            return place
    # Elsewhere than in the first column, a whole number is more likely a length or a rank.
    return next((i for i in varying if i == 0 or cells.is_name(columns[i][0])), None)


def _guess_edges(lines: list[str], wanted: Wanted) -> Guess | None:
    """Ids or scores with only a space between them and the text, as Kaldi and sclite have them."""
    if not nearly_all(lines, _ID_CHARACTER.search):
        return None
    rows = [line.split() for line in lines]
    distinct = len(set(lines))
    options: dict[str, str | bool] = {"separator": "space"}
    found, taken = [], {0: 0, -1: 0}
    for edge, verb in ((0, "begin"), (-1, "end")):
        while taken[edge] < 4 and (kind := _edge_kind(rows, edge, distinct, taken[edge] > 0)):
            words = [row[edge] for row in rows if row]
            rows = [row[1:] if edge == 0 else row[:-1] for row in rows]
            taken[edge] += 1
            field = str(taken[edge] if edge == 0 else -taken[edge])
            if kind == "score" and "score_field" not in options:
                options |= score_options(field, "", _numbers(words))
            elif kind == "id" and "id_field" not in options and _name_sources(words):
                options |= id_options(field, [cells.bare(word) for word in words], wanted)
            if kind != "filler":
                found.append(f"{verb} with {kind}s, such as {words[0]!r}")
    if not found:
        return None
    options["text_field"] = _span(taken[0], taken[-1])
    return Guess(f"the lines {' and '.join(found)}", options, " ".join(rows[0]))


def _edge_kind(rows: Rows, edge: int, distinct: int, is_inner: bool) -> str | None:
    if 2 * sum(len(row) > 1 for row in rows) <= len(rows):
        return None
    words = [row[edge] for row in rows if row]
    if is_inner and nearly_all(words, _FILLER.fullmatch) and len(set(words)) == 1:
        return "filler"
    if edge == 0 and not is_inner and _begin_with_label(rows):
        return "filler"
    others = [word for row in rows[:_SAMPLE] for word in (row[1:7] if edge == 0 else row[-7:-1])]
    kind = cells.edge_kind(words, others, distinct)
    # Sentences may well end in a number, as in `see page 2`.
    if kind == "id" and edge == -1 and not nearly_all(rows, _ends_apart):
        return None
    return kind


def _begin_with_label(rows: Rows) -> bool:
    """Such as `Sample 3:` or `score: -1.5`, with one word and a number that changes."""
    labels = [" ".join(row[:2]) for row in rows]
    return (
        nearly_all(labels, _LABEL.fullmatch)
        and len({row[0] for row in rows if row}) == 1
        and len(set(labels)) > 1
    )


def _ends_apart(row: Sequence[str]) -> bool:
    """Whether the last word is in brackets, follows the sentence's end, or can only be a name."""
    if len(row) > 1 and row[-2].endswith((".", "!", "?", "。")) and len(row[-2]) > 4:
        return True
    return bool(row) and (row[-1].startswith(("(", "[")) or cells.is_sure_name(row[-1]))


def _name_sources(ids: Sequence[str]) -> bool:
    """A label such as `0:` on every line, as srun adds, does not make them one source."""
    return len(set(ids)) > 1 or cells.is_name(ids[0])


def _numbers(column: Sequence[str]) -> list[float]:
    return [float(cells.bare(cell)) for cell in column if cells.is_number(cell)]
