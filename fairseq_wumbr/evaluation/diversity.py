"""How much the members of an ensemble differ."""

from collections.abc import Sequence
from statistics import fmean

from fairseq_wumbr.evaluation.metrics import Lines, bleu
from fairseq_wumbr.evaluation.options import MetricOptions


def diversity(members: Sequence[Lines], options: MetricOptions) -> tuple[float, str]:
    """100 − self-BLEU: the corpus BLEU of one member against another, over all ordered pairs.

    Taking all the others as references at once would make the figure fall as members are added.
    Also returns BLEU's signature.
    """
    scores = []
    for index, reference in enumerate(members):
        metric = bleu(options, references=[reference], force=True)
        others = [*members[:index], *members[index + 1 :]]
        scores += [metric.corpus_score(outputs, None).score for outputs in others]
    # A perfect BLEU is a rounding error above 100.
    return max(0.0, 100 - fmean(scores)), str(metric.get_signature())
