"""The matrix products of `CpuOps`, in each `--mbr-precision`.

Inputs and results are float32 in all of them. In float32 the product is our own kernel, and in the
others it is torch's, which oneDNN computes.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding.ops import Affine
from fairseq_wumbr.decoding.workspace import Workspace

Array = np.ndarray

# So many rows are rounded, multiplied and scaled back together.
BLOCK_ROWS = 1024
# The float32 kernel reads all the weights once for so many rows.
KERNEL_ROWS = 144
# A thread takes a few tenths of a second for so many multiplications.
CALL_PRODUCTS = 10**10


class Products(ABC):
    def __init__(self, kernels: Any, work: Workspace, threads: int) -> None:
        self._kernels, self._work, self._threads = kernels, work, threads

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """As `Ops.pack`."""

    @abstractmethod
    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        """As `Ops.linear`. `out` may have spare columns."""


class Float32Products(Products):
    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """[out, in] -> [panels, in, PANEL], so that the kernel reads straight through."""
        extra = -len(weight) % self._kernels.PANEL
        if extra:
            weight, bias = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra))
        return weight.unflatten(0, (-1, self._kernels.PANEL)).mT, bias

    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        # Python hears Ctrl-C only between calls, and a large encoder's product takes seconds.
        blocks = CALL_PRODUCTS // (KERNEL_ROWS * layer.arrays[0].size)
        rows = max(blocks, 1) * KERNEL_ROWS * self._threads
        if x.shape[-2] <= rows:
            self._kernels.linear(x, *layer.arrays, out, relu, add, self._threads)
            return
        for start in range(0, x.shape[-2], rows):
            own, into = (each[..., start : start + rows, :] for each in (x, out))
            self._kernels.linear(own, *layer.arrays, into, relu, add, self._threads)


class Int8Products(Products):
    """Each row of the weights and of the input has its own scale, so a batch changes no result."""

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The rounded weights, and their scales followed by the bias [2 out]."""
        rounded, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
        exact = weight.float().contiguous().numpy()
        self._kernels.quantise(exact, rounded.numpy(), scales.numpy(), self._threads)
        return rounded, torch.cat([scales, bias.float()])

    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        _, outputs, inputs = layer.weight.shape
        for member, block in _blocks(x):
            rows = block.stop - block.start
            rounded, scales = np.empty((rows, inputs), np.int8), np.empty(rows, np.float32)
            self._kernels.quantise(x[member, block], rounded, scales, self._threads)
            sums = self._work.get("sums", rows, outputs).view(torch.int32)
            torch._int_mm(torch.from_numpy(rounded), layer.weight[member].T, out=sums)
            terms = layer.arrays[1][member].reshape(2, outputs)
            arrays = sums.numpy(), scales, *terms, out[member, block]
            self._kernels.finish_int8(*arrays, relu, add, self._threads)


class Bfloat16Products(Products):
    """NumPy lacks the type and a `Stack` would convert it, so its values pose as integers."""

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight.bfloat16().view(torch.int16), bias

    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        weights = layer.weight.view(torch.bfloat16)
        for member, block in _blocks(x):
            sums = F.linear(torch.from_numpy(x[member, block]).bfloat16(), weights[member])
            arrays = sums.view(torch.int16).numpy(), layer.arrays[1][member], out[member, block]
            self._kernels.finish_bfloat16(*arrays, relu, add, self._threads)


PRODUCTS: dict[str, type[Products]] = {
    "float32": Float32Products,
    "bfloat16": Bfloat16Products,
    "int8": Int8Products,
}


def _blocks(x: Array) -> list[tuple[int, slice]]:
    """Each member's rows, in blocks of about equal size."""
    members, rows, _ = x.shape
    count = math.ceil(rows / BLOCK_ROWS)
    return [
        (member, slice(rows * block // count, rows * (block + 1) // count))
        for member in range(members)
        for block in range(count)
    ]
