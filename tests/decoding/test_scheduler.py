"""Chunks, the memory budget and the retry after running out of memory."""

import logging
import warnings

import pytest
import torch
from decoding_rig import copier, engine_of, make_ops, search_of, sentences, token_lists

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler


def run(groups=3, size=8, count=40, max_tokens=12000, budget=None, kind=-1, sampling=True):
    """The hypotheses, the most bytes in buffers, and the bytes of the weights that were kept."""
    symbols, ops = copier()[1], make_ops(kind)
    engine = engine_of([[copier(seed=group % 3)[0]] for group in range(groups)], ops)
    scheduler = Scheduler(engine, ops.work.device, max_tokens, budget)
    batch = Batch(torch.arange(count), sentences(symbols, count))
    held, fresh = [], ops.work.fresh

    def watched(*args):
        buffer = fresh(*args)
        held.append(sum(each.nbytes for each in ops.work._buffers.values()))
        return buffer

    ops.work.fresh = watched
    (found,) = scheduler.run(batch, [search_of(symbols, size, sampling=sampling)])
    kept = sum(map(len, scheduler._resident)) * engine.group_bytes
    return [[token_lists(one) for one in each] for each in found], max(held), kept


@pytest.mark.parametrize("kind", [-1, "cpu"])
def test_memory_follows_max_tokens_and_not_members_times_hypotheses(kind):
    _, few, _ = run(groups=1, size=4, count=64, max_tokens=64, kind=kind)
    _, many, _ = run(groups=4, size=16, count=64, max_tokens=64, kind=kind)
    _, unchunked, _ = run(groups=4, size=16, count=64, kind=kind)
    assert many < 3 * few and unchunked > 2 * many


@pytest.mark.parametrize("sampling", [True, False])
def test_a_budget_is_kept_and_changes_no_result(sampling, caplog):
    caplog.set_level(logging.INFO)
    expected, buffers, kept = run(groups=9, sampling=sampling)
    budget = 8e5
    assert buffers > budget and kept > budget
    found, buffers, kept = run(groups=9, budget=budget, sampling=sampling)
    assert found == expected
    assert buffers + kept <= budget
    assert "splitting" in caplog.text and "computed again" in caplog.text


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
