"""One update of an IVON run: the task's own training step, at weights drawn from the posterior."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.logging import metrics
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError, exit_on_error, is_out_of_memory
from fairseq_wumbr.plugin.training import settings
from fairseq_wumbr.posterior.diagnostics import summarise_training, thin
from fairseq_wumbr.posterior.ivon import IVON

# The diagnostics look at so many weights, at least once in so many updates.
DIAGNOSTICS_SAMPLE = 16384
DIAGNOSTICS_INTERVAL = 50


def sampled_train_step(
    trainer: Any,
    train_step: Callable[..., tuple[Tensor, Any, dict[str, Any]]],
    sample: Any,
    model: Any,
    criterion: Any,
    optimizer: Any,
    update_num: int,
    ignore_grad: bool = False,
    **extra: Any,
) -> tuple[Tensor, Any, dict[str, Any]]:
    """Run the task's forward and backward pass for each draw, and for its mirror image if due.

    The sizes are added up, so that fairseq's division averages the passes' gradients. Only the last
    pass is logged, so that the log's token and sentence counts stay those of the data.
    """
    ivon = optimizer.optimizer
    signs = ivon.signs * trainer.cfg.optimizer.mc_samples
    # pytorch_ddp would exchange gradients after every pass; legacy_ddp does so once in any case.
    delay_exchange = trainer.use_distributed_wrapper and not hasattr(model, "all_reduce_grads")
    total_size = 0
    for sign, next_sign in zip(signs, (*signs[1:], None), strict=True):
        exchange = model.no_sync() if delay_exchange and next_sign else nullcontext()
        masks = _rewinding_random_numbers(trainer) if next_sign == -1 else nullcontext()
        with exchange, masks, ivon.sampled_weights(sign):
            loss, size, log = train_step(
                sample, model, criterion, optimizer, update_num, ignore_grad, **extra
            )
        total_size = total_size + size
        if not ignore_grad:
            ivon.count(size * _loss_scale(trainer))
    return loss, total_size, log


@contextmanager
def _rewinding_random_numbers(trainer: Any) -> Iterator[None]:
    """The pass after this block gets the same dropout masks as the one inside it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if trainer.cuda else []):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def _loss_scale(trainer: Any) -> float:
    if trainer.cfg.common.fp16:
        return float(trainer.optimizer.scaler.loss_scale)
    if trainer.cfg.common.amp:
        return trainer.optimizer.scaler.get_scale()
    return 1.0


def discard_draws(trainer: Any, zero_grad: Callable[[], None]) -> None:
    """fairseq drops the gradients before each update, and after an overflow or lack of memory."""
    zero_grad()
    trainer.optimizer.optimizer.discard()
    # legacy_ddp's no_sync() is never undone if a batch runs out of memory inside it, and that rank
    # would stop exchanging gradients for good.
    if hasattr(trainer.model, "all_reduce_grads"):
        for module in trainer.model.modules():
            if isinstance(module, LegacyDistributedDataParallel):
                module.accumulate_grads = False


class DiagnosticsLog:
    """Puts the posterior's diagnostics in fairseq's log, and so in TensorBoard and W&B."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}

    def optimizer_step(
        self, trainer: Any, step: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        step(*args, **kwargs)
        ivon = trainer.optimizer.optimizer
        intervals = trainer.cfg.common.log_interval, DIAGNOSTICS_INTERVAL
        due = any(ivon.steps % interval == 0 for interval in intervals)
        if ivon.steps and (due or not self.latest):
            self.latest = _measure(ivon)
        for place, (name, value) in enumerate(self.latest.items()):
            # Weight 0 shows the last value rather than an average. They follow `gnorm` and `clip`.
            metrics.log_scalar(name, value, weight=0, priority=510 + place)


def _measure(ivon: IVON) -> dict[str, float]:
    mean, hess, momentum = (
        thin([getattr(slot, part) for slot in ivon.slots], DIAGNOSTICS_SAMPLE)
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


def checked_update(trainer: Any, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`Trainer.train_step`, which must not run before the settings are final."""
    settings.require_final(trainer)
    return explained_step(trainer, train_step, *args, **kwargs)


@contextmanager
def explaining_memory() -> Iterator[None]:
    """fairseq skips a batch that is too large for a GPU, and crashes on any other shortage."""
    with exit_on_error():
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise WumbrError(
                "out of memory; lower --max-tokens or --batch-size and raise --update-freq to"
                " match, or train a smaller model"
            ) from None


def explained_step(trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives one line, instead of a traceback, when a run diverges or runs out of memory."""
    with explaining_memory():
        try:
            return step(*args, **kwargs)
        except Exception as error:
            if divergence := _divergence_behind(error):
                raise WumbrError(_diverged(trainer, divergence)) from None
            raise


def _divergence_behind(error: BaseException | None) -> BaseException | None:
    """fairseq repeats the batch to find the layer at fault, with hooks that can fail themselves."""
    while error is not None and not isinstance(error, FloatingPointError):
        error = error.__context__
    return error


def _diverged(trainer: Any, error: BaseException) -> str:
    detail = str(error).partition("\n")[0]
    crash = os.path.join(trainer.cfg.checkpoint.save_dir, "crash.pt")
    return (
        f"training diverged in update {trainer.get_num_updates() + 1} ({detail}); lower --lr or"
        f" --clip-radius, or raise --ess. The state before that update is in {crash}"
    )
