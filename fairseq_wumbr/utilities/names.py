"""The grammar of utility names: `chrf`, `bleu:0.5,chrf:0.5`, `module:callable`, `none`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.catalogue import UTILITIES, entry_of

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FUNCTION = re.compile(f"{_DOTTED}:{_DOTTED}")


@dataclass(frozen=True)
class Term:
    """One utility of a mix. `function` is set when the caller passed the callable itself."""

    name: str
    weight: float = 1.0
    function: Callable[..., Any] | None = None


def is_function_name(name: str) -> bool:
    """Whether `name` has the form `module:callable`."""
    return _FUNCTION.fullmatch(name) is not None


def is_users_function(name: str) -> bool:
    """Whether using `name` imports the user's code. `mbrs:NAME` only has the same form."""
    return is_function_name(name) and entry_of(name) is None


def parse_utility(utility: str | Callable[..., Any], flag: str) -> tuple[Term, ...]:
    """The terms of a utility, sorted by name; none for `none`. Errors name `flag`."""
    if callable(utility):
        named = utility if hasattr(utility, "__qualname__") else type(utility)
        return (Term(f"{named.__module__}:{named.__qualname__}", function=utility),)
    if utility == "none":
        return ()
    terms = [_parse_term(text.strip(), flag) for text in utility.split(",")]
    if len({term.name for term in terms}) < len(terms):
        raise WumbrError(f"{flag} {utility} names a utility twice; give each once")
    if not any(term.weight for term in terms):
        raise WumbrError(f"{flag} {utility} is always zero; give a weight that is not")
    return tuple(sorted(terms, key=lambda term: term.name))


def _parse_term(text: str, flag: str) -> Term:
    name, colon, weight = text.rpartition(":")
    # A user's module may be called as one of our utilities is, as in `embedding:cosine`.
    if not colon or (is_function_name(text) and (name not in UTILITIES or _number(weight) is None)):
        name, weight = text, "1"
    if not (name in UTILITIES or is_function_name(name)):
        raise WumbrError(
            f"{flag}: unknown utility {text!r}; use {', '.join(UTILITIES)}, mbrs:NAME, a mix such "
            "as bleu:0.5,chrf:0.5, module:callable, or none"
        )
    value = _number(weight)
    if value is None or not math.isfinite(value):
        raise WumbrError(f"{flag}: the weight in {text!r} must be a finite number")
    return Term(name, value)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
