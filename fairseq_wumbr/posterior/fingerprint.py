"""Tells whether a checkpoint's weights are still the ones that its Hessian was learned at."""

import zlib
from collections.abc import Iterable

import torch


def fingerprint(tensors: Iterable[torch.Tensor]) -> int:
    """A checksum of each tensor's first values: enough to notice averaging, and free to compute."""
    heads = torch.cat([tensor.reshape(-1)[:256].float() for tensor in tensors])
    return zlib.crc32(heads.cpu().numpy().astype("<f4").tobytes())
