"""Metrics as statistics of each sentence, from which the score of any subset follows by a sum.

That one form serves corpus scores, bootstrap resamples and quality at a given coverage.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU, CHRF, TER
from tqdm import tqdm

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.options import METRICS, MetricOptions
from fairseq_wumbr.utilities.edit_rates import EDIT_RATES, error_rate
from fairseq_wumbr.utilities.protocol import Comparison

Lines = Sequence[str]
Floats = NDArray[np.float64]

# Texts that a neural metric holds embeddings for at one time.
CHUNK = 512


@dataclass(frozen=True)
class Scores:
    """One system under one metric."""

    metric: str
    signature: str
    statistics: Floats  # [sentences, K]
    sentences: Floats  # [sentences], each sentence's own score
    from_sum: Callable[[Floats], float]  # a set's summed statistics [K] -> its corpus score

    @property
    def corpus(self) -> float:
        return self.from_sum(self.statistics.sum(axis=0))


Scorer = Callable[[Sequence[Lines]], list[Scores]]


def make_scorer(
    name: str, references: Sequence[Lines], sources: Lines | None, options: MetricOptions
) -> Scorer:
    """A function from systems' outputs to their scores. Any model is loaded here, before work.

    `references` holds one whole translation of the data set in each item, as sacreBLEU takes it.
    """
    if name == "bleu":
        corpus = bleu(options, references=references)
        return _lexical(name, corpus, bleu(options, effective_order=True))
    if name in ("chrf", "chrf++"):
        order = 2 * name.endswith("++")
        chrf = CHRF(word_order=order, lowercase=options.lowercase, references=references)
        return _lexical(name, chrf, chrf)
    if name in EDIT_RATES:
        return _error_rate(name, references, options.lowercase)
    if name not in ("comet", "labse"):
        raise WumbrError(f"unknown metric {name}: choose from {', '.join(METRICS)}")
    if sources is None:
        raise WumbrError(f"the metric {name} needs the source sentences: give --source")

    if name == "comet":
        from fairseq_wumbr.utilities.comet import Comet

        comet = Comet(options.comet_model, options.device)
        signature = f"nrefs:{len(references)}|model:{options.comet_model}"
        signature += f"|version:{version('unbabel-comet')}"
        return _neural(name, signature, comet.score, sources, references)

    from fairseq_wumbr.utilities.embedding import SentenceEncoder

    labse = SentenceEncoder(options.labse_model, options.device, kind="LaBSE")
    signature = f"model:{options.labse_model}|version:{version('sentence-transformers')}"
    return _neural(name, signature, labse.score, sources, [])


def bleu(options: MetricOptions, **settings: Any) -> BLEU:
    if options.tokenize not in BLEU.TOKENIZERS:
        raise WumbrError(f"--tokenize must be one of {', '.join(BLEU.TOKENIZERS)}")
    try:
        # Unforced, sacreBLEU warns of tokenised text and names an option that only it has.
        return BLEU(tokenize=options.tokenize, lowercase=options.lowercase, force=True, **settings)
    except (ImportError, OSError, RuntimeError) as error:
        # sacreBLEU's message says which package the tokenizer lacks.
        raise WumbrError(f"--tokenize {options.tokenize}: {' '.join(str(error).split())}") from None


def _lexical(name: str, corpus: BLEU | CHRF, sentence: BLEU | CHRF) -> Scorer:
    # sacreBLEU has no public name for the statistics that its own significance tests resample.
    def from_sum(statistics: Floats) -> float:
        return float(corpus._compute_score_from_stats(statistics.tolist()).score)

    def score(outputs: Lines) -> Scores:
        rows = corpus._extract_corpus_statistics(outputs, None)
        each = np.array([sentence._compute_score_from_stats(row).score for row in rows])
        return Scores(name, str(corpus.get_signature()), np.array(rows, float), each, from_sum)

    return lambda systems: [score(outputs) for outputs in systems]


def _error_rate(name: str, references: Sequence[Lines], lowercase: bool) -> Scorer:
    signature = f"nrefs:{len(references)}|case:{'lc' if lowercase else 'mixed'}"
    if name == "ter":
        signature = str(TER(references=references).get_signature())

    def score(outputs: Lines) -> Scores:
        batch = []
        for row in zip(outputs, *references, strict=True):
            output, *own = (text.lower() if lowercase else text for text in row)
            batch.append(Comparison([output], own))
        rows = np.concatenate(EDIT_RATES[name]().statistics(batch))
        each = error_rate(name, rows)
        return Scores(name, signature, rows, each, lambda sums: float(error_rate(name, sums)))

    return lambda systems: [score(outputs) for outputs in systems]


def _neural(
    name: str,
    signature: str,
    model: Callable[[list[Any]], Floats],
    sources: Lines,
    references: Sequence[Lines],
) -> Scorer:
    """`model` takes (source, output, reference), or (source, output) where there is no reference.

    A sentence scores its mean over the references, and a corpus the mean of its sentences.
    """

    def score(systems: Sequence[Lines]) -> list[Scores]:
        # All of a sentence's texts go in one chunk, so what the systems share is embedded once.
        step = max(1, CHUNK // (len(systems) + len(references)))
        columns = [(sources, outputs) for outputs in systems]
        aligned: list[tuple[Lines, ...]] = [
            (*pair, reference) for pair, reference in product(columns, references)
        ] or [*columns]
        values = []
        with tqdm(total=len(sources), desc=name, unit=" sentences", disable=None) as progress:
            for start in range(0, len(sources), step):
                chunk = range(start, min(start + step, len(sources)))
                items = [tuple(lines[i] for lines in texts) for i in chunk for texts in aligned]
                values.append(model(items).reshape(len(chunk), len(systems), -1).mean(axis=2))
                progress.update(len(chunk))
        return [
            Scores(name, signature, np.stack([each, np.ones_like(each)], axis=1), each, _mean)
            for each in np.concatenate(values).T
        ]

    return score


def _mean(statistics: Floats) -> float:
    return float(statistics[0] / statistics[1])
