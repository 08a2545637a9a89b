"""Chunks and members on a simulated GPU with little memory."""

import logging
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


def test_chunks_grow_again_after_running_out_of_memory():
    first, *_, last = run_with_room([2] + [16] * 7)
    assert first[:4] == [16, 8, 4, 2]
    assert last == [16]


def test_growing_is_tried_ever_more_rarely_while_memory_stays_short():
    sizes = [size for batch in run_with_room([4] * 32) for size in batch]
    assert sizes.count(4) > 100
    assert 3 < sum(size > 4 for size in sizes) < 10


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
    assert stacks == [[0, 1, 2], [3], [4], [3], [4]]
    assert hypotheses(found) == hypotheses(decode(groups, source, search))
