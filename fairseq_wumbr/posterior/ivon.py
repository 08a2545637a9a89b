"""The IVON optimizer (Shen et al., 2024), which learns a diagonal Gaussian over the weights.

The Gaussian has the mean m and the variance σ² = 1 / (λ (h + δ)). h is a running estimate of the
Hessian's diagonal, λ the effective sample size and δ the weight decay. Update t is, element-wise:

    draw       θ = m + σ ε,  with ε ~ N(0, 1)                          `sampled_weights`
    backward   ĝ = the gradient at θ,  ĥ = ĝ ε / σ                     `_correlate`
    update     g ← β₁ g + (1 − β₁) ĝ                                   `step`
               h ← β₂ h + (1 − β₂) ĥ + ½ (1 − β₂)² (h − ĥ)² / (h + δ)
               m ← m − α clip((g / (1 − β₁ᵗ) + δ m) / (h + δ), ±ξ)

That is Shen et al.'s estimator of h, which we call plain. Its ĥ has a noise of about |ĝ| / σ. The
last term of h's update turns noise into growth, so with a large λ, h ends far above the Hessian.

The mirrored estimator avoids that. On every k-th update it runs each batch twice, at m + σε and at
m − σε, so that the batch's own gradient cancels out of the mean of the two ĥ. Only those updates
change h, in `_learn_from_pair`. They use β₂ᵏ for β₂, so h forgets at the same pace as before.

`arithmetic.py` does the sums, in torch or in a C++ kernel.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.arithmetic import Slot, UpdateTerms, choose_arithmetic
from fairseq_wumbr.posterior.gaussian import noise_key
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters
from fairseq_wumbr.posterior.learned import STATE_VERSION


class IVON(torch.optim.Optimizer):
    """IVON for a training loop that, like fairseq's, normalises the gradients after summing them.

    After one call to `bind`, an update is:

        for batch in batches:
            for sign in optimizer.signs:
                with optimizer.sampled_weights(sign):
                    summed_loss(batch).backward()
                optimizer.count(size(batch))
        divide the gradients by the total size
        optimizer.step()

    Both passes of a mirrored pair must use the same dropout masks.

    The mean follows the finished `.grad`, with whatever averaging and clipping the loop applied.
    The Hessian needs each gradient paired with its own noise, so it takes them from hooks, before
    they are accumulated or averaged over ranks, and normalises them by the counts.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, settings: Hyperparameters) -> None:
        super().__init__(params, {"lr": lr, **asdict(settings)})
        self.slots: list[Slot] = []
        self.steps = 0
        self.initial_share = 1.0  # the weight that hess_init still has in the running Hessian
        self._draws = 0
        self._count: float | Tensor = 0.0
        self._reached: set[Slot] = set()

    @property
    def settings(self) -> Hyperparameters:
        return Hyperparameters.from_mapping(self.param_groups[0])

    @torch.no_grad()
    def bind(
        self, weights: Mapping[str, Tensor], seed: int, group: dist.ProcessGroup | None = None
    ) -> None:
        """Name the tensors that the model computes with, in the order of this optimizer's own.

        They are either the same tensors, or half-precision copies of them; in that case this
        optimizer's may be concatenated into one. `group` holds the data-parallel ranks.
        """
        self._weights = list(weights.values())
        self._group = group
        self._stream = ("train", seed, 0 if group is None else dist.get_rank(group))
        masters = self.param_groups[0]["params"]
        self._has_masters = masters[0] is not self._weights[0]
        sizes = [weight.numel() for weight in self._weights]
        # The ranks add this up in one call: the correlations, then the count, then whether each
        # parameter had a gradient.
        self._shared = torch.zeros(sum(sizes) + 1 + len(sizes), device=masters[0].device)
        *correlations, self._tally = self._shared.split([*sizes, 1 + len(sizes)])
        means = self._by_parameter(masters)
        self.slots = [
            Slot(
                name,
                weight=weight,
                mean=mean,
                stash=mean if self._has_masters else torch.empty_like(mean),
                hess=mean.new_full(mean.shape, self.settings.hess_init),
                momentum=mean.new_zeros(mean.shape),
                correlation=correlation.view(mean.shape),
            )
            for (name, weight), mean, correlation in zip(
                weights.items(), means, correlations, strict=True
            )
        ]
        self.arithmetic = choose_arithmetic(self.slots)

    def _by_parameter(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Undo the concatenation of the master copies, if there was one."""
        if not self._has_masters:
            return tensors
        if len(tensors) == 1:
            tensors = (
                tensors[0].detach().view(-1).split([weight.numel() for weight in self._weights])
            )
        return [
            t.detach().view_as(weight) for t, weight in zip(tensors, self._weights, strict=True)
        ]

    @property
    def signs(self) -> tuple[float, ...]:
        """The signs of ε for each batch of the coming update: one, or a mirrored pair."""
        is_mirrored = self.settings.hessian_estimator == "mirrored"
        return (1.0, -1.0) if is_mirrored and self._updates_learned() else (1.0,)

    def _updates_learned(self) -> int:
        """The exponent of β₂ in the coming update: 1 if plain, k if mirrored, and 0 to skip h."""
        settings = self.settings
        interval = settings.mirror_interval if settings.hessian_estimator == "mirrored" else 1
        return interval if (self.steps + 1) % interval == 0 else 0

    @contextmanager
    def sampled_weights(self, sign: float = 1.0) -> Iterator[None]:
        """Put a draw in the model, and put the exact mean back however the block ends.

        The sign 1 makes a fresh draw, and −1 the mirror image of the last one.
        """
        settings = self.settings
        if sign > 0:
            # A discarded draw counts too, so that noise which overflows is not tried again.
            self._draws += 1
        key = noise_key(*self._stream, self.steps, self._draws - 1)
        with torch.no_grad():
            self.arithmetic.perturb(key, settings.ess, settings.weight_decay, sign)
        learns_hessian = self._updates_learned() > 0
        hooks = [
            slot.weight.register_hook(partial(self._correlate, slot, learns_hessian))
            for slot in self.slots
            if slot.weight.requires_grad
        ]
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._weights, [slot.stash for slot in self.slots])
            for hook in hooks:
                hook.remove()

    def _correlate(self, slot: Slot, learns_hessian: bool, grad: Tensor | None) -> None:
        """Add this pass's gradient × ε to the sum from which `step` takes ĥ."""
        if grad is None:
            return
        if learns_hessian:
            self.arithmetic.correlate(slot, grad.detach(), first=slot not in self._reached)
        self._reached.add(slot)

    def count(self, size: float | Tensor) -> None:
        """Record what the last draw's gradient was summed over, times any loss scale."""
        self._count = self._count + size

    def discard(self) -> None:
        """Forget the draws since the last step. Call it whenever their gradients are dropped."""
        self._count = 0.0
        self._reached.clear()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None or not self._draws:
            raise RuntimeError(
                "IVON.step() needs gradients from inside sampled_weights(), and takes no closure"
            )
        updates_learned = self._updates_learned()
        count, reached = self._add_up_ranks(learns_hessian=updates_learned > 0)
        self.steps += 1
        if count > 0 and any(reached):
            settings = self.settings
            beta2 = settings.beta2**updates_learned
            self.initial_share *= beta2
            grads = self._by_parameter([master.grad for master in self.param_groups[0]["params"]])
            # A parameter that no loss reached stays as it is. Asking `.grad` would not tell:
            # half-precision and data-parallel wrappers fill it with zeros.
            active = [index for index, was_reached in enumerate(reached) if was_reached]
            slots = [self.slots[index] for index in active]
            is_plain = settings.hessian_estimator == "plain"
            if updates_learned and not is_plain:
                for slot in slots:
                    self._learn_from_pair(slot, count, beta2)
            terms = UpdateTerms(
                lr=self.param_groups[0]["lr"],
                ess=settings.ess,
                decay=settings.weight_decay,
                radius=settings.clip_radius,
                momentum_rate=1 - settings.beta1,
                hess_rate=1 - beta2 if is_plain else 0.0,
                debias=1 / (1 - settings.beta1**self.steps),
                correlation_scale=1 / count,
            )
            self.arithmetic.update(slots, [grads[index] for index in active], terms)
        self._draws = 0
        self.discard()

    def _learn_from_pair(self, slot: Slot, count: float, beta2: float) -> None:
        """Update one tensor's h from a mirrored pair. Here u = ĥ / (h + δ).

        One weight's u is still mostly noise, but the sum of u over a tensor is reliable. That
        noise is the other weights' draws, passed on through this weight's row of the Hessian. So
        its square grows with this weight's curvature, and we split the sum in proportion to u²:

            h ← β₂ h + (1 − β₂) (h + δ) u² Σu / Σu²

        This estimate is never negative, so it needs no term that would inflate h.
        """
        precision = slot.hess + self.settings.weight_decay
        u = slot.correlation.mul_((self.settings.ess / precision).sqrt_()).div_(count)
        total = u.sum(dtype=torch.float64).clamp(min=0)
        squares = u.square_()
        total_of_squares = squares.sum(dtype=torch.float64).clamp(min=1e-30)
        estimate = squares.mul_((total / total_of_squares).float()).mul_(precision)
        slot.hess.lerp_(estimate, 1 - beta2)

    def _add_up_ranks(self, learns_hessian: bool) -> tuple[float, list[bool]]:
        """The count of all ranks, and for each parameter whether any of them had a gradient."""
        reached = [slot in self._reached for slot in self.slots]
        if self._group is None:
            return float(self._count), reached
        for slot in self.slots:
            if learns_hessian and slot not in self._reached:
                slot.correlation.zero_()
        self._tally.copy_(torch.tensor([float(self._count), *reached]))
        dist.all_reduce(self._shared if learns_hessian else self._tally, group=self._group)
        count, *ranks = self._tally.tolist()
        return count, [number > 0 for number in ranks]

    def state_dict(self) -> dict[str, Any]:
        """Tensors by parameter name, and built-in types only, so that stock fairseq can read it."""
        state = {
            "ivon_version": STATE_VERSION,
            "settings": asdict(self.settings),
            "lr": float(self.param_groups[0]["lr"]),
            "steps": self.steps,
            "initial_share": self.initial_share,
            "hess": {slot.name: slot.hess for slot in self.slots},
            "momentum": {slot.name: slot.momentum for slot in self.slots},
        }
        if self._has_masters:
            state["mean"] = {slot.name: slot.mean.cpu() for slot in self.slots}
        return state

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over what was learned. Of the settings, only `hess_init` is the saved one."""
        saved = {name: hess.shape for name, hess in state_dict["hess"].items()}
        trained = {slot.name: slot.hess.shape for slot in self.slots}
        if saved != trained:
            name = min(name for name, _ in saved.items() ^ trained.items())
            raise WumbrError(
                f"the saved optimizer trained other parameters than this run does, such as {name};"
                " add --reset-optimizer to keep the weights and learn a new Hessian"
            )
        self.steps = state_dict["steps"]
        self.initial_share = state_dict["initial_share"]
        self.param_groups[0].update(
            lr=state_dict["lr"], hess_init=state_dict["settings"]["hess_init"]
        )
        for slot in self.slots:
            slot.hess.copy_(state_dict["hess"][slot.name])
            slot.momentum.copy_(state_dict["momentum"][slot.name])
            if self._has_masters and "mean" in state_dict:
                # The masters were just rebuilt from rounded weights. Weights that were edited
                # since, say by averaging checkpoints, win over the saved masters.
                mean = state_dict["mean"][slot.name].to(slot.mean.device)
                slot.mean.copy_(mean.where(mean.to(slot.weight.dtype) == slot.weight, slot.mean))
