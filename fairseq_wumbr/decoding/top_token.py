"""Makes forced scoring tell how sure a group is of its own first choice, at each position."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fairseq_wumbr.decoding.ops import Affine, Ops
from fairseq_wumbr.decoding.search import StepRules, Truncation


class TopTokenOps:
    """`ops`, for one group. It scores the most probable token in place of the target's.

    The decoder still goes on with the target's token.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def score(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        """[M, A]. Every member gives the group's answer, which their average then keeps."""
        greedy = replace(rules, truncation=Truncation(top_k=1), may_end=True)
        uniform = torch.full((1, len(rows)), 0.5, device=rows.device)
        _, scores = self._ops.draw(x, output, greedy, rows[None], uniform)
        return scores.expand(len(x), -1)
