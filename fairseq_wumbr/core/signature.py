"""The settings of a run as one line, in the style of sacreBLEU: `utility:bleu|tok:13a|…`."""

from collections.abc import Mapping
from urllib.parse import unquote

# Increase this when the same fields come to mean different scores.
VERSION = 1

# The fields that give a pool's sizes. They vary within a run if its n-best lists differ in length.
SIZES = ("M", "N", "refs")

# The fields that reranking sets. All other fields are "provenance": they say how the hypotheses
# were decoded.
_MODELS = ("tok", "asian", "comet", "embedding", "bertscore", "cometqe", "mbrs", "neural")
_SETTINGS = ("utility", *_MODELS, "estimator", "weighting", "weights", "approximate", "rule")
_RERANKING = (*_SETTINGS, *SIZES, "v")

# Fields that do not change how confidence is distributed.
_INCIDENTAL = ("seed", "input", "precision")

# Our decoder leaves these settings out of a signature when they have their default value, whereas a
# fairseq log always states them.
_DEFAULTS = {"temperature": "1", "lenpen": "1"}


def format_signature(fields: Mapping[str, object]) -> str:
    """Join the fields into a signature, leaving out those that are None."""
    present = {key: value for key, value in {**fields, "v": VERSION}.items() if value is not None}
    return "|".join(f"{key}:{_spell(value)}" for key, value in present.items())


def parse_signature(signature: str) -> dict[str, str]:
    """The fields by name. Parts that are not `key:value`, as other tools write, are skipped."""
    fields = (field.partition(":") for field in signature.split("|"))
    return {key: unquote(value) for key, colon, value in fields if colon}


def provenance_of(signature: str) -> dict[str, str]:
    """The fields that still hold when the same hypotheses are reranked under other settings."""
    fields = parse_signature(signature)
    keys = list(fields)
    # Our own signatures begin with the utility, and name every option of reranking before M. So a
    # new option needs no entry in `_RERANKING`.
    if keys[:1] == ["utility"] and "M" in fields:
        keys = keys[keys.index("M") :]
    return {key: fields[key] for key in keys if key not in _RERANKING}


def differences(first: str, second: str) -> dict[str, tuple[str | None, str | None]]:
    """The fields, with both values, that make two runs' confidence scores incomparable."""
    one, other = parse_signature(first), parse_signature(second)
    return {
        key: (one.get(key), other.get(key))
        for key in one | other
        if key not in _INCIDENTAL and one.get(key) != other.get(key)
    }


def search_differences(first: str, second: str) -> dict[str, tuple[str | None, str | None]]:
    """The decoding settings, with both values, in which two runs are known to differ.

    Our own decoder names every setting that is not at its default, so two of our signatures are
    compared in full. A signature with an `input` field comes from another tool's file, which states
    only some settings, so only those that both sides state are compared.
    """
    one, other = provenance_of(first), provenance_of(second)
    both_ours = all(each and "input" not in each for each in (one, other))
    changed = {}
    for key in one | other:
        if key in _INCIDENTAL:
            continue
        then, now = one.get(key, _DEFAULTS.get(key)), other.get(key, _DEFAULTS.get(key))
        both_state_it = _states(one, key) and _states(other, key)
        if (both_ours or both_state_it) and _canonical(then) != _canonical(now):
            changed[key] = then, now
    return changed


def _states(provenance: Mapping[str, str], key: str) -> bool:
    ours = bool(provenance) and "input" not in provenance
    return key in provenance or (ours and key in _DEFAULTS)


def _canonical(value: str | None) -> float | str | None:
    """Compare numbers by value, since a fairseq log says `1.0` where we say `1`."""
    try:
        return float(value or "")
    except ValueError:
        return value


def describe(changed: Mapping[str, tuple[str | None, str | None]]) -> str:
    """Put the result of `differences` into words, for a message."""
    return "; ".join(
        f"{key} was {then or 'not set'} and is now {now or 'not set'}"
        for key, (then, now) in changed.items()
    )


def _spell(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return text.replace("%", "%25").replace("|", "%7C")
