"""Writes the settings of a run as its signature. `core/signature.py` has the format."""

from collections.abc import Mapping

from fairseq_wumbr.core.signature import format_signature
from fairseq_wumbr.mbr.option_values import unequal_shares
from fairseq_wumbr.mbr.settings import MBR_OPTIONS, OPTIONS, Settings
from fairseq_wumbr.utilities.catalogue import UTILITY_OPTIONS

#: What a signature calls each option that it can name, by the name of the option's field.
SIGNATURE_KEYS = {
    name: option.signature_key or name
    for name, option in OPTIONS.items()
    if option.signed != "never"
}


def build_signature(
    settings: Settings,
    *,
    members: int | str,
    samples: int | str,
    references: int | str | None = None,
    provenance: Mapping[str, object] | None = None,
) -> str:
    """The signature of a run. Equivalent settings give the same text.

    `members` is M, the number of searches in a pool, and `samples` is N, the hypotheses of each.
    `references` is the number of separate references in a pool, if it has any. `provenance` says
    how the hypotheses were made, as in `{"search": "beam"}`. Fields that are None are left out.
    """
    fields = _signed(settings, ["utility", *filter(settings.depends_on, UTILITY_OPTIONS)])
    if settings.counts_word_edits and settings.splits_unspaced_words:
        fields["asian"] = "yes"
    fields |= _signed(settings, [name for name in MBR_OPTIONS if name != "utility"])
    fields |= {"M": members, "N": samples, "refs": references}
    return format_signature(fields | dict(provenance or {}))


def _signed(settings: Settings, names: list[str]) -> dict[str, object]:
    """The signature's fields for the options `names`."""
    fields = {}
    for name in names:
        option = OPTIONS[name]
        is_changed = getattr(settings, name) != option.default
        if option.signed == "always" or (option.signed == "if_changed" and is_changed):
            fields[SIGNATURE_KEYS[name]] = _canonical_value(settings, name)
    return fields


def _canonical_value(settings: Settings, name: str) -> object:
    """One spelling for all values of an option that mean the same."""
    if name == "utility":
        terms = [
            term.name if term.weight == 1 else f"{term.name}:{term.weight:g}"
            for term in settings.terms
        ]
        return ",".join(terms) or "none"
    if name == "tokenize":
        return settings.tokenizer
    if name == "member_weights":
        return ",".join(f"{share:g}" for share in unequal_shares(settings.member_weights)) or None
    if name == "approximate":
        return settings.approximation
    if name == "rule":
        return settings.fitted_rule and settings.fitted_rule.digest
    return getattr(settings, name)
