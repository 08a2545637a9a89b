"""The choices that define an MBR run. Imports nothing heavy, so that `--help` is quick."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fairseq_wumbr.errors import WumbrError
from fairseq_wumbr.utilities.names import Term, parse_utility

ESTIMATORS = ("pooled", "blocks")
WEIGHTINGS = ("uniform", "model")
DEFAULT_COMET_MODEL = "Unbabel/wmt22-comet-da"


@dataclass(frozen=True)
class Settings:
    """How to choose among hypotheses.

    `utility` is a name, a mix, `module:callable`, `none`, or the callable itself.
    `member_weights` holds one weight for each member number. `flag_prefix` is how the caller
    spells these settings in errors: `--`, `--mbr-`, or the empty string for keyword arguments.
    """

    utility: str | Callable[..., Any] = "bleu"
    estimator: str = "pooled"
    weighting: str = "uniform"
    member_weights: Sequence[float] | None = None
    tokenize: str = "13a"
    comet_model: str = DEFAULT_COMET_MODEL
    flag_prefix: str = field(default="--", compare=False)

    def __post_init__(self) -> None:
        for name, choices in (("estimator", ESTIMATORS), ("weighting", WEIGHTINGS)):
            if (value := getattr(self, name)) not in choices:
                raise WumbrError(f"{self.flag(name)} must be {' or '.join(choices)}, not {value!r}")
        if self.member_weights is not None:
            weights = tuple(self.member_weights)
            check_weights(weights, self.flag("member_weights"))
            object.__setattr__(self, "member_weights", weights)
        self._refuse_unused()

    def _refuse_unused(self) -> None:
        used = {
            "tokenize": self.uses("bleu"),
            "comet_model": self.uses("comet"),
            **dict.fromkeys(("estimator", "weighting", "member_weights"), bool(self.terms)),
        }
        for name, is_used in used.items():
            if not is_used and getattr(self, name) != getattr(Settings, name):
                raise WumbrError(
                    f"{self.flag(name)} has no effect with {self.flag('utility')} "
                    f"{self.utility}; drop one of them"
                )

    @property
    def terms(self) -> tuple[Term, ...]:
        """The utility as a weighted sum; empty for `none`."""
        return parse_utility(self.utility, self.flag("utility"))

    def uses(self, utility: str) -> bool:
        return any(term.name == utility for term in self.terms)

    def flag(self, name: str) -> str:
        """A setting's name as the user types it."""
        return self.flag_prefix + name.replace("_", "-") if self.flag_prefix else name


def check_weights(weights: Sequence[float], flag: str) -> None:
    if not (all(weight >= 0 for weight in weights) and 0 < sum(weights) < math.inf):
        raise WumbrError(f"{flag} must be finite, not negative and not all zero")


def parse_weights(text: str | None, flag: str) -> tuple[float, ...] | None:
    """Read `W1,W2,…` as given to `flag`."""
    if text is None:
        return None
    try:
        return tuple(float(weight) for weight in text.split(","))
    except ValueError:
        raise WumbrError(f"{flag} takes numbers with commas between them, not {text!r}") from None
