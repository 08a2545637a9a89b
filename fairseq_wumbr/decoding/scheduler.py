"""Runs every group's searches over a batch, in chunks of sentences that fit in memory."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.decoding.engine import Batch, Engine, LoadedGroups
from fairseq_wumbr.decoding.search import Search, SearchResult

logger = logging.getLogger(__name__)

# Without a budget, members' weights stay in memory up to this size on a CPU, where a job's share
# of the machine is unknown, and up to half of the free memory on a GPU.
DEFAULT_WEIGHT_BYTES = 4e9
# A chunk may take this share of a GPU's free memory. The rest is for the allocator's gaps, and for
# a neural utility.
FREE_SHARE = 0.8
# On a CPU, a chunk is planned to take this share of a budget, since buffers have room to grow.
BUDGET_SHARE = 0.5
# This keeps a chunk's tensors under 2³¹ entries, past which not all of torch's kernels are safe.
MOST_CHUNK_BYTES = 12e9
# After running out of memory, this many chunks must fit before their size is doubled again.
PATIENCE = 2
# Sources whose lengths differ by less than this factor may count as alike.
LIKE_LENGTHS = 1.25

T = TypeVar("T")


class Scheduler:
    """`budget` is the most bytes for the members' weights and the search's buffers together.

    Groups whose weights do not fit in half of it are loaded again for each batch.
    """

    def __init__(
        self, engine: Engine, device: torch.device, max_tokens: int, budget: float | None = None
    ) -> None:
        self._engine = engine
        if budget is None and device.type != "cuda":
            allowance = DEFAULT_WEIGHT_BYTES
        else:
            allowance = min(budget or math.inf, free_bytes(device)) / 2
        fitting = engine.groups
        if engine.group_bytes:
            fitting = min(fitting, max(1, int(allowance // engine.group_bytes)))
        self._limit = (budget or math.inf) - fitting * engine.group_bytes
        if self._limit <= 0:
            raise WumbrError(
                f"the weights of one search take {engine.group_bytes / 1e9:.3g} GB; raise"
                " --mbr-memory, or use --mbr-aggregation seq, which needs one member at a time"
            )
        engine.reset(self._limit)
        self._sizes = ChunkSizes(engine, device, max_tokens, self._limit)

        # If not all groups fit, leave room for one, which the remaining groups use in turn. To
        # compute their weights again costs far more than stacking several of them would save.
        kept = fitting if fitting == engine.groups else fitting - 1
        if kept < engine.groups:
            logger.info(
                "the weights of %d of the %d searches stay in memory; the others are computed again"
                " for each batch (see --mbr-memory)",
                kept,
                engine.groups,
            )
        size = engine.stacked_groups
        stacks = [range(kept)[i : i + size] for i in range(0, kept, size)]
        self._resident = {stack: engine.load(stack) for stack in stacks}
        self._stacks = stacks + [range(i, i + 1) for i in range(kept, engine.groups)]

    @torch.no_grad()
    def run(self, batch: Batch, searches: Sequence[Search]) -> list[list[list[SearchResult]]]:
        """The hypotheses, by search, sentence and group."""
        results: list[list[list[SearchResult]]] = [[[] for _ in batch.ids] for _ in searches]
        largest = max(searches, key=lambda search: search.size)
        for chunk, by_search in self._chunks(
            lambda loaded, part: loaded.search(part, searches), batch, largest
        ):
            for result, by_group in zip(results, by_search, strict=True):
                _append(result, chunk, by_group)
        return results

    @torch.no_grad()
    def score(self, batch: Batch, search: Search) -> list[list[Tensor]]:
        """The log-probabilities [N, T] of `batch.targets` on the CPU, by sentence and group."""
        assert batch.targets is not None
        search = replace(search, size=batch.targets.shape[1])
        result: list[list[Tensor]] = [[] for _ in batch.ids]
        for chunk, by_group in self._chunks(
            lambda loaded, part: loaded.score(part, search), batch, search
        ):
            _append(result, chunk, by_group)
        return result

    def _chunks(
        self, work: Callable[[LoadedGroups, Batch], T], batch: Batch, search: Search
    ) -> Iterator[tuple[list[int], T]]:
        """For each stack of groups in turn: the sentences of each chunk, and what `work` gave."""
        for stack in self._stacks:
            loaded = self._resident.get(stack) or self._engine.load(stack)
            yield from self._chunks_of_stack(partial(work, loaded), len(stack), batch, search)
            del loaded  # before the next stack's weights are made

    def _chunks_of_stack(
        self, work: Callable[[Batch], T], groups: int, batch: Batch, search: Search
    ) -> Iterator[tuple[list[int], T]]:
        lengths = batch.lengths(search.vocabulary.pad)
        waiting = sorted(range(len(lengths)), key=lambda sentence: -lengths[sentence])
        rows = search.size * groups * self._engine.group_size
        failed_alone = False
        while waiting:
            chunk = waiting[: self._sizes.next(groups, max(lengths[waiting[0]], 1), search)]
            found = _unless_out_of_memory(work, batch[chunk])
            if found is None:
                # A lone sentence gets a second try, with the buffers of earlier chunks freed.
                if failed_alone:
                    budget = ", or raise --mbr-memory" if self._limit < math.inf else ""
                    raise WumbrError(
                        f"sentence {int(batch.ids[chunk[0]])} alone does not fit in memory with"
                        f" {rows} hypotheses at once; lower --beam, --posterior-samples or"
                        f" --max-len-b{budget}"
                    )
                failed_alone = len(chunk) == 1
                self._sizes.failed(len(chunk))
                self._engine.reset(self._limit)
                logger.info("out of memory with %d sentences at once; splitting", len(chunk))
                continue
            self._sizes.fitted()
            yield chunk, found
            waiting, failed_alone = waiting[len(chunk) :], False


def _append(result: list[list[T]], chunk: list[int], by_group: Sequence[Sequence[T]]) -> None:
    """Add each group's answer to its sentence's list."""
    for by_sentence in by_group:
        for sentence, one in zip(chunk, by_sentence, strict=True):
            result[sentence].append(one)


def _unless_out_of_memory(work: Callable[[Batch], T], batch: Batch) -> T | None:
    """None if memory ran out. Returning frees the traceback, and with it the search's tensors."""
    try:
        return work(batch)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        return None


def free_bytes(device: torch.device) -> float:
    """A GPU's free memory, with torch's cache. On a CPU our share is unknown, so it is infinite."""
    if device.type != "cuda":
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class ChunkSizes:
    """Chooses how many sentences to search at once, within `limit` bytes.

    Chunks are halved when memory runs out, and doubled again after some have fitted. Each doubling
    that fails doubles the wait for the next.
    """

    def __init__(self, engine: Engine, device: torch.device, max_tokens: int, limit: float) -> None:
        self._engine, self._device, self._limit = engine, device, limit
        self._tokens = engine.chunk_tokens(max_tokens)
        self._planned = 1.0  # the latest chunk's sentences, before any halving
        self._shape = 0, 0, 0  # the latest chunk's groups, hypotheses and rough length
        self._share, self._grown = 1.0, False
        self._fitted, self._patience = 0, PATIENCE

    def next(self, groups: int, length: int, search: Search) -> int:
        """The next chunk's number of sentences, of which the longest has `length` tokens."""
        self._planned = self._tokens / (search.size * groups * self._engine.group_size * length)
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            self._engine.reset(self._limit)  # or the last chunk's buffers would not count as free
            room = min(FREE_SHARE * free_bytes(self._device), MOST_CHUNK_BYTES, self._limit)
        elif self._limit < math.inf:
            room = BUDGET_SHARE * self._limit
        else:
            room = self._engine.chunk_bytes
        fitting = room / (groups * self._engine.sentence_bytes(length, search))
        # Each buffer would stay as large as any chunk has needed it, which is more in all. But a
        # chunk like the last needs the same buffers, and fresh memory is slow.
        shape = groups, search.size, round(math.log(length, LIKE_LENGTHS))
        if fitting < self._planned and not on_gpu and shape != self._shape:
            self._engine.reset(self._limit)
        self._shape = shape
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
