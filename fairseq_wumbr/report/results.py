"""Computes every number in a report from the files of an experiment."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.bootstrap import RESAMPLES, interval, paired_bootstrap, resampled
from fairseq_wumbr.evaluation.comparison import diversity
from fairseq_wumbr.evaluation.coverage import curves, scored_records, signals
from fairseq_wumbr.evaluation.metrics import Floats, Scores, make_scorer, script_of_files
from fairseq_wumbr.evaluation.options import METRICS, MetricOptions
from fairseq_wumbr.evaluation.systems import (
    SystemOutput,
    check_aligned,
    member_outputs,
    read_aligned,
    read_system,
)
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.report.experiment import MAX_SENTENCES, Experiment

logger = logging.getLogger(__name__)

# Each neural metric, and the table that shows it.
NEURAL = {"comet": "table1", "labse": "table3"}
CONFIDENCES = ("mean", "best")
# Two scores on Moses tokens. The paper's authors give the tokens to sacreBLEU, which splits them
# again with its default tokenizer. Most other papers on these corpora count the tokens as they are.
AUTHORS_BLEU, TOKENISED_BLEU = "authors_bleu", "tokenised_bleu"


@dataclass(frozen=True)
class Texts:
    sources: list[str]
    references: list[str]
    outputs: dict[str, list[str]]  # by system


@dataclass(frozen=True)
class Results:
    """What results.json holds. Keys are the names of metrics, systems and greedy pools."""

    sentences: int
    neural_sentences: int
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # [metric][system]
    signatures: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why a metric has no scores
    # [metric][baseline][system]
    p_values: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    diversity: dict[str, float] = field(default_factory=dict)
    # [system][confidence]: BLEU at a coverage of 1%, 2%, ... 100%
    coverage: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    # [metric][system]: half the width of the 95% interval, for the tables' systems
    intervals: dict[str, dict[str, float]] = field(default_factory=dict)
    # [metric][baseline][system]: the 95% interval of the system's score less the baseline's
    difference_intervals: dict[str, dict[str, dict[str, tuple[float, float]]]] = field(
        default_factory=dict
    )
    warnings: list[str] = field(default_factory=list)
    tokenizer: str = "13a"  # the one that BLEU used


def read_texts(experiment: Experiment, folder: Path) -> Texts:
    whole = _read_reference(folder / experiment.reference)
    outputs = {
        name: read_aligned(folder / system.output, whole)
        for name, system in experiment.systems.items()
    }
    return Texts(read_aligned(folder / experiment.source, whole), whole.outputs, outputs)


def measure(
    experiment: Experiment,
    folder: Path,
    texts: Texts,
    options: MetricOptions,
    neural: Sequence[str],
    neural_sentences: int | None,
) -> Results:
    """The `neural` metrics score only the tables' systems, on `neural_sentences` at most."""
    size = len(texts.references)
    tokenizer = experiment.tokenize
    if tokenizer == "13a":  # the default, so nobody may have chosen it
        tokenizer = script_of_files([texts.references]).tokenizer
    scored = min(size, neural_sentences or size)
    results = Results(size, scored, warnings=[*experiment.warnings], tokenizer=tokenizer)
    options = replace(options, lowercase=experiment.lowercase, tokenize=tokenizer)
    whole = SystemOutput(str(folder / experiment.reference), texts.references)

    lexical = {}
    for metric, names in (("bleu", list(experiment.systems)), ("chrf", experiment.tabled)):
        if not names:
            continue
        scorer = make_scorer(metric, [texts.references], None, options)
        scores = scorer([texts.outputs[name] for name in names])
        lexical[metric] = _record(results, metric, names, scores)
        resamples = _record_intervals(results, experiment, metric, lexical[metric])
        _test_pairs(results, experiment, metric, lexical[metric], resamples)
    _score_tokens(results, experiment, folder, whole, options)

    for name, path in experiment.greedy.items():
        pool = read_system(folder / path)
        check_aligned(pool.name, len(pool.outputs), whole)
        if not pool.records or len(members := member_outputs(pool.records)) < 2:
            raise WumbrError(f"{pool.name} must be a pool file with two members or more")
        results.diversity[name], _ = diversity(members, options)

    for name in dict.fromkeys(point.system for point in experiment.coverage):
        pool = read_system(folder / str(experiment.systems[name].pool))
        if pool.outputs != texts.outputs[name]:
            raise WumbrError(f"{pool.name} has other outputs than {name}; rerank it again")
        found = curves(signals(scored_records(pool)), lexical["bleu"][name])
        results.coverage[name] = {each: found[each].quality.tolist() for each in CONFIDENCES}

    for metric, part in NEURAL.items():
        if part not in experiment.parts or not experiment.tables:
            continue
        if metric in neural:
            _score_neural(results, experiment, texts, metric, options)
        else:
            results.missing[metric] = "--neural left them out"
    return results


def _read_reference(path: Path) -> SystemOutput:
    """All other files must have as many lines as this one."""
    lines = list(read_lines(path))
    if not 0 < len(lines) <= MAX_SENTENCES:
        raise WumbrError(f"{path} has {len(lines):,} lines; a report takes 1 to {MAX_SENTENCES:,}")
    return SystemOutput(str(path), lines)


def _record(
    results: Results, metric: str, names: Sequence[str], scores: Sequence[Scores]
) -> dict[str, Scores]:
    by_name = dict(zip(names, scores, strict=True))
    results.scores[metric] = {name: each.corpus for name, each in by_name.items()}
    results.signatures[metric] = scores[0].signature
    return by_name


def _record_intervals(
    results: Results, experiment: Experiment, metric: str, scores: dict[str, Scores]
) -> dict[str, Floats]:
    """Returns the bootstrap resamples' scores for each system of the tables."""
    tabled = {name: scores[name] for name in experiment.tabled if name in scores}
    resamples = resampled(tabled) if tabled else {}
    results.intervals[metric] = {}
    for name, values in resamples.items():
        low, high = interval(values)
        results.intervals[metric][name] = (high - low) / 2
    return resamples


def _test_pairs(
    results: Results,
    experiment: Experiment,
    metric: str,
    scores: dict[str, Scores],
    resamples: dict[str, Floats],
) -> None:
    """Test each row against its own baseline, and against its table's row without MBR."""
    rivals: dict[str, dict[str, None]] = {}
    for table in experiment.tables:
        for row in table.rows:
            for baseline in (row.baseline, table.plain):
                if baseline is not None and baseline != row.system:
                    rivals.setdefault(baseline, {})[row.system] = None
    results.p_values[metric], results.difference_intervals[metric] = {}, {}
    for baseline, names in rivals.items():
        systems = [scores[name] for name in (baseline, *names)]
        outcomes, results.signatures["bootstrap"] = paired_bootstrap(systems, RESAMPLES)
        p_values = (each.p_value for each in outcomes if each.p_value is not None)
        results.p_values[metric][baseline] = dict(zip(names, p_values, strict=True))
        results.difference_intervals[metric][baseline] = {
            name: interval(resamples[name] - resamples[baseline]) for name in names
        }


def _score_tokens(
    results: Results,
    experiment: Experiment,
    folder: Path,
    whole: SystemOutput,
    options: MetricOptions,
) -> None:
    """BLEU of the outputs that are given in Moses tokens, against the reference in tokens."""
    paths = {name: each.tokenised for name, each in experiment.systems.items() if each.tokenised}
    if not (paths and experiment.tokenised_reference):
        return
    references = read_aligned(folder / experiment.tokenised_reference, whole)
    outputs = [read_aligned(folder / path, whole) for path in paths.values()]
    for metric, tokenizer in ((AUTHORS_BLEU, "13a"), (TOKENISED_BLEU, "none")):
        scorer = make_scorer("bleu", [references], None, replace(options, tokenize=tokenizer))
        scores = _record(results, metric, list(paths), scorer(outputs))
        _record_intervals(results, experiment, metric, scores)


def _score_neural(
    results: Results, experiment: Experiment, texts: Texts, metric: str, options: MetricOptions
) -> None:
    def prepared(lines: list[str]) -> list[str]:
        count = results.neural_sentences
        chosen = [lines[index * len(lines) // count] for index in range(count)]
        # These models see case, and would count a lower-case output as worse than its reference.
        return [line.lower() for line in chosen] if experiment.lowercase else chosen

    references, sources = prepared(texts.references), prepared(texts.sources)
    try:
        scorer = make_scorer(metric, [references], sources, options)
    except WumbrError as error:
        logger.warning("the report has no %s scores: %s", METRICS[metric], error)
        results.missing[metric] = str(error)
        return
    names = experiment.tabled
    logger.info("scoring %d systems with %s", len(names), METRICS[metric])
    scores = scorer([prepared(texts.outputs[name]) for name in names])
    _record_intervals(results, experiment, metric, _record(results, metric, names, scores))
