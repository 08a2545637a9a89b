"""BLEU, chrF and exact match. The first two equal sacreBLEU's sentence scores."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.protocol import Comparison, Matrix
from fairseq_wumbr_native import ngrams

Sides = list[tuple[Sequence[str], Sequence[str]]]


class Bleu:
    """`sacrebleu.sentence_bleu`: exponential smoothing and effective order."""

    def __init__(self, tokenize: str = "13a", threads: int | None = None, flag: str = "tokenize"):
        # The kernel has its own 13a, since tokenizing in Python takes longer than scoring does.
        self._tokenizer = None if tokenize == "13a" else _sacrebleu_tokenizer(tokenize, flag)
        self._metric = ngrams.Metric.BLEU_13A if tokenize == "13a" else ngrams.Metric.BLEU_TOKENIZED
        self._threads = usable_threads(threads)

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        return ngrams.matrices(self._sides(batch), self._metric, self._threads)

    def statistics(self, batch: Sequence[Comparison]) -> list[Matrix]:
        """sacreBLEU's statistics for each candidate, against all of its references together."""
        return ngrams.statistics(self._sides(batch), self._metric, self._threads)

    def _sides(self, batch: Sequence[Comparison]) -> Sides:
        sides = _sides(batch)
        if self._tokenizer is None:
            return sides
        texts = {text for pair in sides for side in pair for text in side}
        words = {text: self._tokenizer(text.rstrip()) for text in texts}
        return [([words[c] for c in left], [words[r] for r in right]) for left, right in sides]


class Chrf:
    """`sacrebleu.sentence_chrf`; chrF++ with `words`."""

    def __init__(self, words: bool = False, threads: int | None = None):
        self._metric = ngrams.Metric.CHRF_PLUS_PLUS if words else ngrams.Metric.CHRF
        self._threads = usable_threads(threads)

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        return ngrams.matrices(_sides(batch), self._metric, self._threads)

    def statistics(self, batch: Sequence[Comparison]) -> list[Matrix]:
        """sacreBLEU's statistics for each candidate, against its best-scoring reference."""
        return ngrams.statistics(_sides(batch), self._metric, self._threads)


class ExactMatch:
    """100 between equal strings, else 0. MBR then picks the most frequent string."""

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        matrices = []
        for each in batch:
            numbers = {text: number for number, text in enumerate(each.references)}
            rows = [numbers.get(text, -1) for text in each.candidates]
            columns = [numbers[text] for text in each.references]
            matrices.append(100.0 * np.equal.outer(rows, columns))
        return matrices


def usable_threads(threads: int | None) -> int:
    """The number of threads to give a kernel, where 0 means OpenMP's default.

    More threads than cores gain nothing, and OpenMP ends the process if it cannot start them all.
    """
    cores = os.cpu_count() or 1
    if threads:
        return min(threads, cores)
    default = os.environ.get("OMP_NUM_THREADS", "")
    return cores if default.isdecimal() and int(default) > cores else 0


def _sides(batch: Sequence[Comparison]) -> Sides:
    return [(each.candidates, each.references) for each in batch]


def _sacrebleu_tokenizer(name: str, flag: str) -> Callable[[str], str]:
    from sacrebleu.metrics import BLEU

    if name not in BLEU.TOKENIZERS:
        raise WumbrError(f"{flag}: unknown tokenizer {name!r}; use {', '.join(BLEU.TOKENIZERS)}")
    try:
        return BLEU(tokenize=name).tokenizer
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise WumbrError(f"{flag}: sacreBLEU cannot load the tokenizer {name}: {reason}") from None
