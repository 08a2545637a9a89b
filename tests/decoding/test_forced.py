"""Forced scoring against stock fairseq's scorer, which `--score-reference` runs."""

import numpy as np
import pytest
import torch
from decoding_rig import INSTRUCTION_SETS, copier, engine_of, make_ops, search_of, sentences
from fairseq.sequence_scorer import SequenceScorer

from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler

BACKENDS = [*INSTRUCTION_SETS, "cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def stock_scores(models, symbols, source, target):
    target = target[target != symbols.pad()][None]
    previous = torch.cat([torch.tensor([[symbols.eos()]]), target[:, :-1]], 1)
    inputs = {"src_tokens": source[None], "src_lengths": None, "prev_output_tokens": previous}
    scored = SequenceScorer(symbols).generate(models, {"net_input": inputs, "target": target})
    return scored[0][0]["positional_scores"]


@pytest.mark.parametrize("kind", BACKENDS)
def test_each_group_scores_targets_as_stock_fairseq_does(kind):
    (first, symbols), (second, _) = copier(), copier(seed=1)
    groups = [[first, second], [second, second]]
    source = sentences(symbols, 3)
    targets = sentences(symbols, 12, seed=5, left_pad=False).unflatten(0, (3, 4))
    targets[0, 1] = targets[0, 0]  # a duplicate
    targets[1, 1, 0] = targets[1, 0, 0]  # a shared prefix
    targets[2, 3] = symbols.pad()  # a shorter list
    ops = make_ops(kind)
    batch = Batch(*(each.to(ops.work.device) for each in (torch.arange(3), source)))
    batch = Batch(batch.ids, batch.source, targets=targets.to(ops.work.device))
    scheduler = Scheduler(engine_of(groups, ops), ops.work.device, max_tokens=10)

    for i, by_group in enumerate(scheduler.score(batch, search_of(symbols, 4))):
        for models, scores in zip(groups, by_group, strict=True):
            for target, ours in zip(targets[i], scores, strict=True):
                length = int((target != symbols.pad()).sum())
                assert not ours[length:].any()
                if length:
                    stock = stock_scores(models, symbols, source[i], target)
                    np.testing.assert_allclose(ours[:length], stock, atol=1e-4)
