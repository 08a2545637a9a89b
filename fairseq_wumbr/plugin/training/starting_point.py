"""Which checkpoint a run starts from: guards around --restore-file and the --reset-* flags.

fairseq obeys those flags at each launch, so a requeued job would overwrite all that it had trained.
It also starts afresh, without a word, when --restore-file does not exist.
"""

import logging
import os
import re
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fairseq.file_io import PathManager

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.plugin.training.early_stopping import is_in_save_dir
from fairseq_wumbr.plugin.training.model_changes import flattened
from fairseq_wumbr.plugin.training.modes import uses_ivon
from fairseq_wumbr.posterior.checkpoint import blaming, read_checkpoint
from fairseq_wumbr.posterior.learned import is_own_state

logger = logging.getLogger(__name__)

LAUNCH_KEY = "launch"  # where a checkpoint keeps `command_checksum`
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


@exit_on_error()
def guarded_start(
    load_checkpoint: Callable[..., Any], cfg: Any, trainer: Any, **kwargs: Any
) -> Any:
    """Wraps fairseq's `load_checkpoint`, which chooses a file by the flags and restores the run."""
    if not uses_ivon(trainer.cfg):
        try:
            return load_checkpoint(cfg, trainer, **kwargs)
        # The first is fairseq's check of the optimizer's name, which --fp16 and --amp slip past.
        except (AssertionError, KeyError):
            _refuse_ivon_state(cfg)
            raise
    if not cfg.finetune_from_model:
        _require_restore_file(cfg, trainer.checkpoint_suffix or "")
    try:
        with _keeping_own_run(cfg, trainer):
            return load_checkpoint(cfg, trainer, **kwargs)
    except ValueError as error:
        if str(error).startswith("--finetune-from-model"):
            raise WumbrError(str(error).removesuffix(f": {cfg}")) from None
        raise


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


def command_checksum(cfg: Any) -> int:
    """A checksum of all the settings, by which a checkpoint is known to be this command's."""
    settings: dict[str, Any] = {}
    for name, value in flattened(cfg).items():
        settings |= flattened(value, f"{name}_") if isinstance(value, Namespace) else {name: value}
    lasting = sorted((name, str(settings[name])) for name in settings if not _VOLATILE.search(name))
    return zlib.crc32(repr(lasting).encode())


@contextmanager
def _keeping_own_run(flags: Any, trainer: Any) -> Iterator[None]:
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
        is_same_command = state["extra_state"].get(LAUNCH_KEY) == trainer.wumbr_launch
    if is_same_command:
        logger.info("this same command wrote %s, so it resumes from there and resets nothing", last)
    elif names_a_file and not is_inside:
        raise WumbrError(
            f"starting from --restore-file {flags.restore_file} would overwrite the run in"
            f" --save-dir {flags.save_dir}; name a new --save-dir, or resume that run by dropping"
            " --restore-file and any --reset-* flag"
        )
    return bool(is_same_command)
