"""Lets our checks and fairseq's loader share one reading of each checkpoint."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fairseq import checkpoint_utils

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.plugin.loading import FileIdentity, admit_checkpoint, identity


class _Waiting(threading.local):
    """The checkpoints that this thread has read, and fairseq has not loaded yet."""

    def __init__(self) -> None:
        self.states: dict[FileIdentity, dict[str, Any]] = {}


_waiting = _Waiting()


def read_once(path: StrPath) -> dict[str, Any]:
    """`admit_checkpoint`, whose result is kept until fairseq loads that file and takes it over.

    fairseq then changes it, so a caller must copy what it needs later.
    """
    if not os.path.isfile(path):
        return admit_checkpoint(os.fspath(path))  # which says what is wrong
    key = identity(path)  # before reading, so that a file replaced meanwhile is not taken for it
    if key not in _waiting.states:
        _waiting.states[key] = admit_checkpoint(os.fspath(path))
    return _waiting.states[key]


@contextmanager
def forgetting_checkpoints() -> Iterator[None]:
    """For programs that live on: drops what fairseq did not take over, as after an error."""
    try:
        yield
    finally:
        _waiting.states.clear()


class _Torch:
    """torch as fairseq's loader sees it. That takes only a path, and upgrades what it reads."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def load(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(file, "name", None)
        if isinstance(name, str) and os.path.isfile(name) and identity(name) in _waiting.states:
            return _waiting.states.pop(identity(name))
        return torch.load(file, *args, **kwargs)


def install() -> None:
    checkpoint_utils.torch = _Torch()
