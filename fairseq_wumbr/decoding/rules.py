"""What a search looks for, and which tokens it may take at each step."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    """`eos` ends a hypothesis. Under some tasks it is a language tag."""

    size: int
    pad: int
    unk: int
    eos: int


@dataclass(frozen=True)
class Truncation:
    """Limits on what may be sampled; 0 switches one off. The best token always remains.

    `top_p` keeps the token that crosses it and, as in fairseq, overrides `top_k`.
    """

    top_k: int = 0
    top_p: float = 0.0
    epsilon: float = 0.0


@dataclass(frozen=True)
class StepRules:
    """Applied to the log-probabilities without renormalising them, as fairseq does.

    `limits` [G, R, 1 + n] holds the token that each row must take. Where that is padding, the row
    may take any but the n tokens after it.
    """

    vocabulary: Vocabulary
    temperature: float
    unk_penalty: float
    may_end: bool
    must_end: bool
    truncation: Truncation
    member_weights: tuple[float, ...] | None
    limits: Tensor | None = None

    def log_shares(self, members: int) -> list[float]:
        """The log of each member's share in its group's mean probability."""
        weights = self.member_weights or (1.0,) * members
        return [math.log(weight / sum(weights)) if weight else -math.inf for weight in weights]


@dataclass(frozen=True)
class Search:
    """`size` hypotheses for each sentence, from sampling or from a beam of that size.

    `member_weights` weighs the members within a group, whose probabilities are averaged.
    `stream` tells apart the random numbers of searches that share a seed and a group.
    No n-gram of `no_repeat` tokens occurs twice in a hypothesis; 0 switches that off.
    """

    vocabulary: Vocabulary
    size: int
    sampling: bool = False
    truncation: Truncation = Truncation()
    temperature: float = 1.0
    unk_penalty: float = 0.0
    length_penalty: float = 1.0
    min_length: int = 1
    max_length: int = 200
    member_weights: tuple[float, ...] | None = None
    seed: int = 1
    stream: int = 0
    no_repeat: int = 0

    def rules(self, step: int) -> StepRules:
        return StepRules(
            self.vocabulary,
            self.temperature,
            self.unk_penalty,
            may_end=step >= self.min_length,
            must_end=step >= self.max_length,
            truncation=self.truncation,
            member_weights=self.member_weights,
        )
