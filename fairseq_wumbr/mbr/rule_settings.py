"""The settings that a decision rule brings with it.

A rule's weights hold only under the settings that it was fitted with, so the rule stores those and
`Settings` adopts them. An option that the user sets to another value is an error.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.rule import Rule
from fairseq_wumbr.mbr import builtin_rule
from fairseq_wumbr.mbr.option_values import check_weights, unequal_shares
from fairseq_wumbr.utilities.catalogue import is_users_function, parse_utility
from fairseq_wumbr.utilities.options import declared_options

if TYPE_CHECKING:
    from fairseq_wumbr.mbr.settings import Settings


def find_rule(rule: StrPath | Rule) -> Rule:
    """Load a rule from its file, or find the built-in one by its name."""
    if isinstance(rule, Rule):
        return rule
    if rule == builtin_rule.NAME:
        return builtin_rule.BUILT_IN_RULE
    # Imported here, so that `--help` does not wait for msgspec.
    from fairseq_wumbr.formats.fitted_files import load_rule

    return load_rule(rule)


def rule_functions(rule: Rule) -> list[str]:
    """The `module:callable` names among a rule's features, and in its utility."""
    terms = parse_utility(rule.settings.get("utility", "none"), f"{rule.origin}: the utility")
    names = [*rule.weights, *rule.predictor.weights, *(term.name for term in terms)]
    return [name for name in names if is_users_function(name)]


def values_to_adopt(rule: Rule, settings: Settings) -> dict[str, Any]:
    """The options that `rule` sets, with their values. Refuses `settings` that contradict them."""
    _check_stored_settings(rule, settings)
    _refuse_unnamed_functions(rule, settings)
    options = declared_options(settings)
    fitted = _fitted_values(rule, settings)
    changed = {}
    for name in fitted:
        value = getattr(settings, name)
        # The weights may be a NumPy array, which cannot be compared with their default of None.
        if value is not None and (name == "member_weights" or value != options[name].default):
            changed[name] = value
    refuse_contradictions(rule, settings, changed)
    return fitted


def refuse_contradictions(rule: Rule, settings: Settings, given: Mapping[str, Any]) -> None:
    """Refuse a value in `given`, by option name, that differs from the rule's."""
    for name, fitted in _fitted_values(rule, settings).items():
        flag = settings.flag(name)
        if name in given and not _means_the_same(name, given[name], fitted, flag):
            raise WumbrError(
                f"{rule.origin} was fitted with {flag} {_as_typed(fitted)}, and not "
                f"{_as_typed(given[name])}; drop {flag}, since the rule sets it"
            )


def _fitted_values(rule: Rule, settings: Settings) -> dict[str, Any]:
    """The built-in rule sets only the options that it names. Any other rule sets all of them."""
    if rule.built_in:
        return dict(rule.settings)
    return {
        name: rule.settings.get(name, option.default)
        for name, option in declared_options(settings).items()
        if option.in_rule
    }


def _check_stored_settings(rule: Rule, settings: Settings) -> None:
    """Check them here, so that an error names the rule's file and not a flag that nobody gave."""
    options = {name: each for name, each in declared_options(settings).items() if each.in_rule}
    if unknown := rule.settings.keys() - options.keys():
        raise WumbrError(
            f"{rule.origin} has the setting {min(unknown)}, which this release lacks; upgrade "
            "fairseq_wumbr"
        )
    for name, value in rule.settings.items():
        label, option = f'{rule.origin}: the setting "{name}"', options[name]
        is_text = option.parse is None and not option.switch
        if isinstance(value, str) != is_text:
            raise WumbrError(f"{label} must {'be' if is_text else 'not be'} a string")
        if option.choices is not None and value not in option.choices:
            raise WumbrError(f"{label} must be {' or '.join(option.choices)}, not {value!r}")
        if name == "utility":
            parse_utility(value, label)
        elif name == "member_weights":
            check_weights(value, label)


def _refuse_unnamed_functions(rule: Rule, settings: Settings) -> None:
    """Importing a module runs its code, so the user must name each function that a file names."""
    named = [*settings.features, *(term.name for term in settings.terms)]
    for name in rule_functions(rule):
        if name not in named:
            raise WumbrError(
                f"{rule.origin} would import and call the Python function {name}; if you trust "
                f"it, name it in {settings.flag('features')} too"
            )


def _means_the_same(name: str, given: Any, fitted: Any, flag: str) -> bool:
    """Whether two values of the option `name` differ at most in how they are written."""
    if name == "utility":
        return parse_utility(given, flag) == parse_utility(fitted, flag)
    if name != "member_weights":
        return bool(given == fitted)
    check_weights(given, flag)
    ours, theirs = unequal_shares(given), unequal_shares(fitted)
    # A rule may have taken its weights from a signature, which keeps six digits.
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=1e-5) for a, b in zip(ours, theirs, strict=True)
    )


def _as_typed(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(f"{each:g}" for each in value)
    return "not set" if value is None else str(value)
