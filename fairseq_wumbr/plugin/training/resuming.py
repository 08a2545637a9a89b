"""Checks a checkpoint before training continues from it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from fairseq.file_io import PathManager

from fairseq_wumbr.core.errors import WumbrError, exit_on_error, is_out_of_memory
from fairseq_wumbr.plugin.dictionaries import dictionary_mismatch, task_dictionaries
from fairseq_wumbr.plugin.language_tags import tag_mismatch
from fairseq_wumbr.plugin.loading import admit_checkpoint, misfit, stored_task
from fairseq_wumbr.plugin.training import early_stopping, settings
from fairseq_wumbr.plugin.training.model_changes import (
    changes_of_meaning,
    check_resumed_model,
    flattened,
)
from fairseq_wumbr.posterior.checkpoint import blaming, learned_state
from fairseq_wumbr.posterior.diagnostics import warn_if_unlearned
from fairseq_wumbr.posterior.hyperparameters import check_values
from fairseq_wumbr.posterior.learned import is_own_state

logger = logging.getLogger(__name__)

OVERRIDABLE = ("lr", "ess", "beta1", "beta2", "weight_decay", "clip_radius")


@exit_on_error()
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
    trainer.ivon_request.is_fine_tuning = exists and reset_optimizer
    _check_overrides(optimizer_overrides or {}, resuming)
    # Every rank reads the file, so that all of them stop and none waits for the others.
    state = admit_checkpoint(PathManager.get_local_path(filename)) if exists else {}
    if exists:
        _check_weights(trainer, state, filename, resuming)
    if resuming:
        with blaming(filename):
            settings.keep_saved(trainer, state)
            if not reset_lr_scheduler:
                _check_scheduler(trainer, state)
    extra_state = _load_or_explain(load, *arguments)
    if exists:
        with blaming(filename):
            goes_on = resuming and not early_stopping.is_adapting(trainer, state, filename)
            if goes_on:
                early_stopping.restore(trainer, extra_state, reset_lr_scheduler, reset_meters)
            else:
                early_stopping.forget(trainer, extra_state, filename)
            if resuming:
                _set_rate(trainer, state, (optimizer_overrides or {}).get("lr"))
            elif is_own_state(state.get("last_optimizer_state")):
                logger.info("only the mean is taken from %s: the Hessian starts again", filename)
            is_own = goes_on and early_stopping.is_in_save_dir(trainer, filename)
            _stop_if_finished(trainer, extra_state, filename, is_own)
    if resuming and (max_update := trainer.cfg.optimization.max_update):
        ivon = trainer.optimizer.optimizer
        remaining = max(0, max_update - trainer.get_num_updates())
        final_share = ivon.initial_share * ivon.settings.beta2**remaining
        warn_if_unlearned(final_share, f"at --max-update {max_update}")
    return extra_state


def _check_overrides(overrides: Mapping[str, Any], resuming: bool) -> None:
    for name, value in overrides.items():
        if name not in OVERRIDABLE or not isinstance(value, int | float):
            raise WumbrError(
                f"--optimizer-overrides cannot set {name} to {value!r};"
                f" IVON takes numbers for {', '.join(OVERRIDABLE)}"
            )
    check_values(overrides)
    if overrides and not resuming:
        raise WumbrError(
            "--optimizer-overrides changes a restored optimizer, and this run starts a new one;"
            " drop it, and give those values as flags such as --lr"
        )


def _check_weights(trainer: Any, state: Mapping[str, Any], filename: str, resuming: bool) -> None:
    """The checkpoint's weights must compute in this run what they computed in their own."""
    mismatch = dictionary_mismatch(filename, state, task_dictionaries(trainer.task))
    with blaming(filename):
        if resuming:
            _check_resumable(trainer, state)
            check_resumed_model(trainer.cfg.model, state)
            if mismatch:
                raise WumbrError(
                    f"it was trained with {mismatch}; give the data folder that it was trained on"
                )
            return
        if trainer.cfg.optimizer.allow_model_changes:
            return
        insist = "To start from these weights all the same, add --allow-model-changes"
        if mismatch:
            raise WumbrError(
                f"it was trained with {mismatch}; binarise the new data with its dictionaries"
                f" (--srcdict and --tgtdict). {insist}"
            )
        if other_tags := tag_mismatch(stored_task(state), flattened(trainer.cfg.task or {})):
            raise WumbrError(f"it was trained with {other_tags}. {insist}")
        if changes := changes_of_meaning(trainer.cfg.model, state):
            raise WumbrError(
                f"its weights were trained in another model: {', '.join(changes)}; use the flags"
                f" that it was trained with. {insist}"
            )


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
    before = state["cfg"]["optimization"]["sentence_avg"]
    if before != trainer.cfg.optimization.sentence_avg:
        raise WumbrError(
            f"its Hessian is on the scale of a loss {'with' if before else 'without'}"
            f" --sentence-avg; {'add' if before else 'drop'} that flag, or add --reset-optimizer to"
            " keep the weights and learn a new Hessian"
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


def _set_rate(trainer: Any, state: Mapping[str, Any], override: float | None) -> None:
    """After its warm-up, reduce_lr_on_plateau goes on from the saved rate and ignores --lr."""
    scheduler = trainer.cfg.lr_scheduler
    if early_stopping.has_plateau(trainer) and trainer.get_num_updates() > scheduler.warmup_updates:
        before, now = state["cfg"]["optimization"]["lr"][0], trainer.cfg.optimization.lr[0]
        scaled = trainer.get_lr() * (now / before) if before else now
        trainer.optimizer.set_lr(scaled if override is None else override)
    elif override is not None and trainer.get_lr() != override:
        raise WumbrError(
            "lr in --optimizer-overrides has no effect, since the scheduler sets the rate; drop it,"
            " and change --lr"
        )


def _stop_if_finished(
    trainer: Any, extra_state: Mapping[str, Any], filename: str, is_own: bool
) -> None:
    """Deal with a run that has reached one of its limits before its first update.

    fairseq looks at most limits only after an update, and then saves over the last checkpoint. At
    the others it ends with status 0, even if a new run has trained and saved nothing. `is_own`
    means that this run wrote `filename` and has been started again, as a requeued job is.
    """
    limit = _limit_reached(trainer, extra_state)
    if limit is None:
        return
    if not is_own:
        raise WumbrError(
            f"it has reached {limit} already, so there is nothing to train; change that limit, or"
            " count from the start by giving the file as --finetune-from-model"
        )
    logger.info("nothing to train: %s has reached %s; change that to go on", filename, limit)
    # The one limit that fairseq tests before it trains. 0 would mean no limit.
    trainer.cfg.optimization.max_epoch = -1


def _limit_reached(trainer: Any, extra_state: Mapping[str, Any]) -> str | None:
    limits, checkpoint = trainer.cfg.optimization, trainer.cfg.checkpoint
    if 0 < limits.max_update <= trainer.get_num_updates():
        return f"--max-update {limits.max_update}"
    if 0 < checkpoint.patience <= early_stopping.runs_without_progress():
        return f"--patience {checkpoint.patience}"
    if 0 < limits.stop_time_hours < trainer._previous_training_time / 3600:
        return f"--stop-time-hours {limits.stop_time_hours:g}"
    if trainer.get_num_updates() and trainer.get_lr() <= limits.stop_min_lr:
        return f"--stop-min-lr {limits.stop_min_lr:g}"
    # --finetune-from-model starts at the first epoch. When its run resumes, fairseq tests this.
    keeps_epoch = not (checkpoint.reset_dataloader or checkpoint.finetune_from_model)
    if keeps_epoch and 0 < limits.max_epoch < extra_state["train_iterator"]["epoch"]:
        return f"--max-epoch {limits.max_epoch}"
    return None
