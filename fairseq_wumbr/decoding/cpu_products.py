"""The matrix products of `CpuOps`, in each `--mbr-precision`.

Inputs and results are float32 in all of them. Our own kernels multiply in float32 and int8, and
torch's oneDNN in bfloat16.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.huge_pages import empty_on_huge_pages
from fairseq_wumbr.decoding.ops import Affine
from fairseq_wumbr_native import decoder as native

Array = np.ndarray

# In the reduced precisions, this many rows are rounded, multiplied and scaled back together.
BLOCK_ROWS = 1024
# A thread takes a few tenths of a second for this many multiplications.
CALL_PRODUCTS = 10**10


class Products(ABC):
    def __init__(self, kernels: Any, threads: int) -> None:
        self._kernels, self._threads = kernels, threads

    @abstractmethod
    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `Ops.prepared`."""

    @abstractmethod
    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        """As `Ops.linear`. `out` may have spare columns."""

    def _strips(self, weight: Tensor) -> Tensor:
        """[out, in] -> [strips, in * lanes], in the order in which our kernels read."""
        (outputs, inputs), lanes = weight.shape, self._kernels.LANES
        count = (outputs + -outputs % self._kernels.PANEL) // lanes
        strips = empty_on_huge_pages((count, inputs * lanes), weight.dtype)
        self._kernels.make_strips(weight.numpy(), strips.numpy(), self._threads)
        return strips


class Float32Products(Products):
    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._strips(weight), None

    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        # Python handles Ctrl-C only between calls, and a large encoder's product takes seconds.
        block = self._kernels.BLOCK_ROWS  # for which the kernel reads all the weights once
        rows = max(CALL_PRODUCTS // (block * layer.arrays[0].size), 1) * block * self._threads
        if x.shape[-2] <= rows:
            self._kernels.linear(x, *layer.arrays, out, relu, add, self._threads)
            return
        for start in range(0, x.shape[-2], rows):
            own, into = (each[..., start : start + rows, :] for each in (x, out))
            self._kernels.linear(own, *layer.arrays, into, relu, add, self._threads)


class Int8Products(Products):
    """`decoder_int8.h`, among the kernels, says how the factors are rounded."""

    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        outputs, inputs = weight.shape
        integers = empty_on_huge_pages((outputs, inputs + -inputs % 8), torch.int8)
        scales = torch.empty(outputs)
        self._kernels.round_weights(weight.numpy(), integers.numpy(), scales.numpy(), self._threads)
        return self._strips(integers), scales

    def multiply(self, x: Array, layer: Affine, out: Array, relu: bool, add: bool) -> None:
        assert layer.scales is not None
        (weights, biases), scales = layer.arrays, layer.scales.numpy()
        for member, block in _blocks(x):
            arrays = x[member, block], weights[member], scales[member], biases[member]
            self._kernels.linear_int8(*arrays, out[member, block], relu, add, self._threads)


class Bfloat16Products(Products):
    """The weights are kept as int16, since NumPy lacks bfloat16 and a `Stack` would convert it."""

    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        return weight.bfloat16().view(torch.int16), None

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


def check_precision(precision: str, weight: Tensor) -> None:
    """Refuse a precision that the model with this `weight` cannot use, or that would be slower."""
    if precision == "float32":
        return
    if weight.device.type != "cpu":
        raise WumbrError(
            f"--mbr-precision {precision} is for a CPU; add --cpu, or replace it by --fp16"
        )
    if weight.dtype != torch.float32:
        raise WumbrError(f"--mbr-precision {precision} cannot go with --fp16; drop one of them")
    int8_pays = native.SUPPORTED[-1] is not native.portable
    if precision == "int8" and not int8_pays:
        raise WumbrError(
            "--mbr-precision int8 would be slower than float32 here, since it needs a processor"
            " with AVX2 and kernels that GCC built; drop the flag"
        )
    if precision == "bfloat16" and not torch.cpu._is_avx512_bf16_supported():
        raise WumbrError(
            "--mbr-precision bfloat16 would be slower than float32 here, since this processor lacks"
            f" AVX-512 BF16; drop the flag{', or give int8' if int8_pays else ''}"
        )
