"""Puts the posterior's diagnostics in fairseq's training log, and so in TensorBoard and W&B."""

from collections.abc import Callable
from typing import Any

from fairseq.logging import metrics

from fairseq_wumbr.posterior.diagnostics import summarise_training, thin
from fairseq_wumbr.posterior.ivon import IVON

# Looking at so few weights, so seldom, costs nothing that can be measured.
SAMPLE_SIZE = 16384
INTERVAL = 50


class Monitor:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}

    def optimizer_step(
        self, trainer: Any, step: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        step(*args, **kwargs)
        ivon = trainer.optimizer.optimizer
        due = ivon.steps % trainer.cfg.common.log_interval == 0 or ivon.steps % INTERVAL == 0
        if ivon.steps and (due or not self.latest):
            self.latest = _measure(ivon)
        for place, (name, value) in enumerate(self.latest.items()):
            # Weight 0 shows the last value rather than an average. They follow `gnorm` and `clip`.
            metrics.log_scalar(name, value, weight=0, priority=510 + place)


def _measure(ivon: IVON) -> dict[str, float]:
    mean, hess, momentum = (
        thin([getattr(slot, part) for slot in ivon.slots], SAMPLE_SIZE)
        for part in ("mean", "hess", "momentum")
    )
    summary = summarise_training(mean, hess, momentum, ivon.param_groups[0], ivon.steps)
    values = {
        **dict(zip(("hess_p01", "hess_p50", "hess_p99"), summary.hess or (), strict=True)),
        "sigma_p50": summary.sigma[1],
        "noise_ratio": summary.noise,
        "clipped_pct": 100 * (summary.clipped or 0),
    }
    # fairseq rounds to decimal places, which suits no Hessian.
    return {name: float(f"{value:.3g}") for name, value in values.items()}
