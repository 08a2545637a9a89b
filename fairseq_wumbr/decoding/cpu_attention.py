"""The Transformer's attention on a CPU, with the C++ kernels.

Each row's keys and values are appended to a table, in a *slot* of their own, and are never copied
or reordered. A row has the list of its prefix's slots, through which the kernel reads them. The
source's keys and values exist once for each sentence, and padding takes no room.
"""

import numpy as np
from torch import Tensor

from fairseq_wumbr.decoding.cpu_ops import CpuOps
from fairseq_wumbr.decoding.search import Search
from fairseq_wumbr.decoding.stacked_weights import Architecture, BlockShape
from fairseq_wumbr.decoding.transformer import Transformer


class SlotTransformer(Transformer):
    _ops: CpuOps

    def _begin_search(self) -> None:
        self._encoded_positions = self._real
        self._lengths = self._real.sum(1).numpy()
        self._slots = np.empty((self.batch, 0), np.int32)  # [R, T]
        self._start = self._end = 0  # of the newest rows' slots

    def _keep_source(self, x: Tensor) -> Tensor:
        side = self._stack.architecture.decoder
        sources = self._room_for_sources("decoder_sources", side, side.layers)
        for index, out in enumerate(sources):
            self._arrange(x, side, f"decoder.layers.{index}.encoder_attn", out)
        return sources

    def _begin_step(self, parents: np.ndarray) -> None:
        side, members = self._stack.architecture.decoder, self._stack.members
        self._start, self._end = self._end, self._end + parents.shape[1]
        newest = np.arange(self._start, self._end, dtype=np.int32)
        self._slots = np.column_stack([self._slots[parents[0]], newest])

        # One table serves all layers. It starts large enough for most searches, since growing it
        # takes twice the memory for a moment.
        rows = self._end
        if self._step == 0:
            rows = self._search.size * sum(map(self._search.likely_length, self._lengths))
        table = self._ops.work.table(
            "prefixes", side.layers * 2 * members, rows, side.width, keep=self._start
        )
        self._prefixes = table.unflatten(0, (side.layers, 2, members))

    def _encoder_attention(self, h: Tensor, index: int) -> Tensor:
        side, name = self._stack.architecture.encoder, f"encoder.layers.{index}.self_attn"
        (source,) = self._room_for_sources("encoder_source", side, 1)
        self._arrange(h, side, name, source)
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        sentences = np.arange(self.batch).repeat(self._lengths)
        return self._ops.attend_to_source(query, source, self._lengths, sentences, side.heads)

    def _prefix_attention(self, h: Tensor, index: int) -> Tensor:
        side, name = self._stack.architecture.decoder, f"decoder.layers.{index}.self_attn"
        keys, values = self._prefixes[index, 0], self._prefixes[index, 1]
        self._ops.linear(h, self._stack[f"{name}.k_proj"], keys[:, self._start : self._end])
        self._ops.linear(h, self._stack[f"{name}.v_proj"], values[:, self._start : self._end])
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        return self._ops.attend_to_prefix(query, keys, values, self._slots, side.heads)

    def _source_attention(self, h: Tensor, index: int) -> Tensor:
        side, name = self._stack.architecture.decoder, f"decoder.layers.{index}.encoder_attn"
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        assert self.encoded is not None
        source, sentences = self.encoded[index], self._sentences[0]
        return self._ops.attend_to_source(query, source, self._lengths, sentences, side.heads)

    def _room_for_sources(self, name: str, side: BlockShape, layers: int) -> Tensor:
        size = self._ops.source_size(self._lengths, side.heads, side.width)
        return self._ops.work.get(name, layers, self._stack.members, 1, size)

    def _arrange(self, x: Tensor, side: BlockShape, attention: str, out: Tensor) -> None:
        """Write the keys and values that `attention` makes of the source's x [M, tokens, D]."""
        keys = self._linear(x, f"{attention}.k_proj", "query", side.width)  # which is free now
        values = self._linear(x, f"{attention}.v_proj", "context", side.width)
        self._ops.arrange_source(keys, values, self._lengths, side.heads, out)


def slot_bytes(architecture: Architecture, itemsize: int, length: int, search: Search) -> int:
    """About the most memory that one member takes for a sentence of `length` tokens."""
    encoder, decoder = architecture.encoder, architecture.decoder
    slots = length + search.size * search.likely_length(length)
    activations = max(length, search.size) * (6 * encoder.width + encoder.hidden)
    return itemsize * (slots * decoder.layers * 2 * decoder.width + activations)
