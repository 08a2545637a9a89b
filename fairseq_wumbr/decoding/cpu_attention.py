"""The Transformer's attention on a CPU, with the C++ kernels.

Each row's keys and values are appended to a table, in a *slot* of their own, and are never copied
or reordered. A row has the list of its prefix's slots, through which the kernel reads them.
"""

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.decoding.ops import SlotOps
from fairseq_wumbr.decoding.transformer import Transformer


class SlotTransformer(Transformer):
    _ops: SlotOps

    def _begin_search(self) -> None:
        length = self._real.shape[1]
        self._encoded_positions = self._real  # padding gets no slot, and so costs nothing
        sentences = torch.from_numpy(self._sentences.repeat(self._real.sum(1).numpy(), axis=1))
        self._to_source = self._ops.source_attention(sentences, self._real, length)
        self._slots = np.empty((self.groups, self.batch, 0), np.int32)  # [G, R, T]
        self._start = self._end = 0  # of the newest rows' slots

    def _keep_source(self, x: Tensor) -> list[Tensor]:
        side = self._stack.architecture.decoder
        return [
            self._linear(
                x, f"decoder.layers.{i}.encoder_attn.kv_proj", f"source{i}", 2 * side.width
            )
            for i in range(side.layers)
        ]

    def _begin_step(self, parents: np.ndarray) -> None:
        self._start, self._end = self._end, self._end + parents.shape[1]
        slots = np.empty((*parents.shape, self._step + 1), np.int32)
        slots[..., :-1] = self._slots[self._group, parents]
        slots[..., -1] = np.arange(self._start, self._end)
        self._slots = slots
        self._to_prefix = self._ops.prefix_attention(torch.from_numpy(slots))
        sentences = torch.from_numpy(self._sentences)
        self._to_source = self._ops.source_attention(sentences, self._real, self._search.size)

    def _encoder_attention(self, h: Tensor, index: int) -> Tensor:
        side, name = self._stack.architecture.encoder, f"encoder.layers.{index}.self_attn"
        memory = self._linear(h, f"{name}.kv_proj", "memory", 2 * side.width)
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        return self._to_source(query, memory, side.heads)

    def _prefix_attention(self, h: Tensor, index: int) -> Tensor:
        side, name = self._stack.architecture.decoder, f"decoder.layers.{index}.self_attn"
        memory = self._ops.work.table(
            f"prefix{index}", len(h), self._end, 2 * side.width, keep=self._start
        )
        self._ops.linear(h, self._stack[f"{name}.kv_proj"], memory[:, self._start : self._end])
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        return self._to_prefix(query, memory, side.heads)

    def _source_attention(self, h: Tensor, index: int) -> Tensor:
        side, name = self._stack.architecture.decoder, f"decoder.layers.{index}.encoder_attn"
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        assert self.encoded is not None
        return self._to_source(query, self.encoded[index], side.heads)
