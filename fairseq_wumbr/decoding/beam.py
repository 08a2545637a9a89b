"""Beam search that finds stock fairseq's hypotheses.

With a beam of K, each step ranks 2 K candidates. An EOS among the first K finishes its
hypothesis, in rank order, until the sentence has K of them. An EOS further down is dropped, and the
first K other candidates carry on. A sentence stops at K hypotheses or at the maximum length,
however good its open beams are.
"""

from dataclasses import dataclass

import numpy as np

from fairseq_wumbr.decoding.search import Search, SearchResult, collect
from fairseq_wumbr.decoding.transformer import Transformer


@dataclass(frozen=True)
class _Rows:
    """The rows that a step made, each [G, R]: last token, row before it, and score so far."""

    tokens: np.ndarray
    parents: np.ndarray
    totals: np.ndarray


def beam_search(model: Transformer, search: Search) -> list[list[SearchResult]]:
    groups, batch, vocabulary = model.groups, model.batch, search.vocabulary
    size, group = min(search.size, vocabulary.size - 1), np.arange(groups)[:, None]
    end_lengths = np.zeros((groups, batch * size), np.int64)
    end_rows, end_totals = np.zeros_like(end_lengths), np.zeros_like(end_lengths, np.float32)
    history: list[_Rows] = []

    # Of the open sentences: their numbers, their finished hypotheses and their beams' scores.
    sentences = np.tile(np.arange(batch), (groups, 1))
    finished = np.zeros_like(sentences)
    totals = np.zeros((groups, batch, 1), np.float32)

    for step in range(search.max_length + 1):
        _, open_count, beams = totals.shape
        count = min(2 * size, beams * vocabulary.size - 1)
        options = model.next_options()
        scores, indices = model.extend(options, totals, count)
        if options.limits is not None and step > 0:
            # Where a forced prefix holds the end token, fairseq fills the beam with copies.
            ending = options.limits.numpy()[:, ::beams, :1] == vocabulary.eos
            scores, indices = (np.where(ending, a[..., :1], a) for a in (scores, indices))
        rows, tokens = np.divmod(indices, vocabulary.size)
        rows += beams * np.arange(open_count)[:, None]
        ends = (tokens == vocabulary.eos) & (scores > -np.inf)

        ranks = finished[..., None] + ends[..., :size].cumsum(2)
        accepted = np.nonzero(ends[..., :size] & (ranks <= size))
        places = accepted[0], sentences[accepted[:2]] * size + ranks[accepted] - 1
        end_lengths[places] = step + 1
        end_rows[places], end_totals[places] = rows[accepted], scores[accepted]

        # A sentence whose best score is -inf has nothing left to find.
        closed = (ranks[..., -1] >= size) | (scores[..., 0] == -np.inf)
        open_count = (~closed).sum(1).max()
        if open_count == 0 or step == search.max_length:
            break

        # A group with fewer open sentences is filled up with closed ones, which accept nothing.
        kept = group, closed.argsort(kind="stable")[:, :open_count]
        sentences, finished = sentences[kept], ranks[..., -1][kept]
        best = group[..., None], kept[1][..., None], ends[kept].argsort(kind="stable")[..., :size]
        unused = closed[kept][..., None]
        totals = np.where(unused | ends[best], np.float32(-np.inf), scores[best])
        # After a forced token, such as a language's tag, only the first beam is alive.
        alive = max(1, (totals > -np.inf).sum(2).max())
        made = [a[..., :alive] for a in (tokens[best], np.where(unused, -1, rows[best]), totals)]
        totals = np.ascontiguousarray(made[2])
        history.append(_Rows(*(a.reshape(groups, -1) for a in made)))
        model.advance(history[-1].tokens, history[-1].parents)

    tokens, totals = _trace(history, end_lengths, end_rows, end_totals, vocabulary.eos)
    token_scores = np.diff(totals, prepend=np.float32(0))
    shape = groups, batch, size
    tokens, token_scores = tokens.reshape(*shape, -1), token_scores.reshape(*shape, -1)
    return collect(tokens, token_scores, end_lengths.reshape(shape), search)


def _trace(
    history: list[_Rows], lengths: np.ndarray, rows: np.ndarray, totals: np.ndarray, eos: int
) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and running scores [G, H, T] of the hypotheses [G, H] that ended on `rows`."""
    all_tokens = np.full((*rows.shape, len(history) + 1), eos, np.int32)
    all_totals = np.repeat(totals[..., None], len(history) + 1, axis=2)
    rows = rows.copy()
    for position, made in reversed(list(enumerate(history))):
        group, inside = np.nonzero(position < lengths - 1)
        at = group, rows[group, inside]
        all_tokens[group, inside, position] = made.tokens[at]
        all_totals[group, inside, position] = made.totals[at]
        rows[group, inside] = made.parents[at]
    return all_tokens, all_totals
