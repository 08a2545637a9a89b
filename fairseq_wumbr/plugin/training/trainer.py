"""Where IVON attaches to fairseq's training. Nothing here changes how other optimizers train.

No registered extension point can do this job: an optimizer sees neither the model nor the forward
pass, and a task of our own would rule out every other task.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.models import distributed_fairseq_model
from fairseq.trainer import Trainer
from torch.nn.parallel import DistributedDataParallel

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.plugin.training import (
    auto_ess,
    draws,
    failures,
    mistakes,
    relaunch,
    resuming,
    saving,
    shadow_patches,
    writing,
)
from fairseq_wumbr.plugin.training.modes import check_modes, uses_ivon
from fairseq_wumbr.plugin.training.monitor import Monitor


def patch_trainer() -> None:
    stock_call_main, stock_init = distributed_utils.call_main, Trainer.__init__

    # Some modes fail on a missing library before the Trainer is built, and here a refusal is
    # printed once, before workers are spawned. hydra loads --user-dir too late to pass this way.
    @wraps(stock_call_main)
    def call_main(cfg: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_unsupported(cfg)
        mistakes.check_ranks(cfg)
        with failures.explaining_memory() if uses_ivon(cfg) else nullcontext():
            stock_call_main(cfg, *args, **kwargs)

    @wraps(stock_init)
    def init(trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        _refuse_unsupported(cfg)
        stock_init(trainer, cfg, *args, **kwargs)
        if uses_ivon(trainer.cfg):
            _attach(trainer)

    distributed_utils.call_main, Trainer.__init__ = call_main, init
    checkpoint_utils.load_checkpoint = mistakes.explaining(checkpoint_utils.load_checkpoint)
    checkpoint_utils.verify_checkpoint_directory = writing.explaining_save_dir(
        checkpoint_utils.verify_checkpoint_directory
    )


@exit_on_error()
def _refuse_unsupported(cfg: Any) -> None:
    if uses_ivon(cfg):
        check_modes(cfg)


def _attach(trainer: Any) -> None:
    def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
        """On this instance alone, make `method` call `wrapper(trainer, stock method, ...)`."""
        stock = getattr(type(owner), method).__get__(owner)
        setattr(owner, method, partial(wrapper, trainer, stock))

    trainer.wumbr_launch = relaunch.describe(trainer.cfg)  # before the run changes its settings
    shadow_patches.freeze_shadows(trainer.get_model())
    auto_ess.store_as_number(trainer.cfg.optimizer)
    wrap(trainer, "get_train_iterator", auto_ess.derive)
    wrap(trainer, "_build_optimizer", _build_optimizer)
    wrap(trainer, "train_step", _train_step)
    wrap(trainer, "valid_step", failures.explained_step)
    wrap(trainer, "zero_grad", draws.discard_draws)
    wrap(trainer.task, "train_step", draws.sampled_train_step)
    wrap(trainer.task, "optimizer_step", Monitor().optimizer_step)
    wrap(trainer, "state_dict", saving.state_with_posterior)
    wrap(trainer, "save_checkpoint", saving.save_and_warn)
    wrap(trainer, "load_checkpoint", exit_on_error()(resuming.load_checkpoint))
    checkpoint_utils.PathManager = writing.AtomicPathManager
    checkpoint_utils.torch_persistent_save = writing.save_whole
    distributed_fairseq_model.DistributedDataParallel = _data_parallel


def _data_parallel(module: Any, **options: Any) -> DistributedDataParallel:
    """fairseq's default --ddp-backend always names a GPU, which torch refuses for a CPU model."""
    if next(module.parameters()).is_cpu:
        options |= {"device_ids": None, "output_device": None}
    return DistributedDataParallel(module, **options)


def _train_step(trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    auto_ess.require_derived(trainer.cfg.optimizer)
    return failures.explained_step(trainer, step, *args, **kwargs)


def _build_optimizer(trainer: Any, build: Callable[[], None]) -> None:
    build()
    draws.bind_optimizer(trainer)
    resuming.allow_change_of_precision(trainer)
