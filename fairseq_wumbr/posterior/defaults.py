"""IVON's defaults, which follow the corpus, the batch, the run's length and the model's shape.

Under these defaults the clip radius ξ cuts most weights' steps, so a weight moves by about α ξ in
an update, whatever the scale of the loss. That product, called the step here, does the job of
Adam's learning rate. The constants were chosen on Multi30k; docs/ivon.md explains each rule.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

RATE = 0.2
FINE_TUNING_RATE = 0.01
BETA1 = 0.8
ESS_PER_UNIT = 200.0
# The step that suits a pre-norm model of this width and depth, in a run of so many updates of so
# many tokens. `suitable_step` scales it to other runs.
STEP, WIDTH, LAYERS, UPDATES, BATCH_TOKENS = 0.002, 128, 4, 1100, 1700
POST_NORM_FACTOR = 0.7
NO_WARM_UP_FACTOR = 0.5
# h averages at least so many mirrored pairs, and they are at most so many updates apart.
MIRRORED_PAIRS, LONGEST_INTERVAL = 32, 16


@dataclass(frozen=True)
class Run:
    """What the defaults depend on.

    A unit is what the loss is divided by: a target token, or with --sentence-avg a sentence.
    """

    units: float  # in one epoch
    tokens_per_unit: float
    batch_tokens: float  # in one update, over all ranks and accumulated batches
    updates: int  # until the run ends
    weights: int
    width: int
    layers: int
    is_post_norm: bool
    has_warm_up: bool
    is_fine_tuning: bool

    @property
    def batch_units(self) -> float:
        return self.batch_tokens / self.tokens_per_unit

    def in_words(self) -> str:
        return (
            f"{'fine-tuning' if self.is_fine_tuning else 'training'} a model of width {self.width}"
            f" on {self.units * self.tokens_per_unit:,.0f} target tokens, in {self.updates:,}"
            f" updates of {self.batch_tokens:,.0f}"
        )


def choose(run: Run, given: Mapping[str, Any]) -> dict[str, Any]:
    """The rate, as `lr`, and every hyperparameter. Those in `given` are kept."""
    # A model that is fine-tuned has seen more than this corpus. We assume a token for each weight.
    units = max(run.units, run.weights / run.tokens_per_unit) if run.is_fine_tuning else run.units
    ess = given.get("ess", ESS_PER_UNIT * units)

    radius = suitable_step(run) / RATE
    rate = FINE_TUNING_RATE if run.is_fine_tuning else RATE
    if given.get("clip_radius", math.inf) < math.inf:
        rate *= radius / given["clip_radius"]

    # By Bayes' rule, δ is the prior's precision, here width / 16, divided by the corpus's units.
    # δ also bounds σ, so it must not fall too low for a small `ess` that was given.
    weight_decay = run.width / 16 / min(units, ess / 20)
    # The median Hessian is about half the mean. The second term keeps the first draws' σ under 15%
    # of a typical weight, which is 1 / √width.
    hess_init = max(mean_hessian(run) / 2, run.width / (0.15**2 * ess))

    # h remembers the whole of a short run, and a shrinking share of a longer one.
    memory = min(run.updates, math.sqrt(500 * run.updates))
    # A pair doubles an update's cost, so training from scratch mirrors at most every 8th update.
    # A short fine-tuning, whose aim is σ, may mirror them all.
    shortest_interval = 1 if run.is_fine_tuning else 8
    interval = min(max(run.updates // MIRRORED_PAIRS, shortest_interval), LONGEST_INTERVAL)
    interval = given.get("mirror_interval", interval)
    memory = max(memory, MIRRORED_PAIRS * interval)
    if given.get("hessian_estimator") == "plain":
        # This estimator inflates h by about ess / (2 × memory × the batch's units). Keep that
        # factor at 15 or less, which training tolerates.
        memory, interval = max(memory, ess / (2 * 15 * run.batch_units)), 1

    chosen = {
        "lr": _rounded(rate),
        "ess": _rounded(ess),
        "hess_init": _rounded(hess_init),
        "beta1": BETA1,
        "beta2": round(1 - _rounded(1 / memory), 12),
        "weight_decay": _rounded(weight_decay),
        "clip_radius": _rounded(radius),
        "hessian_estimator": "mirrored",
        "mirror_interval": interval,
    }
    return chosen | dict(given)


def suitable_step(run: Run) -> float:
    """α ξ at the peak of the schedule, for training from scratch."""
    step = STEP * WIDTH / max(run.width, 64)
    step *= math.sqrt(LAYERS / max(run.layers, LAYERS))
    step *= (run.batch_tokens / BATCH_TOKENS) ** 0.25
    step *= (UPDATES / max(run.updates, UPDATES)) ** 0.125
    if run.is_post_norm:
        step *= POST_NORM_FACTOR
    if not run.has_warm_up:
        step *= NO_WARM_UP_FACTOR
    return step


def mean_hessian(run: Run) -> float:
    """The Hessian of a token's loss has a trace of roughly 4 × width, shared among the weights."""
    return 4 * run.width / run.weights * run.tokens_per_unit


def _rounded(value: float) -> float:
    """To three digits, so that the flags in the log repeat the run exactly."""
    return float(f"{value:.3g}")
