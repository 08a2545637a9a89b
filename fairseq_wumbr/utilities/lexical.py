"""BLEU, chrF and exact match. The first two equal sacreBLEU's sentence scores."""

from collections.abc import Callable, Sequence

import numpy as np

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.protocol import Comparison, Matrix
from fairseq_wumbr_native import ngrams


class Bleu:
    """`sacrebleu.sentence_bleu`: exponential smoothing and effective order."""

    def __init__(self, tokenize: str = "13a", threads: int | None = None, flag: str = "tokenize"):
        # The kernel has 13a built in, since Python takes longer over it than over all the pairs.
        self._tokenizer = None if tokenize == "13a" else _sacrebleu_tokenizer(tokenize, flag)
        self._threads = threads or 0

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        sides = [(each.candidates, each.references) for each in batch]
        if self._tokenizer is None:
            return ngrams.matrices(sides, ngrams.Metric.BLEU_13A, self._threads)
        texts = {text for pair in sides for side in pair for text in side}
        words = {text: self._tokenizer(text.rstrip()) for text in texts}
        sides = [([words[c] for c in left], [words[r] for r in right]) for left, right in sides]
        return ngrams.matrices(sides, ngrams.Metric.BLEU_TOKENIZED, self._threads)


class Chrf:
    """`sacrebleu.sentence_chrf`; chrF++ with `words`."""

    def __init__(self, words: bool = False, threads: int | None = None):
        self._metric = ngrams.Metric.CHRF_PLUS_PLUS if words else ngrams.Metric.CHRF
        self._threads = threads or 0

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        sides = [(each.candidates, each.references) for each in batch]
        return ngrams.matrices(sides, self._metric, self._threads)


class ExactMatch:
    """100 between equal strings, else 0. MBR then picks the most frequent string."""

    def matrices(self, batch: Sequence[Comparison]) -> list[Matrix]:
        return [self._matrix(each) for each in batch]

    @staticmethod
    def _matrix(comparison: Comparison) -> Matrix:
        numbers = {text: number for number, text in enumerate(comparison.references)}
        rows = [numbers.get(text, -1) for text in comparison.candidates]
        columns = [numbers[text] for text in comparison.references]
        return 100.0 * np.equal.outer(rows, columns)


def _sacrebleu_tokenizer(name: str, flag: str) -> Callable[[str], str]:
    from sacrebleu.metrics import BLEU

    if name not in BLEU.TOKENIZERS:
        raise WumbrError(f"{flag}: unknown tokenizer {name!r}; use {', '.join(BLEU.TOKENIZERS)}")
    try:
        return BLEU(tokenize=name).tokenizer
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise WumbrError(f"{flag}: sacreBLEU cannot load the tokenizer {name}: {reason}") from None
