"""How much the members of an ensemble differ."""

from collections.abc import Sequence
from statistics import fmean

from fairseq_wumbr.evaluation.metrics import Lines, bleu, script_of_files
from fairseq_wumbr.evaluation.options import MetricOptions


def diversity(members: Sequence[Lines], options: MetricOptions) -> tuple[float, str]:
    """100 − self-BLEU: the corpus BLEU of one member against another, over all ordered pairs.

    Taking all the others as references at once would make the figure fall as members are added.
    Where a member has no line of four tokens, BLEU leaves out the orders that it lacks, or it would
    be 0 even between copies. Also returns BLEU's signature, which then says so.
    """
    scores, lacks_orders, script = [], False, script_of_files(members)
    for index, reference in enumerate(members):
        metric = bleu(options, script, references=[reference], effective_order=True)
        for outputs in [*members[:index], *members[index + 1 :]]:
            result = metric.corpus_score(outputs, None)
            lacks_orders = lacks_orders or 0 in result.totals
            both_empty = result.sys_len == result.ref_len == 0
            scores.append(100.0 if both_empty else result.score)
    metric.effective_order = lacks_orders
    # A perfect BLEU is a rounding error above 100.
    return max(0.0, 100 - fmean(scores)), str(metric.get_signature())
