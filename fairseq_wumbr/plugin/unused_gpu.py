"""Warns of an NVIDIA GPU that torch cannot use. fairseq would fall back to the CPU silently."""

import logging
import os
from collections.abc import Callable
from glob import glob
from typing import Any

import torch

logger = logging.getLogger(__name__)

DEVICE_FILES = "/dev/nvidia[0-9]*"


def warn_of_unused_gpu(wants_cpu: bool) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wants_cpu or hidden or torch.cuda.is_available() or not glob(DEVICE_FILES):
        return
    logger.warning(
        "running on the CPU, since torch %s cannot use this machine's NVIDIA GPU;"
        " `python -c 'import torch; torch.cuda.init()'` says why, and --cpu silences this",
        torch.__version__,
    )


def warn_before_training(
    init: Callable[..., None], trainer: Any, cfg: Any, *args: Any, **kwargs: Any
) -> None:
    """Wraps `Trainer.__init__`."""
    common = getattr(cfg, "common", cfg)  # a script may pass a flat Namespace
    warn_of_unused_gpu(getattr(common, "cpu", False) or getattr(common, "tpu", False))
    init(trainer, cfg, *args, **kwargs)
