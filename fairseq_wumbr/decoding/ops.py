"""The few operations that the tuned decoder is made of.

Shapes, here and in the rest of this package: G groups of members, each running its own search;
M members in all, ordered by group; B sentences of S source tokens; R rows in each group, a row
being one prefix of one sentence; A live samples; K beams; D model width; V vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor

from fairseq_wumbr.decoding.search import StepRules
from fairseq_wumbr.decoding.workspace import Workspace

# (query [M, R, D], keys and values [M, slots, 2 D], heads) -> context [M, R, D]
Attention = Callable[[Tensor, Tensor, int], Tensor]


@dataclass(frozen=True)
class Affine:
    """The members' weights [M, ...] and biases [M, 1, ...] of a linear layer or a norm."""

    weight: Tensor
    bias: Tensor

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """For the CPU's kernels: the same memory, with three axes each."""
        return self.weight.flatten(2).numpy(), self.bias.flatten(2).numpy()


class Ops(Protocol):
    """Weights and activations are on the device. All other tensors are on the host."""

    work: Workspace
    #: The most members to stack when they belong to different groups.
    stacked_members: int
    #: The most hypothesis tokens that are worth having in one chunk.
    chunk_tokens: int
    #: Whether attention is `grid.py`'s, which wants a `qkv_proj`, or else `slots.py`'s.
    on_grid: bool

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """One member's weight [out, in] and bias [out], in the layout that `linear` reads."""

    def linear(
        self, x: Tensor, layer: Affine, out: Tensor, relu: bool = False, add: bool = False
    ) -> Tensor:
        """Write x [M, R, in] Wᵀ + b to `out` [M, R, out], or add it there. Returns `out`."""

    def norm(self, x: Tensor, layer: Affine, epsilon: float, out: Tensor) -> Tensor:
        """Layer normalisation of x [M, R, D] into `out`, which may be x. Returns `out`."""

    def draw(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens [G, A] and their log-probabilities, from the features x [M, R, D].

        Each sample inverts the CDF of its row, in the sorted `rows` [G, A], at `uniform` [G, A].
        A row that is not finite gives the end of the sentence, with log-probability -inf.
        """

    def extend(
        self, x: Tensor, output: Affine, rules: StepRules, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The `count` best continuations of the beams whose scores are `totals` [G, B, K].

        Returns their scores [G, B, count], best first, and their indices, beam V + token.
        """

    def score(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        """Each member's log-probability [M, A] of `tokens` [A] after the sorted `rows` [A].

        Of the rules, only the temperature applies.
        """


class SlotOps(Ops, Protocol):
    """With attention that reads keys and values where they lie."""

    def source_attention(self, sentences: Tensor, real: Tensor, most: int) -> Attention:
        """Each row attends to the tokens of its sentence that are `real` [B, S], not padding.

        `sentences` [G, R] is sorted, and names a sentence at most `most` times. The real
        tokens fill the slots in order, one sentence after another.
        """

    def prefix_attention(self, slots: Tensor) -> Attention:
        """Each row attends to its `slots` [G, R, T], an int32 tensor."""
