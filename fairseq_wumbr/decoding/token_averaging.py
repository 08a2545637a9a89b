"""Token-level ensembling: the paper's Eq. 8 and 9.

At each step of a search, the next token's distribution is the mean of those that the members of a
group give. It is a mean of probabilities, not of log-probabilities:

    p(y_t | y_<t, x) = Σ_m  w_m · p(y_t | y_<t, x, θ_m)

Each of the M members has the share w_m = 1 / M, unless `--mbr-member-weights` says otherwise.

`average_probabilities` is that formula. The searches compute it at every step, and so use faster
forms of it: `average_in_place` with PyTorch, and with float32 on a CPU the function `mixed` in
`support/fairseq_wumbr_native/decoder_distribution.h`.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def log_shares(members: int, weights: Sequence[float] | None) -> list[float]:
    """log w_m for each member. `weights` need not sum to 1, and None weighs all alike."""
    weights = weights or (1.0,) * members
    return [math.log(weight / sum(weights)) if weight else -math.inf for weight in weights]


def average_probabilities(logprobs: Tensor, weights: Sequence[float] | None = None) -> Tensor:
    """The log of the mean probability [...], from the members' log-probabilities [M, ...]."""
    shares = logprobs.new_tensor(log_shares(len(logprobs), weights))
    return (logprobs + _along_first_axis(shares, logprobs)).logsumexp(0)


def average_in_place(
    logprobs: Tensor, weights: Sequence[float] | None, to_device: Callable[[Tensor], Tensor]
) -> Tensor:
    """As `average_probabilities`, for two members or more. It overwrites `logprobs`.

    On a GPU `logsumexp` launches nine kernels and copies its input. Adding the members up in pairs
    takes log2(M) kernels and no copy.
    """
    shares = log_shares(len(logprobs), weights)
    if weights is not None:
        logprobs.add_(_along_first_axis(to_device(torch.tensor(shares)), logprobs))
    while len(logprobs) > 2:
        half = len(logprobs) // 2
        torch.logaddexp(logprobs[:half], logprobs[-half:], out=logprobs[:half])
        logprobs = logprobs[:-half]
    total = torch.logaddexp(logprobs[0], logprobs[1])
    # Equal shares can be applied once, to the sum.
    return total.add_(shares[0]) if weights is None else total


def _along_first_axis(shares: Tensor, logprobs: Tensor) -> Tensor:
    return shares.view(-1, *[1] * (logprobs.ndim - 1))
