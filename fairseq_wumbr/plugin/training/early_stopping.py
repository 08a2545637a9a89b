"""A run's best score, and its counts of validations without a better one.

They carry on when a run is resumed, although stock fairseq does not save the counts. They do not
carry over to a run that adapts the model to other data, whose scores cannot be compared with them.
"""

import logging
import os
import sys
import zlib
from collections.abc import Mapping
from typing import Any

from fairseq.data import LanguagePairDataset

from fairseq_wumbr.plugin.loading import stored_task

logger = logging.getLogger(__name__)

KEY = "early_stopping"
# The flags that decide which score is compared.
SCORING = (
    ("dataset", "valid_subset"),
    ("checkpoint", "best_checkpoint_metric"),
    ("checkpoint", "maximize_best_checkpoint_metric"),
)
# A checksum of so many sentences tells one validation set from another.
SENTENCES = 200


def runs_without_progress() -> int:
    return _counter().get("num_runs", 0)


def has_plateau(trainer: Any) -> bool:
    return bool(trainer.cfg.lr_scheduler._name == "reduce_lr_on_plateau")


def is_in_save_dir(trainer: Any, filename: str) -> bool:
    folders = os.path.dirname(filename), trainer.cfg.checkpoint.save_dir
    return os.path.realpath(folders[0]) == os.path.realpath(folders[1])


def save(trainer: Any, extra_state: dict[str, Any]) -> None:
    saved = {**_counter(), "validation": _validation_checksum(trainer)}
    if has_plateau(trainer):
        saved["plateau_runs"] = trainer.lr_scheduler.lr_scheduler.num_bad_epochs
    extra_state[KEY] = saved


def is_adapting(trainer: Any, state: Mapping[str, Any], filename: str) -> bool:
    """Whether this run takes over the optimizer in `state` for other data or another score."""
    cfg = trainer.cfg
    if any(state["cfg"][group][name] != cfg[group][name] for group, name in SCORING):
        return True
    is_elsewhere = not is_in_save_dir(trainer, filename)
    if is_elsewhere and cfg.checkpoint.reset_dataloader:
        return True
    before, now = state["extra_state"].get(KEY, {}).get("validation"), _validation_checksum(trainer)
    if before is not None and now is not None:
        return bool(before != now)
    # Another path alone may be the same data after a move.
    has_other_path = stored_task(state).get("data") != getattr(cfg.task, "data", None)
    return has_other_path and (is_elsewhere or cfg.checkpoint.reset_dataloader)


def restore(
    trainer: Any, extra_state: Mapping[str, Any], reset_lr_scheduler: bool, reset_meters: bool
) -> None:
    saved = extra_state.get(KEY, {})
    if not (reset_meters or trainer.cfg.checkpoint.reset_dataloader):
        _counter().update({name: saved[name] for name in ("best", "num_runs") if name in saved})
    if has_plateau(trainer) and not reset_lr_scheduler:
        trainer.lr_scheduler.lr_scheduler.num_bad_epochs = saved.get("plateau_runs", 0)
        # fairseq saves at an epoch's end before this scheduler has seen that epoch's loss.
        position = extra_state["train_iterator"]
        if position["iterations_in_epoch"] == 0:
            trainer.lr_step(position["epoch"] - 1, extra_state["val_loss"])


def forget(trainer: Any, extra_state: dict[str, Any], filename: str) -> None:
    """fairseq takes the score that checkpoint_best.pt must beat from `extra_state`."""
    if extra_state.pop("best", None) is not None:
        logger.info("this is a new run, so the best score of %s does not count", filename)
    trainer._previous_training_time = 0  # or --stop-time-hours would count the other run's
    if has_plateau(trainer):
        plateau = trainer.lr_scheduler.lr_scheduler
        plateau.best = plateau.mode_worse


def _counter() -> dict[str, Any]:
    """fairseq keeps the count of --patience as attributes of the function `should_stop_early`."""
    # Under `python -m fairseq_cli.train`, as torchrun starts it, that module is `__main__`.
    for module in ("__main__", "fairseq_cli.train"):
        if function := getattr(sys.modules.get(module), "should_stop_early", None):
            return vars(function)
    return {}


def _validation_checksum(trainer: Any) -> int | None:
    """A checksum of the validation set, or None if it is not plain text, and so may vary."""
    dataset = trainer.task.datasets.get(trainer.cfg.dataset.valid_subset.split(",")[0])
    if type(dataset) is not LanguagePairDataset or dataset.tgt is None:
        return None
    places = range(0, len(dataset), len(dataset) // SENTENCES + 1)
    pairs = [(dataset.src[place].tolist(), dataset.tgt[place].tolist()) for place in places]
    return zlib.crc32(repr((len(dataset), pairs)).encode())
