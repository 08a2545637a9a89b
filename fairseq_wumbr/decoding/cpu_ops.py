"""The decoder's operations as C++ kernels, for float32 on a CPU. `ops.Ops` has the shapes.

They serve one group at a time: on a CPU, stacking groups saves no work and wastes the cache.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.decoding.cpu_products import PRODUCTS
from fairseq_wumbr.decoding.ops import Affine, Attention
from fairseq_wumbr.decoding.search import StepRules
from fairseq_wumbr.decoding.workspace import Workspace
from fairseq_wumbr_native import decoder as native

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
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens, scores = torch.empty_like(rows), torch.empty_like(uniform)
        arrays = rows.numpy(), uniform.numpy(), tokens.numpy(), scores.numpy()
        step, limits = _native(rules, len(x)), _limits(rules)
        for block, logits in self._logits(x, output, rules, together=1):
            own = None if limits is None else limits[block]
            self._kernels.draw(logits, step, own, block.start, *arrays, self._threads)
        return tokens, scores

    def extend(
        self, x: Tensor, output: Affine, rules: StepRules, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        _, batch, beams = totals.shape
        scores, indices = (
            torch.empty(1, batch, count),
            torch.empty(1, batch, count, dtype=torch.long),
        )
        arrays = totals.numpy(), scores.numpy(), indices.numpy()
        step, limits = _native(rules, len(x)), _limits(rules)
        for block, logits in self._logits(x, output, rules, together=beams):
            parts = (array[0, block] for array in arrays)
            own = None if limits is None else limits[block.start * beams : block.stop * beams]
            self._kernels.extend(logits, step, own, *parts, self._threads)
        return scores, indices

    def score(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        scores = torch.empty(len(x), len(rows))
        for block, padded in self._logits(x, output, rules, together=1):
            logits = torch.from_numpy(padded)[..., : rules.vocabulary.size]
            if rules.temperature != 1:
                logits /= rules.temperature
            inside = slice(*np.searchsorted(rows.numpy(), [block.start, block.stop]))
            scores[:, inside] = logits.log_softmax(-1)[
                :, rows[inside] - block.start, tokens[inside]
            ]
        return scores

    def _logits(
        self, x: Tensor, output: Affine, rules: StepRules, together: int
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Blocks of logits, each with its slice of the runs of `together` rows that it holds."""
        members, rows, _ = x.shape
        columns = rules.vocabulary.size + -rules.vocabulary.size % self._kernels.SPAN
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


def _limits(rules: StepRules) -> np.ndarray | None:
    return None if rules.limits is None else rules.limits[0].contiguous().numpy()


def _native(rules: StepRules, members: int) -> native.Rules:
    vocabulary, truncation = rules.vocabulary, rules.truncation
    return native.Rules(
        vocabulary.size,
        vocabulary.pad,
        vocabulary.unk,
        vocabulary.eos,
        rules.temperature,
        rules.unk_penalty,
        rules.may_end,
        rules.must_end,
        truncation.top_k,
        truncation.top_p,
        truncation.epsilon,
        rules.log_shares(members),
    )
