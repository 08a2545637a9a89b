"""fairseq's Transformer for a stack of members, one target token at a time.

Rows form a tree: each step names the parent of every new row. Keys and values are written once
and never reordered; a row finds those of its prefix through its list of slots. `ops.py` explains
the letters in the shapes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding.limits import Limits
from fairseq_wumbr.decoding.ops import Attention, Ops
from fairseq_wumbr.decoding.rules import Search, StepRules
from fairseq_wumbr.decoding.stack import BlockShape, Stack


class Transformer:
    """The state of one search over `source` [B, S]. It starts with one row for each sentence.

    `start` and `prefix` are those of `Batch`.
    """

    def __init__(
        self,
        stack: Stack,
        ops: Ops,
        source: Tensor,
        search: Search,
        *,
        start: int | None = None,
        prefix: Tensor | None = None,
    ) -> None:
        self.groups, self.batch, self.device = stack.groups, len(source), source.device
        self._stack, self._ops, self._search = stack, ops, search
        self._real = source != search.vocabulary.pad
        self._member = torch.arange(stack.members, device=self.device)[:, None]
        self._sentences = torch.arange(self.batch, device=self.device).repeat(self.groups, 1)
        self._source_memory = self._encode(source)

        self._slots = torch.empty(self.groups, self.batch, 0, dtype=torch.int32, device=self.device)
        self._slots_used = 0
        first = torch.full_like(self._sentences, search.vocabulary.eos if start is None else start)
        self._limits = Limits(search, first, prefix)
        self._features = self._decode(first)

    def rules(self) -> StepRules:
        """For the rows' next token."""
        return self._limits.rules(self._sentences)

    def advance(self, tokens: Tensor, parents: Tensor) -> None:
        """Replace the rows by `parents` [G, R], each followed by its token of `tokens` [G, R].

        Rows stay ordered by sentence. A group with fewer than R rows ends in parents of -1.
        """
        unused, parents = parents < 0, parents.clamp(min=0)
        self._sentences = self._sentences.gather(1, parents).masked_fill_(unused, self.batch)
        self._slots = self._slots.gather(1, parents[..., None].expand(-1, -1, self._slots.shape[2]))
        self._limits.advance(tokens, parents)
        self._features = self._decode(tokens)

    def draw(self, rules: StepRules, rows: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        output = self._stack["decoder.output_projection"]
        return self._ops.draw(self._features, output, rules, rows, uniform)

    def extend(self, rules: StepRules, totals: Tensor, count: int) -> tuple[Tensor, Tensor]:
        output = self._stack["decoder.output_projection"]
        return self._ops.extend(self._features, output, rules, totals, count)

    def score(self, rules: StepRules, rows: Tensor, tokens: Tensor) -> Tensor:
        """The log of each group's mean probability [G, A] of `tokens` [A] after `rows` [A]."""
        output = self._stack["decoder.output_projection"]
        scores = self._ops.score(self._features, output, rules, rows, tokens)
        scores = scores.unflatten(0, (self.groups, -1))
        log_shares = scores.new_tensor(rules.log_shares(scores.shape[1]))
        return (scores + log_shares[:, None]).logsumexp(1)

    def _encode(self, source: Tensor) -> list[Tensor]:
        """For each decoder layer, the source's keys and values [M, B S, 2 D]."""
        side, decoder = self._stack.architecture.encoder, self._stack.architecture.decoder
        length = source.shape[1]
        positions = self._real.cumsum(1) * self._real + self._search.vocabulary.pad
        x = self._embed("encoder", side, source.reshape(1, -1), positions.view(-1))
        sentences = self._sentences.repeat_interleave(length, dim=1)
        attention = self._ops.source_attention(sentences, self._real, length)
        for index in range(side.layers):
            layer = f"encoder.layers.{index}"
            memory = self._buffer("memory", x, 2 * side.width)
            self._attend(x, side, f"{layer}.self_attn", attention, memory, own=memory)
            self._feed_forward(x, side, layer)
        self._normalise(x, side, "encoder.layer_norm")
        return [
            self._linear(
                x, f"decoder.layers.{i}.encoder_attn.kv_proj", f"source{i}", 2 * decoder.width
            )
            for i in range(decoder.layers)
        ]

    def _decode(self, tokens: Tensor) -> Tensor:
        """The features [M, R, D] that the output layer reads, after `tokens` [G, R]."""
        stack, ops, side = self._stack, self._ops, self._stack.architecture.decoder
        step, start = self._slots.shape[2], self._slots_used
        end = self._slots_used = start + tokens.shape[1]
        fresh = torch.arange(start, end, dtype=torch.int32, device=self.device)
        self._slots = torch.cat([self._slots, fresh.expand(self.groups, -1)[..., None]], dim=2)
        prefix = ops.prefix_attention(self._slots)
        source = ops.source_attention(self._sentences, self._real, self._search.size)

        tokens = tokens.repeat_interleave(stack.members // self.groups, dim=0)
        position = self._search.vocabulary.pad + 1 + step
        x = self._embed("decoder", side, tokens, slice(position, position + 1))
        for index in range(side.layers):
            layer = f"decoder.layers.{index}"
            memory = ops.work.table(f"prefix{index}", stack.members, end, 2 * side.width, start)
            self._attend(x, side, f"{layer}.self_attn", prefix, memory, own=memory[:, start:end])
            self._attend(x, side, f"{layer}.encoder_attn", source, self._source_memory[index])
            self._feed_forward(x, side, layer)
        self._normalise(x, side, "decoder.layer_norm")
        if "decoder.project_out_dim" in stack:
            width = stack.architecture.shapes["decoder.project_out_dim.weight"][0]
            x = self._linear(x, "decoder.project_out_dim", "projected", width)
        return x

    def _embed(
        self, name: str, side: BlockShape, tokens: Tensor, positions: Tensor | slice
    ) -> Tensor:
        """`tokens` [M or 1, R] -> [M, R, D]."""
        table = self._stack.table(f"{name}.embed_tokens")
        entries = tokens + self._member * table.shape[1]
        x = F.embedding(entries, table.flatten(0, 1)).mul_(side.embedding_scale)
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
        attention: Attention,
        memory: Tensor,
        own: Tensor | None = None,
    ) -> None:
        """An attention block, in place. The rows' own keys and values are first put in `own`."""
        h = self._enter(x, side, f"{name}_layer_norm")
        if own is not None:
            self._ops.linear(h, self._stack[f"{name}.kv_proj"], own)
        query = self._linear(h, f"{name}.q_proj", "query", side.width)
        context = attention(query, memory, side.heads)
        self._leave(x, side, f"{name}_layer_norm", context, f"{name}.out_proj")

    def _feed_forward(self, x: Tensor, side: BlockShape, layer: str) -> None:
        h = self._enter(x, side, f"{layer}.final_layer_norm")
        h = self._linear(h, f"{layer}.fc1", "hidden", side.hidden, relu=side.activation is None)
        if side.activation is not None:
            h = side.activation(h)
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
