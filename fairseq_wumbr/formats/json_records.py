"""Reads another tool's JSON. The user's flags give the paths to the text, id and score."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.formats.detection import is_log_message
from fairseq_wumbr.formats.labels import parse_score, parse_spans
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.rows import Row, oriented
from fairseq_wumbr.formats.schema import HALF_A_CHARACTER, is_number, list_keys

MAX_DOCUMENT_CHARACTERS = 256_000_000
EACH = "[]"

_STEP = re.compile(r"\[\*?\]|[^.\[\]]+")
_INDEX = re.compile(r"-?[0-9]{1,9}")
_SPACE = re.compile(r"\s*")


def parse_json(lines: Iterable[str], file: str, options: ReadOptions) -> Iterator[Row]:
    if options.separator is not None:
        raise WumbrError(
            f"{file} is JSON, which has no use for {options.flag('separator')}; drop it"
        )
    for line, label, key, value in _records(json_values(lines, file), file, options):
        yield _Fields(value, options, f"{file}, line {line}{label}").row(line, key)


def with_labels(record: Record, line: str, options: ReadOptions) -> Record:
    """A record of a pool file, with the scores, spans and document that the options find in it."""
    if record.skipped or not options.label_fields:
        return record
    row = Row(list(record.pool.hypotheses), record.line)
    _Fields(json.loads(line), options, record.where).add_labels(row, [len(row.hypotheses)])
    scores, spans = tuple(row.scores), tuple(row.spans)
    return replace(record, document=row.document, scores=scores, labelled_spans=spans)


def json_values(lines: Iterable[str], file: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level JSON value with its first line's number. JSON Lines are streamed."""
    numbered = enumerate(lines, 1)
    is_first = True
    for number, line in numbered:
        if not line.strip() or is_log_message(line):
            continue
        try:
            value = json.loads(line)
        except (RecursionError, ValueError) as error:
            if not is_first:
                raise _not_json(file, number, error) from None
            yield from _document(chain([line], (rest for _, rest in numbered)), file, number)
            return
        is_first = False
        yield number, value


def _document(lines: Iterable[str], file: str, number: int) -> Iterator[tuple[int, Any]]:
    """Parse JSON whose values span several lines. `number` is that of the first line."""
    kept, characters = [], 0
    for line in lines:
        kept.append(line)
        characters += len(line) + 1
        if characters > MAX_DOCUMENT_CHARACTERS:
            raise WumbrError(
                f"{file}: JSON that is spread over lines is over the limit of "
                f"{MAX_DOCUMENT_CHARACTERS:,} characters; write one record on each line"
            )
    text, first, end = "\n".join(kept).strip(), number, 0
    while end < len(text):
        try:
            value, stop = json.JSONDecoder().raw_decode(text, end)
        except (RecursionError, ValueError) as error:
            raise _not_json(file, first + getattr(error, "lineno", 1) - 1, error) from None
        yield number, value
        stop = _SPACE.match(text, stop).end()  # type: ignore[union-attr]
        number, end = number + text.count("\n", end, stop), stop


def _not_json(file: str, number: int, error: Exception) -> WumbrError:
    reason = getattr(error, "msg", "too deep or too long")
    return WumbrError(
        f"{file}, line {number}: not valid JSON ({reason}); the file is cut short or mixed with "
        "other output, so fix it"
    )


def _records(
    values: Iterator[tuple[int, Any]], file: str, options: ReadOptions
) -> Iterator[tuple[int, str, str | None, Any]]:
    """Yield each record's line, its label in messages, its key if it has one, and its value."""
    path = options.records_field
    head = [each for _, each in zip(range(2), values, strict=False)]
    if path is None and len(head) == 1 and isinstance(head[0][1], list):
        path = "."
    for line, value in chain(head, values):
        if path is None:
            yield line, "", None, value
            continue
        found = _Fields(value, options, f"{file}, line {line}").find(path, "records_field")
        if isinstance(found, dict):
            yield from ((line, f", record {key}", key, each) for key, each in found.items())
        elif isinstance(found, list):
            yield from ((line, f", record {i}", None, each) for i, each in enumerate(found, 1))
        else:
            raise WumbrError(
                f"{file}, line {line}: --records-field {path} must lead to a list or an object"
            )


def select(value: Any, steps: Sequence[str], optional: bool = False) -> Any:
    """Follow a path into a JSON value. At a list, any step but an index applies to each item.

    If the value is `optional`, a key that is absent gives None.
    """
    if not steps:
        return value
    step, rest = steps[0], steps[1:]
    if isinstance(value, list):
        if _INDEX.fullmatch(step):
            return select(value[int(step)], rest, optional)
        return [select(each, rest if step in (EACH, "[*]") else steps, optional) for each in value]
    if isinstance(value, dict):
        # A key may hold dots itself.
        for count in range(1, len(steps) + 1):
            if (key := ".".join(steps[:count])) in value:
                return select(value[key], steps[count:], optional)
    if optional:
        return None
    raise LookupError(step)


class _Fields:
    """Finds the user's fields in one record."""

    def __init__(self, value: Any, options: ReadOptions, where: str):
        self._value, self._options, self._where = value, options, where

    def row(self, line: int, key: str | None) -> Row:
        name = key if self._options.id_field is None else str(self._single("id_field", str, int))
        texts = self._texts()
        if not texts:
            return Row([], line, name)
        scores = [
            oriented(score, self._options, self._where)
            for score in self._numbers("score_field", len(texts))
        ]
        logprobs = self._numbers("logprob_field", len(texts))
        source = self._options.source_field and self._single("source_field", str)
        hypotheses = list(map(Hypothesis, texts, [0] * len(texts), logprobs, scores))
        row = Row(hypotheses, line, name, source)
        if self._options.member_field or self._options.label_fields:
            paths = (self._options.text_field or "").split(",")
            found = [self.find(path, "text_field") for path in paths]
            self.add_labels(row, [len(each) if isinstance(each, list) else None for each in found])
        return row

    def add_labels(self, row: Row, sizes: Sequence[int | None]) -> None:
        """`sizes` has the length of each path's list of texts, or None for a single text."""
        if self._options.document_field:
            row.document = str(self._single("document_field", str, int))
        systems = self._of_each_text("member_field", sizes, optional=False)
        if not all(type(name) in (str, int) for name in systems):
            raise self._wrong_type("member_field", "a name for each text")
        row.systems = [self._checked(str(name)) for name in systems]
        scores = self._of_each_text("scores_field", sizes, optional=True)
        row.scores = [parse_score(each, self._where) for each in scores]
        spans = self._of_each_text("spans_field", sizes, optional=True)
        row.spans = [parse_spans(each, self._where) for each in spans]

    def _of_each_text(self, option: str, sizes: Sequence[int | None], optional: bool) -> list[Any]:
        if (field := getattr(self._options, option)) is None:
            return []
        paths, values = field.split(","), []
        if len(paths) != len(sizes):
            raise WumbrError(
                f"{self._options.flag(option)} must name as many paths as --text-field does"
            )
        for path, size in zip(paths, sizes, strict=True):
            found = self.find(path, option, optional)
            if size is None:
                values.append(found)
            elif isinstance(found, list) and len(found) == size:
                values += found
            elif found is None:
                values += [None] * size
            else:
                raise self._wrong_type(option, f"a value for each of the {size} text(s)")
        return values

    def find(self, path: str, option: str, optional: bool = False) -> Any:
        try:
            return select(self._value, _STEP.findall(path), optional)
        except (LookupError, RecursionError):
            advice = "fix it, or name another field"
            if option == "text_field" and not self._options.for_references:
                advice += "; --keep-skipped leaves an empty line for a request that failed"
            found = "it is not an object"
            if isinstance(self._value, dict):
                found = f"its keys are {list_keys(self._value)}"
            raise WumbrError(
                f"{self._where}: the record has no {self._options.flag(option)} {path} "
                f"({found}); {advice}"
            ) from None

    def _texts(self) -> list[str]:
        texts: list[Any] = []
        for path in (self._options.text_field or "").split(","):
            try:
                found = self.find(path, "text_field")
            except WumbrError:
                if self._options.keep_skipped:
                    return []
                raise
            texts += found if isinstance(found, list) else [found]
        if self._options.keep_skipped and all(text is None for text in texts):
            return []
        if not texts or not all(isinstance(text, str) for text in texts):
            raise self._wrong_type("text_field", "a string, or a list of one source's strings")
        return [self._checked(text) for text in texts]

    def _numbers(self, option: str, count: int) -> list[float | None]:
        if (path := getattr(self._options, option)) is None:
            return [None] * count
        found = self.find(path, option)
        # Sockeye puts each score in a list of its own.
        numbers = [
            each[0] if isinstance(each, list) and len(each) == 1 else each
            for each in (found if isinstance(found, list) else [found])
        ]
        if len(numbers) != count or not all(map(is_number, numbers)):
            raise self._wrong_type(option, f"a finite number for each of the {count} text(s)")
        return list(map(float, numbers))

    def _single(self, option: str, *kinds: type) -> Any:
        found = self.find(getattr(self._options, option), option)
        if type(found) not in kinds:
            raise self._wrong_type(
                option, "one string or whole number" if int in kinds else "a string"
            )
        return self._checked(found) if isinstance(found, str) else found

    def _checked(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeError:
            raise WumbrError(f"{self._where}: {HALF_A_CHARACTER}; correct the text") from None
        return text

    def _wrong_type(self, option: str, expected: str) -> WumbrError:
        return WumbrError(
            f"{self._where}: {self._options.flag(option)} {getattr(self._options, option)} must "
            f"lead to {expected}; fix the record, or name another field"
        )
