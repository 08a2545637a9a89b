"""Chunks, the memory budget and the retry after running out of memory."""

import logging
import warnings
from unittest.mock import patch

import pytest
import torch
from decoding_rig import (
    INSTRUCTION_SETS,
    copier,
    engine_of,
    make_ops,
    search_of,
    sentences,
    token_lists,
)
from torch.multiprocessing.reductions import StorageWeakRef

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding import fast_engine
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler


def run(groups=3, size=8, count=40, max_tokens=12000, budget=None, kind=-1, sampling=True):
    """The hypotheses of each sentence and group."""
    symbols, ops = copier()[1], make_ops(kind)
    device = ops.work.device
    engine = engine_of([[copier(seed=group % 3)[0]] for group in range(groups)], ops)
    batch = Batch(torch.arange(count).to(device), sentences(symbols, count).to(device))
    search = search_of(symbols, size, sampling=sampling)
    (found,) = Scheduler(engine, device, max_tokens, budget).run(batch, [search])
    return [[token_lists(one) for one in each] for each in found]


def run_and_measure(**options):
    """Also the most bytes that were held at once in tensors from `torch.empty`.

    That is how the decoder allocates the members' weights and the search's buffers.
    """
    for seed in range(3):
        copier(seed=seed)  # is trained once, and not while we measure
    empty, alive, held = torch.empty, [], []

    def watched(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        alive[:] = [(storage, size) for storage, size in alive if not storage.expired()]
        alive.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        held.append(sum(size for _, size in alive))
        return tensor

    with patch("torch.empty", watched):
        return run(**options), max(held)


@pytest.mark.parametrize("kind", [-1, "cpu"])
def test_memory_follows_max_tokens_and_not_members_times_hypotheses(kind):
    _, few = run_and_measure(groups=1, size=4, count=64, max_tokens=64, kind=kind)
    _, many = run_and_measure(groups=4, size=16, count=64, max_tokens=64, kind=kind)
    _, unchunked = run_and_measure(groups=4, size=16, count=64, kind=kind)
    few += sum(each.nbytes for each in copier()[0].parameters())  # a lone member is not copied
    assert many < 3 * few and unchunked > 2 * many


@pytest.mark.parametrize("sampling", [True, False])
@pytest.mark.parametrize("planned_badly", [True, False])
@pytest.mark.parametrize("kind", INSTRUCTION_SETS)
def test_a_budget_is_kept_and_changes_no_result(sampling, planned_badly, kind, caplog, monkeypatch):
    if planned_badly:
        monkeypatch.setattr("fairseq_wumbr.decoding.scheduler.BUDGET_SHARE", 100)
    caplog.set_level(logging.INFO)
    budget, job = 8e5, {"groups": 4, "count": 16, "sampling": sampling, "kind": kind}
    expected, unlimited = run_and_measure(**job)
    found, peak = run_and_measure(**job, budget=budget)
    assert found == expected
    assert peak <= budget < unlimited / 2
    assert ("splitting" in caplog.text) == planned_badly and "computed again" in caplog.text


def test_without_a_budget_a_larger_batch_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr(fast_engine, "CHUNK_BYTES", 5e5)
    (_, small), (found, large) = (run_and_measure(groups=1, count=n) for n in (16, 160))
    assert large < 1.2 * small
    monkeypatch.undo()
    expected, unchunked = run_and_measure(groups=1, count=160)
    assert found == expected and unchunked > 5 * large


@pytest.mark.parametrize(
    ("budget", "message"), [(1e5, "weights of one search"), (6e5, r"sentence \d+ alone")]
)
def test_a_budget_that_cannot_be_kept_is_refused(budget, message):
    with pytest.raises(WumbrError, match=f"{message}.*--mbr-memory"):
        run(size=256, budget=budget)


@pytest.mark.parametrize("kind", [-1, "cpu"])
def test_searches_that_share_the_encoder_find_what_each_finds_alone(kind):
    model, symbols = copier()
    ops = make_ops(kind)
    scheduler = Scheduler(engine_of([[model], [copier(seed=1)[0]]], ops), ops.work.device, 40)
    batch = Batch(torch.arange(30), sentences(symbols, 30))
    searches = [search_of(symbols, 3), search_of(symbols, 7, sampling=True)]
    for search, together in zip(searches, scheduler.run(batch, searches), strict=True):
        (alone,) = scheduler.run(batch, [search])
        for ours, expected in zip(together, alone, strict=True):
            assert list(map(token_lists, ours)) == list(map(token_lists, expected))
            assert ours[1].logprobs == pytest.approx(expected[1].logprobs, abs=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("sampling", [True, False])
def test_a_step_waits_for_the_gpu_once(sampling):
    model, symbols = copier()
    loaded = engine_of([[model], [copier(seed=1)[0]]], make_ops("cuda")).load([0, 1])
    batch = Batch(torch.arange(4).cuda(), sentences(symbols, 4).cuda())

    def waits(steps):
        search = search_of(symbols, 4, sampling=sampling, min_length=steps, max_length=steps)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loaded.search(batch, [search])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits(20) - waits(10) == 10
