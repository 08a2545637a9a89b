"""Chunks and members on a simulated GPU with little memory."""

import logging
from collections import Counter
from dataclasses import replace

import pytest
import torch
from decoding_rig import copier, decode, engine_of, make_ops, search_of, sentences, token_lists
from simulated_gpu import SimulatedGpu

from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Truncation

CPU = torch.device("cpu")


def watched(engine, before_search=lambda sentences: None):
    """The stacks that `engine` loads, and the sizes of the chunks that it is asked to search."""
    stacks, chunks, load = [], [], engine.load

    def watched_load(groups):
        stacks.append(list(groups))
        loaded = load(groups)

        def search(batch, search):
            chunks.append(len(batch.ids))
            before_search(len(batch.ids))
            return loaded.search(batch, search)

        return replace(loaded, search=search)

    engine.load = watched_load
    return stacks, chunks


def hypotheses(found):
    return [[token_lists(one) for one in each] for each in found]


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (6000, {}),
        (6000, {"sampling": True}),
        (2000, {"sampling": True, "truncation": Truncation(top_p=0.9)}),
        (70, {"size": 40, "max_length": 14}),
    ],
    ids=["beam", "sampling", "top-p", "small vocabulary"],
)
def test_chunks_fill_the_free_memory_without_running_out(words, options, caplog):
    caplog.set_level(logging.INFO)
    model, symbols = copier(words, updates=0)
    search = search_of(symbols, **{"size": 8, "max_length": 3, **options})
    search, source = replace(search, min_length=search.max_length), sentences(symbols, 18)
    with SimulatedGpu() as gpu:
        engine = engine_of([[model], [model]], make_ops("cuda"))
        _, chunks = watched(engine)
        scheduler = Scheduler(engine, torch.device("cuda"), max_tokens=12000)
        weights, free = gpu.allocated, 14e6
        gpu.capacity, gpu.peak = weights + free, 0
        scheduler.run(Batch(torch.arange(18).cuda(), source.cuda()), [search])
    assert len(chunks) > 1 and sum(chunks) == 18 and "out of memory" not in caplog.text
    assert gpu.peak - weights > 0.4 * free


def run_with_room(rooms):
    """The chunks tried for each batch of 16, if at most that batch's entry of `rooms` fit."""
    model, symbols = copier()
    engine, tried = engine_of([[model]], make_ops(-1)), []

    def check(count):
        if count > rooms[len(tried)]:
            raise torch.OutOfMemoryError

    _, chunks = watched(engine, check)
    scheduler = Scheduler(engine, CPU, max_tokens=12000)
    batch = Batch(torch.arange(16), sentences(symbols, 1).repeat(16, 1))
    for _ in rooms:
        scheduler.run(batch, [search_of(symbols, 1, max_length=1)])
        tried.append(chunks[:])
        chunks.clear()
    return tried


def test_whole_batches_are_searched_again_once_memory_is_back():
    first, *_, last = run_with_room([2] + [16] * 7)
    assert sum(size for size in first if size <= 2) == 16
    assert last == [16]


def test_little_work_is_lost_while_memory_stays_short():
    sizes = [size for batch in run_with_room([4] * 32) for size in batch]
    assert sum(size > 4 for size in sizes) < len(sizes) / 10
    assert len(sizes) < 1.2 * 32 * 16 / 4  # so the chunks are about as large as will fit


def test_the_members_that_fit_stay_on_the_device():
    symbols = copier()[1]
    groups = [[copier(seed=member % 3)[0]] for member in range(5)]
    source, search = sentences(symbols, 2), search_of(symbols, 2, sampling=True, max_length=4)
    with SimulatedGpu() as gpu:
        engine = engine_of(groups, make_ops("cuda"))
        stacks, _ = watched(engine)
        gpu.capacity = gpu.allocated + 2 * 4.5 * engine.group_bytes  # half is for weights
        scheduler = Scheduler(engine, torch.device("cuda"), max_tokens=12000)
        for _ in range(2):
            (found,) = scheduler.run(Batch(torch.arange(2).cuda(), source.cuda()), [search])
    loads = Counter(group for stack in stacks for group in stack)
    assert sorted(loads.values()) == [1, 1, 1, 2, 2]  # the fourth place serves two members in turn
    assert hypotheses(found) == hypotheses(decode(groups, source, search))
