"""Buffers that are reused from step to step, within a memory limit."""

import math

import torch
from torch import Tensor


class Workspace:
    """Named buffers that only grow. Fresh memory would cost a page fault for every 4 kB.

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
        """Without a limit a table grows in few steps, since pages that are not touched are free."""
        if self.device.type == "cpu" and self.limit == math.inf:
            return 4 * rows
        return rows + rows // 2

    def clear(self) -> None:
        self._buffers.clear()
        self._views.clear()

    def send(self, tensor: Tensor) -> Tensor:
        """From the host to the device. Only from pinned memory does that not make the host wait."""
        if self.device.type == "cpu":
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def fresh(self, name: str, *shape: int) -> Tensor:
        """A new tensor with undefined contents. The limit allows for copying from the old one."""
        held = sum(buffer.nbytes for buffer in self._buffers.values())
        if held + math.prod(shape) * self.dtype.itemsize > self.limit:
            raise MemoryError(f"the search needs more than {self.limit / 1e9:.3g} GB")
        self._buffers[name] = torch.empty(shape, device=self.device, dtype=self.dtype)
        return self._buffers[name]
