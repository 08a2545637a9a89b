"""A decision rule: fitted by `wumbr tune`, or built in. See docs/tune.md."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.signature import describe, parse_signature, search_differences

# A signature's value for a size that differs from pool to pool, as in sacreBLEU's.
VARYING = "var"


@dataclass(frozen=True)
class Predictor:
    """The output's sentence score under `metric`, as a linear function of its features."""

    metric: str
    intercept: float
    weights: Mapping[str, float]

    def total(self, features: Mapping[str, float]) -> float:
        return self.intercept + sum(
            weight * features[name] for name, weight in self.weights.items()
        )

    def predict(self, features: Mapping[str, float]) -> float:
        """On the metric's scale of 0 to 100."""
        return min(max(self.total(features), 0.0), 100.0)


@dataclass(frozen=True, eq=False)
class Rule:
    """The candidate with the highest Σ weights[name] × feature[name] wins.

    `settings` holds the fields of `Settings` under which the features were computed. `signature`
    and `checkpoints` are the dev pool's. `origin` is what messages call this rule.
    The rule that is `built_in` had no dev set, so it serves any search that has references.
    `members` names the systems that it was fitted on, if each was a file.
    """

    weights: Mapping[str, float]
    predictor: Predictor
    settings: Mapping[str, Any]
    signature: str
    checkpoints: tuple[CheckpointId, ...] = ()
    origin: str = field(default="the rule")
    built_in: bool = False
    members: tuple[str, ...] = ()

    @property
    def weighs_members(self) -> bool:
        """Whether it matters which member is which."""
        names = [*self.weights, *self.predictor.weights]
        has_feature = any(name.removeprefix("member").isdecimal() for name in names)
        return has_feature or len(set(self.settings.get("member_weights", ()))) > 1

    def predict(self, features: Mapping[str, float]) -> float:
        """The winner's score, from its `features`."""
        total = self.predictor.total(features)
        if not math.isfinite(total):
            raise WumbrError(
                f'{self.origin}: the weights under "confidence" are too large to add up; correct '
                "them, or make the rule again with `wumbr tune`"
            )
        # Paragraphs and very weak models fall below the built-in rule's scale. They keep their
        # order between 0 and 1, so that a threshold can still tell them apart.
        if self.built_in and total < 1:
            return 1 / (2 - total)
        return self.predictor.predict(features)

    @property
    def digest(self) -> str:
        """Names the rule in a signature. It changes with any number that changes a result."""
        content = [dict(self.weights), self.predictor.intercept, dict(self.predictor.weights)]
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]
        return f"builtin-{digest}" if self.built_in else digest

    def check_search(self, signature: str) -> None:
        """Refuse hypotheses that were made in another way than the dev pool's."""
        self._refuse(search_differences(self.signature, signature))

    def check_sizes(self, sizes: Mapping[str, int | None], allow_smaller: bool = False) -> None:
        """`sizes` has the signature's M, N and refs; the last is None without references."""
        if self.built_in:
            if sizes["refs"] is None:
                raise WumbrError(
                    f"{self.origin} compares candidates with samples, which this input lacks; "
                    "give them with --pseudo-references, or name a --utility for plain MBR"
                )
            return
        fitted, changed = parse_signature(self.signature), {}
        for key, size in sizes.items():
            then = fitted.get(key)
            if then is None or size is None:
                fits = then is None and size is None
            elif then == VARYING:
                fits = True
            else:
                fits = size <= int(then) if allow_smaller else size == int(then)
            if not fits:
                changed[key] = then, None if size is None else str(size)
        self._refuse(changed)

    def _refuse(self, changed: Mapping[str, tuple[str | None, str | None]]) -> None:
        if changed:
            raise WumbrError(
                f"{self.origin} was fitted on another search ({describe(changed)}); decode as its "
                "dev set was decoded, or run `wumbr tune` on a dev set decoded like this"
            )
