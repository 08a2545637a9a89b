"""Metrics as statistics of each sentence, from which the score of any subset follows by a sum.

That one form serves corpus scores, bootstrap resamples and quality at a given coverage. The rank
correlation at the end of the file tells how well other numbers agree with the sentences' scores.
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
from fairseq_wumbr.core.scripts import Script, script_of_scored, splits_unspaced_words
from fairseq_wumbr.evaluation.options import METRICS, MetricOptions
from fairseq_wumbr.utilities.edit_rates import EDIT_RATES, EditRate, error_rate
from fairseq_wumbr.utilities.lexical import Bleu, Chrf
from fairseq_wumbr.utilities.protocol import Comparison, Matrix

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

    @classmethod
    def averaged(cls, metric: str, signature: str, sentences: Floats) -> "Scores":
        """For a metric whose corpus score is the mean of the sentences' scores."""
        statistics = np.stack([sentences, np.ones_like(sentences)], axis=1)
        return cls(metric, signature, statistics, sentences, _mean)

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
    if name in ("bleu", "chrf", "chrf++", *EDIT_RATES):
        return _lexical(name, references, options)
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


def script_of_files(references: Sequence[Lines], outputs: Sequence[Lines] = ()) -> Script:
    """The script that decides the tokenizer, judged on 1,000 lines from all over each file."""

    def sample(files: Sequence[Lines]) -> list[str]:
        return [text for lines in files for text in lines[:: len(lines) // 1000 + 1]]

    return script_of_scored(sample(references), sample(outputs))


def bleu(options: MetricOptions, script: Script = Script.SPACED, **settings: Any) -> BLEU:
    tokenize = options.tokenize or script.tokenizer
    if tokenize not in BLEU.TOKENIZERS:
        raise WumbrError(f"--tokenize must be one of {', '.join(BLEU.TOKENIZERS)}")
    try:
        # Without `force`, sacreBLEU warns of tokenised text and names a flag that we do not have.
        return BLEU(tokenize=tokenize, lowercase=options.lowercase, force=True, **settings)
    except (ImportError, OSError, RuntimeError) as error:
        # sacreBLEU's message says which package the tokenizer lacks.
        raise WumbrError(f"--tokenize {tokenize}: {' '.join(str(error).split())}") from None


def _lexical(name: str, references: Sequence[Lines], options: MetricOptions) -> Scorer:
    """Our kernels count the n-grams, since sacreBLEU would hold those of all references at once."""
    script = options.script or script_of_files(references)
    # sacreBLEU needs one line of each reference, to put their number in its signature.
    firsts = [[lines[0]] for lines in references]
    kernel: Bleu | Chrf | EditRate
    if name == "bleu":
        metric = bleu(options, script, references=firsts)
        signature, kernel = str(metric.get_signature()), Bleu(options.tokenize or script.tokenizer)
        corpus, sentence = _formula(metric), _formula(bleu(options, script, effective_order=True))
    elif name in EDIT_RATES:
        asian = name != "cer" and splits_unspaced_words(script, options.tokenize)
        kernel = EDIT_RATES[name](asian=asian)
        signature = f"nrefs:{len(references)}|case:{'lc' if options.lowercase else 'mixed'}"
        if name == "ter":
            ter = TER(normalized=asian, asian_support=asian, references=firsts)
            signature = str(ter.get_signature())
        elif asian:
            signature += "|asian:yes"
        corpus = sentence = lambda sums: float(error_rate(name, sums))
    else:
        has_words = name == "chrf++"
        chrf = CHRF(word_order=2 * has_words, lowercase=options.lowercase, references=firsts)
        signature, kernel = str(chrf.get_signature()), Chrf(has_words)
        corpus = sentence = _formula(chrf)

    def score(outputs: Lines) -> Scores:
        batch = []
        for row in zip(outputs, *references, strict=True):
            output, *own = (text.lower() if options.lowercase else text for text in row)
            batch.append(Comparison([output], own))
        rows = np.concatenate(kernel.statistics(batch))
        return Scores(name, signature, rows, np.array(list(map(sentence, rows))), corpus)

    return lambda systems: [score(outputs) for outputs in systems]


def _formula(metric: BLEU | CHRF) -> Callable[[Floats], float]:
    # sacreBLEU has no public name for the step from statistics to a score.
    return lambda statistics: float(metric._compute_score_from_stats(statistics.tolist()).score)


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
        return [Scores.averaged(name, signature, each) for each in np.concatenate(values).T]

    return score


def _mean(statistics: Floats) -> float:
    return float(statistics[0] / statistics[1])


def centred_ranks(values: Matrix) -> Matrix:
    """Each value's rank, less the mean rank. Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks - ranks.mean()


def spearman(first: Matrix, second: Matrix) -> float:
    """Spearman's rank correlation, or 0 if either side is constant."""
    one, other = centred_ranks(first), centred_ranks(second)
    return float(one @ other / (np.sqrt((one @ one) * (other @ other)) or 1.0))
