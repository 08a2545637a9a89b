"""Reads and checks the values of two options: the members' weights, and the approximation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fairseq_wumbr.core.errors import WumbrError

EXACT = "exact"
#: Each approximation with its default size. `approximation.py` says what the sizes count.
DEFAULT_SIZES = {"prune": 8, "shortlist": 128, "aggregate": 64}
MAX_SIZE = 1024


def parse_weights(text: str, flag: str) -> tuple[float, ...]:
    """Read `W1,W2,…` as given to `flag`."""
    try:
        return tuple(float(weight) for weight in text.split(","))
    except ValueError:
        raise WumbrError(f"{flag} takes numbers with commas between them, not {text!r}") from None


def check_weights(weights: Sequence[float], flag: str) -> None:
    if not (all(weight >= 0 for weight in weights) and 0 < sum(weights) < math.inf):
        raise WumbrError(f"{flag} must be finite, not negative and not all zero")


def unequal_shares(weights: Sequence[float] | None) -> list[float]:
    """The weights, scaled to add up to 1. Empty if they are equal, which is the same as None."""
    if weights is None or len(set(weights)) < 2:
        return []
    return [weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class Approximation:
    name: str
    size: int

    def __str__(self) -> str:
        return f"{self.name}:{self.size}"


def parse_approximation(text: str, flag: str) -> Approximation | None:
    """Read a value such as `prune` or `shortlist:64`. Returns None for `exact`."""
    if text == EXACT:
        return None
    name, colon, size = str(text).partition(":")
    if name in DEFAULT_SIZES:
        if not colon:
            return Approximation(name, DEFAULT_SIZES[name])
        if size.isdecimal() and len(size) < 10 and 2 <= int(size) <= MAX_SIZE:
            return Approximation(name, int(size))
    raise WumbrError(
        f"{flag} takes {EXACT}, {', '.join(DEFAULT_SIZES)}, and a size from 2 to {MAX_SIZE} as in "
        f"shortlist:64, not {text!r}"
    )


def parse_risk(text: str, flag: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise WumbrError(f"{flag} must be a number above 0 and below 1, not {text!r}")
