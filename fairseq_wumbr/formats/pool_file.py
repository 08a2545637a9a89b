"""The pool file: JSON Lines, one record for each source sentence. See docs/formats.md."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, cast

from fairseq_wumbr.core.atomic import StrPath, atomic_path
from fairseq_wumbr.core.decision import Confidence, Decision, Word
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import (
    MAX_MEMBERS,
    CheckpointId,
    Hypothesis,
    Pool,
    check_count,
    check_length,
    check_size,
)
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.formats.fitted_files import (
    checkpoints_json,
    is_number,
    parse_checkpoints,
    parse_rule,
    rule_fields,
)
from fairseq_wumbr.formats.ids import in_id_order
from fairseq_wumbr.formats.json_records import list_keys
from fairseq_wumbr.formats.lines import display_name, json_line, open_for_writing, read_lines
from fairseq_wumbr.formats.record import Record

VERSION = 1
MAX_RECORD_CHARACTERS = 32_000_000

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class PoolWriter:
    """Appends records to an open pool file."""

    def __init__(self, stream: BinaryIO, path: StrPath):
        self._stream = stream
        self._path = path

    def write(
        self,
        decision: Decision,
        *,
        signature: str,
        total: int | None = None,
        abstained: bool = False,
        checkpoints: Sequence[CheckpointId] = (),
        original_id: str | None = None,
    ) -> None:
        pool, confidence = decision.pool, decision.confidence
        record = _present(
            version=VERSION,
            id=pool.id,
            original_id=original_id,
            total=total,
            source=pool.source,
            output=decision.output,
            confidence=_present(
                best=confidence.best,
                mean=confidence.mean,
                disagreement=confidence.disagreement,
                predicted=confidence.predicted,
            ),
            abstained=abstained,
            words=decision.words and list(map(_word, decision.words)),
            hypotheses=list(map(_entry, pool.hypotheses, decision.utilities)),
            references=pool.references and list(map(_entry, pool.references)),
            rule=_rule_entry(decision),
            signature=signature,
            **checkpoints_json(checkpoints),
        )
        self.write_line(json_line(record))

    def write_skipped(
        self,
        id: int,
        *,
        signature: str,
        total: int | None = None,
        checkpoints: Sequence[CheckpointId] = (),
        original_id: str | None = None,
    ) -> None:
        """Hold the place of a source that was not translated, so that lines stay aligned."""
        record = _present(
            version=VERSION,
            id=id,
            original_id=original_id,
            total=total,
            skipped=True,
            output="",
            hypotheses=[{"text": ""}],
            signature=signature,
            **checkpoints_json(checkpoints),
        )
        self.write_line(json_line(record))

    def write_line(self, line: str) -> None:
        """Append a record that is already JSON."""
        with _writing(self._path):
            self._stream.write(f"{line}\n".encode())


@contextmanager
def pool_writer(path: StrPath, owner: str | None = None) -> Iterator[PoolWriter]:
    """Write a pool file that gets its name only if the block ends without an error."""
    if path == "-":
        raise WumbrError("a pool file cannot be written to standard output (-); name a file")
    with atomic_path(path, owner) as temporary, ExitStack() as files:
        stream = files.enter_context(open_for_writing(temporary, path))
        try:
            yield PoolWriter(stream, path)
        except BaseException:
            # On a full disk closing fails too, which would hide the first error.
            with suppress(OSError):
                files.close()
            raise
        with _writing(path):
            files.close()


def read_pool_file(path: StrPath) -> Iterator[Record]:
    """The records in id order. An id that is missing or repeated is an error."""
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    return in_id_order(record for record, _ in parse_pool_file(lines, display_name(path)))


def is_pool_record(line: str) -> bool:
    """Whether `line` has the two keys that a record needs, and so is no other tool's JSON."""
    fields = _loads(line) if line.lstrip().startswith("{") else None
    if not isinstance(fields, dict) or type(fields.get("id")) is not int:
        return False
    entries = fields.get("hypotheses")
    return isinstance(entries, list) and all(type(e) is dict and "text" in e for e in entries)


def parse_pool_file(
    lines: Iterable[str], file: str, format_flag: str | None = None
) -> Iterator[tuple[Record, str]]:
    """Each record, in the file's order, with the line that held it.

    `format_flag` is how the command is told of another format, if it reads any.
    """
    advice = f" (for plain text, give {format_flag} text)" if format_flag else ""
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            yield _parse_record(line, file, number, advice), line


@contextmanager
def _writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WumbrError(f"cannot write {path}: {error.strerror}; free some space") from None


def _present(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _entry(hypothesis: Hypothesis, utility: float | None = None) -> dict[str, object]:
    entry: dict[str, object] = {"text": hypothesis.text, "member": hypothesis.member}
    numbers = ("logprob", hypothesis.logprob), ("score", hypothesis.score), ("utility", utility)
    for key, value in numbers:
        # JSON has no infinity; the number is then left out, like one that is not known.
        if value is not None and math.isfinite(value):
            entry[key] = value
    if hypothesis.features:
        features = hypothesis.features.items()
        entry["features"] = {name: value for name, value in features if math.isfinite(value)}
    return entry


def _rule_entry(decision: Decision) -> dict[str, object] | None:
    """The rule and what it weighed, from which each candidate's total follows."""
    rule = decision.rule
    if rule is None:
        return None
    features = {name: decision.features[name] for name in rule.weights}
    kind = {"built_in": True} if rule.built_in else {}
    return {**kind, **rule_fields(rule), "features": features}


def _word(word: Word) -> dict[str, object]:
    return _present(text=word.text, confidence=word.confidence, alternative=word.alternative)


def _loads(line: str) -> Any:
    try:
        return json.loads(line)
    except (RecursionError, ValueError):
        return None


def _parse_record(line: str, file: str, number: int, advice: str) -> Record:
    where = f"{file}, line {number}"
    fields = _loads(line)
    if not isinstance(fields, dict):
        raise WumbrError(
            f"{where}: not a whole JSON object; a pool file has one on each line, so this one "
            f"is cut short or of another format{advice}"
        )
    try:
        if _ESCAPED_SURROGATE.search(line):
            json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise WumbrError(f"{where}: a \\u escape is half of a character; mend the text") from None
    try:
        if (version := _count(fields, "version") or VERSION) > VERSION:
            raise WumbrError(
                f"{where}: pool format version {version} is newer than version {VERSION}, which "
                "this release reads; upgrade fairseq_wumbr"
            )
        return _record(fields, file, number, where)
    except TypeError as error:
        raise WumbrError(f"{where}: {error}; mend the record") from None


def _record(fields: dict[str, Any], file: str, number: int, where: str) -> Record:
    identifier = _count(fields, "id")
    hypotheses = _hypotheses(fields, "hypotheses", where)
    if identifier is None or hypotheses is None:
        raise TypeError(f'"id" and "hypotheses" are required, and {list_keys(fields)}')
    references = _hypotheses(fields, "references", where)
    utilities = tuple(_number(entry, "utility") for entry in fields["hypotheses"])
    source = _typed(fields, "source", str)
    check_length(len(source or ""), where)
    original_id = fields.get("original_id")
    rule, features = _rule(fields.get("rule"), file, len(hypotheses))
    return Record(
        Pool(identifier, hypotheses, source, references),
        file,
        number,
        total=_count(fields, "total"),
        signature=_typed(fields, "signature", str),
        output=_typed(fields, "output", str),
        confidence=_confidence(_typed(fields, "confidence", dict) or {}),
        abstained=bool(_typed(fields, "abstained", bool)),
        utilities=None if None in utilities else cast(tuple[float, ...], utilities),
        checkpoints=parse_checkpoints(fields),
        original_id=original_id if isinstance(original_id, str) else None,
        skipped=fields.get("skipped") is True and not any(each.text for each in hypotheses),
        words=_words(fields.get("words")),
        rule=rule,
        features=features,
    )


def _rule(entry: Any, file: str, size: int) -> tuple[Rule | None, dict[str, tuple[float, ...]]]:
    """Another tool's key of that name, in another shape, is ignored like any unknown key."""
    if not (isinstance(entry, dict) and isinstance(entry.get("features"), dict)):
        return None, {}
    rule = parse_rule(entry, f"the rule in {file}")
    features = {}
    for name in rule.weights:
        values = entry["features"].get(name)
        if not (isinstance(values, list) and len(values) == size and all(map(is_number, values))):
            raise TypeError(f'the "features" of "rule" must have {name} for each hypothesis')
        features[name] = tuple(values)
    return replace(rule, built_in=entry.get("built_in") is True), features


def _words(entries: Any) -> tuple[Word, ...] | None:
    """As in `_rule`, another shape is ignored."""
    try:
        return tuple(Word(w["text"], w["confidence"], w.get("alternative")) for w in entries)
    except (KeyError, TypeError):
        return None


def _hypotheses(fields: dict[str, Any], key: str, where: str) -> Sequence[Hypothesis] | None:
    entries = _typed(fields, key, list)
    if entries is None:
        return None
    check_count(len(entries), where)
    hypotheses = []
    for entry in entries:
        if type(entry) is not dict or type(text := entry.get("text")) is not str:
            raise TypeError(f'each of "{key}" must be an object with a string "text"')
        member = _count(entry, "member") or 0
        if member >= MAX_MEMBERS:
            raise TypeError(f'"member" must be below the limit of {MAX_MEMBERS:,}')
        logprob, score = _number(entry, "logprob"), _number(entry, "score")
        hypotheses.append(Hypothesis(text, member, logprob, score, _features(entry)))
    check_size(hypotheses, where)
    return tuple(hypotheses)


def _features(entry: dict[str, Any]) -> dict[str, float]:
    """Whatever another tool keeps there that is no named number is ignored, as unknown keys are."""
    features = entry.get("features")
    if not isinstance(features, dict):
        return {}
    return {name: value for name, value in features.items() if is_number(value)}


def _confidence(fields: dict[str, Any]) -> Confidence | None:
    best, mean = _number(fields, "best"), _number(fields, "mean")
    if best is None or mean is None:
        return None
    return Confidence(best, mean, _number(fields, "disagreement"), _number(fields, "predicted"))


def _typed(fields: dict[str, Any], key: str, kind: type) -> Any:
    value = fields.get(key)
    if value is not None and type(value) is not kind:
        names = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
        raise TypeError(f'"{key}" must be {names[kind]}')
    return value


def _count(fields: dict[str, Any], key: str) -> int | None:
    value = fields.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise TypeError(f'"{key}" must be a whole number, 0 or more')
    return value


def _number(fields: dict[str, Any], key: str) -> float | None:
    value = fields.get(key)
    if value is not None and not (type(value) in (float, int) and abs(value) <= sys.float_info.max):
        raise TypeError(f'"{key}" must be a finite number')
    return value
