"""The settings of a run as one line, in the style of sacreBLEU: `utility:bleu|tok:13a|…`."""

from collections.abc import Mapping
from urllib.parse import unquote

# Raised when the same fields come to mean different scores.
VERSION = 1

# These follow each pool's size, so they vary within one run over ragged lists.
SIZES = ("M", "N", "refs")

# The fields that reranking sets. Any other is provenance: how the hypotheses were made.
_MODELS = ("tok", "asian", "comet", "embedding", "bertscore", "cometqe", "mbrs", "neural")
_SETTINGS = ("utility", *_MODELS, "estimator", "weighting", "weights", "approximate", "rule")
_RERANKING = (*_SETTINGS, *SIZES, "v")

# Fields that do not change how confidence is distributed.
_INCIDENTAL = ("seed", "input", "precision")

# What our decoder leaves out of a signature, and fairseq's log states.
_DEFAULTS = {"temperature": "1", "lenpen": "1"}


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


def search_differences(first: str, second: str) -> dict[str, tuple[str | None, str | None]]:
    """How the making of two runs' hypotheses differs, as far as both signatures tell.

    Our own decoder names every setting that is not at its default. Another tool's file, whose
    signature has an `input`, tells only some, and in its own spelling.
    """
    one, other = provenance_of(first), provenance_of(second)
    both_ours = all(each and "input" not in each for each in (one, other))
    changed = {}
    for key in one | other:
        if key in _INCIDENTAL:
            continue
        then, now = one.get(key, _DEFAULTS.get(key)), other.get(key, _DEFAULTS.get(key))
        told = _tells(one, key) and _tells(other, key)
        if (both_ours or told) and _canonical(then) != _canonical(now):
            changed[key] = then, now
    return changed


def _tells(provenance: Mapping[str, str], key: str) -> bool:
    ours = bool(provenance) and "input" not in provenance
    return key in provenance or (ours and key in _DEFAULTS)


def _canonical(value: str | None) -> float | str | None:
    """A log says `1.0` where we say `1`."""
    try:
        return float(value or "")
    except ValueError:
        return value


def describe(changed: Mapping[str, tuple[str | None, str | None]]) -> str:
    """What `differences` found, for a message."""
    return "; ".join(
        f"{key} was {then or 'not set'} and is now {now or 'not set'}"
        for key, (then, now) in changed.items()
    )


def _spell(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return text.replace("%", "%25").replace("|", "%7C")
