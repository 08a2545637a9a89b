"""Random numbers that are a function of what they are for, not of the order they are asked in.

A sample's numbers depend on the seed, the search, the sentence's id and the sample's index alone,
so they survive rebatching, sharding and a change of device. The hash is SplitMix64.
"""

import torch
from torch import Tensor


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical shift to the right; torch has only the arithmetic one."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _child(key: Tensor, index: Tensor | int) -> Tensor:
    """Output number `index` of the generator whose state is `key`."""
    offset = (index + 1) * _GOLDEN
    x = key + (_signed(offset) if isinstance(offset, int) else offset)
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def sample_keys(seed: int, stream: int, groups: Tensor, ids: Tensor, samples: int) -> Tensor:
    """One key [G, B, N] for each sample of the groups [G] and the sentences with `ids` [B]."""
    key = _child(_child(torch.full_like(groups, _signed(seed)), 0), stream)
    key = _child(_child(key, groups)[:, None], ids)
    return _child(key[:, :, None], torch.arange(samples, device=ids.device))


def uniform(keys: Tensor, step: int) -> Tensor:
    """A float32 in [0, 1) for each key."""
    return _shifted(_child(keys, step), 40) * 2.0**-24
