"""Reads columns, such as TSV or CSV. The user's flags say which hold the text, id and score."""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.formats.detection import is_log_message
from fairseq_wumbr.formats.labels import parse_score, parse_spans
from fairseq_wumbr.formats.read_options import SEPARATORS, ReadOptions
from fairseq_wumbr.formats.rows import Row, oriented

_PLACE = r"-?[1-9][0-9]{0,8}"
_SPAN = re.compile(f"({_PLACE}):({_PLACE})?")
_FIELDS = ("id_field", "score_field", "logprob_field", "source_field", "document_field")
# These have a value for each text, so with several columns of text they name several too.
_FIELDS_OF_EACH_TEXT = ("member_field", "scores_field", "spans_field")
# Spreadsheets and pandas quote a cell that has quotes, between tabs too.
_QUOTED_QUOTES = re.compile(r'"[^"]*(""[^"]*)+"')
_QUOTED_HEADER = re.compile(r'"\w*"(\t"\w*")+')
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Such as `score=-1.5` and `tensor(-1.5)`.
_NAMED_SCORE = re.compile(r"[A-Za-z_]{3,20}[=:(](-?[0-9]+\.[0-9e-]+)")
_HEADING = re.compile(r"[\w .-]{0,40}")
_USUAL_HEADING = re.compile(
    r"(\w+[_ ])?(id|source|src|target|tgt|text|mt|output|translation|prediction|hyp|hypothesis|ref"
    r"|reference|label|score)s?[_ ]?\w?",
    re.IGNORECASE,
)
# How many lines we look at to find the separator and the header.
_HEAD = 20


def parse_columns(lines: Iterable[str], file: str, options: ReadOptions) -> Iterator[Row]:
    if options.records_field is not None:
        raise WumbrError(f"{file} is not JSON, which --records-field is for; drop it")
    lines = iter(lines)
    head = list(islice(lines, _HEAD))
    rows = _split_rows(chain(head, lines), separator := _separator(head, file, options), file)
    first = list(islice(rows, _HEAD))
    if not first:
        return
    columns = _Columns(options, separator, first, f"{file}, line {first[0][0]}")
    for number, cells in chain(first[1:] if columns.has_header else first, rows):
        yield columns.row(cells, f"{file}, line {number}", number)


def _split_rows(lines: Iterable[str], separator: str, file: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, with the number of the line where it ends."""
    lines = iter(lines)
    first = list(islice(lines, 1))
    lines = chain(first, lines)
    if separator in (",", ";") or (separator == "\t" and any(map(_QUOTED_HEADER.fullmatch, first))):
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, strict=True)
        try:
            yield from ((reader.line_num, row) for row in reader if "".join(row).strip())
        except csv.Error as error:
            raise WumbrError(
                f"{file}, line {reader.line_num}: not valid CSV ({error}); fix its quotes"
            ) from None
        return
    for number, line in enumerate(lines, 1):
        if (separator == " " or separator not in line) and is_log_message(line):
            raise WumbrError(f"{file}, line {number}: this is a message of a log; remove it")
        if separator == " " and line.strip():
            yield number, re.split("[ \t]+", line.strip(" \t"))
        elif separator == "\t" and line.strip(" "):
            yield number, [_unquoted(cell) for cell in line.split("\t")]
        elif line.strip():
            yield number, line.split(separator)


def _trimmed(cells: list[str], separator: str) -> list[str]:
    """Strip the spaces around a separator such as |||. In CSV and TSV they belong to the cell."""
    return cells if separator in (",", ";", "\t") else [cell.strip(" ") for cell in cells]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_QUOTES.fullmatch(cell) else cell


def _separator(head: list[str], file: str, options: ReadOptions) -> str:
    if options.separator is not None:
        return SEPARATORS.get(options.separator, options.separator)
    counts = {each: sum(each in line for line in head) for each in ("\t", "|||")}
    if head and not any(counts.values()):
        raise WumbrError(
            f"{file} is not JSON, and has neither tabs nor ||| between columns; give "
            f"{options.flag('separator')} with what is between them, such as space or a comma"
        )
    return max(counts, key=counts.__getitem__)


class _Columns:
    """Finds the user's fields in a row. A place is a list index, so it may be negative."""

    def __init__(
        self, options: ReadOptions, separator: str, head: list[tuple[int, list[str]]], where: str
    ):
        self._options, self._where = options, where
        self._separator = separator
        head = [(number, _trimmed(cells, separator)) for number, cells in head]
        self._first = head[0][1]
        self.has_header = False
        self._places = {
            name: self._place(field, name)
            for name in _FIELDS
            if (field := getattr(options, name)) is not None
        }
        self._span: slice | None = None
        self._texts: list[int] = []
        text = options.text_field or ""
        if span := _SPAN.fullmatch(text):
            last = self._place(span[2] or "-1", "text_field")
            self._span = slice(self._place(span[1], "text_field"), last + 1 or None)
        else:
            self._texts = self._several_places(text, "text_field")
        self._of_each_text = {
            name: self._several_places(field, name)
            for name in _FIELDS_OF_EACH_TEXT
            if (field := getattr(options, name)) is not None
        }
        for name, places in self._of_each_text.items():
            if len(places) != max(len(self._texts), 1):
                raise WumbrError(f"{spelled(name)} must name as many columns as --text-field does")
        if separator != " " and not self.has_header and _has_header([row for _, row in head]):
            raise WumbrError(
                f"{where}: this looks like a header; give {options.flag('text_field')} one of its "
                f"names ({', '.join(self._first)}), or remove the line"
            )

    def _several_places(self, field: str, option: str) -> list[int]:
        """The columns that `A,B` names, unless that is the name of one column."""
        fields = [field] if field in self._first else field.split(",")
        return [self._place(each, option) for each in fields]

    def _place(self, field: str, option: str) -> int:
        if re.fullmatch(_PLACE, field):
            return int(field) - 1 if int(field) > 0 else int(field)
        if self._first.count(field) != 1:
            raise WumbrError(
                f"{self._where}: {self._options.flag(option)} {field} is not the name of one "
                f"column in {', '.join(self._first)[:200]!r}; give such a name, or a number from 1"
            )
        self.has_header = True
        return self._first.index(field)

    def row(self, untrimmed: list[str], where: str, line: int) -> Row:
        cells = _trimmed(untrimmed, self._separator)
        if self._span is None and len(cells) != len(self._first):
            raise WumbrError(
                f"{where}: this line has {len(cells)} column(s), and the first has "
                f"{len(self._first)}; fix it, or, if the text holds the separator, give a range "
                f"such as {self._options.flag('text_field')} 2:"
            )
        if self.has_header and cells == self._first:
            raise WumbrError(f"{where}: the header appears a second time; remove it")
        try:
            named = {name: cells[place] for name, place in self._places.items()}
            texts = [cells[place] for place in self._texts]
            listed = {name: [cells[i] for i in own] for name, own in self._of_each_text.items()}
        except IndexError:
            raise WumbrError(
                f"{where}: this line has only {len(cells)} column(s); fix it, or name others"
            ) from None
        if self._span is not None:
            texts = _trimmed([self._joined(untrimmed, self._span, where)], self._separator)
        score = oriented(_number(named, "score_field", where), self._options, where)
        logprob = _number(named, "logprob_field", where)
        name = named.get("id_field")
        if name and self._separator == " " and len(name.split()) > 1:
            raise WumbrError(
                f"{where}: the id {name[:40]!r} runs into the text; put a plain space after it"
            )
        return Row(
            [Hypothesis(text, 0, logprob, score) for text in texts],
            line,
            None if name is None else _bare(name).removesuffix("."),
            named.get("source_field"),
            named.get("document_field"),
            systems=[cell.strip() for cell in listed.get("member_field", ())],
            scores=[parse_score(cell, where) for cell in listed.get("scores_field", ())],
            spans=[parse_spans(cell, where) for cell in listed.get("spans_field", ())],
        )

    def _joined(self, cells: list[str], span: slice, where: str) -> str:
        # If spaces separate the columns, an empty text has no cell at all, which is not an error.
        if self._separator != " " and not cells[span]:
            raise WumbrError(f"{where}: this line has only {len(cells)} column(s); fix it")
        return self._separator.join(cells[span])


def _number(named: dict[str, str], option: str, where: str) -> float | None:
    if option not in named:
        return None
    try:
        number = float(_bare(named[option]))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise WumbrError(
            f"{where}: {spelled(option)} finds {named[option][:40]!r}, which is not a number; fix "
            "the line, or name another column"
        )
    return number


def _bare(cell: str) -> str:
    """Strip the label, brackets or colon from an id or a number, as in `score=-1.5` or `(utt7)`."""
    cell = cell.strip().removesuffix(":").lstrip("([{").rstrip(")]}")
    return named[1] if (named := _NAMED_SCORE.fullmatch(cell)) else cell


def _has_header(rows: list[list[str]]) -> bool:
    """Whether the first row names the columns of the others."""
    if len(rows) < 2 or len(first := rows[0]) < 2:
        return False
    if not all(_HEADING.fullmatch(cell) and not _NUMBER.fullmatch(cell) for cell in first):
        return False
    if 2 * sum(bool(_USUAL_HEADING.fullmatch(cell)) for cell in first) > len(first):
        return True
    columns = zip(*(row for row in rows[1:] if len(row) == len(first)), strict=True)
    return any(all(map(_NUMBER.fullmatch, column)) for column in columns)
