"""The settings of a run as one line, in the style of sacreBLEU: `utility:bleu|tok:13a|…`."""

from collections.abc import Mapping
from urllib.parse import unquote

from fairseq_wumbr.mbr.settings import Settings

# Raised when the same fields come to mean different scores.
VERSION = 1

# The fields that reranking sets. Any other field is a fact about how the hypotheses were made.
_RERANKING = ("utility", "tok", "comet", "estimator", "weighting", "weights", "M", "N", "refs", "v")

# Fields that do not change how confidence is distributed.
_INCIDENTAL = ("seed", "input")


def build_signature(
    settings: Settings,
    *,
    members: int | str,
    samples: int | str,
    references: int | str | None = None,
    decoding: Mapping[str, object] | None = None,
) -> str:
    """Name the settings. Equivalent settings give the same text.

    `members` is M, the searches in a pool, and `samples` is N, the hypotheses of each.
    `references` is the number of separate references in a pool, if it has any. `decoding` holds
    facts such as `search` (`beam` or `sampling`); those that are None are left out.
    """
    terms = [
        term.name if term.weight == 1 else f"{term.name}:{term.weight:g}" for term in settings.terms
    ]
    weights = settings.member_weights or ()
    shares = ",".join(f"{weight / sum(weights):g}" for weight in weights)
    fields = {
        "utility": ",".join(terms) or "none",
        "tok": settings.tokenize if settings.uses("bleu") else None,
        "comet": settings.comet_model if settings.uses("comet") else None,
        "estimator": settings.estimator,
        "weighting": settings.weighting,
        "weights": shares if len(set(weights)) > 1 else None,
        "M": members,
        "N": samples,
        "refs": references,
        **(decoding or {}),
        "v": VERSION,
    }
    return "|".join(f"{key}:{_spell(value)}" for key, value in fields.items() if value is not None)


def parse_signature(signature: str) -> dict[str, str]:
    """The fields by name. Text that is no `key:value`, as another tool may write, is skipped."""
    fields = (field.partition(":") for field in signature.split("|"))
    return {key: unquote(value) for key, colon, value in fields if colon}


def decoding_facts(signature: str) -> dict[str, str]:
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
