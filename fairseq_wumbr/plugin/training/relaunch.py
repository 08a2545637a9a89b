"""Keeps a command with `--restore-file` or `--reset-*` from starting over its own work.

fairseq obeys those flags at each launch, so a requeued job would overwrite all that it had trained.
"""

import logging
import os
import re
import zlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.training.model_changes import flattened
from fairseq_wumbr.plugin.training.progress import is_in_save_dir
from fairseq_wumbr.posterior.checkpoint import blaming, read_checkpoint

logger = logging.getLogger(__name__)

KEY = "launch"
# With these values, fairseq resumes from the last checkpoint in --save-dir.
RESUMING = {
    "restore_file": "checkpoint_last.pt",
    "reset_optimizer": False,
    "reset_lr_scheduler": False,
    "reset_meters": False,
    "reset_dataloader": False,
}
# These differ between the ranks, or between launches of one command.
_VOLATILE = re.compile(r"distributed_|device_id|nprocs_per_node|job_logging_cfg")


def describe(cfg: Any) -> int:
    """A checksum of all the settings, by which a checkpoint is known to be this command's."""
    settings: dict[str, Any] = {}
    for name, value in flattened(cfg).items():
        settings |= flattened(value, f"{name}_") if isinstance(value, Namespace) else {name: value}
    lasting = sorted((name, str(settings[name])) for name in settings if not _VOLATILE.search(name))
    return zlib.crc32(repr(lasting).encode())


@contextmanager
def keeping_own_run(flags: Any, trainer: Any) -> Iterator[None]:
    """`flags` is the group `checkpoint`, by which fairseq chooses a file inside this block."""
    given = {name: flags[name] for name in RESUMING}
    if given != RESUMING and _has_launched_before(flags, trainer):
        for name, value in RESUMING.items():
            flags[name] = value
    try:
        yield
    finally:
        for name, value in given.items():
            flags[name] = value


def _has_launched_before(flags: Any, trainer: Any) -> bool:
    """Refuses to start from another folder's checkpoint over the run of another command."""
    last = os.path.join(flags.save_dir, f"checkpoint_last{trainer.checkpoint_suffix or ''}.pt")
    if flags.no_save or flags.finetune_from_model or not os.path.isfile(last):
        return False
    names_a_file = flags.restore_file != RESUMING["restore_file"]
    is_inside = is_in_save_dir(trainer, flags.restore_file)
    if (
        names_a_file
        and is_inside
        and os.path.basename(flags.restore_file) != os.path.basename(last)
    ):
        return False  # going back to an earlier checkpoint, maybe because the last is damaged
    state = read_checkpoint(last)
    with blaming(last):
        is_same_command = state["extra_state"].get(KEY) == trainer.wumbr_launch
    if is_same_command:
        logger.info("this same command wrote %s, so it resumes from there and resets nothing", last)
    elif names_a_file and not is_inside:
        raise WumbrError(
            f"starting from --restore-file {flags.restore_file} would overwrite the run in"
            f" --save-dir {flags.save_dir}; name a new --save-dir, or resume that run by dropping"
            " --restore-file and any --reset-* flag"
        )
    return bool(is_same_command)
