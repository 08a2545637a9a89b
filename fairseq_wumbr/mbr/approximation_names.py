"""The approximations, each declared once. Imports nothing heavy, so that `--help` is quick."""

from dataclasses import dataclass

from fairseq_wumbr.core.errors import WumbrError

EXACT = "exact"
# Each with its default size, which `approximation.py` explains.
SIZES = {"prune": 8, "shortlist": 128, "aggregate": 64}
MAX_SIZE = 1024


@dataclass(frozen=True)
class Approximation:
    name: str
    size: int

    def __str__(self) -> str:
        return f"{self.name}:{self.size}"


def parse_approximation(text: str, flag: str) -> Approximation | None:
    """Read `prune` or `shortlist:64`; None for `exact`."""
    if text == EXACT:
        return None
    name, colon, size = str(text).partition(":")
    if name in SIZES and not colon:
        return Approximation(name, SIZES[name])
    if name in SIZES and size.isdecimal() and len(size) < 10 and 2 <= int(size) <= MAX_SIZE:
        return Approximation(name, int(size))
    raise WumbrError(
        f"{flag} takes {EXACT}, {', '.join(SIZES)}, and a size from 2 to {MAX_SIZE} as in "
        f"shortlist:64, not {text!r}"
    )
