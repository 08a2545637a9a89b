"""Copies tensors out of a mapped checkpoint, without holding the file in memory as well.

Decoding does not run on the mapped tensors themselves, since they would change with the file, and
training overwrites its checkpoints.
"""

import ctypes
import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath

# The file's pages are let go after each piece of this many bytes.
PIECE_BYTES = 2**25
# A copy of this size asks for huge pages, which are quicker both to fill and to read.
HUGE_PAGE_BYTES = 2**21


def can_be_mapped(path: StrPath) -> bool:
    """Whether the file is a zip archive. torch before 1.6 wrote a format that cannot be mapped."""
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def copy_from_file(mapped: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy of `mapped`, which must be as `torch.load` mapped it from a file."""
    if sys.platform != "linux" or mapped.nbytes < HUGE_PAGE_BYTES or not mapped.is_contiguous():
        return torch.empty(mapped.shape, dtype=dtype).copy_(mapped)
    copy = _on_huge_pages(mapped.numel(), dtype)
    piece = PIECE_BYTES // mapped.itemsize
    for source, target in zip(mapped.view(-1).split(piece), copy.split(piece), strict=True):
        target.copy_(source)
        _release(source)
    return copy.view(mapped.shape)


def _on_huge_pages(size: int, dtype: torch.dtype) -> Tensor:
    """The pages that lie before the first boundary, or after the tensor, are never touched."""
    nbytes = size * dtype.itemsize
    memory = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE_BYTES
    with suppress(OSError):  # a kernel without huge pages gives ordinary ones
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return torch.frombuffer(memory, dtype=dtype, count=size, offset=start)


def _release(mapped: Tensor) -> None:
    """Give back the pages that lie within `mapped`. Reading it again would fetch them again."""
    skipped = -mapped.data_ptr() % mmap.PAGESIZE
    size = (mapped.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        start = ctypes.c_void_p(mapped.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)
