"""The matrix products of `CpuOps`, in each `--mbr-precision`.

Inputs and results are float32 in all of them. In float32 the product is our own kernel, and in the
others it is torch's, which oneDNN computes.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding.ops import Affine
from fairseq_wumbr.decoding.workspace import Workspace

# (x [M, R, in], out [M, R, at least the layer's outputs], relu, add), as in `Ops.linear`
Product = Callable[[np.ndarray, np.ndarray, bool, bool], None]

# So many rows are rounded, multiplied and scaled back together, while they are in the cache.
BLOCK_ROWS = 512


class Products(Protocol):
    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """As `Ops.pack`."""

    def of(self, layer: Affine) -> Product:
        """The product with a packed layer."""


class Float32Products:
    def __init__(self, kernels: Any, work: Workspace, threads: int) -> None:
        self._kernels, self._threads = kernels, threads

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """[out, in] -> [panels, in, PANEL], so that the kernel reads straight through."""
        extra = -len(weight) % self._kernels.PANEL
        if extra:
            weight, bias = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra))
        return weight.unflatten(0, (-1, self._kernels.PANEL)).mT, bias

    def of(self, layer: Affine) -> Product:
        weight, bias = layer.weight.numpy(), layer.bias.numpy()
        weight = weight.reshape(*weight.shape[:2], -1)

        def product(x: np.ndarray, out: np.ndarray, relu: bool, add: bool) -> None:
            self._kernels.linear(x, weight, bias, out, relu, add, self._threads)

        return product


class Int8Products:
    """Each row of the weights and of the input has its own scale, so a batch changes no result."""

    def __init__(self, kernels: Any, work: Workspace, threads: int) -> None:
        self._kernels, self._work, self._threads = kernels, work, threads

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The rounded weights, and their scales and the bias together [2, out]."""
        rounded, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
        exact = weight.float().contiguous().numpy()
        self._kernels.quantise(exact, rounded.numpy(), scales.numpy(), self._threads)
        return rounded, torch.stack([scales, bias.float()])

    def of(self, layer: Affine) -> Product:
        kernels, threads, terms = self._kernels, self._threads, layer.bias.numpy()
        _, outputs, inputs = layer.weight.shape

        def product(x: np.ndarray, out: np.ndarray, relu: bool, add: bool) -> None:
            for member, block in _blocks(x):
                rows = block.stop - block.start
                rounded = _buffer(self._work, "rounded", torch.int8, rows, inputs)
                sums = _buffer(self._work, "sums", torch.int32, rows, outputs)
                scales = np.empty(rows, np.float32)
                kernels.quantise(x[member, block], rounded.numpy(), scales, threads)
                torch._int_mm(rounded, layer.weight[member].T, out=sums)
                result = out[member, block]
                kernels.dequantise(
                    sums.numpy(), scales, *terms[member, 0], result, relu, add, threads
                )

        return product


class Bfloat16Products:
    def __init__(self, kernels: Any, work: Workspace, threads: int) -> None:
        pass

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The weights pose as integers, which a `Stack` does not convert."""
        return weight.bfloat16().view(torch.int16), bias

    def of(self, layer: Affine) -> Product:
        weights = layer.weight.view(torch.bfloat16)

        def product(x: np.ndarray, out: np.ndarray, relu: bool, add: bool) -> None:
            for member, block in _blocks(x):
                sums = F.linear(torch.from_numpy(x[member, block]).bfloat16(), weights[member])
                y = sums.float().add_(layer.bias[member])
                result = torch.from_numpy(out[member, block, : y.shape[1]])
                if relu:
                    y.relu_()
                if add:
                    result.add_(y)
                else:
                    result.copy_(y)

        return product


PRODUCTS: dict[str, Callable[[Any, Workspace, int], Products]] = {
    "float32": Float32Products,
    "bfloat16": Bfloat16Products,
    "int8": Int8Products,
}


def _blocks(x: np.ndarray) -> list[tuple[int, slice]]:
    """Each member's rows, in blocks of about equal size."""
    members, rows, _ = x.shape
    count = -(-rows // BLOCK_ROWS)
    return [
        (member, slice(rows * block // count, rows * (block + 1) // count))
        for member in range(members)
        for block in range(count)
    ]


def _buffer(work: Workspace, name: str, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    """[rows, columns] of a type that is no wider than the workspace's floats."""
    return work.get(name, rows * columns).view(dtype)[: rows * columns].view(rows, columns)
