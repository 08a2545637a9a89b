"""Scores systems side by side. The result is what `wumbr evaluate --json` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.bootstrap import (
    MAX_RESAMPLED_LINES,
    MAX_RESAMPLES,
    paired_bootstrap,
)
from fairseq_wumbr.evaluation.metrics import Lines, bleu, make_scorer, script_of_files
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.evaluation.systems import SystemOutput, member_outputs


def diversity(members: Sequence[Lines], options: MetricOptions) -> tuple[float, str]:
    """How much the members differ, as in the paper's Figure 1: 100 − self-BLEU, with its signature.

    Self-BLEU is the corpus BLEU of one member against another, averaged over all ordered pairs.
    Taking all the others as references at once would make the figure fall as members are added.
    If a member has no line of four tokens, BLEU would be 0 even between copies, so it then uses
    the effective order, and the signature says so.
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


@dataclass(frozen=True)
class Result:
    score: float
    interval: float | None = None  # half the width of the 95% confidence interval
    p_value: float | None = None  # against the first system


@dataclass(frozen=True)
class SystemScores:
    file: str
    scores: dict[str, Result]  # by metric


@dataclass(frozen=True)
class Diversity:
    files: list[str]
    members: int
    score: float


@dataclass(frozen=True)
class Evaluation:
    sentences: int
    systems: list[SystemScores]
    diversity: list[Diversity]
    signatures: dict[str, str]


def evaluate(
    systems: Sequence[SystemOutput],
    references: Sequence[Lines],
    sources: Lines | None,
    metrics: Sequence[str],
    options: MetricOptions,
    resamples: int,
) -> Evaluation:
    """With several systems and `resamples` above 0, each is tested against the first."""
    size = len(systems[0].outputs)
    scored = [name for name in metrics if name != "diversity"]
    tested = len(systems) > 1 and resamples > 0 and bool(scored)
    most = min(MAX_RESAMPLES, MAX_RESAMPLED_LINES // size)
    if tested and resamples > most:
        raise WumbrError(
            f"{resamples:,} resamples of {size:,} sentences are over the limit; give --resamples "
            f"{most} or fewer (0 skips the test)"
        )
    # Load the models and check the ensembles first, so that a mistake shows before the long work.
    ensembles = list(_ensembles(systems)) if "diversity" in metrics else []
    options = replace(options, script=script_of_files(references, [s.outputs for s in systems]))
    scorers = {name: make_scorer(name, references, sources, options) for name in scored}

    result = Evaluation(size, [SystemScores(system.name, {}) for system in systems], [], {})
    for name, scorer in scorers.items():
        scores = scorer([system.outputs for system in systems])
        result.signatures[name] = scores[0].signature
        cells = [Result(each.corpus) for each in scores]
        if tested:
            tests, test_signature = paired_bootstrap(scores, resamples)
            cells = [Result(each.corpus, *test) for each, test in zip(scores, tests, strict=True)]
        for row, cell in zip(result.systems, cells, strict=True):
            row.scores[name] = cell
    for files, members in ensembles:
        score, result.signatures["diversity"] = diversity(members, options)
        result.diversity.append(Diversity(files, len(members), score))
    if tested:
        result.signatures["bootstrap"] = test_signature
    return result


def _ensembles(systems: Sequence[SystemOutput]) -> Iterator[tuple[list[str], list[list[str]]]]:
    """File names and members' outputs. A pool file is an ensemble; the text files form another."""
    ensembles = [([each.name], member_outputs(each.records)) for each in systems if each.records]
    if texts := [each for each in systems if each.records is None]:
        ensembles.append(([each.name for each in texts], [each.outputs for each in texts]))
    if all(len(members) < 2 for _, members in ensembles):
        raise WumbrError(
            "the metric diversity needs two members or more: give a pool file that has them, "
            "or one text file for each member"
        )
    return (each for each in ensembles if len(each[1]) > 1)
