"""Warns of an NVIDIA GPU that torch cannot use, where fairseq would take the CPU in silence."""

import ctypes
import logging
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from fairseq.distributed import utils as distributed_utils
from fairseq.trainer import Trainer

logger = logging.getLogger(__name__)

DRIVER = "libcuda.so.1"
PCI_DEVICES = Path("/sys/bus/pci/devices")
NO_DEVICE = 100  # the driver's answer also where a scheduler has given this job no GPU
# By the major version of CUDA that a driver serves. PyPI has one build of each release of torch.
RELEASES = {12: "'torch<2.11'", 13: "'torch>=2.11'"}


def warn_of_unused_gpu(wants_cpu: bool) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not wants_cpu and not hidden and not torch.cuda.is_available():
        _warn_once()


@cache
def _warn_once() -> None:
    if reason := _reason():
        logger.warning(
            "running on the CPU, since torch cannot use this machine's NVIDIA GPU: %s."
            " --cpu silences this",
            reason,
        )


def _reason() -> str | None:
    """The fault and its cure, or None if this process has no NVIDIA GPU."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        if not _has_card():
            return None
        return f"{DRIVER} is missing; install NVIDIA's driver, or give this container the GPU"
    if status := driver.cuInit(0):
        if status == NO_DEVICE or not _has_card():
            return None
        return f"its driver does not start (CUDA error {status}); reboot, or install it again"

    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    cure = "install a newer driver"
    if major >= min(RELEASES):
        cure = f"run `pip uninstall torch && pip install {RELEASES[min(major, max(RELEASES))]}`"
    if torch.version.cuda is None:
        if major < min(RELEASES):
            cure += ", and a CUDA build of torch"
        return f"torch {torch.__version__} is built without CUDA; {cure}"
    if int(torch.version.cuda.partition(".")[0]) > major:
        return (
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and the driver"
            f" serves only {major}.{minor}; {cure}"
        )
    return "`python -c 'import torch; torch.cuda.init()'` says why"


def _has_card() -> bool:
    """NVIDIA's vendor number with the class of displays, since it makes other devices too."""
    try:
        return any(
            (device / "vendor").read_text().strip() == "0x10de"
            and (device / "class").read_text().startswith("0x03")
            for device in PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def install() -> None:
    """For training. `call_main` comes before any refusal, but hydra loads --user-dir after it."""
    distributed_utils.call_main = _warning(distributed_utils.call_main, cfg_at=0)
    Trainer.__init__ = _warning(Trainer.__init__, cfg_at=1)


def _warning(stock: Callable[..., Any], cfg_at: int) -> Callable[..., Any]:
    @wraps(stock)
    def warned(*args: Any, **kwargs: Any) -> Any:
        cfg = args[cfg_at] if len(args) > cfg_at else kwargs["cfg"]
        common = getattr(cfg, "common", cfg)  # a script may give flat arguments
        warn_of_unused_gpu(getattr(common, "cpu", False) or getattr(common, "tpu", False))
        return stock(*args, **kwargs)

    return warned
