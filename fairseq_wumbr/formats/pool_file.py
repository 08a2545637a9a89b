"""The pool file: JSON Lines, with one record for each source sentence. See docs/formats.md.

The structs at the top declare a record's fields, in the order in which they are written. Reading
comes next, and writing last.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any, BinaryIO, cast

import msgspec
from msgspec import Meta, Struct

from fairseq_wumbr.core.atomic import StrPath, atomic_path
from fairseq_wumbr.core.decision import Confidence, Decision, Span, Word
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
    parse_checkpoints,
    parse_rule,
    rule_fields,
)
from fairseq_wumbr.formats.ids import in_id_order
from fairseq_wumbr.formats.lines import display_name, json_line, open_for_writing, read_lines
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.schema import (
    HALF_A_CHARACTER,
    Count,
    FieldError,
    Flag,
    Number,
    Text,
    is_number,
    validate,
)

VERSION = 1
MAX_RECORD_CHARACTERS = 32_000_000

_Version = Annotated[int, Meta(ge=0, le=VERSION, description="a whole number, 0 or more")]
_Numbers = tuple[Number, ...]
_Member = Annotated[
    int,
    Meta(ge=0, lt=MAX_MEMBERS, description=f"a whole number below the limit of {MAX_MEMBERS:,}"),
]

# A field of type Any has a name that another tool may use for something else. If its value is not
# in our shape, it is ignored like an unknown key. A field that is None is not written.


class _StoredHypothesis(Struct, omit_defaults=True):
    text: Text
    member: _Member | None = None
    logprob: Number | None = None
    score: Number | None = None
    utility: Number | None = None
    features: Any = None


class _StoredConfidence(Struct, omit_defaults=True):
    best: Number | None = None
    mean: Number | None = None
    disagreement: Number | None = None
    predicted: Number | None = None


class _StoredWord(Struct, omit_defaults=True):
    text: Text
    confidence: Number
    alternative: Text | None = None
    risk: Number | None = None


class _StoredSpan(Struct, omit_defaults=True):
    start: Count
    end: Count
    risk: Number
    missing: Text | None = None


_Hypotheses = Annotated[
    list[_StoredHypothesis], Meta(description='a list of objects, each with a "text"')
]


class _StoredRecord(Struct, kw_only=True, omit_defaults=True):
    version: _Version | None = None
    id: Count
    original_id: Any = None
    total: Count | None = None
    skipped: Any = None
    source: Text | None = None
    output: Text | None = None
    confidence: Annotated[_StoredConfidence, Meta(description="an object")] | None = None
    abstained: Flag | None = None
    words: Any = None
    spans: Any = None
    hypotheses: _Hypotheses
    references: _Hypotheses | None = None
    rule: Any = None
    signature: Text | None = None
    checkpoints: Any = None


_DECODER = msgspec.json.Decoder(_StoredRecord)
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_pool_file(path: StrPath) -> Iterator[Record]:
    """The records in id order. An id that is missing or repeated is an error."""
    lines = read_lines(path, MAX_RECORD_CHARACTERS)
    return in_id_order(record for record, _ in parse_pool_file(lines, display_name(path)))


def parse_pool_file(
    lines: Iterable[str], file: str, format_flag: str | None = None
) -> Iterator[tuple[Record, str]]:
    """Each record with the line that held it, in the file's order.

    If the command reads other formats too, `format_flag` is the flag that errors should suggest.
    """
    advice = f" (for plain text, give {format_flag} text)" if format_flag else ""
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        where = f"{file}, line {number}"
        try:
            record = _record(_decode(line, where, advice), file, number, where)
        except FieldError as error:
            raise WumbrError(f"{where}: {error}; correct the record") from None
        yield record, line


def is_pool_record(line: str) -> bool:
    """Whether a line has a record's two required keys, which tell it from another tool's JSON."""
    fields = _json_object(line)
    if fields is None or type(fields.get("id")) is not int:
        return False
    entries = fields.get("hypotheses")
    return isinstance(entries, list) and all(type(e) is dict and "text" in e for e in entries)


def _decode(line: str, where: str, advice: str) -> _StoredRecord:
    """Parse and check one line.

    msgspec does both in one quick pass. A line that it refuses is parsed again with Python's json
    module, both to say what is wrong and because other tools write NaN under keys that we ignore.
    """
    # msgspec would not notice half of a character under a key that it skips.
    has_surrogates = _ESCAPED_SURROGATE.search(line)
    if not has_surrogates:
        try:
            return _DECODER.decode(line)
        except (msgspec.DecodeError, RecursionError):
            pass

    fields = _json_object(line)
    if fields is None:
        raise WumbrError(
            f"{where}: not a whole JSON object; a pool file has one on each line, so this one "
            f"is cut short or of another format{advice}"
        )
    if has_surrogates:
        try:
            json.dumps(fields, ensure_ascii=False).encode()
        except UnicodeError:
            raise FieldError(HALF_A_CHARACTER) from None
    if type(version := fields.get("version")) is int and version > VERSION:
        raise WumbrError(
            f"{where}: pool format version {version} is newer than version {VERSION}, which "
            "this release reads; upgrade fairseq_wumbr"
        )
    return validate(fields, _StoredRecord)


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line)
    except (RecursionError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def _record(stored: _StoredRecord, file: str, number: int, where: str) -> Record:
    hypotheses = _hypotheses(stored.hypotheses, where)
    references = None if stored.references is None else _hypotheses(stored.references, where)
    check_length(len(stored.source or ""), where)
    utilities = tuple([each.utility for each in stored.hypotheses])
    rule, features = _rule_and_features(stored.rule, file, len(hypotheses))
    return Record(
        Pool(stored.id, hypotheses, stored.source, references),
        file,
        number,
        total=stored.total,
        signature=stored.signature,
        output=stored.output,
        confidence=_confidence(stored.confidence),
        abstained=bool(stored.abstained),
        utilities=None if None in utilities else cast(tuple[float, ...], utilities),
        checkpoints=parse_checkpoints(stored.checkpoints),
        original_id=stored.original_id if isinstance(stored.original_id, str) else None,
        skipped=stored.skipped is True and not any(each.text for each in hypotheses),
        words=_words(stored.words),
        spans=_spans(stored.spans),
        rule=rule,
        features=features,
    )


def _hypotheses(stored: Sequence[_StoredHypothesis], where: str) -> tuple[Hypothesis, ...]:
    check_count(len(stored), where)
    hypotheses = [
        Hypothesis(each.text, each.member or 0, each.logprob, each.score, _features(each.features))
        for each in stored
    ]
    check_size(hypotheses, where)
    return tuple(hypotheses)


def _features(stored: Any) -> dict[str, float]:
    if not isinstance(stored, dict):
        return {}
    return {name: value for name, value in stored.items() if is_number(value)}


def _confidence(stored: _StoredConfidence | None) -> Confidence | None:
    if stored is None or stored.best is None or stored.mean is None:
        return None
    return Confidence(stored.best, stored.mean, stored.disagreement, stored.predicted)


def _words(stored: Any) -> tuple[Word, ...] | None:
    if stored is None:
        return None
    try:
        words = msgspec.convert(stored, list[_StoredWord])
    except msgspec.ValidationError:
        return None
    return tuple(Word(each.text, each.confidence, each.alternative, each.risk) for each in words)


def _spans(stored: Any) -> tuple[Span, ...] | None:
    if stored is None:
        return None
    try:
        spans = msgspec.convert(stored, list[_StoredSpan])
    except msgspec.ValidationError:
        return None
    return tuple(Span(each.start, each.end, each.risk, each.missing) for each in spans)


def _rule_and_features(
    stored: Any, file: str, size: int
) -> tuple[Rule | None, dict[str, tuple[float, ...]]]:
    """The rule that decided a record, and each of its features for the `size` hypotheses."""
    if not (isinstance(stored, dict) and isinstance(stored.get("features"), dict)):
        return None, {}
    rule = parse_rule(stored, f"the rule in {file}", built_in=stored.get("built_in") is True)
    features = {}
    for name in rule.weights:
        try:
            values = msgspec.convert(stored["features"].get(name), _Numbers)
        except msgspec.ValidationError:
            values = ()
        if len(values) != size:
            raise FieldError(f'the "features" of "rule" must have {name} for each hypothesis')
        features[name] = values
    return rule, features


class PoolWriter:
    """Appends records to an open pool file. Get one from `pool_writer`."""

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
        record = _StoredRecord(
            version=VERSION,
            id=pool.id,
            original_id=original_id,
            total=total,
            source=pool.source,
            output=decision.output,
            confidence=_StoredConfidence(
                confidence.best, confidence.mean, confidence.disagreement, confidence.predicted
            ),
            abstained=abstained,
            hypotheses=list(map(_stored_hypothesis, pool.hypotheses, decision.utilities)),
            rule=_stored_rule(decision),
            signature=signature,
            checkpoints=checkpoints_json(checkpoints) or None,
        )
        if decision.words is not None:
            record.words = [
                _StoredWord(each.text, each.confidence, each.alternative, each.risk)
                for each in decision.words
            ]
        if decision.spans is not None:
            record.spans = [
                _StoredSpan(each.start, each.end, each.risk, each.missing)
                for each in decision.spans
            ]
        if pool.references is not None:
            record.references = list(map(_stored_hypothesis, pool.references))
        self._write_record(record)

    def write_skipped(
        self,
        id: int,
        *,
        signature: str,
        total: int | None = None,
        checkpoints: Sequence[CheckpointId] = (),
        original_id: str | None = None,
    ) -> None:
        """Write a placeholder for a source that was not translated, so that lines stay aligned."""
        record = _StoredRecord(
            version=VERSION,
            id=id,
            original_id=original_id,
            total=total,
            skipped=True,
            output="",
            hypotheses=[_StoredHypothesis("")],
            signature=signature,
            checkpoints=checkpoints_json(checkpoints) or None,
        )
        self._write_record(record)

    def write_line(self, line: str) -> None:
        """Append a record that is already JSON."""
        with _reporting_write_errors(self._path):
            self._stream.write(f"{line}\n".encode())

    def _write_record(self, record: _StoredRecord) -> None:
        # Python's json module writes the line, because users grep and diff these files and msgspec
        # would space keys and spell floats differently. The hook is for NumPy's scalars.
        fields = msgspec.to_builtins(record, enc_hook=lambda scalar: scalar.item())
        self.write_line(json_line(fields))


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
        with _reporting_write_errors(path):
            files.close()


@contextmanager
def _reporting_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WumbrError(f"cannot write {path}: {error.strerror}; free some space") from None


def _stored_hypothesis(hypothesis: Hypothesis, utility: float | None = None) -> _StoredHypothesis:
    stored = _StoredHypothesis(
        hypothesis.text,
        hypothesis.member,
        _if_finite(hypothesis.logprob),
        _if_finite(hypothesis.score),
        _if_finite(utility),
    )
    if hypothesis.features:
        features = hypothesis.features.items()
        stored.features = {name: value for name, value in features if math.isfinite(value)}
    return stored


def _if_finite(value: float | None) -> float | None:
    """JSON has no infinity or NaN, so such a number is left out, like one that is not known."""
    return value if value is not None and math.isfinite(value) else None


def _stored_rule(decision: Decision) -> dict[str, object] | None:
    """The rule and the features that it weighed, from which each candidate's score follows."""
    rule = decision.rule
    if rule is None:
        return None
    features = {name: decision.features[name] for name in rule.weights}
    kind = {"built_in": True} if rule.built_in else {}
    return {**kind, **rule_fields(rule), "features": features}
