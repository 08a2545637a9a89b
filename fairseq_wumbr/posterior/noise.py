"""Named streams of standard normal numbers."""

import hashlib

import torch

from fairseq_wumbr_native import ivon as kernel


def noise_key(*parts: int | str) -> int:
    """The 64-bit key of the stream that `parts` name.

    A hash, not a sum: with `seed + update`, runs with neighbouring seeds would share their noise.
    """
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def fill_normal(out: torch.Tensor, key: int) -> None:
    """Fill a contiguous fp32 tensor. A GPU has its own generator, and so other numbers."""
    if out.is_cpu:
        kernel.normal(out.numpy(), key, torch.get_num_threads())
    else:
        out.normal_(generator=torch.Generator(out.device).manual_seed(key))
