"""How many sentences to search at once."""

import math

import torch

from fairseq_wumbr.decoding.engine import Engine
from fairseq_wumbr.decoding.search import Search

# Of a GPU's free memory. The rest is for the allocator's gaps, and for a neural utility.
FREE_SHARE = 0.8
# This keeps a chunk's tensors under 2³¹ entries, past which not all of torch's kernels are safe.
MOST_CHUNK_BYTES = 12e9
# The chunks that must fit before their size is doubled.
PATIENCE = 2


def free_bytes(device: torch.device) -> float:
    """With what torch has cached. A job's share of a CPU's memory is unknown, so it is infinite."""
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class ChunkSizes:
    """Halves chunks when memory runs out, and doubles them again after some that fitted.

    Each doubling that fails doubles the wait for the next. `limit` is the most bytes for a search.
    """

    def __init__(self, engine: Engine, device: torch.device, max_tokens: int, limit: float) -> None:
        self._engine, self._device, self._limit = engine, device, limit
        self._tokens = engine.chunk_tokens(max_tokens)
        self._planned = 1.0  # the latest chunk's sentences, before any halving
        self._share, self._grown = 1.0, False
        self._fitted, self._patience = 0, PATIENCE

    def next(self, groups: int, length: int, search: Search) -> int:
        """The number of sentences, of which the longest has `length` tokens."""
        self._planned = self._tokens / (search.size * groups * self._engine.group_size * length)
        if self._device.type == "cuda":
            self._engine.reset(self._limit)  # or the last chunk's buffers would not count as free
            room = min(FREE_SHARE * free_bytes(self._device), MOST_CHUNK_BYTES, self._limit)
            fitting = room / (groups * self._engine.sentence_bytes(length, search))
            self._planned = min(self._planned, fitting)
        self._planned = max(self._planned, 1)
        return max(1, int(self._share * self._planned))

    def fitted(self) -> None:
        self._fitted += 1
        if self._fitted >= self._patience and self._share < 1:
            if self._grown:  # the last doubling has held, so memory is back
                self._patience = PATIENCE
            self._share, self._grown, self._fitted = min(1, 2 * self._share), True, 0

    def failed(self, sentences: int) -> None:
        if self._grown:
            self._patience *= 2
        self._share, self._grown, self._fitted = sentences / self._planned / 2, False, 0
