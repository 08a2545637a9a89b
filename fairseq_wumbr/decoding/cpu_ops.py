"""The decoder's operations as C++ kernels, for float32 on a CPU. `ops.Ops` has the shapes.

They serve one group at a time: on a CPU, stacking groups saves no work and wastes the cache.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.ops import Affine, Attention, Workspace
from fairseq_wumbr.decoding.search import StepOptions
from fairseq_wumbr.decoding.token_averaging import log_shares
from fairseq_wumbr_native import decoder as native

logger = logging.getLogger(__name__)

# Logits are made and used a block of rows at a time. A small output layer stays in the L3 cache,
# so each thread can take few enough rows to keep their logits in its L2. A large one has to be
# fetched from memory for each block, which takes more rows to pay for.
SMALL_LAYER_BYTES = 2**23
ROWS_PER_THREAD = 48
ROWS_OF_A_LARGE_LAYER = 288


class CpuOps:
    stacked_members = 1
    # More rows at once make a CPU no faster.
    chunk_tokens = 2**16
    on_grid = False

    def __init__(
        self, work: Workspace, instruction_set: int = -1, precision: str = "float32"
    ) -> None:
        self.work = work
        self._kernels = native.SUPPORTED[instruction_set]
        self._threads = torch.get_num_threads()
        self._products = PRODUCTS[precision](self._kernels, work, self._threads)

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return self._products.pack(weight, bias)

    def linear(
        self, x: Tensor, layer: Affine, out: Tensor, relu: bool = False, add: bool = False
    ) -> Tensor:
        self._products.multiply(x.numpy(), layer, out.numpy(), relu, add)
        return out

    def norm(self, x: Tensor, layer: Affine, epsilon: float, out: Tensor) -> Tensor:
        self._kernels.norm(x.numpy(), *layer.arrays, out.numpy(), epsilon, self._threads)
        return out

    def source_attention(self, sentences: Tensor, real: Tensor, most: int) -> Attention:
        slots = real.numpy().cumsum(dtype=np.int32).reshape(real.shape) - 1
        slots[~real.numpy()] = -1
        return self.prefix_attention(torch.from_numpy(slots[sentences.numpy()]))

    def prefix_attention(self, slots: Tensor) -> Attention:
        def attend(query: Tensor, memory: Tensor, heads: int) -> Tensor:
            out = self.work.get("context", *query.shape)
            arrays = query.numpy(), memory.numpy(), slots.numpy(), out.numpy()
            self._kernels.attend(*arrays, heads, self._threads)
            return out

        return attend

    def draw(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, scores = torch.empty_like(rows), torch.empty_like(uniform)
        arrays = rows.numpy(), uniform.numpy(), tokens.numpy(), scores.numpy()
        step, limits = _native(options, len(x)), _limits(options)
        for block, logits in self._logits(x, output, options, together=1):
            own = None if limits is None else limits[block]
            self._kernels.draw(logits, step, own, block.start, *arrays, self._threads)
        return tokens, scores

    def extend(
        self, x: Tensor, output: Affine, options: StepOptions, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        _, batch, beams = totals.shape
        scores, indices = (
            torch.empty(1, batch, count),
            torch.empty(1, batch, count, dtype=torch.long),
        )
        arrays = totals.numpy(), scores.numpy(), indices.numpy()
        step, limits = _native(options, len(x)), _limits(options)
        for block, logits in self._logits(x, output, options, together=beams):
            parts = (array[0, block] for array in arrays)
            own = None if limits is None else limits[block.start * beams : block.stop * beams]
            self._kernels.extend(logits, step, own, *parts, self._threads)
        return scores, indices

    def score(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        scores = torch.empty(len(x), len(rows))
        for block, padded in self._logits(x, output, options, together=1):
            logits = torch.from_numpy(padded)[..., : options.vocabulary.size]
            if options.temperature != 1:
                logits /= options.temperature
            inside = slice(*np.searchsorted(rows.numpy(), [block.start, block.stop]))
            scores[:, inside] = logits.log_softmax(-1)[
                :, rows[inside] - block.start, tokens[inside]
            ]
        return scores

    def _logits(
        self, x: Tensor, output: Affine, options: StepOptions, together: int
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The logits, block by block. Each run of `together` rows, such as a beam, is in one block.

        A block comes with the slice of those runs that it holds.
        """
        members, rows, _ = x.shape
        columns = options.vocabulary.size + -options.vocabulary.size % self._kernels.SPAN
        block = ROWS_PER_THREAD * self._threads
        if output.weight.nbytes > SMALL_LAYER_BYTES:
            block = ROWS_OF_A_LARGE_LAYER
        runs = math.ceil(block / together / self._threads) * self._threads
        # The other threads wait while Python runs, so the loop is kept free of torch's calls.
        features = x.numpy()
        room = self.work.get("logits", members * min(runs * together, rows) * columns).numpy()
        for start in range(0, rows // together, runs):
            part = features[:, start * together : (start + runs) * together]
            logits = room[: members * part.shape[1] * columns].reshape(members, -1, columns)
            self._products.multiply(part, output, logits, False, False)
            yield slice(start, start + runs), logits


def _limits(options: StepOptions) -> np.ndarray | None:
    return None if options.limits is None else options.limits[0].contiguous().numpy()


def _native(options: StepOptions, members: int) -> native.Rules:
    vocabulary, truncation = options.vocabulary, options.truncation
    return native.Rules(
        vocabulary.size,
        vocabulary.pad,
        vocabulary.unk,
        vocabulary.eos,
        options.temperature,
        options.unk_penalty,
        options.may_end,
        options.must_end,
        truncation.top_k,
        truncation.top_p,
        truncation.epsilon,
        log_shares(members, options.member_weights),
    )


# The matrix products of `CpuOps`, in each `--mbr-precision`.
#
# Inputs and results are float32 in all of them. In float32 the product is our own kernel, and in
# the others it is torch's, which oneDNN computes.


Array = np.ndarray

# In the reduced precisions, this many rows are rounded, multiplied and scaled back together.
BLOCK_ROWS = 1024
# The float32 kernel reads all the weights once for this many rows.
KERNEL_ROWS = 144
# A thread takes a few tenths of a second for this many multiplications.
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
        # Python handles Ctrl-C only between calls, and a large encoder's product takes seconds.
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
    """The weights are kept as int16, since NumPy lacks bfloat16 and a `Stack` would convert it."""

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


# The instructions that make each precision fast, and the function of torch.cpu that looks for them.
INSTRUCTIONS = {
    "bfloat16": ("AVX-512 BF16", "_is_avx512_bf16_supported"),
    "int8": ("AVX-512 VNNI", "_is_vnni_supported"),
}


def check_precision(precision: str, weight: Tensor) -> None:
    """Refuse a precision that the model with this `weight` cannot use, or warn if it is slow."""
    if precision == "float32":
        return
    if weight.device.type != "cpu":
        raise WumbrError(
            f"--mbr-precision {precision} is for a CPU; add --cpu, or replace it by --fp16"
        )
    if weight.dtype != torch.float32:
        raise WumbrError(f"--mbr-precision {precision} cannot go with --fp16; drop one of them")
    name, probe = INSTRUCTIONS[precision]
    if not getattr(torch.cpu, probe)():
        logger.warning(
            "this CPU lacks %s, so --mbr-precision %s will be slower than float32; drop the flag",
            name,
            precision,
        )
