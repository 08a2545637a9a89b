"""Stands between a checkpoint and fairseq's loader, which trusts it and explains no failure."""

import os
import zipfile
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
from fairseq import checkpoint_utils, models
from fairseq.file_io import PathManager

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.plugin.guarded_eval import literals_only
from fairseq_wumbr.posterior.checkpoint import blaming, read_checkpoint, require_fairseq
from fairseq_wumbr.posterior.stored_settings import check_settings

FileIdentity = tuple[str, int, int]

# The files that our own decoding or training has read and is about to give to fairseq.
_admitted: set[FileIdentity] = set()


def admit_checkpoint(path: str) -> dict[str, Any]:
    """Read a checkpoint that fairseq is going to load, and refuse it if fairseq must not."""
    state = read_checkpoint(path)
    require_fairseq(state, path)
    _admitted.add(identity(path))
    return state


def guard_loading() -> None:
    checkpoint_utils.load_checkpoint_to_cpu = _checking(checkpoint_utils.load_checkpoint_to_cpu)
    checkpoint_utils.load_model_ensemble_and_task = _explaining(
        checkpoint_utils.load_model_ensemble_and_task
    )


def identity(path: StrPath) -> FileIdentity:
    """Changes when the file is replaced."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def _is_admitted(path: str) -> bool:
    return os.path.isfile(path) and identity(path) in _admitted


def _checking(load: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint's settings can name another checkpoint, which fairseq then loads by itself."""

    @wraps(load)
    def checked(path: str, *args: Any, **kwargs: Any) -> Any:
        local = PathManager.get_local_path(path)
        if not _is_admitted(local):
            # With fairseq's own restrictions, so that this reads whatever fairseq would.
            state = torch.load(local, map_location="cpu", mmap=zipfile.is_zipfile(local))
            with blaming(path):
                check_settings(state)
            del state
        return load(path, *args, **kwargs)

    return checked


def _explaining(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def explained(
        filenames: Sequence[str],
        arg_overrides: Mapping[str, Any] | None = None,
        task: Any = None,
        strict: bool = True,
        suffix: str = "",
        num_shards: int = 1,
        state: Any = None,
    ) -> Any:
        paths = [
            checkpoint_utils.get_maybe_sharded_checkpoint_filename(name, suffix, 0, num_shards)
            for name in filenames
        ]
        if state is not None or not paths or not all(map(_is_admitted, paths)):
            with literals_only(", ".join(paths)):
                return load(filenames, arg_overrides, task, strict, suffix, num_shards, state)
        # One at a time, to know which file failed.
        ensemble = []
        for name, path in zip(filenames, paths, strict=True):
            try:
                with literals_only(path):
                    loaded, cfg, task = load(
                        [name], arg_overrides, task, strict, suffix, num_shards
                    )
            except WumbrError:
                raise
            except Exception as error:
                raise WumbrError(f"{path}: {_why_unusable(path, error)}") from error
            ensemble += loaded
        return ensemble, cfg, task

    return explained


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
