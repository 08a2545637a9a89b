"""Saves an IVON run: what its checkpoints add to fairseq's, each written whole or not at all."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from fairseq.checkpoint_utils import torch_persistent_save
from fairseq.file_io import PathManager

from fairseq_wumbr.core.errors import WumbrError, exit_on_error, is_out_of_memory
from fairseq_wumbr.plugin.dictionaries import task_dictionaries
from fairseq_wumbr.plugin.training import early_stopping, starting_point
from fairseq_wumbr.posterior.diagnostics import warn_if_unlearned
from fairseq_wumbr.posterior.gaussian import tied_names
from fairseq_wumbr.posterior.learned import DICTIONARIES_KEY, fingerprint, make_record
from fairseq_wumbr.posterior.shadow_weights import shadow_names


def state_with_posterior(trainer: Any, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """fairseq's checkpoint, with the fp32 mean as its model and without shadow weights."""
    state = state_dict()
    early_stopping.save(trainer, state["extra_state"])
    state["extra_state"][starting_point.LAUNCH_KEY] = trainer.wumbr_launch
    symbols = {side: each.symbols for side, each in task_dictionaries(trainer.task).items()}
    state[DICTIONARIES_KEY] = make_record(symbols)
    model = state["model"]
    for name in shadow_names(model):
        del model[name]
    if ivon := state.get("last_optimizer_state"):
        ivon["tied"] = tied_names(trainer.get_model())
        # Under --fp16 the model holds rounded weights. The masters take their place at no cost:
        # fairseq saves in fp32 anyway, and torch writes a shared tensor once.
        masters = ivon.get("mean", {})
        for name in model:
            model[name] = masters.get(ivon["tied"].get(name, name), model[name])
        ivon["fingerprint"] = fingerprint(model[name] for name in ivon["hess"] if name in model)
    return state


def save_and_warn(trainer: Any, save: Callable[..., Any], filename: str, *args: Any) -> Any:
    result = save(filename, *args)
    warn_if_unlearned(trainer.optimizer.optimizer.initial_share, filename)
    return result


def save_whole(state: Any, filename: str, async_write: bool = False) -> None:
    """fairseq's own retries a failed write at the end of the same file, and keeps what failed."""
    if async_write or not PathManager.supports_rename(filename):
        torch_persistent_save(state, filename, async_write)
        return
    with _replacing(filename) as temporary, open(temporary, "wb") as file:
        torch.save(state, file)


class AtomicPathManager(PathManager):
    """fairseq writes a checkpoint's first name atomically, but copies it to the others in place.

    One of those is usually checkpoint_last.pt, which a kill during the copy would destroy.
    """

    @staticmethod
    def copy(src_path: str, dst_path: str, overwrite: bool = False) -> bool:
        if not PathManager.supports_rename(dst_path):
            return PathManager.copy(src_path, dst_path, overwrite)
        with _replacing(dst_path) as temporary:
            if not PathManager.copy(src_path, temporary, overwrite=True):
                raise OSError("the copy failed")
        return True


@exit_on_error()
def check_save_dir(verify: Callable[[str], None], save_dir: str) -> None:
    """Wraps `verify_checkpoint_directory`, which makes the folder and tries to write in it."""
    try:
        verify(save_dir)
    except OSError as error:
        raise WumbrError(
            f"cannot write to --save-dir {save_dir}: {error.strerror}; name another folder"
        ) from None


@contextmanager
def _replacing(filename: str) -> Iterator[str]:
    # fairseq's own temporary name: the next save reuses what SIGKILL left behind.
    temporary = filename + ".tmp"
    with exit_on_error(), _removed_on_signal(temporary):
        try:
            yield temporary
            os.replace(temporary, filename)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
            if is_out_of_memory(error):
                raise
            raise WumbrError(
                f"cannot write {filename}: {_reason(error)}; make room in --save-dir or make it"
                " writable, and run the same command to resume from the last whole checkpoint"
            ) from None
        finally:
            _remove(temporary)


@contextmanager
def _removed_on_signal(path: str) -> Iterator[None]:
    """The process still dies of the signal. One that is ignored or handled is left alone."""

    def remove_and_die(number: int, _frame: object) -> None:
        _remove(path)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = []
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, remove_and_die)
                fatal.append(number)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)


def _reason(error: BaseException) -> str:
    for each in (error, error.__context__):
        if isinstance(each, OSError):
            return each.strerror or str(each)
    return "the write failed"
