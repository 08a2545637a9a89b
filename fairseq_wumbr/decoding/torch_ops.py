"""The decoder's operations in plain PyTorch, for any device and dtype. `ops.Ops` has the shapes.

The host waits for the device only where `draw`, `extend` and `score` fetch their results.
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_wumbr.decoding.ops import Affine
from fairseq_wumbr.decoding.search import StepRules, Truncation
from fairseq_wumbr.decoding.workspace import Workspace

# The CDF is inverted over spans of the vocabulary and then within one, because a single running
# sum in float32 would round rare tokens away.
SPAN = 64
# Not cuDNN's, which builds a plan for each new shape: ours change at every step.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Masked attention's work grows with the square of a sentence's rows. A GPU's kernels take 32 or 64
# queries at a time even if they are given one, so up to a few times that many, little is lost.
MASKED_ROWS = 256


class TorchOps:
    """Past `masked_rows` rows of one sentence, each gets a copy of its keys and values."""

    stacked_members = 8
    chunk_tokens = sys.maxsize
    on_grid = True

    def __init__(self, work: Workspace) -> None:
        self.work = work
        self.masked_rows = 0 if work.device.type == "cpu" else MASKED_ROWS

    def pack(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight, bias

    def linear(
        self, x: Tensor, layer: Affine, out: Tensor, relu: bool = False, add: bool = False
    ) -> Tensor:
        if add:
            return out.add_(layer.bias).baddbmm_(x, layer.weight.mT)
        torch.baddbmm(layer.bias, x, layer.weight.mT, out=out)
        return out.relu_() if relu else out

    def norm(self, x: Tensor, layer: Affine, epsilon: float, out: Tensor) -> Tensor:
        normalised = F.layer_norm(x, x.shape[-1:], eps=epsilon)
        return torch.addcmul(layer.bias, normalised, layer.weight, out=out)

    def draw(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        scores = self._log_probabilities(x, output, rules, groups=len(rows))
        rows = self.work.send(rows + scores.shape[1] * torch.arange(len(rows))[:, None])
        uniform, eos = self.work.send(uniform), rules.vocabulary.eos
        return _fetch(*draw(scores.flatten(0, 1), rules.truncation, eos, rows, uniform))

    def extend(
        self, x: Tensor, output: Affine, rules: StepRules, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        groups, batch, _ = totals.shape
        scores = self._log_probabilities(x, output, rules, groups)
        scores.add_(self.work.send(totals).view(groups, -1, 1))
        return _fetch(*scores.view(groups, batch, -1).topk(count))

    def score(
        self, x: Tensor, output: Affine, rules: StepRules, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        entries = self.work.send(rows * rules.vocabulary.size + tokens)
        scores = self._member_log_probabilities(x, output, rules)
        return scores.flatten(1).index_select(1, entries).cpu()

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
            log_shares = rules.log_shares(members // groups)
            if rules.member_weights is None:
                scores = _log_sum(scores).add_(log_shares[0])
            else:
                scores.add_(self.work.send(torch.tensor(log_shares))[:, None, None])
                scores = _log_sum(scores)
        scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)
        scores[..., vocabulary.pad].fill_(-math.inf)
        if rules.unk_penalty:
            scores[..., vocabulary.unk].sub_(rules.unk_penalty)
        if rules.must_end:
            scores[..., : vocabulary.eos].fill_(-math.inf)
            scores[..., vocabulary.eos + 1 :].fill_(-math.inf)
        if not rules.may_end:
            scores[..., vocabulary.eos].fill_(-math.inf)
        if rules.limits is not None:
            limits = self.work.send(rules.limits)
            forced = limits[..., :1]
            kept = scores.gather(2, forced)
            scores.scatter_(2, limits[..., 1:], -math.inf)
            scores.masked_fill_(forced != vocabulary.pad, -math.inf).scatter_(2, forced, kept)
        return scores


def _log_sum(scores: Tensor) -> Tensor:
    """`scores.logsumexp(1)`, which would take nine kernels and a copy. Overwrites `scores`."""
    while scores.shape[1] > 2:
        half = scores.shape[1] // 2
        torch.logaddexp(scores[:, :half], scores[:, -half:], out=scores[:, :half])
        scores = scores[:, :-half]
    return torch.logaddexp(scores[:, 0], scores[:, 1])


def _fetch(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """To the host. Copies run in order, so the wait for the second covers the first."""
    return first.to("cpu", non_blocking=True), second.cpu()


def attend(query: Tensor, memory: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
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
    """`Ops.draw` on the device, from the `rows` of the log-probabilities `scores` [n, V]."""
    top = scores.amax(-1, keepdim=True)
    masses = (scores - top).exp_()
    if truncation != Truncation():
        masses.masked_fill_(scores < _lowest(scores, top, truncation), 0)
    if extra := -masses.shape[-1] % SPAN:
        masses = F.pad(masses, (0, extra))
    masses = masses.unflatten(-1, (-1, SPAN))

    span_masses = masses.sum(-1)[rows].double()
    ends = span_masses.cumsum(-1)
    target = uniform[..., None] * ends[..., -1:]
    span = torch.searchsorted(ends, target, right=True).clamp_(max=ends.shape[-1] - 1)
    target -= ends.sub_(span_masses).gather(-1, span)

    ends = masses[rows, span[..., 0]].double().cumsum(-1)
    # The span's mass was rounded, so the target may lie outside, where tokens have no mass.
    target = target.clamp_(min=0).minimum(ends[..., -1:] * (1 - 1e-12))
    tokens = torch.searchsorted(ends, target, right=True).add_(span, alpha=SPAN)[..., 0]
    drawn = scores[rows, tokens.clamp_(max=scores.shape[-1] - 1)]
    return tokens.masked_fill_(drawn == -math.inf, eos), drawn


def _lowest(scores: Tensor, top: Tensor, truncation: Truncation) -> Tensor:
    """The lowest log-probability [n, 1] that the truncation admits. It admits each row's `top`."""
    size = scores.shape[-1]
    floor = math.log(truncation.epsilon) if truncation.epsilon > 0 else -math.inf
    if truncation.top_p > 0:
        ranked = scores.sort(descending=True).values
        short = (ranked.exp().cumsum_(-1) < truncation.top_p).sum(-1, keepdim=True)
        lowest = ranked.gather(-1, short.clamp_(max=size - 1))
    elif truncation.top_k > 0:
        lowest = scores.topk(min(truncation.top_k, size)).values[..., -1:]
    else:
        return top.clamp(max=floor)
    return lowest.clamp(min=floor).minimum(top)
