"""The files of a fitted rule and of a fitted threshold. See docs/formats.md.

Each is one small JSON object with a version. The structs below declare their fields.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.rule import VARYING, Curve, Predictor, Rule
from fairseq_wumbr.core.signature import SIZES, parse_signature
from fairseq_wumbr.core.threshold import SIGNS, Threshold
from fairseq_wumbr.formats.lines import display_name, read_lines
from fairseq_wumbr.formats.schema import FieldError, Number, Object, Text, is_number, validate

RULE_VERSION = 1
THRESHOLD_VERSION = 1

# These files are short. The limit keeps us from reading all of a corpus that was named by mistake.
_MAX_LINES = 20_000

_ScoreName = Annotated[
    str, Meta(pattern=rf"\A({'|'.join(SIGNS)})\Z", description=f"one of {', '.join(SIGNS)}")
]


class _StoredPredictor(Struct):
    metric: Text
    intercept: Number
    weights: Object


class _StoredScorePredictor(Struct):
    """The predictor of the user's own scores. Its weights apply to percentiles, not to values."""

    metric: Text
    intercept: Number
    percentile_weights: Object
    percentiles: Object
    calibration: Annotated[list[Any], Meta(description="a list of points")]


class _StoredRule(Struct):
    weights: Object
    confidence: Object
    settings: Object
    signature: Text
    members: Annotated[tuple[str, ...], Meta(description="a list of names")] = ()
    span_threshold: Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1")] | None = None
    checkpoints: Any = None


class _StoredThreshold(Struct):
    score: _ScoreName
    threshold: Number
    signature: Text
    checkpoints: Any = None


def load_rule(path: StrPath) -> Rule:
    name, advice = display_name(path), "make one with `wumbr tune`"
    fields = _read_object(path, "rule", RULE_VERSION, advice)
    try:
        return parse_rule(fields, name)
    except FieldError as error:
        raise WumbrError(f"{name}: not a rule file, since {error}; {advice}") from None


def rule_json(rule: Rule, fit: Mapping[str, object]) -> str:
    """The text of a rule file. `fit` records how the rule did on its dev set, for people only."""
    fields = {"version": RULE_VERSION, **rule_fields(rule)}
    return _file_text(fields, rule.checkpoints, fit)


def load_threshold(path: StrPath) -> Threshold:
    name, advice = display_name(path), "make one with `wumbr abstain fit`"
    fields = _read_object(path, "threshold", THRESHOLD_VERSION, advice)
    try:
        stored = validate(fields, _StoredThreshold)
    except FieldError as error:
        raise WumbrError(f"{name}: {error}; {advice}") from None
    checkpoints = parse_checkpoints(stored.checkpoints)
    return Threshold(stored.score, stored.threshold, stored.signature, checkpoints, name)


def threshold_json(threshold: Threshold, fit: Mapping[str, object]) -> str:
    """The text of a threshold file. `fit` records how the value was found, for people only."""
    fields = {
        "version": THRESHOLD_VERSION,
        "score": threshold.score,
        "threshold": threshold.value,
        "signature": threshold.signature,
    }
    return _file_text(fields, threshold.checkpoints, fit)


def rule_fields(rule: Rule) -> dict[str, object]:
    """The JSON fields that are needed to apply a rule. The records of a pool file hold them too."""
    fields: dict[str, object] = {
        "weights": dict(rule.weights),
        "confidence": _predictor_fields(rule.predictor),
        "settings": dict(rule.settings),
        "signature": rule.signature,
    }
    if rule.members:
        fields["members"] = list(rule.members)
    if rule.span_threshold is not None:
        fields["span_threshold"] = rule.span_threshold
    return fields


def parse_rule(fields: Mapping[str, Any], origin: str, built_in: bool = False) -> Rule:
    """The reverse of `rule_fields`. Raises a `FieldError` if they do not describe a rule."""
    stored = validate(fields, _StoredRule)
    weights = _weights(stored.weights)
    if not any(weights.values()):
        raise FieldError('"weights" must have a number that is not 0')
    _check_sizes(stored.signature)
    return Rule(
        weights,
        _predictor(stored.confidence),
        _settings(stored.settings),
        stored.signature,
        parse_checkpoints(stored.checkpoints),
        origin,
        built_in,
        stored.members,
        stored.span_threshold,
    )


def _predictor_fields(predictor: Predictor) -> dict[str, object]:
    fields: dict[str, object] = {"metric": predictor.metric, "intercept": predictor.intercept}
    if not predictor.calibration:
        return {**fields, "weights": dict(predictor.weights)}
    return {
        **fields,
        "percentile_weights": dict(predictor.weights),
        "percentiles": dict(predictor.percentiles),
        "calibration": predictor.calibration,
    }


def _predictor(fields: Mapping[str, Any]) -> Predictor:
    if "calibration" not in fields:
        linear = validate(fields, _StoredPredictor)
        return Predictor(linear.metric, linear.intercept, _weights(linear.weights))
    stored = validate(fields, _StoredScorePredictor)
    weights = _weights(stored.percentile_weights)
    for name in stored.percentiles.keys() - weights.keys():
        raise FieldError(f'{name} is in "percentiles", but not in "percentile_weights"')
    percentiles = {name: _curve(points, name) for name, points in stored.percentiles.items()}
    calibration = _curve(stored.calibration, '"calibration"')
    return Predictor(stored.metric, stored.intercept, weights, percentiles, calibration)


def _curve(points: Any, name: str) -> Curve:
    try:
        curve = msgspec.convert(points, tuple[tuple[Number, Number], ...])
    except msgspec.ValidationError:
        curve = ()
    if not curve or any(left >= right for (left, _), (right, _) in pairwise(curve)):
        raise FieldError(f"the curve of {name} must be a list of points [x, y], by rising x")
    return curve


def checkpoints_json(checkpoints: Sequence[CheckpointId]) -> list[dict[str, str]]:
    """The value of the key "checkpoints", in these files and in a pool file."""
    return [{"name": each.name, "fingerprint": each.fingerprint} for each in checkpoints]


def parse_checkpoints(entries: Any) -> tuple[CheckpointId, ...]:
    """The reverse of `checkpoints_json`. Any other shape is another tool's, and is ignored."""
    try:
        return tuple(
            CheckpointId(str(each["name"]), str(each["fingerprint"])) for each in entries or ()
        )
    except (KeyError, TypeError):
        return ()


def _read_object(path: StrPath, kind: str, newest: int, advice: str) -> dict[str, Any]:
    """Read the JSON object in a file, and refuse a version above `newest`."""
    name = display_name(path)
    try:
        fields = json.loads("\n".join(islice(read_lines(path), _MAX_LINES)))
    except (RecursionError, ValueError) as error:
        where = f"{name}, line {getattr(error, 'lineno', 1)}"
        cause = "it is not valid JSON"
        raise WumbrError(f"{where}: not a {kind} file, since {cause}; {advice}") from None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        cause = 'it has no "version" that is a whole number'
        raise WumbrError(f"{name}: not a {kind} file, since {cause}; {advice}")
    if fields["version"] > newest:
        raise WumbrError(
            f"{name}: {kind} format version {fields['version']} is newer than version "
            f"{newest}, which this release reads; upgrade fairseq_wumbr"
        )
    return fields


def _file_text(
    fields: Mapping[str, object], checkpoints: Sequence[CheckpointId], fit: Mapping[str, object]
) -> str:
    whole = dict(fields)
    if checkpoints:
        whole["checkpoints"] = checkpoints_json(checkpoints)
    whole["fit"] = dict(fit)
    return json.dumps(whole, indent=2, allow_nan=False) + "\n"


# Users edit weights and settings by hand. We check them here because msgspec would not say which
# key of an object has the wrong value.


def _weights(stored: Mapping[str, Any]) -> dict[str, float]:
    for name, weight in stored.items():
        if not is_number(weight):
            raise FieldError(f"the weight of {name} must be a finite number")
    return {name: float(weight) for name, weight in stored.items()}


def _settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(stored)
    for name, value in stored.items():
        if name == "member_weights":
            if not (isinstance(value, list) and all(map(is_number, value))):
                raise FieldError('"member_weights" must be a list of numbers')
            settings[name] = tuple(value)
        elif name != "utility" and (is_number(value) or isinstance(value, bool)):
            continue  # `Settings` checks that the option takes such a value
        elif not isinstance(value, str):
            raise FieldError(f'the setting "{name}" must be a string')
    return settings


def _check_sizes(signature: str) -> None:
    """`Rule.check_sizes` will read the signature's M, N and refs as numbers."""
    fields = parse_signature(signature)
    for key in SIZES:
        size = fields.get(key, VARYING)
        if size != VARYING and not (size.isascii() and size.isdigit() and len(size) < 10):
            raise FieldError(f'{key} in "signature" must be a number')
