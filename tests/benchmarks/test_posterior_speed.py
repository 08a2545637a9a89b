"""The posterior experiment's quick stand-ins compute what they stand in for."""

import runpy

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from harness import ROOT

STAND_INS = runpy.run_path(ROOT / "benchmarks" / "posterior_speed.py")
PAD = 1


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 0.3])
def test_the_loss_and_its_gradient_are_fairseqs(smoothing):
    torch.manual_seed(1)
    logits, targets = torch.randn(30, 7, requires_grad=True), torch.arange(30) % 7
    ours = STAND_INS["SmoothedLoss"].apply(logits, targets, smoothing, PAD)
    theirs = label_smoothed_nll_loss(logits.log_softmax(1), targets, smoothing, PAD)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(2 * ours[0], logits), torch.autograd.grad(2 * theirs[0], logits)
    )


def test_dropout_drops_its_share_and_scales_up_the_rest():
    torch.manual_seed(1)
    dropped = STAND_INS["dropout"](torch.ones(333, 301), 0.3)
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
