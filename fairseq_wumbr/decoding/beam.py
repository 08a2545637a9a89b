"""Beam search that finds stock fairseq's hypotheses.

Each step ranks 2 K candidates. An EOS among the first K finishes, in rank order, until the
sentence has K hypotheses; an EOS further down is dropped; the first K others carry on. A sentence
stops at K hypotheses or at the maximum length, however good its open beams are.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_wumbr.decoding.rules import Search
from fairseq_wumbr.decoding.search_result import SearchResult, collect
from fairseq_wumbr.decoding.transformer import Transformer


@dataclass(frozen=True)
class _Rows:
    """The rows that a step made, each [G, R]: last token, row before it, and score so far."""

    tokens: Tensor
    parents: Tensor
    totals: Tensor


def beam_search(model: Transformer, search: Search) -> list[list[SearchResult]]:
    groups, batch, device, vocabulary = model.groups, model.batch, model.device, search.vocabulary
    size = min(search.size, vocabulary.size - 1)
    spare = batch * size  # the place for candidates that do not finish
    end_lengths = torch.zeros(groups, spare + 1, dtype=torch.long, device=device)
    end_rows, end_totals = torch.zeros_like(end_lengths), end_lengths.float()
    history: list[_Rows] = []

    # Of the open sentences: their numbers, their finished hypotheses and their beams' scores.
    sentences = torch.arange(batch, device=device).repeat(groups, 1)[..., None]
    finished = torch.zeros_like(sentences)
    totals = torch.zeros(groups, batch, 1, device=device)

    for step in range(search.max_length + 1):
        _, open_count, beams = totals.shape
        count = min(2 * size, beams * vocabulary.size - 1)
        rules = model.rules()
        scores, indices = model.extend(rules, totals, count)
        if rules.limits is not None and step > 0:
            # Where a prefix holds the end, fairseq fills the sentence's list with copies.
            ending = rules.limits[:, ::beams, :1] == vocabulary.eos
            scores, indices = (torch.where(ending, t[..., :1], t) for t in (scores, indices))
        tokens = indices % vocabulary.size
        rows = indices // vocabulary.size + beams * torch.arange(open_count, device=device)[:, None]
        ends = (tokens == vocabulary.eos) & (scores > -math.inf)

        ranks = finished + ends[..., :size].cumsum(2)
        accepted = ends[..., :size] & (ranks <= size)
        places = torch.where(accepted, sentences * size + ranks - 1, spare).flatten(1)
        end_lengths.scatter_(1, places, step + 1)
        end_rows.scatter_(1, places, rows[..., :size].flatten(1))
        end_totals.scatter_(1, places, scores[..., :size].flatten(1))

        # A sentence whose best score is -inf has nothing left to find.
        closed = (ranks[..., -1] >= size) | (scores[..., 0] == -math.inf)
        # The only wait for the device in a step: whether to stop, and how many rows remain.
        open_count = int((~closed).sum(1).max())
        if open_count == 0 or step == search.max_length:
            break

        # A group with fewer open sentences is filled up with closed ones, which accept nothing.
        order = closed.byte().argsort(stable=True)[:, :open_count, None]
        sentences, finished = sentences.gather(1, order), ranks[..., -1:].gather(1, order)
        best = ends.byte().argsort(stable=True)[..., :size]
        scores, rows = scores.masked_fill(ends, -math.inf), rows.masked_fill(closed[..., None], -1)
        tokens, rows, totals = (
            values.gather(2, best).gather(1, order.expand(-1, -1, size))
            for values in (tokens, rows, scores)
        )
        totals.masked_fill_(rows < 0, -math.inf)
        history.append(_Rows(tokens.flatten(1), rows.flatten(1), totals.flatten(1)))
        model.advance(history[-1].tokens, history[-1].parents)

    tokens, totals = _trace(history, end_lengths, end_rows, end_totals, vocabulary.eos)
    token_scores = totals - F.pad(totals, (1, -1))
    tokens, token_scores, lengths = (
        t[:, :spare].unflatten(1, (batch, size)) for t in (tokens, token_scores, end_lengths)
    )
    return collect(tokens, token_scores, lengths, search)


def _trace(
    history: list[_Rows], lengths: Tensor, rows: Tensor, totals: Tensor, eos: int
) -> tuple[Tensor, Tensor]:
    """Tokens and running scores [G, H, T] of the hypotheses [G, H] that ended on `rows`."""
    token_columns, total_columns = [torch.full_like(rows, eos)], [totals]
    for position, made in reversed(list(enumerate(history))):
        inside = position < lengths - 1
        at = (rows * inside).clamp_(min=0)  # the spare place may hold an unused row
        token_columns.append(torch.where(inside, made.tokens.gather(1, at), eos))
        total_columns.append(torch.where(inside, made.totals.gather(1, at), totals))
        rows = torch.where(inside, made.parents.gather(1, at), rows)
    return torch.stack(token_columns[::-1], dim=2), torch.stack(total_columns[::-1], dim=2)
