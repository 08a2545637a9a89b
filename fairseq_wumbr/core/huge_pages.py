"""Large tensors on the CPU, in memory that is quick both to fill and to read.

Linux hands out memory in pages of 4 KB, with a fault for each, unless it is asked for huge ones.
"""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21


def empty_on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`. Touching any part of a huge page takes all of that page."""
    size = math.prod(shape)
    nbytes = size * dtype.itemsize
    if sys.platform != "linux" or nbytes < HUGE_PAGE_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    try:
        # What lies before the first huge page, or after the tensor, is never touched.
        memory = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot get {nbytes:,} bytes") from error
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE_BYTES
    with suppress(OSError):  # a kernel without huge pages gives ordinary ones
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return torch.frombuffer(memory, dtype=dtype, count=size, offset=start).view(tuple(shape))
