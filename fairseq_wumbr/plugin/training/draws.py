"""Runs a task's own training step at weights drawn from the posterior."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from typing import Any

from fairseq.distributed import LegacyDistributedDataParallel
from torch import Tensor

from fairseq_wumbr.posterior.learned import CRITERION


def bind_optimizer(trainer: Any) -> None:
    """Give a new optimizer what fairseq keeps from it: the model's weights, names and ranks."""
    named = chain(
        trainer.get_model().named_parameters(),
        ((CRITERION + name, p) for name, p in trainer.get_criterion().named_parameters()),
    )
    trainer.optimizer.optimizer.bind(
        {name: parameter for name, parameter in named if parameter.requires_grad},
        trainer.cfg.common.seed,
        trainer.data_parallel_process_group if trainer.data_parallel_world_size > 1 else None,
    )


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
    """Call `train_step` once for each draw.

    The sizes are added up, so that fairseq's division averages the draws' gradients. Only the last
    draw is logged, so that the log's token and sentence counts stay those of the data.
    """
    ivon = optimizer.optimizer
    draws = trainer.cfg.optimizer.mc_samples
    # pytorch_ddp would exchange gradients after every draw; legacy_ddp does so once in any case.
    delay_exchange = trainer.use_distributed_wrapper and not hasattr(model, "all_reduce_grads")
    total_size = 0
    for draw in range(1, draws + 1):
        exchange = model.no_sync() if delay_exchange and draw < draws else nullcontext()
        with exchange, ivon.sampled_weights():
            loss, size, log = train_step(
                sample, model, criterion, optimizer, update_num, ignore_grad, **extra
            )
        total_size = total_size + size
        if not ignore_grad:
            ivon.count(size * _loss_scale(trainer))
    return loss, total_size, log


def _loss_scale(trainer: Any) -> float:
    if trainer.cfg.common.fp16:
        return float(trainer.optimizer.scaler.loss_scale)
    if trainer.cfg.common.amp:
        return trainer.optimizer.scaler.get_scale()
    return 1.0
