"""A decision rule: fitted by `wumbr tune`, or built in."""

import hashlib
import json
import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.core.signature import describe, parse_signature, search_differences

# A signature's value for a size that differs from pool to pool, as in sacreBLEU's.
VARYING = "var"
# What stands in the place of a metric's name, if a rule was fitted to the user's own scores.
GIVEN_SCORES = "scores"

#: A piecewise linear function, as its points (x, y) by rising x. It is flat beyond its ends.
Curve = tuple[tuple[float, float], ...]


def value_at(curve: Curve, x: float) -> float:
    after = bisect(curve, x, key=lambda point: point[0])
    if after in (0, len(curve)):
        return curve[0][1] if after == 0 else curve[-1][1]
    (left, low), (right, high) = curve[after - 1], curve[after]
    return low + (high - low) * (x - left) / (right - left)


@dataclass(frozen=True)
class Predictor:
    """The output's sentence score under `metric`, as a linear function of its features.

    A predictor of the user's own scores also has curves. A feature first goes through its curve in
    `percentiles`, if it has one, and the weighted sum then goes through `calibration`.
    """

    metric: str
    intercept: float
    weights: Mapping[str, float]
    percentiles: Mapping[str, Curve] = field(default_factory=dict)
    calibration: Curve = ()

    def total(self, features: Mapping[str, float]) -> float:
        inputs = dict(features)
        for name, curve in self.percentiles.items():
            inputs[name] = value_at(curve, features[name])
        return self.intercept + sum(weight * inputs[name] for name, weight in self.weights.items())

    def predict(self, features: Mapping[str, float]) -> float:
        """The predicted score, on the scale of the given scores or else from 0 to 100."""
        if self.calibration:
            return value_at(self.calibration, self.total(features))
        return min(max(self.total(features), 0.0), 100.0)

    @property
    def highest(self) -> float:
        """The best score that it can predict."""
        return self.calibration[-1][1] if self.calibration else 100.0


@dataclass(frozen=True, eq=False)
class Rule:
    """A linear reranker: the candidate with the highest Σ weights[name] × feature[name] wins.

    `settings` holds the fields of `Settings` under which the features were computed. `signature`
    and `checkpoints` are those of the dev set. `origin` is the rule's name in messages. `members`
    names the systems that it was fitted on, if the input named them.

    The `built_in` rule is not tied to a dev set, and applies to any search that has separate
    pseudo-references.
    """

    weights: Mapping[str, float]
    predictor: Predictor
    settings: Mapping[str, Any]
    signature: str
    checkpoints: tuple[CheckpointId, ...] = ()
    origin: str = field(default="the rule")
    built_in: bool = False
    members: tuple[str, ...] = ()
    #: The risk from which a word joins an error span, if that was fitted to labelled spans.
    span_threshold: float | None = None

    @property
    def weighs_members(self) -> bool:
        """Whether the rule treats members differently, so that their order matters."""
        names = [*self.weights, *self.predictor.weights]
        has_feature = any(name.removeprefix("member").isdecimal() for name in names)
        return has_feature or len(set(self.settings.get("member_weights", ()))) > 1

    def predict(self, features: Mapping[str, float]) -> float:
        """Predict the winner's sentence score from its `features`."""
        total = self.predictor.total(features)
        if not math.isfinite(total) or math.isnan(predicted := self.predictor.predict(features)):
            raise WumbrError(
                f'{self.origin}: the weights under "confidence" are too large to add up; correct '
                "them, or make the rule again with `wumbr tune`"
            )
        # For paragraphs and very weak models, the built-in rule predicts below 0. Clipping would
        # make those outputs tie, so we squeeze them between 0 and 1, where a threshold can still
        # tell them apart.
        if self.built_in and total < 1:
            return 1 / (2 - total)
        return predicted

    @property
    def digest(self) -> str:
        """A hash of the rule's numbers, which identifies it in a signature."""
        predictor = self.predictor
        content = [dict(self.weights), predictor.intercept, dict(predictor.weights)]
        if predictor.calibration:
            content += [dict(predictor.percentiles), predictor.calibration]
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]
        return f"builtin-{digest}" if self.built_in else digest

    def check_search(self, signature: str) -> None:
        """Refuse hypotheses that were decoded with other settings than the dev set was."""
        self._refuse(search_differences(self.signature, signature))

    def check_sizes(self, sizes: Mapping[str, int | None], allow_smaller: bool = False) -> None:
        """Refuse a pool whose sizes differ from the dev set's.

        `sizes` has the signature's M, N and refs. refs is None without separate pseudo-references.
        """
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
