"""The few operations that the fast decoder is made of, and the buffers that they work in.

`cpu_ops.py` and `torch_ops.py` implement them. `__init__.py` explains the letters in the shapes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.decoding.search import StepOptions


class Workspace:
    """Named buffers that are reused from step to step, since fresh memory costs page faults.

    Growing past `limit` bytes raises `MemoryError`, as if the machine had no more.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, limit: float = math.inf) -> None:
        self.device, self.dtype, self.limit = device, dtype, limit
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[str, Tensor] = {}  # what `get` last returned, since each layer asks again

    def get(self, name: str, *shape: int) -> Tensor:
        """A contiguous tensor with undefined contents, valid until `name` is asked for again."""
        if name in self._views and self._views[name].shape == shape:
            return self._views[name]
        self._views.pop(name, None)
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].numel() < size:
            self._buffers.pop(name, None)
            self.fresh(name, size + size // 4)
        self._views[name] = self._buffers[name][:size].view(shape)
        return self._views[name]

    def table(self, name: str, members: int, rows: int, columns: int, keep: int) -> Tensor:
        """A tensor [members, at least `rows`, columns] whose first `keep` rows are as they were."""
        old = self._buffers.get(name)
        if old is None or old.shape[::2] != (members, columns) or old.shape[1] < rows:
            grown = self.fresh(name, members, self._room_for(rows), columns)
            if old is not None and keep:
                grown[:, :keep] = old[:, :keep]
        return self._buffers[name]

    def _room_for(self, rows: int) -> int:
        """On a CPU without a limit, ask for plenty: pages cost nothing until they are touched."""
        if self.device.type == "cpu" and self.limit == math.inf:
            return 4 * rows
        return rows + rows // 2

    def clear(self) -> None:
        self._buffers.clear()
        self._views.clear()

    def send(self, tensor: Tensor) -> Tensor:
        """Copy to the device. Going through pinned memory spares the host a wait."""
        if self.device.type == "cpu":
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def fresh(self, name: str, *shape: int) -> Tensor:
        """A new tensor with undefined contents. The old one still counts against the limit."""
        held = sum(buffer.nbytes for buffer in self._buffers.values())
        if held + math.prod(shape) * self.dtype.itemsize > self.limit:
            raise MemoryError(f"the search needs more than {self.limit / 1e9:.3g} GB")
        self._buffers[name] = torch.empty(shape, device=self.device, dtype=self.dtype)
        return self._buffers[name]


@dataclass(frozen=True)
class Affine:
    """The members' weights of a linear layer, from `Ops.prepared`, and its biases [M, 1, out].

    A norm has both as [M, 1, D]. Weights that were rounded to integers have `scales` [M, out].
    """

    weight: Tensor
    bias: Tensor
    scales: Tensor | None = None

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """For the CPU's kernels: the same memory."""
        return self.weight.numpy(), self.bias.numpy()


class Ops(Protocol):
    """Weights and activations are on the device. All other tensors are on the host."""

    work: Workspace
    #: The most members to stack when they belong to different groups.
    stacked_members: int
    #: The most hypothesis tokens that are worth having in one chunk.
    chunk_tokens: int
    #: True if attention is that of `torch_attention.py`, False for `cpu_attention.py`.
    on_grid: bool
    #: True if `prepared` keeps every value. Token tables then go through it as well, so that a
    #: table can be the output layer too.
    prepares_tables: bool
    #: `prepared` may pad a weight's outputs to a multiple of this.
    panel: int

    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """One member's weight [out, in] as `linear` reads it, and any scales [out].

        That may be `weight` itself, or a matrix in another order or precision.
        """

    def look_up(self, table: Tensor, tokens: np.ndarray) -> Tensor:
        """The embeddings [M, R, D] of `tokens` [M or 1, R] in each member's token table."""

    def linear(
        self, x: Tensor, layer: Affine, out: Tensor, relu: bool = False, add: bool = False
    ) -> Tensor:
        """Write x [M, R, in] Wᵀ + b to `out` [M, R, out], or add it there. Returns `out`."""

    def norm(self, x: Tensor, layer: Affine, epsilon: float, out: Tensor) -> Tensor:
        """Layer normalisation of x [M, R, D] into `out`, which may be x. Returns `out`."""

    def activate(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """function(x), which may overwrite x."""

    def draw(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sample tokens [G, A], with their log-probabilities, from the features x [M, R, D].

        Each sample inverts the CDF of its row, in the sorted `rows` [G, A], at `uniform` [G, A].
        A row that is not finite gives the end of the sentence, with log-probability -inf.
        """

    def extend(
        self, x: Tensor, output: Affine, options: StepOptions, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The `count` best continuations of the beams whose scores are `totals` [G, B, K].

        Returns their scores [G, B, count], best first, and their indices, beam * V + token.
        """

    def score(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        """Each member's log-probability [M, A] of `tokens` [A] after the sorted `rows` [A].

        Of the options, only the temperature applies.
        """
