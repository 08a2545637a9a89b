"""IVON's hyperparameters, under the names of their flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, spelled


@dataclass(frozen=True)
class Hyperparameters:
    """The posterior's variance is σ² = 1 / (ess (h + weight_decay)) for a Hessian diagonal h."""

    ess: float = 1e7
    hess_init: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.9995
    weight_decay: float = 1e-5
    clip_radius: float = 0.01

    def __post_init__(self) -> None:
        # Each comparison is false for NaN.
        for name in ("ess", "hess_init", "weight_decay"):
            self._require(name, 0 < getattr(self, name) < math.inf, "a positive number")
        self._require("beta1", 0 <= self.beta1 < 1, "at least 0 and below 1")
        self._require("beta2", 0 <= self.beta2 <= 1, "between 0 and 1")
        self._require("clip_radius", self.clip_radius > 0, "positive (inf turns clipping off)")

    def _require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise WumbrError(
                f"IVON needs {spelled(name)} to be {what}, not {getattr(self, name):g}"
            )

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Hyperparameters":
        """Pick the settings out of a parameter group or a configuration."""
        return cls(**{field.name: float(values[field.name]) for field in fields(cls)})
