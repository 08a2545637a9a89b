"""Builds the signature of a run from its settings."""

from collections.abc import Mapping

from fairseq_wumbr.core.signature import format_signature
from fairseq_wumbr.mbr.settings import OPTIONS, Settings
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS


def build_signature(
    settings: Settings,
    *,
    members: int | str,
    samples: int | str,
    references: int | str | None = None,
    provenance: Mapping[str, object] | None = None,
) -> str:
    """Name the settings. Equivalent settings give the same text.

    `members` is M, the searches in a pool, and `samples` is N, the hypotheses of each.
    `references` is the number of separate references in a pool, if it has any. `provenance` says
    how they were made, as in `search` (`beam` or `sampling`); fields that are None are left out.
    """
    terms = [
        term.name if term.weight == 1 else f"{term.name}:{term.weight:g}" for term in settings.terms
    ]
    weights = settings.member_weights or ()
    shares = ",".join(f"{weight / sum(weights):g}" for weight in weights)
    fields: dict[str, object] = {"utility": ",".join(terms) or "none"}
    for name in filter(settings.depends_on, UTILITY_OPTIONS):
        option = OPTIONS[name]
        value = settings.tokenizer if name == "tokenize" else getattr(settings, name)
        if not (option.signed_if_changed and value == getattr(Settings, name)):
            fields[option.signature_key or name] = value
    fields |= {
        "asian": "yes" if settings.counts_word_edits and settings.splits_unspaced_words else None,
        "estimator": settings.estimator,
        "weighting": settings.weighting,
        "weights": shares if len(set(weights)) > 1 else None,
        "approximate": settings.approximation,
        "rule": settings.fitted_rule and settings.fitted_rule.digest,
        "M": members,
        "N": samples,
        "refs": references,
    }
    return format_signature(fields | dict(provenance or {}))
