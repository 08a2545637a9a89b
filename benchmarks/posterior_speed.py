"""Stand-ins that speed up the runs of benchmarks/posterior.py on a CPU, Adam's and IVON's alike.

Each computes what torch or fairseq does, in fewer passes over memory.
"""

import gc
import math

import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion


def speed_up_training() -> None:
    torch.nn.functional.dropout = dropout
    LabelSmoothedCrossEntropyCriterion.compute_loss = _compute_loss
    gc.freeze()  # so that collections skip all that the imports made


def dropout(
    x: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """torch's dropout, with four decisions from each random number instead of one."""
    if not training or p == 0:
        return x
    words = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    kept = words.view(torch.int16)[: x.numel()].view(x.shape) >= round(p * 2**16) - 2**15
    return x * kept.to(x.dtype).div_(1 - p)


class SmoothedLoss(torch.autograd.Function):
    """fairseq's label-smoothed loss and its plain loss, from logits of shape [tokens, symbols]."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx,
        logits: torch.Tensor,
        targets: torch.Tensor,
        smoothing: float,
        pad: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        each = smoothing / (logits.size(1) - 1)
        extra = 1 - smoothing - each  # the target has this weight on top of `each`
        rows, counted = torch.arange(len(targets)), (targets != pad).float()
        logprobs = logits.log_softmax(1)
        plain = -logprobs[rows, targets] @ counted
        smoothed = extra * plain - each * logprobs.sum(1) @ counted
        gradient = logprobs.exp_().sub_(each)
        gradient[rows, targets] -= extra
        ctx.save_for_backward(gradient, counted)
        ctx.mark_non_differentiable(plain)
        return smoothed, plain

    @staticmethod
    def backward(
        ctx: torch.autograd.function.FunctionCtx, scale: torch.Tensor, _: torch.Tensor
    ) -> tuple[torch.Tensor, None, None, None]:
        gradient, counted = ctx.saved_tensors
        return gradient.mul_((scale * counted)[:, None]), None, None, None


def _compute_loss(
    self: LabelSmoothedCrossEntropyCriterion,
    model: torch.nn.Module,
    net_output: tuple[torch.Tensor, ...],
    sample: dict[str, torch.Tensor],
    reduce: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    logits, targets = net_output[0].flatten(0, 1), sample["target"].flatten()
    return SmoothedLoss.apply(logits, targets, self.eps, self.padding_idx)
