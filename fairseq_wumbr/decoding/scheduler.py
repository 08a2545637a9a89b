"""Runs every group's searches over a batch, in pieces that fit in memory."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.decoding.chunks import ChunkSizes, free_bytes
from fairseq_wumbr.decoding.engine import Batch, Engine, LoadedGroups
from fairseq_wumbr.decoding.search import Search, SearchResult

logger = logging.getLogger(__name__)

# Without a budget, members' weights stay in memory up to this size on a CPU, where a job's share
# of the machine is unknown, and up to half of the free memory on a GPU.
DEFAULT_WEIGHT_BYTES = 4e9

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
        fitting = min(engine.groups, max(1, int(allowance // engine.group_bytes)))
        self._limit = (budget or math.inf) - fitting * engine.group_bytes
        if self._limit <= 0:
            raise WumbrError(
                f"the weights of one search take {engine.group_bytes / 1e9:.3g} GB; raise"
                " --mbr-memory, or use --mbr-aggregation seq, which needs one member at a time"
            )
        engine.reset(self._limit)
        self._sizes = ChunkSizes(engine, device, max_tokens, self._limit)

        # Computing weights costs far more than stacking saves, so one place serves all the others.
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
        """What was found, by search, sentence and group."""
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
            chunk = waiting[: self._sizes.next(groups, lengths[waiting[0]], search)]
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
    """Returning drops the traceback, which holds the tensors of the failed search."""
    try:
        return work(batch)
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        return None
