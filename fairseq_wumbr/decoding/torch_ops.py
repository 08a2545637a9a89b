"""The decoder's operations in plain PyTorch, for any device and dtype. `ops.Ops` has the shapes.

The host waits for the device only where `draw`, `extend` and `score` fetch their results.
"""

import math
import sys
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_wumbr.decoding.ops import Affine, Workspace
from fairseq_wumbr.decoding.search import StepOptions, Truncation
from fairseq_wumbr.decoding.token_averaging import average_in_place

# The CDF is inverted over spans of the vocabulary and then within one, because a single running
# sum in float32 would round rare tokens away.
SPAN = 64
# cuDNN's kernel is left out: it builds a plan for each new shape, and ours change at every step.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Masked attention's work grows with the square of a sentence's rows. A GPU's kernels take 32 or 64
# queries at a time even if they are given one, so up to a few times that many, little is lost.
MASKED_ROWS = 256


class TorchOps:
    """If a sentence has more than `masked_rows` rows, attention copies keys and uses no mask."""

    stacked_members = 8
    chunk_tokens = sys.maxsize
    on_grid = True
    prepares_tables = True
    panel = 1

    def __init__(self, work: Workspace) -> None:
        self.work = work
        self.masked_rows = 0 if work.device.type == "cpu" else MASKED_ROWS

    def prepared(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        return weight, None

    def look_up(self, table: Tensor, tokens: np.ndarray) -> Tensor:
        members, entries, _ = table.shape
        rows = torch.from_numpy(tokens + entries * np.arange(members)[:, None])
        return F.embedding(self.work.send(rows), table.flatten(0, 1))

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

    def activate(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    def draw(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        scores = self._log_probabilities(x, output, options, groups=len(rows))
        rows = self.work.send(rows + scores.shape[1] * torch.arange(len(rows))[:, None])
        uniform, eos = self.work.send(uniform), options.vocabulary.eos
        return _fetch(*draw(scores.flatten(0, 1), options.truncation, eos, rows, uniform))

    def extend(
        self, x: Tensor, output: Affine, options: StepOptions, totals: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        groups, batch, _ = totals.shape
        scores = self._log_probabilities(x, output, options, groups)
        scores.add_(self.work.send(totals).view(groups, -1, 1))
        return _fetch(*scores.view(groups, batch, -1).topk(count))

    def score(
        self, x: Tensor, output: Affine, options: StepOptions, rows: Tensor, tokens: Tensor
    ) -> Tensor:
        entries = self.work.send(rows * options.vocabulary.size + tokens)
        scores = self._member_log_probabilities(x, output, options)
        return scores.flatten(1).index_select(1, entries).cpu()

    def _member_log_probabilities(self, x: Tensor, output: Affine, options: StepOptions) -> Tensor:
        """[M, R, V], in float32 and after the temperature."""
        logits = self.work.get("logits", *x.shape[:2], options.vocabulary.size)
        torch.bmm(x, output.weight.mT, out=logits)
        if options.temperature != 1:
            logits = logits.float().div_(options.temperature)
        return logits.log_softmax(-1, dtype=torch.float32)

    def _log_probabilities(
        self, x: Tensor, output: Affine, options: StepOptions, groups: int
    ) -> Tensor:
        """The log of each group's mean probability [G, R, V], in float32, with bans applied."""
        members, vocabulary = len(x), options.vocabulary
        scores = self._member_log_probabilities(x, output, options)
        if members > groups:
            by_member = scores.unflatten(0, (groups, -1)).transpose(0, 1)
            scores = average_in_place(by_member, options.member_weights, self.work.send)
        scores.nan_to_num_(nan=-math.inf, neginf=-math.inf)
        scores[..., vocabulary.pad].fill_(-math.inf)
        if options.unk_penalty:
            scores[..., vocabulary.unk].sub_(options.unk_penalty)
        if options.must_end:
            scores[..., : vocabulary.eos].fill_(-math.inf)
            scores[..., vocabulary.eos + 1 :].fill_(-math.inf)
        if not options.may_end:
            scores[..., vocabulary.eos].fill_(-math.inf)
        if options.limits is not None:
            limits = self.work.send(options.limits)
            forced = limits[..., :1]
            kept = scores.gather(2, forced)
            scores.scatter_(2, limits[..., 1:], -math.inf)
            scores.masked_fill_(forced != vocabulary.pad, -math.inf).scatter_(2, forced, kept)
        return scores


def _fetch(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Copy both to the host with one wait: copies run in order, so only the second blocks."""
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
