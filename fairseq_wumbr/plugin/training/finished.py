"""Deals with a run that has reached one of its limits before its first update.

fairseq looks at most limits only after an update, and then saves over the last checkpoint. At the
others it ends with status 0, also where a new run has trained and saved nothing.
"""

import logging
from collections.abc import Mapping
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.training import progress

logger = logging.getLogger(__name__)


def stop_if_finished(
    trainer: Any, extra_state: Mapping[str, Any], filename: str, is_own: bool
) -> None:
    """`is_own` tells that this run wrote `filename`, and is started again as a requeued job is."""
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
    if 0 < checkpoint.patience <= progress.runs_without_progress():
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
