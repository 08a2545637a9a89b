"""The Hessian that IVON learns under dropout and label smoothing, against autograd's.

Many copies of one tiny network train side by side, so that their estimates can be averaged. Their
steps are clipped to nothing. The exact answer sums over every dropout mask.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.models import BaseFairseqModel
from fairseq.modules import FairseqDropout
from training_rig import toy_trainer

DROPOUT, SMOOTHING, CLASSES = 0.3, 0.2, 3
INPUTS = torch.tensor([[1.0, 0.5], [-0.8, 1.2], [0.3, -1.5]])
TARGETS = torch.tensor([0, 1, 2])
WEIGHTS = torch.tensor([0.7, -0.4, 0.3, 0.8, 1.5, -1.0, 0.2, 0.3, 1.2, -1.4])


def logits(weights, drop):
    """[..., 10] -> [..., examples, classes], through two hidden units."""
    first, second = weights[..., :4].unflatten(-1, (2, 2)), weights[..., 4:].unflatten(-1, (2, 3))
    return drop(torch.tanh(INPUTS @ first)) @ second


class Copies(BaseFairseqModel):
    def __init__(self, count):
        super().__init__()
        self.weights = torch.nn.Parameter(WEIGHTS.repeat(count, 1))
        self.dropout = FairseqDropout(DROPOUT)

    def forward(self):
        return logits(self.weights, self.dropout)


def exact(dropout=DROPOUT, smoothing=SMOOTHING):
    """The Hessian's diagonal and the squared gradient, each expected over the masks."""
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)))
    chances = torch.where(masks == 1, 1 - dropout, dropout).prod(1)
    # fairseq spreads its share over the other classes, and torch over all.
    smoothing *= CLASSES / (CLASSES - 1)
    weights = WEIGHTS.repeat(len(masks), 1).requires_grad_()
    scores = logits(weights, lambda hidden: hidden * masks.view(-1, 3, 2) / (1 - dropout))
    loss = F.cross_entropy(scores.mT, TARGETS.expand(len(masks), -1), label_smoothing=smoothing)
    (grad,) = torch.autograd.grad(loss * len(masks), weights, create_graph=True)
    diagonal = [
        torch.autograd.grad(grad[:, i].sum(), weights, retain_graph=True)[0][:, i]
        for i in range(10)
    ]
    return chances @ torch.stack(diagonal, 1), chances @ grad.detach().square()


def learned(copies, updates, ess, beta2, draws=1, **options):
    """h, from 1, for one copy's loss. fairseq's mean over all copies is `copies` times flatter."""

    def criterion(task):
        stock = LabelSmoothedCrossEntropyCriterion(task, False, SMOOTHING)
        stock.padding_idx = -1
        return stock

    settings = {"ess": ess * copies, "hess_init": 1 / copies, "weight_decay": 1 / copies}
    settings |= {"beta2": beta2, "mc_samples": draws, "clip_radius": 1e-20, **options}
    trainer = toy_trainer(Copies(copies), criterion, optimizer=settings)
    batch = {"net_input": {}, "target": TARGETS.repeat(copies), "ntokens": 3 * copies}
    for _ in range(updates):
        trainer.train_step([batch])
    (slot,) = trainer.optimizer.optimizer.slots
    assert (slot.mean == WEIGHTS).all()
    return slot.hess.double().mean(0).float() * copies


def test_an_update_estimates_the_hessian_of_the_regularised_loss():
    beta2, tolerance = 0.999, 0.015
    estimate = (learned(20_000, 1, ess=100, beta2=beta2, draws=30) - beta2) / (1 - beta2)
    assert (estimate - exact()[0]).abs().max() < tolerance
    for other, _ in (exact(dropout=0.0), exact(smoothing=0)):
        assert (estimate - other).abs().max() > 3 * tolerance


def test_the_running_value_settles_above_it_by_the_documented_term():
    ess, beta2 = 1000, 0.9
    hessian, squared_gradient = exact()
    expected = hessian + (1 - beta2) * ess * squared_gradient / 2
    # The gradient at the draws is a little larger than that at the mean.
    torch.testing.assert_close(learned(5000, 70, ess, beta2), expected, rtol=0.1, atol=0.005)
    assert (expected / hessian.abs()).max() > 2


@pytest.mark.parametrize("ess", [1e3, 2e4, 2e5])
def test_the_mirrored_estimate_does_not_grow_with_the_ess(ess):
    """By the term above, the plain one would grow in proportion to it."""
    mirrored = {"hessian_estimator": "mirrored", "mirror_interval": 1}
    hessian = exact()[0]
    estimate = learned(500, 70, ess, beta2=0.9, **mirrored)
    assert estimate.mean().item() == pytest.approx(hessian.mean().item(), rel=0.1)
    assert 0.5 < (estimate / hessian.abs()).median() < 2
