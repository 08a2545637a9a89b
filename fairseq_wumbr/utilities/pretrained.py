"""What the neural utilities share in running a pretrained encoder.

They load it with one clear error for any failure, encode each distinct string once, in batches of
similar length, and use oneDNN for its linear layers on a CPU.
"""

import logging
import platform
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.protocol import Matrix

# Loading a model, and reading its output.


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
    """A model's output in float32. Refuses NaN and infinity."""
    if not values.isfinite().all():
        raise WumbrError(
            "a neural utility's model gave NaN or infinity; if it ran in float16, which can "
            "overflow, set the neural precision to bfloat16 or float32"
        )
    return values.float()


def as_scores(values: torch.Tensor) -> Matrix:
    """A model's values, multiplied by 100 to match the scale of BLEU and chrF."""
    return 100 * values.cpu().numpy().astype(np.float64)


@contextmanager
def loading(kind: str, name: str, extra: str | None = None) -> Iterator[None]:
    """Turn a failure to load a model into an error that names it.

    `extra` names the pip extra that installs the model's library. It defaults to `kind`.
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
    """Undo the side effects of importing COMET: INFO messages from all libraries, and a warning."""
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


# Encoding each string once, in batches of similar length.


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T")
E = TypeVar("E", bound=Sized)

# The tokens in one batch, with padding. On a CPU, larger batches only lose time to padding.
BATCH_TOKENS = {"cpu": 512, "accelerator": 8192}
# Pools are encoded together until they have this many distinct strings.
GROUP_TEXTS = 1024
# The most memory that one model's cached embeddings may take, unless one call needs more.
CACHE_BYTES = 256 * 2**20


class EmbeddingCache(Generic[E]):
    """Remembers what `encode` gave for the latest strings, whichever pool they came from."""

    def __init__(self, encode: Callable[[list[str]], Iterable[tuple[str, E]]]):
        self._encode = encode
        self._held: OrderedDict[str, E] = OrderedDict()
        self._bytes = 0
        self._lock = Lock()  # threads may share a `Reranker`

    def get(self, texts: Iterable[str]) -> dict[str, E]:
        with self._lock:
            return self._get(texts)

    def _get(self, texts: Iterable[str]) -> dict[str, E]:
        wanted = dict.fromkeys(texts)
        if missing := [text for text in wanted if text not in self._held]:
            for text, embedding in self._encode(missing):
                self._held[text] = embedding
                self._bytes += embedding.nbytes
        for text in wanted:
            self._held.move_to_end(text)
        while self._bytes > CACHE_BYTES and len(self._held) > len(wanted):
            self._bytes -= self._held.popitem(last=False)[1].nbytes
        return {text: self._held[text] for text in wanted}


def stacked(embeddings: dict[str, Tensor], texts: Sequence[str]) -> Tensor:
    """The embeddings of `texts` as one tensor [texts, D]."""
    return torch.stack([embeddings[text] for text in texts])


def in_groups(
    batch: Sequence[T], texts_of: Callable[[T], Iterable[str]]
) -> Iterator[tuple[list[T], list[str]]]:
    """Consecutive items of `batch` with their distinct strings, so small pools share batches."""
    group: list[T] = []
    texts: dict[str, None] = {}
    for each in batch:
        group.append(each)
        texts.update(dict.fromkeys(texts_of(each)))
        if len(texts) >= GROUP_TEXTS:
            yield group, list(texts)
            group, texts = [], {}
    if group:
        yield group, list(texts)


def batches_by_length(
    lengths: Sequence[int], device: torch.device, times: int = 1
) -> Iterator[list[int]]:
    """The indices of `lengths`, in batches of similar length.

    With padding, a batch has at most `times` × `BATCH_TOKENS` tokens, unless it is a single text.
    """
    budget = times * BATCH_TOKENS["cpu" if device.type == "cpu" else "accelerator"]
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


# Linear layers through oneDNN, which torch ships but does not use for them on x86 CPUs.
#
# On AMD processors it is much faster than MKL, the usual library. Both compute in float32.

# The operator that torch.compile emits for this job. It has no public name.
_AVAILABLE = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for inference on any device."""
    if _AVAILABLE and x.is_cpu and x.dtype == torch.float32:
        # A sliced weight would send it down a path that is hundreds of times slower.
        return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_onednn(model: nn.Module) -> None:
    """Make every linear layer of `model` call `linear`."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
