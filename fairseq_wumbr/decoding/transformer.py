"""fairseq's Transformer for a stack of members, one target token at a time.

Rows form a tree: each step names the parent of every new row. The search that chooses them runs on
the host, so only weights and activations are on the device. The subclasses in `cpu_attention.py`
and `torch_attention.py` keep attention's keys and values. `__init__.py` explains the shapes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fairseq_wumbr.decoding.ops import Ops
from fairseq_wumbr.decoding.search import Search, StepOptions, TokenLimits
from fairseq_wumbr.decoding.stacked_weights import BlockShape, Stack
from fairseq_wumbr.decoding.token_averaging import average_probabilities


class Transformer(ABC):
    """The state of one search over `source` [B, S]. It starts with one row for each sentence.

    `start` and `prefix` are those of `Batch`. All arguments and results are on the host.
    To skip the encoder, pass the `encoded` of the previous search over the same source.
    """

    #: Each decoder layer's keys and values of the source, if another search can reuse them.
    encoded: Tensor | None
    #: [B, S]: True at the source positions that the encoder computes.
    _encoded_positions: Tensor

    def __init__(
        self,
        stack: Stack,
        ops: Ops,
        source: Tensor,
        search: Search,
        *,
        start: int | None = None,
        prefix: Tensor | None = None,
        encoded: Tensor | None = None,
    ) -> None:
        self.groups, self.batch = stack.groups, len(source)
        self._stack, self._ops, self._search = stack, ops, search
        self._real = source != search.vocabulary.pad
        self._group = np.arange(self.groups)[:, None]
        self._sentences = np.tile(np.arange(self.batch), (self.groups, 1))  # B in unused rows
        self._step = 0
        self._begin_search()
        self.encoded = self._keep_source(self._encode(source)) if encoded is None else encoded

        first = np.full_like(self._sentences, search.vocabulary.eos if start is None else start)
        self._limits = TokenLimits(search, torch.from_numpy(first), prefix)
        self._features = self._decode(first, parents=self._sentences)

    def next_options(self) -> StepOptions:
        """The options for choosing each row's next token."""
        return self._limits.next_options(torch.from_numpy(self._sentences))

    def advance(self, tokens: np.ndarray, parents: np.ndarray) -> None:
        """Replace the rows by `parents` [G, R], each followed by its token of `tokens` [G, R].

        Rows stay ordered by sentence. A group with fewer than R rows ends in parents of -1.
        """
        unused, parents = parents < 0, np.maximum(parents, 0)
        self._sentences = np.where(unused, self.batch, self._sentences[self._group, parents])
        self._step += 1
        self._limits.advance(torch.from_numpy(tokens), torch.from_numpy(parents))
        self._features = self._decode(tokens, parents)

    def draw(
        self, options: StepOptions, rows: np.ndarray, uniform: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample each row's next tokens. See `Ops.draw`."""
        layer = self._stack["decoder.output_projection"]
        drawn = self._ops.draw(self._features, layer, options, torch.from_numpy(rows), uniform)
        return drawn[0].numpy(), drawn[1].numpy()

    def extend(
        self, options: StepOptions, totals: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the beams' best continuations. See `Ops.extend`."""
        layer = self._stack["decoder.output_projection"]
        best = self._ops.extend(self._features, layer, options, torch.from_numpy(totals), count)
        return best[0].numpy(), best[1].numpy()

    def score(self, options: StepOptions, rows: Tensor, tokens: Tensor) -> Tensor:
        """The log of each group's mean probability [G, A] of `tokens` [A] after `rows` [A]."""
        output = self._stack["decoder.output_projection"]
        scores = self._ops.score(self._features, output, options, rows, tokens)
        by_member = scores.unflatten(0, (self.groups, -1)).transpose(0, 1)
        return average_probabilities(by_member, options.member_weights)

    @abstractmethod
    def _begin_search(self) -> None:
        """Called before the encoder runs. It sets `_encoded_positions`."""

    @abstractmethod
    def _keep_source(self, x: Tensor) -> Tensor | None:
        """Make each decoder layer's keys and values from the encoder's output x [M, tokens, D].

        Returns them if another search can use them after this one.
        """

    @abstractmethod
    def _begin_step(self, parents: np.ndarray) -> None:
        """Find room for the new rows' keys and values. The first parents are the sentences."""

    @abstractmethod
    def _encoder_attention(self, h: Tensor, index: int) -> Tensor:
        """The context [M, tokens, D] of self-attention for h in the encoder's layer `index`."""

    @abstractmethod
    def _prefix_attention(self, h: Tensor, index: int) -> Tensor:
        """The context [M, R, D] of self-attention for h [M, R, D]. It stores their keys too."""

    @abstractmethod
    def _source_attention(self, h: Tensor, index: int) -> Tensor:
        """The context [M, R, D] of cross-attention for h [M, R, D]."""

    def _encode(self, source: Tensor) -> Tensor:
        side = self._stack.architecture.encoder
        positions = self._real.cumsum(1) * self._real + self._search.vocabulary.pad
        positions = self._ops.work.send(positions[self._encoded_positions])
        x = self._embed("encoder", side, source[self._encoded_positions].numpy()[None], positions)
        for index in range(side.layers):
            layer = f"encoder.layers.{index}"
            self._attend(x, side, f"{layer}.self_attn", self._encoder_attention, index)
            self._feed_forward(x, side, layer)
        self._normalise(x, side, "encoder.layer_norm")
        return x

    def _decode(self, tokens: np.ndarray, parents: np.ndarray) -> Tensor:
        """The features [M, R, D] that the output layer reads, after `tokens` [G, R]."""
        stack, side = self._stack, self._stack.architecture.decoder
        self._begin_step(parents)
        position = self._search.vocabulary.pad + 1 + self._step
        x = self._embed("decoder", side, self._by_member(tokens), slice(position, position + 1))
        for index in range(side.layers):
            layer = f"decoder.layers.{index}"
            self._attend(x, side, f"{layer}.self_attn", self._prefix_attention, index)
            self._attend(x, side, f"{layer}.encoder_attn", self._source_attention, index)
            self._feed_forward(x, side, layer)
        self._normalise(x, side, "decoder.layer_norm")
        if "decoder.project_out_dim" in stack:
            width = stack.architecture.shapes["decoder.project_out_dim.weight"][0]
            x = self._linear(x, "decoder.project_out_dim", "projected", width)
        return x

    def _by_member(self, values: np.ndarray) -> np.ndarray:
        """[G, R] -> [M, R]."""
        return values.repeat(self._stack.members // self.groups, axis=0)

    def _embed(
        self, name: str, side: BlockShape, tokens: np.ndarray, positions: Tensor | slice
    ) -> Tensor:
        """`tokens` [M or 1, R] -> [M, R, D]."""
        x = self._ops.look_up(self._stack.table(f"{name}.embed_tokens"), tokens)
        x *= side.embedding_scale
        if f"{name}.project_in_dim" in self._stack:
            x = self._linear(x, f"{name}.project_in_dim", "embedded", side.width)
        if f"{name}.embed_positions" in self._stack:
            x += self._stack.table(f"{name}.embed_positions")[:, positions]
        elif side.sinusoids is not None:
            x += side.sinusoids[positions]
        self._normalise(x, side, f"{name}.layernorm_embedding")
        return x

    def _attend(
        self,
        x: Tensor,
        side: BlockShape,
        name: str,
        attention: Callable[[Tensor, int], Tensor],
        index: int,
    ) -> None:
        """An attention block, in place."""
        context = attention(self._enter(x, side, f"{name}_layer_norm"), index)
        self._leave(x, side, f"{name}_layer_norm", context, f"{name}.out_proj")

    def _feed_forward(self, x: Tensor, side: BlockShape, layer: str) -> None:
        h = self._enter(x, side, f"{layer}.final_layer_norm")
        h = self._linear(h, f"{layer}.fc1", "hidden", side.hidden, relu=side.activation is None)
        if side.activation is not None:
            h = self._ops.activate(h, side.activation)
        self._leave(x, side, f"{layer}.final_layer_norm", h, f"{layer}.fc2")

    def _enter(self, x: Tensor, side: BlockShape, norm: str) -> Tensor:
        """The input of a residual block."""
        if not side.pre_norm:
            return x
        return self._ops.norm(x, self._stack[norm], side.epsilon, self._buffer("h", x, side.width))

    def _leave(self, x: Tensor, side: BlockShape, norm: str, h: Tensor, projection: str) -> None:
        """End a residual block: x += projection(h)."""
        self._ops.linear(h, self._stack[projection], x, add=True)
        if not side.pre_norm:
            self._normalise(x, side, norm)

    def _normalise(self, x: Tensor, side: BlockShape, norm: str) -> None:
        """In place, if the model has that norm."""
        if norm in self._stack:
            self._ops.norm(x, self._stack[norm], side.epsilon, x)

    def _linear(self, x: Tensor, layer: str, buffer: str, width: int, relu: bool = False) -> Tensor:
        return self._ops.linear(x, self._stack[layer], self._buffer(buffer, x, width), relu=relu)

    def _buffer(self, name: str, like: Tensor, width: int) -> Tensor:
        return self._ops.work.get(name, *like.shape[:2], width)
