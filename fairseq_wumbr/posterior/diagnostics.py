"""A few numbers that show whether a posterior was learned."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fairseq_wumbr.posterior.gaussian import Posterior

logger = logging.getLogger(__name__)

QUANTILES = (0.01, 0.5, 0.99)

# The Hessian is a running mean, in which its initial value keeps the weight β₂ to the power of the
# number of updates. Above this share, the spread of the draws says little about the data.
UNLEARNED_SHARE = 0.8


@dataclass(frozen=True)
class Summary:
    """Of some weights. A slim posterior has no Hessian, and cannot tell what was clipped."""

    sigma: tuple[float, ...]  # at QUANTILES
    noise: float  # ‖σ‖ / ‖mean‖: how far a draw lies from the mean, relative to its size
    hess: tuple[float, ...] | None = None  # at QUANTILES
    clipped: float | None = None  # the share of weights whose step is cut by --clip-radius


def thin(tensors: Sequence[Tensor], limit: int) -> Tensor:
    """At most `limit` evenly spaced values of `tensors` laid end to end, on the CPU."""
    stride = max(1, math.ceil(sum(tensor.numel() for tensor in tensors) / limit))
    # Sharing a factor with a matrix's width would always pick the same columns.
    while math.gcd(stride, 2 * 3 * 5 * 7) > 1:
        stride += 1
    parts, passed = [], 0
    for tensor in tensors:
        parts.append(tensor.detach().reshape(-1)[-passed % stride :: stride])
        passed += tensor.numel()
    return torch.cat(parts).float().cpu()


def summarise(mean: Tensor, sigma: Tensor) -> Summary:
    return Summary(_quantiles(sigma), float(sigma.norm() / mean.norm()))


def summarise_training(
    mean: Tensor, hess: Tensor, momentum: Tensor | None, group: Mapping[str, Any], steps: int
) -> Summary:
    """From vectors of one length, and the optimizer's settings `group` after `steps` updates."""
    precision = hess + group["weight_decay"]
    spread = summarise(mean, (group["ess"] * precision).rsqrt())
    clipped = None
    if momentum is not None and steps:
        direction = momentum / (1 - group["beta1"] ** steps) + group["weight_decay"] * mean
        clipped = float((direction.abs() > group["clip_radius"] * precision).float().mean())
    return Summary(spread.sigma, spread.noise, _quantiles(hess), clipped)


def _quantiles(values: Tensor) -> tuple[float, ...]:
    return tuple(values.quantile(torch.tensor(QUANTILES)).tolist())


def doubt_about(posterior: Posterior) -> str | None:
    """Why the spread of its draws was not learned from the data, if it was not."""
    if posterior.edited:
        return (
            "the weights were changed after training, as by averaging checkpoints, but the Hessian"
            " was not"
        )
    return _unlearned(posterior.initial_share)


def warn_of_doubts(posterior: Posterior, where: object) -> None:
    """For a user who asks for draws from `posterior`, or about it."""
    if doubt := doubt_about(posterior):
        logger.warning("%s: %s, so its draws may translate worse than its mean", where, doubt)


def warn_if_unlearned(initial_share: float | None, where: object) -> None:
    """For a user who trains."""
    if doubt := _unlearned(initial_share):
        logger.warning(
            "%s: %s, so decoding takes the mean unless it is asked for draws; for a posterior,"
            " train for longer, or with a lower --beta2",
            where,
            doubt,
        )


def _unlearned(initial_share: float | None) -> str | None:
    if initial_share is None or initial_share <= UNLEARNED_SHARE:
        return None
    return f"the Hessian is still {initial_share:.0%} its initial value"
