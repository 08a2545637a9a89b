"""The decoder's operations as C++ kernels, for float32 on a CPU. `ops.Ops` has the shapes.

They serve one group at a time: on a CPU, stacking groups saves no work and wastes the cache.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding.cpu_products import PRODUCTS
from fairseq_wumbr.decoding.ops import Affine, Workspace
from fairseq_wumbr.decoding.search import StepOptions
from fairseq_wumbr.decoding.token_averaging import log_shares
from fairseq_wumbr_native import decoder as native

# Logits are made and used a block of rows at a time. A small output layer stays in the L3 cache,
# so each thread can take few enough rows to keep their logits in its L2. A large one has to be
# fetched from memory for each block, which takes more rows to pay for, as far as their logits fit.
SMALL_LAYER_BYTES = 2**23
ROWS_PER_THREAD = 48
ROWS_OF_A_LARGE_LAYER = 300
MOST_LOGITS = 26_000_000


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
        self._products = PRODUCTS[precision](self._kernels, self._threads)
        self.prepares_tables = precision == "float32"
        self.panel: int = self._kernels.PANEL

    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._products.prepared(weight.float().contiguous())

    def look_up(self, table: Tensor, tokens: np.ndarray) -> Tensor:
        member = np.arange(len(table))[:, None]
        if not self.prepares_tables:
            return torch.from_numpy(table.numpy()[member, tokens])
        strips = table.unflatten(2, (-1, self._kernels.LANES)).numpy()
        strip, lane = np.divmod(tokens, self._kernels.LANES)
        return torch.from_numpy(np.ascontiguousarray(strips[member, strip, :, lane]))

    def linear(
        self, x: Tensor, layer: Affine, out: Tensor, relu: bool = False, add: bool = False
    ) -> Tensor:
        self._products.multiply(x.numpy(), layer, out.numpy(), relu, add)
        return out

    def norm(self, x: Tensor, layer: Affine, epsilon: float, out: Tensor) -> Tensor:
        self._kernels.norm(x.numpy(), *layer.arrays, out.numpy(), epsilon, self._threads)
        return out

    def activate(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        if function is not F.gelu:
            return function(x)
        self._kernels.gelu(x.numpy(), self._threads)
        return x

    def attend_to_prefix(
        self, query: Tensor, keys: Tensor, values: Tensor, slots: np.ndarray, heads: int
    ) -> Tensor:
        """The context [M, R, D] of query [M, R, D] over keys and values [M, slots, D].

        Each row attends to its own `slots` [R, T], an int32 array.
        """
        out = self.work.get("context", *query.shape)
        arrays = query.numpy(), keys.numpy(), values.numpy(), slots, out.numpy()
        self._kernels.attend_to_prefix(*arrays, heads, self._threads)
        return out

    def source_size(self, lengths: np.ndarray, heads: int, width: int) -> int:
        """The size of what `arrange_source` writes for each member."""
        return self._kernels.source_size(lengths, heads, width)

    def arrange_source(
        self, keys: Tensor, values: Tensor, lengths: np.ndarray, heads: int, out: Tensor
    ) -> None:
        """Write keys and values [M, tokens, D] to `out` [M, 1, size], for `attend_to_source`.

        The tokens are those of sentences with these `lengths` [B], one after another.
        """
        arrays = keys.numpy(), values.numpy(), lengths, out.numpy()
        self._kernels.arrange_source(*arrays, heads, self._threads)

    def attend_to_source(
        self, query: Tensor, source: Tensor, lengths: np.ndarray, sentences: np.ndarray, heads: int
    ) -> Tensor:
        """The context [M, R, D] of query [M, R, D], whose rows are of the sorted `sentences`."""
        out = self.work.get("context", *query.shape)
        arrays = query.numpy(), source.numpy(), lengths, sentences, out.numpy()
        self._kernels.attend_to_source(*arrays, heads, self._threads)
        return out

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
            block = min(ROWS_OF_A_LARGE_LAYER, max(ROWS_PER_THREAD, MOST_LOGITS // columns))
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
