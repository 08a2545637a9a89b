"""Makes fairseq's loading of checkpoints safe, and spares it a second reading of each file.

fairseq trusts a checkpoint: it passes some of the stored settings to `eval`. So we check a file
before fairseq gets it, and restrict `eval` while the model is built. `patches.py` installs the
wrappers that are defined here.
"""

import os
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from fairseq import checkpoint_utils, models
from fairseq.file_io import PathManager
from torch import Tensor

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.posterior.checkpoint import (
    blaming,
    has_posterior,
    read_checkpoint,
    require_fairseq,
)
from fairseq_wumbr.posterior.mapped import can_be_mapped
from fairseq_wumbr.posterior.stored_settings import check_settings, is_literal

#: A file's real path, size and time of modification. It changes when the file is replaced.
FileIdentity = tuple[str, int, int]


class _Cache(threading.local):
    """The checkpoints that this thread has read, and fairseq has not loaded yet."""

    def __init__(self) -> None:
        self.states: dict[FileIdentity, dict[str, Any]] = {}
        #: By address, the weights of the checkpoint that is being loaded, if they are mapped.
        self.mapped: dict[int, Tensor] = {}


_cache = _Cache()
_admitted: set[FileIdentity] = set()  # the files that have passed `admit_checkpoint`
_eval_lock = threading.RLock()


# Reading a checkpoint before fairseq does


def admit_checkpoint(path: str) -> dict[str, Any]:
    """Read a checkpoint that fairseq is going to load. Refuse it if it is unsafe or foreign."""
    state = read_checkpoint(path)
    require_fairseq(state, path)
    _admitted.add(identity(path))
    return state


def read_once(path: StrPath) -> dict[str, Any]:
    """Like `admit_checkpoint`, but the result is cached until fairseq loads that file.

    fairseq then gets this very dict and changes it, so a caller must copy what it needs later.
    """
    if not os.path.isfile(path):
        return admit_checkpoint(os.fspath(path))  # raises an error that says what is wrong
    key = identity(path)  # taken first, in case the file is replaced while we read it
    if key not in _cache.states:
        state = _cache.states[key] = admit_checkpoint(os.fspath(path))
        if not has_posterior(state):
            # Adam's state is twice as large as the weights, and an old file cannot be mapped.
            state.pop("last_optimizer_state", None)
    return _cache.states[key]


@contextmanager
def forgetting_checkpoints() -> Iterator[None]:
    """Empty the cache on leaving, so that a long-lived program keeps no checkpoint in memory."""
    try:
        yield
    finally:
        _cache.states.clear()


class TorchWithCachedLoad:
    """Stands for `torch` in `checkpoint_utils`, whose loader cannot be given a loaded file."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def load(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(file, "name", None)
        if isinstance(name, str) and os.path.isfile(name) and identity(name) in _cache.states:
            return _cache.states.pop(identity(name))
        return torch.load(file, *args, **kwargs)


def identity(path: StrPath) -> FileIdentity:
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def _is_admitted(path: str) -> bool:
    return os.path.isfile(path) and identity(path) in _admitted


# Wrappers of fairseq's loaders


def refuse_code_in_settings(load: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
    """Wraps `load_checkpoint_to_cpu`, to check the files that we have not admitted ourselves.

    A checkpoint's settings can name another checkpoint, for instance, which fairseq then loads.
    """
    local = PathManager.get_local_path(path)
    if not _is_admitted(local):
        # Read as fairseq will read it, so that no file which fairseq accepts fails here.
        state = torch.load(local, map_location="cpu", mmap=can_be_mapped(local))
        with blaming(path):
            check_settings(state)
        del state
    return load(path, *args, **kwargs)


def load_models_safely(
    load: Callable[..., Any],
    filenames: Sequence[str],
    arg_overrides: Mapping[str, Any] | None = None,
    task: Any = None,
    strict: bool = True,
    suffix: str = "",
    num_shards: int = 1,
    state: Any = None,
) -> Any:
    """Wraps `load_model_ensemble_and_task`, to restrict `eval` and to name a file that fails."""
    paths = [
        checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, num_shards)
        for name in filenames
    ]
    if state is not None or not paths or not all(map(_is_admitted, paths)):
        with _eval_of_literals_only(", ".join(paths)):
            return load(filenames, arg_overrides, task, strict, suffix, num_shards, state)
    # One at a time, to know which file failed.
    ensemble = []
    for name, path in zip(filenames, paths, strict=True):
        try:
            with _eval_of_literals_only(path), _noting_mapped_weights(path):
                loaded, cfg, task = load([name], arg_overrides, task, strict, suffix, num_shards)
        except WumbrError:
            raise
        except Exception as error:
            raise WumbrError(f"{path}: {_why_unusable(path, error)}") from error
        ensemble += loaded
    return ensemble, cfg, task


def is_mapped(weight: Tensor) -> bool:
    """Whether `weight` is mapped from the file that `load_models_safely` is loading."""
    return weight.untyped_storage().data_ptr() in _cache.mapped


@contextmanager
def _noting_mapped_weights(path: str) -> Iterator[None]:
    outer, key = _cache.mapped, identity(path)
    if key in _cache.states and can_be_mapped(path):
        weights = _cache.states[key]["model"].values()
        _cache.mapped = {weight.untyped_storage().data_ptr(): weight for weight in weights}
    try:
        yield
    finally:
        _cache.mapped = outer


@contextmanager
def _eval_of_literals_only(checkpoint: str) -> Iterator[None]:
    """Give each of fairseq's modules a global `eval` that hides the built-in one.

    `check_settings` knows the dangerous settings by name. This stops a value that gets to `eval`
    under another name: through hydra, an architecture's defaults, or a third party's use of
    `eval_str_list`.
    """
    with _eval_lock:
        modules = [each for name, each in sys.modules.copy().items() if name.startswith("fairseq.")]
        # One checkpoint can load another. The modules then have their `eval` already, and keep it.
        guarded = {each for each in modules if each is not None and "eval" not in vars(each)}
        for module in guarded:
            vars(module)["eval"] = partial(_eval_literal, checkpoint)
        try:
            yield
        finally:
            for module in guarded:
                del vars(module)["eval"]


def _eval_literal(checkpoint: str, source: object) -> object:
    if not isinstance(source, str):
        raise TypeError("eval() takes text")  # fairseq's `eval_bool` relies on this error
    if not is_literal(source):
        raise WumbrError(
            f"{checkpoint}: one of its settings, {source[:60]!r}, is not a small literal, and"
            " fairseq would run it as code, so it was not loaded; get the file again from a source"
            " that you trust, or check --model-overrides"
        )
    return eval(source.strip(), {"__builtins__": {}})


def _why_unusable(path: str, error: Exception) -> str:
    if is_out_of_memory(error):
        return "there is not enough memory for its model; free some, or give fewer checkpoints"
    if str(error).startswith("Error(s) in loading state_dict"):
        return (
            f"its weights do not fit the model that its settings describe ({misfit(error)}); use"
            " the file as it was saved, and check --model-overrides"
        )
    with blaming(path):
        name = architecture_of(read_checkpoint(path))
    if name not in models.ARCH_MODEL_REGISTRY and name not in models.MODEL_REGISTRY:
        return (
            f"its architecture, {name!r}, is unknown to this fairseq; give the --user-dir that it"
            " was trained with"
        )
    detail = str(error).partition("\n")[0][:200]
    return (
        f"fairseq cannot build a model from it ({type(error).__name__}: {detail}); if that names"
        " a stored setting or a file, change it with --model-overrides, or else use the checkpoint"
        " as it was saved"
    )


def misfit(error: BaseException | None) -> str:
    """The first of the complaints that torch lists when it cannot load a state dict."""
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(error).splitlines()[:2][-1].strip()[:200]


# The settings that a checkpoint stores


def architecture_of(state: Mapping[str, Any]) -> str:
    model = stored_model(state)
    settings = model if isinstance(model, Mapping) else vars(model)
    return str(settings.get("_name") or settings.get("arch"))


def stored_model(state: Mapping[str, Any]) -> Any:
    """The model's settings. Before fairseq 0.10 all settings were in one flat `args`."""
    if state.get("args") is not None:
        return state["args"]
    return state["cfg"]["model"]


def stored_task(state: Mapping[str, Any]) -> dict[str, Any]:
    """The task's settings, with its name under "task"."""
    task = state["cfg"].get("task") if state.get("args") is None else state["args"]
    settings = dict(vars(task) if isinstance(task, Namespace) else task or {})
    return settings | {"task": settings.get("_name") or settings.get("task") or "translation"}
