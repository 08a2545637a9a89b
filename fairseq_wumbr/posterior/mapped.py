"""Copies tensors out of a mapped checkpoint, without holding the file in memory as well.

Decoding does not run on the mapped tensors themselves, since they would change with the file, and
training overwrites its checkpoints.
"""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.huge_pages import empty_on_huge_pages

# The file's pages are let go after each piece of this many bytes.
PIECE_BYTES = 2**25


def can_be_mapped(path: StrPath) -> bool:
    """Whether the file is a zip archive. torch before 1.6 wrote a format that cannot be mapped."""
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def copy_from_file(mapped: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy of `mapped`, which must be as `torch.load` mapped it from a file."""
    copy = empty_on_huge_pages(mapped.shape, dtype)
    if sys.platform != "linux" or not mapped.is_contiguous():
        return copy.copy_(mapped)
    pieces = (each.view(-1).split(PIECE_BYTES // mapped.itemsize) for each in (mapped, copy))
    for source, target in zip(*pieces, strict=True):
        target.copy_(source)
        _release(source)
    return copy


def _release(mapped: Tensor) -> None:
    """Give back the pages that lie within `mapped`. Reading it again would fetch them again."""
    skipped = -mapped.data_ptr() % mmap.PAGESIZE
    size = (mapped.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        start = ctypes.c_void_p(mapped.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)
