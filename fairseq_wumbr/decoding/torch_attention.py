"""The Transformer's attention on a GPU, with torch's fused attention and a mask.

Each member has a *line* of slots for each sentence. Each of the sentence's rows writes its keys and
values to one slot, and attends to the whole line, with a mask that hides all but its own prefix. So
no step copies keys and values for each row. For attention, the rows are arranged in a *grid* of L
lines with W *places* each.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.decoding.search import Search
from fairseq_wumbr.decoding.stacked_weights import Architecture
from fairseq_wumbr.decoding.torch_ops import TorchOps, attend
from fairseq_wumbr.decoding.transformer import Transformer

# Fused attention copies a mask whose rows do not start at a multiple of this many entries.
MASK_ALIGNMENT = 16
# A full table grows by this factor.
GROWTH = 1.5
# A batched product with a bias is two kernels on a GPU, of which the first writes the bias. For
# these layers, `_prime` writes the biases of all the decoder's layers in one kernel.
PRIMED = ("self_attn.qkv_proj", "encoder_attn.q_proj", "fc1")


class GridTransformer(Transformer):
    _ops: TorchOps

    def _begin_search(self) -> None:
        self._member = np.arange(self._stack.members)[:, None]
        stack, work = self._stack, self._ops.work
        work.clear()
        self._encoded_positions = torch.ones_like(self._real)
        lines, length = stack.members * self.batch, self._real.shape[1]
        mask = torch.full((self.batch, _aligned(length)), -math.inf, dtype=work.dtype)
        mask[:, :length].masked_fill_(self._real, 0)
        self._source_mask = work.send(mask.repeat(stack.members, 1))

        self._lines = np.arange(lines)  # of member m's sentence b, at m B + b
        self._filled = np.zeros(lines, np.int64)  # each line's number of slots in use
        self._last_places = self._lines.reshape(stack.members, self.batch)  # [M, R]
        self._slots = torch.empty(lines, 0, dtype=torch.long, device=work.device)  # [L W, T]

        layers = range(stack.architecture.decoder.layers)
        self._names = {kind: [f"decoder.layers.{i}.{kind}" for i in layers] for kind in PRIMED}
        self._biases = {
            kind: torch.stack([stack[name].bias for name in names])
            for kind, names in self._names.items()
        }
        self._primed: dict[str, Tensor] = {}

    def _keep_source(self, x: Tensor) -> None:
        side, work = self._stack.architecture.decoder, self._ops.work
        work.clear()  # of the encoder's buffers
        lines, length = len(self._filled), self._real.shape[1]
        self._sources = work.fresh("sources", side.layers, lines, length, 2 * side.width)
        for index in range(side.layers):
            layer = self._stack[f"decoder.layers.{index}.encoder_attn.kv_proj"]
            self._ops.linear(x, layer, self._sources[index].view(len(x), -1, 2 * side.width))
        self._prefixes = self._new_prefixes(lines, _first_capacity(length, self._search))

    def _begin_step(self, parents: np.ndarray) -> None:
        sentences = self._by_member(self._sentences)
        used = np.flatnonzero(sentences < self.batch)  # among all M R rows
        owners = (self._member * self.batch + sentences).ravel()[used]
        self._make_room(np.bincount(self._lines[owners], minlength=len(self._filled)))

        lines = self._lines[owners]
        counts = np.bincount(lines, minlength=len(self._filled))
        ranks = np.arange(len(used)) - (counts.cumsum() - counts)[lines]
        slots = self._filled[lines] + ranks
        self._filled += counts
        self._width, self._length = int(counts.max()), int(slots.max()) + 1

        # An unused row reads the first place, and writes to a slot that nothing reads.
        capacity = self._prefixes.shape[2]
        places, targets = np.zeros(sentences.size, np.int64), np.full(sentences.size, capacity - 1)
        places[used], targets[used] = lines * self._width + ranks, lines * capacity + slots
        # An empty place repeats the first row that is in use.
        occupants = np.zeros(len(counts) * self._width, np.int64)
        occupants[places[used]] = np.arange(len(used))
        rows = used[occupants]
        before = self._last_places[self._member, self._by_member(parents)].ravel()[rows]
        self._last_places = places.reshape(sentences.shape)

        sent = self._send(places, targets, rows, before, slots[occupants])
        self._places, self._targets, self._rows, parent_places, newest = sent
        self._slots = torch.cat([self._slots.index_select(0, parent_places), newest[:, None]], 1)
        self._prefix_mask = self._mask() if self._width <= self._ops.masked_rows else None
        self._prime(sentences.shape[1])

    def _make_room(self, counts: np.ndarray) -> None:
        """Make room for `counts` [L] more slots.

        When a line is full, or half of the lines have ended, the unfinished ones move to new
        tables.
        """
        kept = np.flatnonzero(counts)
        capacity, needed = self._prefixes.shape[2], int((self._filled + counts)[kept].max()) + 1
        if needed > capacity:
            capacity = int(GROWTH * needed)
        elif 2 * len(kept) > len(counts):
            return
        self._lines = ((counts > 0).cumsum() - 1)[self._lines]  # ended lines are never looked up
        self._filled = self._filled[kept]
        (index,), length = self._send(kept), int(self._filled.max())

        old, self._prefixes = self._prefixes, self._new_prefixes(len(kept), capacity)
        torch.index_select(old[:, :, :length], 1, index, out=self._prefixes[:, :, :length])
        old, shape = self._sources, self._sources.shape
        self._sources = self._ops.work.fresh("sources", shape[0], len(kept), *shape[2:])
        torch.index_select(old, 1, index, out=self._sources)
        self._source_mask = self._source_mask.index_select(0, index)

    def _new_prefixes(self, lines: int, capacity: int) -> Tensor:
        """[layers, L, slots, 2 D]. It starts as zeros, since a mask does not hide a NaN."""
        side = self._stack.architecture.decoder
        shape = side.layers, lines, capacity, 2 * side.width
        return self._ops.work.fresh("prefixes", *shape).zero_()

    def _send(self, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        """To the device, in one copy."""
        joined = self._ops.work.send(torch.from_numpy(np.concatenate(arrays)))
        return joined.split([len(array) for array in arrays])

    def _mask(self) -> Tensor:
        """[L, 1, W, slots]: 0 for the slots of each place's prefix, and -inf for the others."""
        mask = self._ops.work.get("mask", len(self._slots), _aligned(self._length))
        mask.fill_(-math.inf).scatter_(1, self._slots, 0)
        return mask.view(len(self._filled), 1, self._width, -1)[..., : self._length]

    def _prime(self, rows: int) -> None:
        self._primed.clear()
        for kind, biases in self._biases.items():
            outputs = self._ops.work.get(kind, *biases.shape[:2], rows, biases.shape[3])
            self._primed.update(zip(self._names[kind], outputs.copy_(biases), strict=True))

    def _linear(self, x: Tensor, layer: str, buffer: str, width: int, relu: bool = False) -> Tensor:
        if layer not in self._primed:
            return super()._linear(x, layer, buffer, width, relu)
        out = self._primed[layer].baddbmm_(x, self._stack[layer].weight.mT)
        return out.relu_() if relu else out

    def _encoder_attention(self, h: Tensor, index: int) -> Tensor:
        side, length = self._stack.architecture.encoder, self._real.shape[1]
        joined = self._linear(
            h, f"encoder.layers.{index}.self_attn.qkv_proj", "qkv", 3 * side.width
        )
        query, memory = joined.view(-1, length, 3 * side.width).tensor_split([side.width], 2)
        mask = self._source_mask[:, None, None, :length]
        return attend(query, memory, side.heads, mask).view_as(h)

    def _prefix_attention(self, h: Tensor, index: int) -> Tensor:
        side, table = self._stack.architecture.decoder, self._prefixes[index]
        joined = self._linear(
            h, f"decoder.layers.{index}.self_attn.qkv_proj", "qkv", 3 * side.width
        )
        query, own = joined.flatten(0, 1).tensor_split([side.width], 1)
        table.flatten(0, 1).index_copy_(0, self._targets, own)
        grid = self._to_grid(query)
        if self._prefix_mask is not None:
            context = attend(grid, table[:, : self._length], side.heads, self._prefix_mask)
        else:
            context = attend(grid.view(-1, 1, side.width), self._gathered(table), side.heads)
        return self._from_grid(context).view_as(h)

    def _gathered(self, table: Tensor) -> Tensor:
        """A copy [L W, T, 2 D] of each place's keys and values, where a mask is too slow."""
        lines, _, width = table.shape
        slots = self._slots.view(lines, -1, 1).expand(-1, -1, width)
        seen = torch.gather(table, 1, slots, out=self._ops.work.get("seen", *slots.shape))
        return seen.view(len(self._slots), -1, width)

    def _source_attention(self, h: Tensor, index: int) -> Tensor:
        side, memory = self._stack.architecture.decoder, self._sources[index]
        query = self._linear(h, f"decoder.layers.{index}.encoder_attn.q_proj", "query", side.width)
        mask = self._source_mask[:, None, None, : memory.shape[1]]
        context = attend(self._to_grid(query.flatten(0, 1)), memory, side.heads, mask)
        return self._from_grid(context).view_as(h)

    def _to_grid(self, rows: Tensor) -> Tensor:
        """[M R, D] -> [L, W, D]."""
        return rows.index_select(0, self._rows).view(len(self._filled), self._width, -1)

    def _from_grid(self, grid: Tensor) -> Tensor:
        """[L, W, D] -> [M R, D]."""
        return grid.flatten(0, 1).index_select(0, self._places)


def line_bytes(architecture: Architecture, itemsize: int, length: int, search: Search) -> int:
    """About the most memory that one member takes for a sentence of `length` tokens."""
    side, capacity = architecture.decoder, _first_capacity(length, search)
    # While the tables grow, the old and the new ones exist.
    tables = side.layers * 2 * side.width * ((1 + GROWTH) * capacity + 2 * length)
    activations = (side.layers + 1) * (4 * side.width + side.hidden) + capacity
    decoding = itemsize * (tables + GROWTH * search.size * activations)
    # For each entry of the vocabulary: a logit, then float32 scores and masses, and their sorting.
    entry = GROWTH * itemsize + 4
    if search.sampling:
        entry += 28 if search.truncation.top_p else 8
    encoder = architecture.encoder
    encoding = itemsize * GROWTH * length * (8 * encoder.width + 2 * encoder.hidden)
    return int(max(encoding, decoding + search.size * search.vocabulary.size * entry))


def _first_capacity(length: int, search: Search) -> int:
    """Enough slots for hypotheses a little longer than the source, and one for unused rows."""
    return search.size * search.likely_length(length) + 1


def _aligned(length: int) -> int:
    return length + -length % MASK_ALIGNMENT
