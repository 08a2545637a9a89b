"""Turns checkpoints and the `--posterior-*` flags into the sets of weights to decode with."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import Reader, has_posterior, posterior_in, read_checkpoint
from fairseq_wumbr.posterior.diagnostics import doubt_about, warn_of_doubts
from fairseq_wumbr.posterior.gaussian import (
    Posterior,
    VarianceMisfitError,
    check_temperature,
    fp32_weights,
)

logger = logging.getLogger(__name__)

DEFAULT_SAMPLES = 4
MAX_SAMPLES = 4096


@dataclass(frozen=True)
class Member:
    """One set of weights."""

    checkpoint: int  # its place in the paths
    draw: int | None  # None for the checkpoint's mean
    # Computes a state dict at each call, as `Posterior.draw` does. Do not write to its tensors.
    weights: Callable[[], dict[str, Tensor]] = field(repr=False, compare=False)


def check_samples(samples: int | None) -> None:
    if samples is not None and not 0 <= samples <= MAX_SAMPLES:
        raise WumbrError(f"--posterior-samples must be between 0 and {MAX_SAMPLES}, not {samples}")


def plan_members(
    paths: Sequence[StrPath],
    samples: int | None,
    temperature: float | None,
    seed: int,
    read: Reader = read_checkpoint,
    needs_draws: bool = False,
) -> list[Member]:
    """`samples` draws from each checkpoint, ordered by checkpoint and then draw; 0 takes the means.

    With `samples` unset, a single IVON checkpoint gives four draws and anything else the means.
    If its variances were not learned, it gives draws only for a `temperature` or `needs_draws`.
    The members keep no file mapped, so draws stay the same if a checkpoint is overwritten.
    """
    if not paths:
        raise WumbrError("no checkpoint was given; name one with --path")
    check_samples(samples)
    if temperature is not None:
        check_temperature(temperature)
    states = [read(path) for path in paths]

    if samples is None:
        asked = needs_draws or temperature is not None
        samples, choice = _default_samples(paths, states[0], asked)
        logger.info("--posterior-samples is not set: using %s", choice)
    if samples == 0:
        if temperature is not None:
            raise WumbrError(
                "--posterior-temperature has no effect when no draws are taken; drop it, or give"
                " --posterior-samples 1 or more with checkpoints trained by --optimizer ivon"
            )
        return [Member(index, None, partial(_mean, path)) for index, path in enumerate(paths)]

    temperature = 1.0 if temperature is None else temperature
    members = []
    for index, (path, state) in enumerate(zip(paths, states, strict=True)):
        posterior = _in_memory(posterior_in(state, path))
        warn_of_doubts(posterior, path)
        members += [
            Member(index, draw, partial(posterior.draw, seed, draw, temperature, index))
            for draw in range(samples)
        ]
    return members


def _default_samples(
    paths: Sequence[StrPath], first: Mapping[str, Any], asked: bool
) -> tuple[int, str]:
    """The number of draws from each checkpoint, and what the log calls those members."""
    if len(paths) > 1:
        return 0, f"the means of the {len(paths)} checkpoints"
    if not has_posterior(first):
        return 0, f"the weights in {paths[0]}, which holds no posterior"
    if not asked:
        try:
            doubt = doubt_about(posterior_in(first, paths[0]))
        except VarianceMisfitError:
            doubt = "its variances do not fit its weights"
        if doubt:
            return 0, f"the mean of {paths[0]}, since {doubt}"
    return DEFAULT_SAMPLES, f"{DEFAULT_SAMPLES} draws from {paths[0]}"


def _mean(path: StrPath) -> dict[str, Tensor]:
    """Read on demand, since decoding takes a mean from the model that fairseq has loaded."""
    return fp32_weights(read_checkpoint(path)["model"])


def _in_memory(posterior: Posterior) -> Posterior:
    """A single mapped tensor would keep the whole file, and change with it."""
    mean = {name: tensor.clone() for name, tensor in posterior.mean.items()}
    log_sigma = {name: tensor.clone() for name, tensor in posterior.log_sigma.items()}
    return replace(posterior, mean=fp32_weights(mean, posterior.tied), log_sigma=log_sigma)
