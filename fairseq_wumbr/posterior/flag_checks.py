"""Stops a new IVON run whose flags cannot train, which are mostly those of an Adam command.

Adam's --lr, --weight-decay and --clip-norm mean something else to IVON, and a run with them would
end without an error, in a poor model. A doubtful value is an error if the command has none of the
flags that only IVON has, since it is then likely to be left over. Otherwise it gets a warning,
unless it is hopeless.
"""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior import defaults

logger = logging.getLogger(__name__)

# A value is doubtful if it is so many times too high or too low.
DOUBTFUL = 4
SHARED_WITH_ADAM = {"lr", "weight_decay"}
# Adam's rates are below this one, and its decoupled weight decays above that one.
HIGHEST_ADAM_RATE, LOWEST_ADAMW_DECAY = 0.01, 1e-3


@dataclass(frozen=True)
class Doubt:
    problem: str
    remedy: str
    stops: bool


def check_flags(
    run: defaults.Run, values: Mapping[str, Any], given: Collection[str], clip_norm: float
) -> None:
    """`values` is what `defaults.choose` returned, and `given` names those that were flags."""
    is_adam_command = set(given) <= SHARED_WITH_ADAM
    candidates = (
        _rate(run, values, given, is_adam_command),
        _weight_decay(run, values, given, is_adam_command),
        _clip_norm(run, clip_norm, is_adam_command),
    )
    doubts = [doubt for doubt in candidates if doubt]
    if any(doubt.stops for doubt in doubts):
        lines = "".join(f"\n  {doubt.problem}; {doubt.remedy}" for doubt in doubts)
        raise WumbrError(
            f"IVON would train a poor model with these flags, which are not on its scale:{lines}"
        )
    for doubt in doubts:
        logger.warning("%s; unless you mean that, %s", doubt.problem, doubt.remedy)


def _suitable(
    run: defaults.Run, values: Mapping[str, Any], given: Collection[str], name: str
) -> float:
    """The value that the run would get without the flag `name`."""
    return float(defaults.choose(run, {key: values[key] for key in given if key != name})[name])


def _rate(
    run: defaults.Run, values: Mapping[str, Any], given: Collection[str], is_adam_command: bool
) -> Doubt | None:
    rate, suitable = values["lr"], _suitable(run, values, given, "lr")
    remedy = f"drop --lr, to get {suitable:g}"
    if 0 < rate < suitable / DOUBTFUL:  # a rate of 0 is no slip: it learns σ around fixed weights
        is_meant = "clip_radius" in given and rate >= min(HIGHEST_ADAM_RATE, suitable / 10)
        problem = f"--lr {rate:g} is {suitable / rate:.0f} times too low to move the weights"
        return Doubt(problem, remedy, stops=not (run.is_fine_tuning or is_meant))
    # Fine-tuning may go up to the rate of training from scratch.
    highest = suitable * (defaults.RATE / defaults.FINE_TUNING_RATE if run.is_fine_tuning else 1)
    if rate > highest * DOUBTFUL:
        problem = f"--lr {rate:g} is {rate / suitable:.0f} times too high, so training may stall"
        return Doubt(problem, remedy, stops=is_adam_command)
    return None


def _weight_decay(
    run: defaults.Run, values: Mapping[str, Any], given: Collection[str], is_adam_command: bool
) -> Doubt | None:
    decay, suitable = values["weight_decay"], _suitable(run, values, given, "weight_decay")
    if decay <= suitable * DOUBTFUL:
        return None
    # Such a prior outweighs the data for most weights.
    is_hopeless = decay > max(values["hess_init"], LOWEST_ADAMW_DECAY * run.tokens_per_unit)
    return Doubt(
        f"--weight-decay {decay:g} is {decay / suitable:.0f} times too strong",
        f"drop --weight-decay, to get {suitable:g}",
        stops=is_adam_command or is_hopeless,
    )


def _clip_norm(run: defaults.Run, clip_norm: float, is_adam_command: bool) -> Doubt | None:
    """Adam ignores the gradient's scale. In IVON, a smaller one makes weight decay stronger."""
    # A gradient's variance is about the Hessian over the number of units in the batch.
    norm = math.sqrt(defaults.mean_hessian(run) * run.weights / run.batch_units)
    if not 0 < clip_norm < norm / DOUBTFUL:
        return None
    return Doubt(
        f"--clip-norm {clip_norm:g} shrinks every gradient, whose norm will be about {norm:.2g}",
        "drop --clip-norm, since --clip-radius already bounds each step",
        stops=is_adam_command and not run.is_fine_tuning,
    )
