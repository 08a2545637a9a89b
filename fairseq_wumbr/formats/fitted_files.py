"""What the files of rules and thresholds share: one small JSON object with a version."""

import json
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.rule import VARYING, Predictor, Rule
from fairseq_wumbr.core.signature import SIZES, parse_signature
from fairseq_wumbr.core.threshold import SIGNS, Threshold
from fairseq_wumbr.formats.lines import display_name, read_lines

# Such a file has a few lines for each feature or member. This stops early at a corpus.
_MAX_LINES = 20_000


def read_versioned(path: StrPath, kind: str, newest: int, advice: str) -> dict[str, Any]:
    """The object in a `kind` file of a version up to `newest`. `advice` ends each message."""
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


def is_number(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) <= sys.float_info.max


def checkpoints_json(checkpoints: Sequence[CheckpointId]) -> dict[str, object]:
    """The key to add to a file or a record; none if the checkpoints are unknown."""
    entries = [{"name": each.name, "fingerprint": each.fingerprint} for each in checkpoints]
    return {"checkpoints": entries} if entries else {}


def parse_checkpoints(fields: Mapping[str, Any]) -> tuple[CheckpointId, ...]:
    """Another tool's key of that name, in another shape, is ignored like any unknown key."""
    try:
        entries = fields.get("checkpoints", ())
        return tuple(CheckpointId(str(each["name"]), str(each["fingerprint"])) for each in entries)
    except (KeyError, TypeError):
        return ()


# The file of a fitted rule. See docs/formats.md.


RULE_VERSION = 1

_ADVICE = "make one with `wumbr tune`"


def load_rule(path: StrPath) -> Rule:
    name = display_name(path)
    fields = read_versioned(path, "rule", RULE_VERSION, _ADVICE)
    try:
        return parse_rule(fields, name)
    except TypeError as error:
        raise WumbrError(f"{name}: not a rule file, since {error}; {_ADVICE}") from None


def rule_json(rule: Rule, fit: Mapping[str, object]) -> str:
    """The file's text. `fit` tells a reader how the rule did on its dev set; loading ignores it."""
    fields = {
        "version": RULE_VERSION,
        **rule_fields(rule),
        **({"members": list(rule.members)} if rule.members else {}),
        **checkpoints_json(rule.checkpoints),
        "fit": dict(fit),
    }
    return json.dumps(fields, indent=2, allow_nan=False) + "\n"


def rule_fields(rule: Rule) -> dict[str, object]:
    """What it takes to decide again. A pool file's records keep these too."""
    return {
        "weights": dict(rule.weights),
        "confidence": {
            "metric": rule.predictor.metric,
            "intercept": rule.predictor.intercept,
            "weights": dict(rule.predictor.weights),
        },
        "settings": dict(rule.settings),
        "signature": rule.signature,
    }


def parse_rule(fields: Mapping[str, Any], origin: str) -> Rule:
    """The reverse of `rule_fields`. A `TypeError` says what is wrong with them."""
    weights = _weights(fields)
    if not any(weights.values()):
        raise TypeError('"weights" must have a number that is not 0')
    return Rule(
        weights,
        _predictor(_object(fields, "confidence")),
        _settings(_object(fields, "settings")),
        _signature(fields.get("signature")),
        parse_checkpoints(fields),
        origin,
        members=_members(fields.get("members", [])),
    )


def _members(names: object) -> tuple[str, ...]:
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise TypeError('"members" must be a list of names')
    return tuple(names)


def _object(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key)
    if not isinstance(value, dict):
        raise TypeError(f'"{key}" must be an object')
    return value


def _weights(fields: Mapping[str, Any]) -> dict[str, float]:
    weights = _object(fields, "weights")
    for name, weight in weights.items():
        if not is_number(weight):
            raise TypeError(f"the weight of {name} must be a finite number")
    return {name: float(weight) for name, weight in weights.items()}


def _predictor(fields: Mapping[str, Any]) -> Predictor:
    if not (isinstance(fields.get("metric"), str) and is_number(fields.get("intercept"))):
        raise TypeError('"confidence" must have a "metric" and an "intercept"')
    return Predictor(fields["metric"], float(fields["intercept"]), _weights(fields))


def _settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(fields)
    for name, value in fields.items():
        if name != "member_weights":
            if not isinstance(value, str):
                raise TypeError(f'the setting "{name}" must be a string')
        elif isinstance(value, list) and all(map(is_number, value)):
            settings[name] = tuple(value)
        else:
            raise TypeError('"member_weights" must be a list of numbers')
    return settings


def _signature(signature: object) -> str:
    if not isinstance(signature, str):
        raise TypeError('"signature" must be a string')
    fields = parse_signature(signature)
    for key in SIZES:
        size = fields.get(key, VARYING)
        if size != VARYING and not (size.isascii() and size.isdigit() and len(size) < 10):
            raise TypeError(f'{key} in "signature" must be a number')
    return signature


# The file of a fitted abstention threshold. See docs/abstain.md.


THRESHOLD_VERSION = 1


def load_threshold(path: StrPath) -> Threshold:
    name = display_name(path)
    advice = "make one with `wumbr abstain fit`"
    fields = read_versioned(path, "threshold", THRESHOLD_VERSION, advice)
    score, signature = fields.get("score"), fields.get("signature")
    if not (isinstance(score, str) and score in SIGNS):
        raise WumbrError(f'{name}: "score" must be one of {", ".join(SIGNS)}; {advice}')
    if not is_number(fields.get("threshold")):
        raise WumbrError(f'{name}: "threshold" must be a finite number; {advice}')
    if not isinstance(signature, str):
        raise WumbrError(f'{name}: "signature" must be a string; {advice}')
    return Threshold(score, float(fields["threshold"]), signature, parse_checkpoints(fields), name)


def threshold_json(threshold: Threshold, fit: Mapping[str, object]) -> str:
    """The file's text. `fit` tells a reader how the value was found; loading ignores it."""
    fields = {
        "version": THRESHOLD_VERSION,
        "score": threshold.score,
        "threshold": threshold.value,
        "signature": threshold.signature,
        **checkpoints_json(threshold.checkpoints),
        "fit": dict(fit),
    }
    return json.dumps(fields, indent=2, allow_nan=False) + "\n"
