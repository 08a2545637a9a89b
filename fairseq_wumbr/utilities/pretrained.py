"""What loading COMET and LaBSE have in common: the device, and one message for any failure."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fairseq_wumbr.core.errors import WumbrError


def choose_device(name: str | None) -> torch.device:
    """The named device, or a GPU where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # Even AssertionError, from a torch built without CUDA.
        raise WumbrError(f"cannot use the device {name}: {first_line(error)}") from None


@contextmanager
def loading(kind: str, name: str) -> Iterator[None]:
    """Turn a failure to load a model into an error that names it. `kind` also names the extra."""
    try:
        yield
    except ImportError as error:
        reason = f"{first_line(error)}; run pip install 'fairseq_wumbr[{kind.lower()}]'"
    except Exception as error:  # The hub, YAML, torch and transformers each have their own kinds.
        reason = first_line(error)
    else:
        return
    raise WumbrError(f"cannot load the {kind} model {name}: {reason}")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
