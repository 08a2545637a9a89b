"""The decoder's operations in plain PyTorch, for any device and dtype. `ops.Ops` has the shapes.

Nothing here makes the host wait for the device.
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_wumbr.decoding.ops import Affine, Attention
from fairseq_wumbr.decoding.rules import StepRules, Truncation
from fairseq_wumbr.decoding.workspace import Workspace

# The CDF is inverted over spans of the vocabulary and then within one, because a single running
# sum in float32 would round rare tokens away.
SPAN = 64
# Not cuDNN's, which builds a plan for each new shape: ours change at every step.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchOps:
    stacked_members = 8
    chunk_tokens = sys.maxsize

    def __init__(self, work: Workspace) -> None:
        self.work = work

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight, bias

    def linear(
        self, x: Tensor, layer: Affine, out: Tensor, relu: bool = False, add: bool = False
    ) -> Tensor:
        if add:
            return out.add_(torch.baddbmm(layer.bias, x, layer.weight.mT))
        torch.baddbmm(layer.bias, x, layer.weight.mT, out=out)
        return out.relu_() if relu else out

    def norm(self, x: Tensor, layer: Affine, epsilon: float, out: Tensor) -> Tensor:
        normalised = F.layer_norm(x, x.shape[-1:], eps=epsilon)
        return torch.addcmul(layer.bias, normalised, layer.weight, out=out)

    def source_attention(self, sentences: Tensor, real: Tensor, most: int) -> Attention:
        # The queries go to a grid of `most` places for each sentence, so the keys are not copied.
        (groups, rows), batch = sentences.shape, len(real)
        first = torch.searchsorted(sentences, sentences)
        places = sentences * most + torch.arange(rows, device=real.device) - first
        places = places.clamp_(max=batch * most)[:, None, :, None]  # unused rows share a spare one

        def attend(query: Tensor, memory: Tensor, heads: int) -> Tensor:
            members, _, width = query.shape
            query = query.view(groups, -1, rows, width)
            grid = query.new_zeros(groups, members // groups, batch * most + 1, width)
            grid.scatter_(2, places.expand_as(query), query)
            context = _attend(
                grid[:, :, :-1].reshape(members * batch, most, width),
                memory.view(members * batch, -1, 2 * width),
                heads,
                real.repeat(members, 1)[:, None, None],
            ).view(groups, -1, batch * most, width)
            taken = places.clamp(max=batch * most - 1).expand_as(query)
            return context.gather(2, taken).view(members, rows, width)

        return attend

    def prefix_attention(self, slots: Tensor) -> Attention:
        groups, rows, length = slots.shape

        def attend(query: Tensor, memory: Tensor, heads: int) -> Tensor:
            members, capacity, width = memory.shape
            starts = torch.arange(members, device=slots.device).view(groups, -1, 1, 1) * capacity
            seen = self.work.get("seen", members * rows * length, width)
            torch.index_select(
                memory.view(-1, width), 0, (starts + slots[:, None]).flatten(), out=seen
            )
            context = _attend(
                query.view(members * rows, 1, -1), seen.view(-1, length, width), heads
            )
            return context.view_as(query)

        return attend

    def draw(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        scores = self._log_probabilities(x, output, rules, groups=len(rows))
        return draw(scores, rules.truncation, rules.vocabulary.eos, rows, uniform)

    def extend(
        self, x: Tensor, output: Affine, rules: StepRules, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        groups, batch, _ = totals.shape
        scores = self._log_probabilities(x, output, rules, groups).add_(totals.view(groups, -1, 1))
        best = scores.view(groups, batch, -1).topk(count)
        return best.values, best.indices

    def score(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        return self._member_log_probabilities(x, output, rules)[:, rows, tokens]

    def _member_log_probabilities(self, x: Tensor, output: Affine, rules: StepRules) -> Tensor:
        """[M, R, V], in float32 and after the temperature."""
        logits = self.work.get("logits", *x.shape[:2], rules.vocabulary.size)
        torch.bmm(x, output.weight.mT, out=logits)
        if rules.temperature != 1:
            logits = logits.float().div_(rules.temperature)
        return logits.log_softmax(-1, dtype=torch.float32)

    def _log_probabilities(
        self, x: Tensor, output: Affine, rules: StepRules, groups: int
    ) -> Tensor:
        """The log of each group's mean probability [G, R, V], in float32 and under the rules."""
        members, vocabulary = len(x), rules.vocabulary
        scores = self._member_log_probabilities(x, output, rules)
        if members > groups:
            scores = scores.unflatten(0, (groups, -1))
            for member, log_share in enumerate(rules.log_shares(members // groups)):
                scores[:, member].add_(log_share)
            scores = scores.logsumexp(1)
        scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)
        scores[..., vocabulary.pad].fill_(-math.inf)
        scores[..., vocabulary.unk].sub_(rules.unk_penalty)
        if rules.must_end:
            scores[..., : vocabulary.eos].fill_(-math.inf)
            scores[..., vocabulary.eos + 1 :].fill_(-math.inf)
        if not rules.may_end:
            scores[..., vocabulary.eos].fill_(-math.inf)
        if rules.limits is not None:
            forced = rules.limits[..., :1]
            kept = scores.gather(2, forced)
            scores.scatter_(2, rules.limits[..., 1:], -math.inf)
            scores.masked_fill_(forced != vocabulary.pad, -math.inf).scatter_(2, forced, kept)
        return scores


def _attend(query: Tensor, memory: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """query [X, Q, D] over keys and values [X, T, 2 D] -> [X, Q, D], by fused attention."""
    q, k, v = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in (query, *memory.chunk(2, 2)))
    # CUDA's fused kernels put X on an axis of the launch grid that ends at 65,535.
    parts = [slice(start, start + 65535) for start in range(0, len(query), 65535)]
    with sdpa_kernel(ATTENTION_KERNELS):
        contexts = [
            F.scaled_dot_product_attention(q[p], k[p], v[p], None if mask is None else mask[p])
            for p in parts
        ]
    context = contexts[0] if len(parts) == 1 else torch.cat(contexts)
    return context.transpose(1, 2).flatten(2).contiguous()


def draw(
    scores: Tensor, truncation: Truncation, eos: int, rows: Tensor, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """`Ops.draw` from the log-probabilities `scores` [G, R, V]."""
    top = scores.amax(-1, keepdim=True)
    masses = (scores - top).exp_()
    if truncation != Truncation():
        masses.masked_fill_(scores < _lowest(scores, truncation).minimum(top), 0)
    masses = F.pad(masses, (0, -masses.shape[-1] % SPAN)).unflatten(-1, (-1, SPAN))

    group = torch.arange(len(rows), device=rows.device)[:, None]
    span_masses = masses.sum(-1)[group, rows].double()
    span, rest = _locate(span_masses, uniform * span_masses.sum(-1))
    offset, _ = _locate(masses[group, rows, span].double(), rest)
    tokens = torch.where(top[group, rows, 0] > -math.inf, span * SPAN + offset, eos)
    return tokens, scores[group, rows, tokens]


def _lowest(scores: Tensor, truncation: Truncation) -> Tensor:
    """The lowest log-probability [G, R, 1] that the truncation admits."""
    size = scores.shape[-1]
    if truncation.top_p > 0:
        ranked = scores.sort(descending=True).values
        short = (ranked.exp().cumsum(-1) < truncation.top_p).sum(-1, keepdim=True)
        lowest = ranked.gather(-1, short.clamp_(max=size - 1))
    elif truncation.top_k > 0:
        lowest = scores.topk(min(truncation.top_k, size)).values[..., -1:]
    else:
        lowest = torch.full_like(scores[..., :1], -math.inf)
    return lowest.clamp(min=math.log(truncation.epsilon)) if truncation.epsilon > 0 else lowest


def _locate(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum of `masses` [..., n] passes `target`, and what is left of it there.

    That is the last index which has mass and starts at or below the target, so rounding cannot
    lead to a token without mass.
    """
    starts = F.pad(masses.cumsum(-1), (1, -1))
    reached = (starts <= target[..., None]) & (masses > 0)
    index = (reached * torch.arange(masses.shape[-1], device=masses.device)).amax(-1)
    return index, target - starts.gather(-1, index[..., None])[..., 0]
