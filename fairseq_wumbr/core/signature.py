"""The settings of a run as one line, in the style of sacreBLEU: `utility:bleu|tok:13a|…`."""

from collections.abc import Mapping
from urllib.parse import unquote

# Raised when the same fields come to mean different scores.
VERSION = 1

# The fields that reranking sets. Any other is provenance: how the hypotheses were made.
_RERANKING = ("utility", "tok", "comet", "estimator", "weighting", "weights", "M", "N", "refs", "v")

# Fields that do not change how confidence is distributed.
_INCIDENTAL = ("seed", "input")


def format_signature(fields: Mapping[str, object]) -> str:
    """Fields that are None are left out."""
    present = {key: value for key, value in {**fields, "v": VERSION}.items() if value is not None}
    return "|".join(f"{key}:{_spell(value)}" for key, value in present.items())


def parse_signature(signature: str) -> dict[str, str]:
    """The fields by name. Text that is no `key:value`, as another tool may write, is skipped."""
    fields = (field.partition(":") for field in signature.split("|"))
    return {key: unquote(value) for key, colon, value in fields if colon}


def provenance_of(signature: str) -> dict[str, str]:
    """The fields that still hold when the same hypotheses are reranked under other settings."""
    fields = parse_signature(signature)
    return {key: value for key, value in fields.items() if key not in _RERANKING}


def differences(first: str, second: str) -> dict[str, tuple[str | None, str | None]]:
    """The fields, with both values, that make two runs' confidence scores incomparable."""
    one, other = parse_signature(first), parse_signature(second)
    return {
        key: (one.get(key), other.get(key))
        for key in one | other
        if key not in _INCIDENTAL and one.get(key) != other.get(key)
    }


def _spell(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return text.replace("%", "%25").replace("|", "%7C")
