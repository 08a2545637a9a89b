"""Fits the risk from which a word joins an error span, for the best F1 against labelled spans."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.scripts import word_spans
from fairseq_wumbr.formats.record import Offsets
from fairseq_wumbr.formats.sentences import Sentence
from fairseq_wumbr.mbr.error_spans import DEFAULT_THRESHOLD, bridged
from fairseq_wumbr.mbr.expected_utility import Estimate
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.word_confidence import align, word_confidence
from fairseq_wumbr.tuning.candidates import Indices
from fairseq_wumbr.utilities.protocol import Matrix

logger = logging.getLogger(__name__)

THRESHOLDS = np.arange(1, 100) / 100
# Raters put a few spans past the end of a text, to mark an omission. More show another order.
MAX_SHARE_PAST_THE_END = 0.02


@dataclass(frozen=True)
class SpanFit:
    """The F1 scores are of words, and `held_out_f1` is from cross-validation."""

    threshold: float
    held_out_f1: float
    default_f1: float
    hypotheses: int


def fit_span_threshold(
    sentences: Sequence[Sentence], folds: Indices, settings: Settings, force: bool
) -> SpanFit:
    """`folds` has each sentence's fold. The default stays, unless it loses on held-out words."""
    labelled = [_labelled_texts(sentence) for sentence in sentences]
    _check_spans([pair for own in labelled for pair in own], force)
    risks, errors, word_folds = [], [], []
    for sentence, own, fold in zip(sentences, labelled, folds, strict=True):
        estimate = Estimate(sentence.pool, settings)
        by_text = {text: _risks(text, estimate) for text in {text for text, _ in own}}
        for text, spans in own:
            risks += by_text[text]
            errors += words_in_spans(text, spans)
            word_folds += [fold] * len(by_text[text])
    risk, is_error, fold_of = np.array(risks), np.array(errors), np.array(word_folds)

    held_out = np.zeros(len(risk), bool)
    for fold in np.unique(fold_of):
        own_words = fold_of == fold
        threshold = best_threshold(risk[~own_words], is_error[~own_words])
        held_out[own_words] = risk[own_words] >= threshold
    fitted, default = f1(held_out, is_error), f1(risk >= DEFAULT_THRESHOLD, is_error)
    threshold = best_threshold(risk, is_error) if fitted > default else DEFAULT_THRESHOLD
    return SpanFit(threshold, round(fitted, 3), round(default, 3), sum(map(len, labelled)))


def best_threshold(risk: Matrix, is_error: NDArray[np.bool_]) -> float:
    """The threshold with the highest F1. Of several, the one nearest to the default."""

    def merit(threshold: float) -> tuple[float, float]:
        return f1(risk >= threshold, is_error), -abs(threshold - DEFAULT_THRESHOLD)

    return max(THRESHOLDS.tolist(), key=merit)


def f1(marked: NDArray[np.bool_], is_error: NDArray[np.bool_]) -> float:
    return float(2 * (marked & is_error).sum() / max(marked.sum() + is_error.sum(), 1))


def words_in_spans(text: str, spans: Sequence[Offsets]) -> list[bool]:
    """For each word of `text`, whether a span overlaps it."""
    return [
        any(start < last and first < end for start, end in spans)
        for first, last in word_spans(text)
    ]


def _risks(text: str, estimate: Estimate) -> list[float]:
    return bridged(word_confidence(align(text, estimate)))


def _labelled_texts(sentence: Sentence) -> list[tuple[str, Sequence[Offsets]]]:
    """Each labelled hypothesis with its spans, unless cleaning has moved its offsets."""
    in_pool = {each.text for each in sentence.pool.hypotheses}
    return [
        (hypothesis.text, spans)
        for record in sentence.records
        if record.labelled_spans and not record.is_cleaned
        for hypothesis, spans in zip(record.pool.hypotheses, record.labelled_spans, strict=True)
        if spans is not None and hypothesis.text in in_pool
    ]


def _check_spans(labelled: Sequence[tuple[str, Sequence[Offsets]]], force: bool) -> None:
    past_the_end = [end > len(text) for text, spans in labelled for _, end in spans]
    if not past_the_end:
        raise WumbrError(
            "no hypothesis has a labelled error span; check --spans or --spans-field. Spans are "
            "not used where subword marks or special tokens were taken out of a text"
        )
    if sum(past_the_end) > 1 + MAX_SHARE_PAST_THE_END * len(past_the_end) and not force:
        raise WumbrError(
            f"{sum(past_the_end):,} of {len(past_the_end):,} labelled spans end after their "
            "hypothesis does, so they are in another order or count bytes; give offsets in "
            "characters, in the order of the hypotheses, or give --force"
        )
