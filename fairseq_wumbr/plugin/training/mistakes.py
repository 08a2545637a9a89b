"""Plain errors for mistakes in starting an IVON run, which fairseq crashes on or misses."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from fairseq.file_io import PathManager

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.plugin.training import relaunch
from fairseq_wumbr.plugin.training.modes import uses_ivon
from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.learned import is_own_state

_TORCHRUN = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}


@exit_on_error()
def check_ranks(cfg: Any) -> None:
    """fairseq starts ranks itself only on GPUs, and its default backend needs them too."""
    if not uses_ivon(cfg) or (torch.cuda.is_available() and not cfg.common.cpu):
        return
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return  # a script has connected the ranks itself, and fairseq uses its backend
    ranks = cfg.distributed_training
    by_torchrun = os.environ.keys() >= _TORCHRUN
    launched = by_torchrun or ranks.distributed_init_method or ranks.distributed_port > 0
    if not launched and ranks.distributed_world_size == 1:
        return
    can_start = launched or ranks.distributed_world_size <= torch.cuda.device_count()
    if not can_start or ranks.distributed_backend == "nccl":
        raise WumbrError(
            "data-parallel training on CPUs needs torchrun and --distributed-backend gloo;"
            " for one process, run fairseq-train itself with --distributed-world-size 1"
        )


def explaining(load_checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    """fairseq's `load_checkpoint`, which chooses a file by the flags and restores the run."""

    @wraps(load_checkpoint)
    @exit_on_error()
    def explained(cfg: Any, trainer: Any, **kwargs: Any) -> Any:
        if uses_ivon(trainer.cfg) and not cfg.finetune_from_model:
            _require_restore_file(cfg, trainer.checkpoint_suffix or "")
        try:
            with (
                relaunch.keeping_own_run(cfg, trainer) if uses_ivon(trainer.cfg) else nullcontext()
            ):
                return load_checkpoint(cfg, trainer, **kwargs)
        except ValueError as error:
            if uses_ivon(trainer.cfg) and str(error).startswith("--finetune-from-model"):
                raise WumbrError(str(error).removesuffix(f": {cfg}")) from None
            raise
        # The first is fairseq's check of the optimizer's name, which --fp16 and --amp slip past.
        except (AssertionError, KeyError):
            if not uses_ivon(trainer.cfg):
                _refuse_ivon_state(cfg)
            raise

    return explained


def _require_restore_file(cfg: Any, suffix: str) -> None:
    """fairseq would start afresh, and overwrite the checkpoints in --save-dir.

    A job script may name the run's own last checkpoint, which its first launch does not have.
    """
    own = os.path.realpath(os.path.join(cfg.save_dir, "checkpoint_last.pt"))
    if cfg.restore_file == "checkpoint_last.pt" or os.path.realpath(cfg.restore_file) == own:
        return
    path = cfg.restore_file.replace(".pt", f"{suffix}.pt")
    if not PathManager.isfile(path):
        raise WumbrError(
            f"--restore-file {path} does not exist; give its path from the working directory,"
            " or drop the flag to use the last checkpoint in --save-dir, if there is one"
        )


def _refuse_ivon_state(cfg: Any) -> None:
    path = cfg.restore_file
    if path == "checkpoint_last.pt":
        path = os.path.join(cfg.save_dir, path)
    if os.path.isfile(path) and is_own_state(read_checkpoint(path).get("last_optimizer_state")):
        raise WumbrError(
            f"{path} is a run of --optimizer ivon, which another optimizer cannot resume; to start"
            " from its mean, give it as --finetune-from-model, with a new --save-dir"
        )
