"""Keeps a finished run from training on when it is started again, as a requeued job is.

fairseq looks at these limits only after an update, and then saves over the last checkpoint.
"""

import logging
from collections.abc import Mapping
from typing import Any

from fairseq_wumbr.plugin.training import patience

logger = logging.getLogger(__name__)


def stop_if_finished(trainer: Any, extra_state: Mapping[str, Any], filename: str) -> None:
    if limit := _limit_reached(trainer, extra_state):
        logger.info("nothing to train: %s has reached %s; raise that to go on", filename, limit)
        # The one limit that fairseq tests before it trains. 0 would mean no limit.
        trainer.cfg.optimization.max_epoch = -1


def _limit_reached(trainer: Any, extra_state: Mapping[str, Any]) -> str | None:
    limits, allowed_runs = trainer.cfg.optimization, trainer.cfg.checkpoint.patience
    if 0 < limits.max_update <= trainer.get_num_updates():
        return f"--max-update {limits.max_update}"
    if 0 < allowed_runs <= patience.runs_without_progress():
        return f"--patience {allowed_runs}"
    if 0 < limits.stop_time_hours < extra_state.get("previous_training_time", 0) / 3600:
        return f"--stop-time-hours {limits.stop_time_hours:g}"
    return None
