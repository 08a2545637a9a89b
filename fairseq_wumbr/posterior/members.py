"""Turns checkpoints and the `--posterior-*` flags into the sets of weights to decode with."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import has_posterior, posterior_in, read_checkpoint
from fairseq_wumbr.posterior.diagnostics import warn_of_doubts
from fairseq_wumbr.posterior.gaussian import check_temperature, fp32_weights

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
    paths: Sequence[StrPath], samples: int | None, temperature: float | None, seed: int
) -> list[Member]:
    """`samples` draws from each checkpoint, ordered by checkpoint and then draw; 0 takes the means.

    With `samples` unset, a single IVON checkpoint gives four draws and anything else the means.
    """
    if not paths:
        raise WumbrError("no checkpoint was given; name one with --path")
    check_samples(samples)
    if temperature is not None:
        check_temperature(temperature)
    states = [read_checkpoint(path) for path in paths]

    if samples is None:
        if len(paths) > 1:
            samples, choice = 0, f"the means of the {len(paths)} checkpoints"
        elif has_posterior(states[0]):
            samples, choice = DEFAULT_SAMPLES, f"{DEFAULT_SAMPLES} draws from {paths[0]}"
        else:
            samples, choice = 0, f"the weights in {paths[0]}, which holds no posterior"
        logger.info("--posterior-samples is not set: using %s", choice)
    if samples == 0:
        if temperature is not None:
            raise WumbrError(
                "--posterior-temperature has no effect when no draws are taken; drop it, or give"
                " --posterior-samples 1 or more with checkpoints trained by --optimizer ivon"
            )
        return [Member(i, None, partial(fp32_weights, s["model"])) for i, s in enumerate(states)]

    temperature = 1.0 if temperature is None else temperature
    members = []
    for index, (path, state) in enumerate(zip(paths, states, strict=True)):
        posterior = posterior_in(state, path)
        warn_of_doubts(posterior, path)
        members += [
            Member(index, draw, partial(posterior.draw, seed, draw, temperature, index))
            for draw in range(samples)
        ]
    return members
