"""IVON's arithmetic, once in plain torch for any device and once as calls to the CPU kernel."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fairseq_wumbr.posterior.gaussian import fill_normal, noise_key
from fairseq_wumbr_native import ivon as kernel


@dataclass(frozen=True, eq=False)
class Slot:
    """One parameter's tensors. All have its shape, and all but `weight` are fp32."""

    name: str
    weight: Tensor  # what the model computes with
    mean: Tensor  # `weight` itself, or its master copy if the model is in half precision
    stash: Tensor  # holds the mean while `weight` holds a draw
    hess: Tensor
    momentum: Tensor
    correlation: Tensor  # Σ gradient × ε over this update's draws


@dataclass(frozen=True)
class UpdateTerms:
    """The numbers of one update, in the order that the kernel takes them.

    `ivon.py` has the equations. A `hess_rate` of 0 leaves h alone and reads no correlation.
    """

    lr: float
    ess: float
    decay: float
    radius: float
    momentum_rate: float  # 1 − β₁
    hess_rate: float  # 1 − β₂
    debias: float  # 1 / (1 − β₁ᵗ)
    correlation_scale: float  # turns the sum over this update's tokens into their mean


class Arithmetic(Protocol):
    def perturb(self, key: int, ess: float, decay: float, sign: float) -> None:
        """Put m in every `stash` and m + σε in every `weight`. ε is `sign` × the noise of `key`."""

    def correlate(self, slot: Slot, grad: Tensor, first: bool) -> None:
        """Add gradient × ε to `slot.correlation`, which is overwritten if this is the `first`."""

    def update(self, slots: Sequence[Slot], grads: Sequence[Tensor], terms: UpdateTerms) -> None:
        """Apply `terms`. It may use `correlation` as scratch space."""


class TorchArithmetic:
    """For GPUs and half precision. Each list operation is a few kernel launches in all."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        sizes = [slot.hess.numel() for slot in slots]
        self.flat_noise = slots[0].hess.new_empty(sum(sizes))
        self.noise = {
            slot: part.view_as(slot.hess)
            for slot, part in zip(slots, self.flat_noise.split(sizes), strict=True)
        }

    def perturb(self, key: int, ess: float, decay: float, sign: float) -> None:
        if self.flat_noise.is_cpu:
            for slot, noise in self.noise.items():
                fill_normal(noise, noise_key(key, slot.name))
        else:
            fill_normal(self.flat_noise, key)
        if sign < 0:
            self.flat_noise.neg_()
        means = [slot.mean for slot in self.slots]
        if self.slots[0].stash is not means[0]:
            torch._foreach_copy_([slot.stash for slot in self.slots], means)
        inverse_sigma = self._inverse_sigma([slot.hess for slot in self.slots], ess, decay)
        # Added in fp32 and rounded once, if the weights are half.
        draws = torch._foreach_addcdiv(means, list(self.noise.values()), inverse_sigma)
        torch._foreach_copy_([slot.weight for slot in self.slots], draws)

    def correlate(self, slot: Slot, grad: Tensor, first: bool) -> None:
        if first:
            torch.mul(grad, self.noise[slot], out=slot.correlation)
        else:
            slot.correlation.addcmul_(grad, self.noise[slot])

    def update(self, slots: Sequence[Slot], grads: Sequence[Tensor], terms: UpdateTerms) -> None:
        if terms.hess_rate > 0:
            self._update_hessian(slots, terms)
        self._update_mean(slots, grads, terms)

    def _update_hessian(self, slots: Sequence[Slot], terms: UpdateTerms) -> None:
        hess = [slot.hess for slot in slots]
        # ĥ = ĝ ε / σ
        change = [slot.correlation for slot in slots]
        torch._foreach_mul_(change, terms.correlation_scale)
        torch._foreach_mul_(change, self._inverse_sigma(hess, terms.ess, terms.decay))
        # d = (1 − β₂) (ĥ − h)
        torch._foreach_sub_(change, hess)
        torch._foreach_mul_(change, terms.hess_rate)
        # h ← h + d + ½ d² / (h + δ)
        relative = torch._foreach_div(change, torch._foreach_add(hess, terms.decay))
        torch._foreach_addcmul_(change, change, relative, value=0.5)
        torch._foreach_add_(hess, change)

    def _update_mean(
        self, slots: Sequence[Slot], grads: Sequence[Tensor], terms: UpdateTerms
    ) -> None:
        mean = [slot.mean for slot in slots]
        hess = [slot.hess for slot in slots]
        momentum = [slot.momentum for slot in slots]
        # g ← β₁ g + (1 − β₁) ĝ
        torch._foreach_lerp_(momentum, list(grads), terms.momentum_rate)
        # m ← m − α clip((g / (1 − β₁ᵗ) + δ m) / (h + δ), ±ξ)
        step = torch._foreach_mul(momentum, terms.debias)
        torch._foreach_add_(step, mean, alpha=terms.decay)
        torch._foreach_div_(step, torch._foreach_add(hess, terms.decay))
        torch._foreach_clamp_min_(step, -terms.radius)
        torch._foreach_clamp_max_(step, terms.radius)
        torch._foreach_add_(mean, step, alpha=-terms.lr)

    @staticmethod
    def _inverse_sigma(hess: list[Tensor], ess: float, decay: float) -> tuple[Tensor, ...]:
        result = torch._foreach_add(hess, decay)
        torch._foreach_mul_(result, ess)
        torch._foreach_sqrt_(result)
        return result


class FusedArithmetic:
    """For fp32 on the CPU. The kernel stores no noise: it computes ε again from its key."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.keys: dict[Slot, int] = {}
        self.sign = 1.0

    def perturb(self, key: int, ess: float, decay: float, sign: float) -> None:
        threads = torch.get_num_threads()
        self.sign = sign
        for slot in self.slots:
            self.keys[slot] = noise_key(key, slot.name)
            weight, stash, hess = slot.weight.numpy(), slot.stash.numpy(), slot.hess.numpy()
            kernel.perturb(weight, stash, hess, ess, decay, sign, self.keys[slot], threads)

    def correlate(self, slot: Slot, grad: Tensor, first: bool) -> None:
        total, gradient = slot.correlation.numpy(), grad.contiguous().numpy()
        kernel.correlate(
            total, gradient, first, self.sign, self.keys[slot], torch.get_num_threads()
        )

    def update(self, slots: Sequence[Slot], grads: Sequence[Tensor], terms: UpdateTerms) -> None:
        numbers = (*astuple(terms), torch.get_num_threads())
        for slot, grad in zip(slots, grads, strict=True):
            tensors = (slot.mean, slot.momentum, slot.hess, grad.contiguous(), slot.correlation)
            arrays: list[Any] = [tensor.numpy() for tensor in tensors]
            kernel.update(*arrays, *numbers)


def choose_arithmetic(slots: Sequence[Slot]) -> Arithmetic:
    fusable = all(s.weight is s.mean and s.mean.is_cpu and s.mean.is_contiguous() for s in slots)
    return FusedArithmetic(slots) if fusable else TorchArithmetic(slots)
