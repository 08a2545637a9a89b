"""IVON's fused passes. The arrays of a call are contiguous, of one size and do not overlap."""

import numpy as np
from numpy.typing import NDArray

_Array = NDArray[np.float32]

def normal(out: _Array, key: int, threads: int, /) -> None:
    """out = ε, the start of the standard normal stream that the 64-bit `key` names."""

def perturb(
    weight: _Array,
    stash: _Array,
    hess: _Array,
    ess: float,
    decay: float,
    sign: float,
    key: int,
    threads: int,
    /,
) -> None:
    """stash = weight, then weight += sign ε / √(ess (hess + decay))."""

def correlate(
    total: _Array, grad: _Array, first: bool, sign: float, key: int, threads: int, /
) -> None:
    """total += sign grad ε, or total = sign grad ε if `first`."""

def update(
    mean: _Array,
    momentum: _Array,
    hess: _Array,
    grad: _Array,
    correlation: _Array,
    lr: float,
    ess: float,
    decay: float,
    radius: float,
    momentum_rate: float,
    hess_rate: float,
    debias: float,
    correlation_scale: float,
    threads: int,
    /,
) -> None:
    """One IVON update of the first three arrays; see `posterior.arithmetic.UpdateTerms`."""

def log_sigma(out: _Array, hess: _Array, ess: float, decay: float, threads: int, /) -> None:
    """out = −½ log(ess (hess + decay)), whose argument must be positive."""

def draw(
    out: _Array, mean: _Array, log_sigma: _Array, scale: float, key: int, threads: int, /
) -> None:
    """out = mean + scale exp(log_sigma) ε."""
