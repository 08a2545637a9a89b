"""Turns the settings into tasks. Every command is spelled out here or in plan_training.py."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import captions
from check import check_design, check_settings
from corpora import Corpus
from design import Decoding, Design, Selection
from own_corpus import find_corpus
from plan_training import PLUGIN, data_tasks, models_of, training_tasks
from settings import ExperimentConfig
from tasks import STDOUT, Task
from wumbr_flags import needs_gpu, with_tokenizer

from fairseq_wumbr.formats.lines import read_lines

STAGES = (
    "fetch",
    "prepare",
    "train",
    "extend",
    "choose",
    "model",
    "decode",
    "merge",
    "tune",
    "rerank",
    "experiment",
    "report",
)
POOL, RULE = "pool.jsonl.gz", "rule.json"


def plan_tasks(settings: ExperimentConfig, data: Path | None, paper: Path) -> list[Task]:
    """`data` is a local copy of the corpus, and `paper` a table of published scores, if any."""
    check_settings(settings)
    corpus, design = find_corpus(settings, data), Design(settings)
    check_design(settings, design)
    tabled = [row["system"] for table in design.layout["tables"] for row in table["rows"]]
    # A lower-cased corpus also gets the tokenised score that the literature quotes.
    tokenised = tabled if corpus.lowercased else []
    printed = {design.systems[name].pool for name in tokenised}
    curves = {curve["system"] for curve in design.layout["coverage"]}

    tasks = [*data_tasks(settings, corpus, data), *training_tasks(settings, corpus)]
    for pool in design.pools.values():
        tasks += _decoding(settings, corpus, pool, pool in printed)
    for name, system in design.systems.items():
        if system.estimator == "rule":
            tasks.append(_tune(settings, corpus, system))
        tasks.append(_rerank(settings, corpus, system, name in curves))
    tasks.sort(key=lambda task: STAGES.index(task.stage))
    experiment = _experiment(settings, corpus, design, tasks, tokenised, _read_paper(paper))
    report = Task(
        "report",
        ["wumbr", "report", "in/experiment", "--output", ".", *settings.report_flags],
        ["report.md", "report.tex", "report.html"],
        {"experiment": "experiment"},
        # `wumbr report` replaces only its own files, and users run it here by hand too.
        resumes=True,
        editable=True,
        gpu=needs_gpu("report", settings.report_flags),
    )
    return [*tasks, experiment, report]


def _decoding(
    settings: ExperimentConfig, corpus: Corpus, pool: Decoding, printed: bool
) -> Iterator[Task]:
    models, names = models_of(settings, pool.posterior, pool.members)
    inputs = {"data": "choose/dev" if pool.dev else "prepare", "models": models}
    drawn = pool.posterior == "unimodal"

    command = ["fairseq-generate", "in/data/bin", *PLUGIN, "-s", corpus.source, "-t", corpus.target]
    if pool.dev:
        command += ["--gen-subset", "valid"]
    command += ["--path", ":".join(f"in/models/{name}" for name in names)]
    command += ["--mbr-aggregation", pool.aggregation]
    command += ["--posterior-samples", str(pool.members if drawn else 0)]
    if drawn:
        command += ["--posterior-temperature", f"{pool.temperature:g}"]
    command += ["--beam", str(pool.samples)]
    if pool.search == "sampling":
        command += ["--sampling", "--nbest", str(pool.samples), *settings.sampling_flags]
    if pool.references:
        command += ["--mbr-reference-samples", str(pool.references)]
        command += ["--sampling-epsilon", str(captions.RULE_EPSILON)]
    # Only the H- lines keep the tokens, and tokenising the plain text again would not restore them.
    command += ["--mbr-nbest", str(pool.searches * pool.samples)] if printed else ["--quiet"]
    # The choice is made later. References are drawn only for a utility, so those get the cheapest.
    command += ["--mbr-utility", "exact" if pool.references else "none"]
    command += ["--mbr-output", POOL, "--seed", "1", *corpus.detokenize, *settings.decode_flags]
    if "--retain-dropout" not in command:  # whose masks a second run could not repeat
        command.append("--mbr-resume")

    outputs, shards = [POOL, STDOUT] if printed else [POOL], _shards(settings, pool)
    keeps = [f"{POOL}.resume"]
    if len(shards) == 1:
        yield Task(shards[0], command, outputs, inputs, keeps=keeps, gpu=True)
        return
    for index, name in enumerate(shards):
        flags = ["--num-shards", str(len(shards)), "--shard-id", str(index)]
        yield Task(name, command + flags, outputs, inputs, keeps=keeps, gpu=True)
    links = {str(index): name for index, name in enumerate(shards)}
    merge = ["wumbr", "merge", *(f"in/{link}/{POOL}" for link in links), "--output", POOL]
    yield Task(_whole(settings, pool), merge, [POOL], links)


def _shards(settings: ExperimentConfig, pool: Decoding) -> list[str]:
    if settings.shards == 1:
        return [f"decode/{pool.name}"]
    return [f"decode/{pool.name}-shard{index}" for index in range(settings.shards)]


def _whole(settings: ExperimentConfig, pool: Decoding) -> str:
    return f"{'decode' if settings.shards == 1 else 'merge'}/{pool.name}"


def _tune(settings: ExperimentConfig, corpus: Corpus, system: Selection) -> Task:
    command = ["wumbr", "tune", f"in/pool/{POOL}", "--reference", "in/dev/reference.txt"]
    command += ["--output", RULE, *with_tokenizer("tune", settings.tune_flags, corpus.tokenize)]
    inputs = {"pool": _whole(settings, system.dev), "dev": "choose/dev"}
    gpu = needs_gpu("tune", settings.tune_flags)
    return Task(f"tune/{system.name}", command, [RULE], inputs, gpu=gpu)


def _rerank(settings: ExperimentConfig, corpus: Corpus, system: Selection, keep_pool: bool) -> Task:
    command = ["wumbr", "rerank", f"in/pool/{POOL}", "--source", "in/data/source.txt"]
    inputs, gpu = {"pool": _whole(settings, system.pool), "data": "prepare"}, False
    if system.used.searches < system.pool.searches:
        command += ["--members", str(system.used.searches)]
    if system.used.samples < system.pool.samples:
        command += ["--samples", str(system.used.samples)]
    if system.estimator == "none":
        command += ["--utility", "none"]
    elif system.estimator == "rule":
        command += ["--rule", f"in/rule/{RULE}"]
        inputs["rule"], gpu = f"tune/{system.name}", needs_gpu("tune", settings.tune_flags)
    else:
        command += ["--estimator", system.estimator]
        command += with_tokenizer("rerank", settings.rerank_flags, corpus.tokenize)
        gpu = needs_gpu("rerank", settings.rerank_flags)
    outputs = [STDOUT]
    if keep_pool:
        command += ["--output", POOL]
        outputs.append(POOL)
    return Task(f"rerank/{system.name}", command, outputs, inputs, gpu=gpu)


def _experiment(
    settings: ExperimentConfig,
    corpus: Corpus,
    design: Design,
    earlier: list[Task],
    tokenised: list[str],
    paper: dict[str, dict[str, float]],
) -> Task:
    """It reads the logs of all `earlier` tasks."""
    systems: dict[str, Any] = {}
    for name, system in design.systems.items():
        pool, used = system.pool, system.used
        systems[name] = {
            "decoded_by": _shards(settings, pool),
            "share": used.members * used.samples / (pool.members * pool.samples),
            "effective_beam": used.members * used.samples,
            "tokenised": name in tokenised,
            "paper": paper.get(name, {}),
        }
    recipe = {
        "title": settings.title or corpus.title,
        "lowercase": corpus.lowercased,
        "tokenize": corpus.tokenize,
        "captions": captions.figure_captions(settings),
        "hyperparameters": captions.decoding_settings(settings, corpus),
        "tasks": [task.name for task in earlier],
        "systems": systems,
        "greedy": {name: _whole(settings, pool) for name, pool in design.greedy.items()},
        "layout": design.layout,
    }
    command, outputs = ["experiment.py", "recipe.json"], ["experiment.json", "files/*"]
    files = {"recipe.json": json.dumps(recipe, indent=1)}
    return Task("experiment", command, outputs, {each.name: each.name for each in earlier}, files)


def _read_paper(path: Path) -> dict[str, dict[str, float]]:
    rows = csv.DictReader(read_lines(path)) if path.exists() else []
    return {
        row["system"]: {key: float(text) for key, text in row.items() if text and key != "system"}
        for row in rows
    }
