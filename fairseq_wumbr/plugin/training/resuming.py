"""Checks a checkpoint before training continues from it, and reports the flags that changed."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from fairseq.file_io import PathManager

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.memory import is_out_of_memory
from fairseq_wumbr.plugin.dictionaries import changed_side, task_dictionaries
from fairseq_wumbr.plugin.loading import admit_checkpoint, misfit
from fairseq_wumbr.plugin.training import auto_ess, patience
from fairseq_wumbr.plugin.training.finished import stop_if_finished
from fairseq_wumbr.plugin.training.model_changes import check_model
from fairseq_wumbr.posterior.checkpoint import blaming, learned_state
from fairseq_wumbr.posterior.diagnostics import warn_if_unlearned
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters
from fairseq_wumbr.posterior.learned import is_own_state

logger = logging.getLogger(__name__)

OVERRIDABLE = ("lr", "ess", "beta1", "beta2", "weight_decay", "clip_radius")
PLATEAU = "reduce_lr_on_plateau"


def load_checkpoint(
    trainer: Any,
    load: Callable[..., dict[str, Any] | None],
    filename: str,
    reset_optimizer: bool = False,
    reset_lr_scheduler: bool = False,
    optimizer_overrides: Mapping[str, Any] | None = None,
    reset_meters: bool = False,
) -> dict[str, Any] | None:
    arguments = (filename, reset_optimizer, reset_lr_scheduler, optimizer_overrides, reset_meters)
    exists = PathManager.isfile(filename)
    resuming = exists and not reset_optimizer
    _check_overrides(optimizer_overrides or {}, resuming)
    # Every rank reads the file, so that all of them stop and none waits for the others.
    state = admit_checkpoint(PathManager.get_local_path(filename)) if exists else {}
    with blaming(filename):
        if resuming:
            _check_resumable(trainer, state)
            saved_ess = float(state["last_optimizer_state"]["settings"]["ess"])
            auto_ess.keep_saved(trainer.cfg.optimizer, saved_ess)
        if resuming and not reset_lr_scheduler:
            _check_scheduler(trainer, state)
        if exists:
            check_model(trainer.cfg.model, state, resuming)
    extra_state = _load_or_explain(load, *arguments)
    if side := changed_side(state, task_dictionaries(trainer.task)):
        problem = f"{filename} was trained with other symbols than this run's {side} dictionary has"
        if resuming:
            raise WumbrError(f"{problem}; give the data folder that it was trained on")
        logger.warning(problem)
    if resuming:
        with blaming(filename):
            _report_changes(trainer, state)
            if optimizer_overrides and "lr" in optimizer_overrides:
                _report_lost_rate(trainer, optimizer_overrides["lr"])
            elif trainer.cfg.lr_scheduler._name == PLATEAU and not reset_lr_scheduler:
                _catch_up_plateau(trainer, state["extra_state"])
            if not reset_meters:
                patience.restore(state["extra_state"])
            stop_if_finished(trainer, state["extra_state"], filename)
    elif is_own_state(state.get("last_optimizer_state")):
        logger.info("only the mean is taken from %s: the Hessian starts again", filename)

    if max_update := trainer.cfg.optimization.max_update:
        ivon = trainer.optimizer.optimizer
        remaining = max(0, max_update - trainer.get_num_updates())
        final_share = ivon.initial_share * ivon.settings.beta2**remaining
        warn_if_unlearned(final_share, f"at --max-update {max_update}")
    return extra_state


def allow_change_of_precision(trainer: Any) -> None:
    """fairseq resumes only under the same wrapper class, but our state is the same under each."""
    if trainer._optim_history:
        trainer._optim_history[-1]["optimizer_name"] = type(trainer.optimizer).__name__


def _check_overrides(overrides: Mapping[str, Any], resuming: bool) -> None:
    for name, value in overrides.items():
        if name not in OVERRIDABLE or not isinstance(value, int | float):
            raise WumbrError(
                f"--optimizer-overrides cannot set {name} to {value!r};"
                f" IVON takes numbers for {', '.join(OVERRIDABLE)}"
            )
    Hyperparameters.from_mapping(asdict(Hyperparameters()) | dict(overrides))
    if overrides and not resuming:
        logger.warning("--optimizer-overrides has no effect: no optimizer is being restored")


def _check_resumable(trainer: Any, state: Mapping[str, Any]) -> None:
    if not is_own_state(state.get("last_optimizer_state")):
        raise WumbrError(
            "it holds no state of --optimizer ivon, so that run cannot be resumed; to start from"
            " its weights, give it as --finetune-from-model, with a new --save-dir"
        )
    learned_state(state)  # refuses a newer format
    saved = state["optimizer_history"][-1]["criterion_name"]
    if saved != type(trainer.get_criterion()).__name__:
        raise WumbrError(
            f"its Hessian is that of another --criterion ({saved}); keep that criterion, or add"
            " --reset-optimizer to keep the weights and learn a new Hessian"
        )


def _check_scheduler(trainer: Any, state: Mapping[str, Any]) -> None:
    """fairseq gives the saved state to whichever scheduler it has, which crashes or misreads it."""
    # A scheduler without a dataclass keeps its settings in a namespace.
    saved = state["cfg"]["lr_scheduler"]
    before = saved["_name"] if isinstance(saved, Mapping) else saved._name
    now = trainer.cfg.lr_scheduler._name
    if before != now:
        raise WumbrError(
            f"--lr-scheduler was {before} and is now {now}; keep that scheduler, or add"
            " --reset-lr-scheduler"
        )


def _load_or_explain(load: Callable[..., Any], filename: str, *arguments: Any) -> Any:
    try:
        with blaming(filename):
            return load(filename, *arguments)
    except Exception as error:
        # fairseq raises a bare Exception here, whose context lists the weights that do not fit.
        if not str(error).startswith("Cannot load model parameters"):
            raise
        if error.__context__ is not None and is_out_of_memory(error.__context__):
            raise error.__context__ from None
        detail = misfit(error.__context__)
        raise WumbrError(
            f"{filename}: its weights do not fit this model ({detail}); use the architecture flags"
            " and the dictionaries that it was trained with"
        ) from None


def _report_lost_rate(trainer: Any, rate: float) -> None:
    if trainer.get_lr() != rate:
        logger.warning(
            "lr in --optimizer-overrides has no effect: the scheduler sets the rate; change --lr"
        )


def _catch_up_plateau(trainer: Any, extra_state: Mapping[str, Any]) -> None:
    """fairseq saves at an epoch's end before this scheduler has seen that epoch's loss."""
    position = extra_state["train_iterator"]
    if position["iterations_in_epoch"] == 0:
        trainer.lr_step(position["epoch"] - 1, extra_state["val_loss"])
    if trainer.cfg.lr_scheduler.lr_patience:
        logger.warning("fairseq does not save the count of --lr-patience, so it starts again")


def _report_changes(trainer: Any, state: Mapping[str, Any]) -> None:
    """The command line wins over the saved optimizer, where stock fairseq would ignore it."""
    cfg, saved_cfg = trainer.cfg, state["cfg"]
    before = {
        **state["last_optimizer_state"]["settings"],
        "mc_samples": saved_cfg["optimizer"]["mc_samples"],
        "lr": list(saved_cfg["optimization"]["lr"]),
        "sentence_avg": saved_cfg["optimization"]["sentence_avg"],
    }
    now = {
        **asdict(trainer.optimizer.optimizer.settings),
        "hess_init": cfg.optimizer.hess_init,
        "mc_samples": cfg.optimizer.mc_samples,
        "lr": list(cfg.optimization.lr),
        "sentence_avg": cfg.optimization.sentence_avg,
    }
    remarks = {
        "hess_init": "this has no effect on a Hessian that is restored",
        "sentence_avg": "the new value applies, but the saved Hessian is on the old scale",
    }
    if cfg.lr_scheduler._name == PLATEAU:
        remarks["lr"] = (
            "this scheduler goes on from the saved rate; set it with"
            " --optimizer-overrides \"{'lr': RATE}\""
        )
    for name, value in now.items():
        if value != before[name]:
            remark = remarks.get(name, "the new value applies")
            logger.warning(
                "%s was %s and is now %s: %s", spelled(name), before[name], value, remark
            )
