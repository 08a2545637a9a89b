"""What loading the neural models has in common: the device, and one message for any failure."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.onednn import use_onednn
from fairseq_wumbr.utilities.protocol import Matrix


def choose_device(name: str | None) -> torch.device:
    """The named device, or a GPU where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # Even AssertionError, from a torch built without CUDA.
        raise WumbrError(f"cannot use the device {name}: {first_line(error)}") from None


def prepare(model: torch.nn.Module, device: torch.device, precision: str) -> None:
    """Make `model` ready for inference. `precision` is the name of a torch type."""
    model.to(device, getattr(torch, precision)).eval().requires_grad_(False)
    use_onednn(model)


def finite(values: torch.Tensor) -> torch.Tensor:
    """A model's output in float32, in which all that follows is computed."""
    if not values.isfinite().all():
        raise WumbrError(
            "a neural utility's model gave NaN or infinity; float16 can overflow, so if the "
            "neural precision is that, use bfloat16 or float32"
        )
    return values.float()


def as_scores(values: torch.Tensor) -> Matrix:
    """On our scale of 100."""
    return 100 * values.cpu().numpy().astype(np.float64)


@contextmanager
def loading(kind: str, name: str, extra: str | None = None) -> Iterator[None]:
    """Turn a failure to load a model into an error that names it.

    `extra` is our extra that installs its library, where that is not called as the `kind` is.
    """
    try:
        yield
    except ImportError as error:
        reason = f"{first_line(error)}; run pip install 'fairseq_wumbr[{extra or kind.lower()}]'"
    except Exception as error:  # The hub, YAML, torch and transformers each have their own kinds.
        reason = first_line(error)
    else:
        return
    raise WumbrError(f"cannot load the {kind} model {name}: {reason}")


@contextmanager
def keeping_root_logger() -> Iterator[None]:
    """Importing COMET switches on every library's INFO messages, and warns of its own imports."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
            yield
    finally:
        root.setLevel(level)
        root.handlers = handlers


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
