"""IVON's hyperparameters, under the names of their flags. `defaults.py` chooses their values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, spelled

ESTIMATORS = ("mirrored", "plain")


@dataclass(frozen=True)
class Hyperparameters:
    """The posterior's variance is σ² = 1 / (ess (h + weight_decay)) for a Hessian diagonal h."""

    ess: float  # λ
    hess_init: float  # h₀
    beta1: float
    beta2: float
    weight_decay: float  # δ
    clip_radius: float  # ξ
    # A checkpoint without these two was trained with the plain estimator.
    hessian_estimator: str = "plain"
    mirror_interval: int = 1

    def __post_init__(self) -> None:
        check_values(vars(self))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Hyperparameters":
        """Pick the settings out of a parameter group or a configuration."""
        return cls(**{name: values[name] for name in NAMES if name in values})


NAMES = tuple(field.name for field in fields(Hyperparameters))

# Each comparison is false for NaN.
_POSITIVE = (lambda value: 0 < value < math.inf, "a positive number")
_ALLOWED = {
    "ess": _POSITIVE,
    "hess_init": _POSITIVE,
    "beta1": (lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "beta2": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "weight_decay": _POSITIVE,
    "clip_radius": (lambda value: value > 0, "positive (inf turns clipping off)"),
    "hessian_estimator": (lambda value: value in ESTIMATORS, " or ".join(ESTIMATORS)),
    "mirror_interval": (lambda value: value >= 1, "1 or more"),
    "mc_samples": (lambda value: value >= 1, "1 or more"),
}


def check_values(values: Mapping[str, Any]) -> None:
    """Refuses a hyperparameter that is out of range. `values` need not have them all."""
    for name, (is_allowed, allowed) in _ALLOWED.items():
        if name in values and not is_allowed(values[name]):
            shown = f"{values[name]:g}" if isinstance(values[name], float) else values[name]
            raise WumbrError(
                f"IVON needs {spelled(name)} to be {allowed}, not {shown}; leave the flag out to"
                " get a value that suits the run"
            )
