"""Turns the settings into tasks: every command that the pipeline runs is spelled out here."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from corpora import CORPORA
from design import Decoding, Design, Selection
from fetch import local_files
from settings import ExperimentConfig
from tasks import STDOUT, Task

from fairseq_wumbr.formats.lines import read_lines

STAGES = (
    "fetch",
    "prepare",
    "train",
    "choose",
    "decode",
    "merge",
    "rerank",
    "experiment",
    "report",
)
GPU_STAGES = ("train", "decode", "report")
POOL = "pool.jsonl.gz"
PLUGIN = ("--user-dir", "fairseq_wumbr")


def plan_tasks(settings: ExperimentConfig, data: Path | None, paper: Path) -> list[Task]:
    """`data` is a local copy of the corpus, and `paper` a table of published scores, if any."""
    design = Design(settings)
    pools = {system.pool.name: system.pool for system in design.systems.values()} | design.greedy
    tabled = [row["system"] for table in design.layout["tables"] for row in table["rows"]]
    # A lower-cased corpus also gets the tokenised score that the literature quotes.
    tokenised = tabled if CORPORA[settings.corpus].lowercased else []
    printed = {design.systems[name].pool for name in tokenised}
    curves = {curve["system"] for curve in design.layout["coverage"]}

    tasks = [_fetch(settings, data), _prepare(settings), *_training(settings)]
    for pool in pools.values():
        tasks += _decoding(settings, pool, pool in printed)
    tasks += [_rerank(settings, each, name in curves) for name, each in design.systems.items()]
    tasks.append(_experiment(settings, design, pools, tokenised, _read_paper(paper)))
    report = ["wumbr", "report", "in/experiment", "--output", ".", *settings.report_flags]
    tasks.append(
        Task(
            "report",
            report,
            ["report.md", "report.tex", "report.html"],
            {"experiment": "experiment"},
            # `wumbr report` replaces only its own files, and users run it here by hand too.
            resumes=True,
            editable=True,
        )
    )
    return sorted(tasks, key=lambda task: STAGES.index(task.stage))


def _fetch(settings: ExperimentConfig, data: Path | None) -> Task:
    command, files = ["fetch.py", settings.corpus], {}
    if data is not None:
        command += ["--data", str(data.resolve())]
        # A changed file is fetched again. What follows is redone only if its content changed.
        found = (path.stat() for path in local_files(settings.corpus, data))
        files["stamps.json"] = json.dumps([(each.st_size, each.st_mtime_ns) for each in found])
    return Task("fetch", command, ["raw/*"], files=files, resumes=True)


def _prepare(settings: ExperimentConfig) -> Task:
    command = ["prepare.py", settings.corpus, "in/fetch/raw", str(settings.subwords)]
    outputs = ["bin/*.bin", "bin/*.idx", "bin/dict.*", "source.txt", "reference*.txt"]
    return Task("prepare", command, outputs, {"fetch": "fetch"})


def _training(settings: ExperimentConfig) -> Iterator[Task]:
    def train(name: str, seed: int, *flags: str) -> Task:
        command = ["train.py", "in/data/bin", *settings.model_flags, *settings.train_flags, *flags]
        command += ["--seed", str(seed), "--max-epoch", str(settings.max_epoch)]
        command += ["--patience", str(settings.patience or -1)]
        outputs, inputs = ["run.json", "best.pt"], {"data": "prepare"}
        return Task(f"train/{name}", command, outputs, inputs, resumes=True)

    runs = {f"ivon-{seed}": f"train/ivon-{seed}" for seed in settings.seeds}
    for name, seed in zip(runs, settings.seeds, strict=True):
        yield train(name, seed, *PLUGIN, "--optimizer", "ivon", *settings.ivon_flags)
    if settings.adam_flags:
        yield train("adam", settings.seeds[0], "--optimizer", "adam", *settings.adam_flags)

    command, outputs = ["choose.py", *(f"in/{name}" for name in runs)], ["*.pt", "chosen.txt"]
    yield Task("choose/runs", command, outputs, runs)
    if "snapshot" in settings.posteriors:
        command = [*command, "--snapshots-from", str(settings.first_snapshot_epoch)]
        yield Task("choose/snapshots", command, outputs, runs)


def _decoding(settings: ExperimentConfig, pool: Decoding, printed: bool) -> Iterator[Task]:
    corpus = CORPORA[settings.corpus]
    models = {"adam": "train/adam", "snapshot": "choose/snapshots"}.get(pool.posterior)
    inputs = {"data": "prepare", "models": models or "choose/runs"}
    drawn = pool.posterior == "unimodal"
    names = ["best"] if pool.posterior == "adam" else range(1, 2 if drawn else pool.members + 1)

    command = ["fairseq-generate", "in/data/bin", *PLUGIN, "-s", corpus.source, "-t", corpus.target]
    command += ["--path", ":".join(f"in/models/{name}.pt" for name in names)]
    command += ["--mbr-aggregation", pool.aggregation]
    command += ["--posterior-samples", str(pool.members if drawn else 0)]
    if drawn:
        command += ["--posterior-temperature", f"{pool.temperature:g}"]
    command += ["--beam", str(pool.samples)]
    if pool.search == "sampling":
        command += ["--sampling", "--nbest", str(pool.samples)]
    # Only the H- lines keep the tokens, and tokenising the plain text again would not restore them.
    command += ["--mbr-nbest", str(pool.searches * pool.samples)] if printed else ["--quiet"]
    command += ["--mbr-utility", "none", "--mbr-output", POOL, "--seed", "1"]
    command += [*corpus.detokenize.split(), *settings.decode_flags]
    if "--retain-dropout" not in command:  # whose masks a second run could not repeat
        command.append("--mbr-resume")

    outputs, shards = [POOL, *[STDOUT] * printed], _shards(settings, pool)
    keeps = [f"{POOL}.resume"]
    if len(shards) == 1:
        yield Task(shards[0], command, outputs, inputs, keeps=keeps)
        return
    for index, name in enumerate(shards):
        flags = ["--num-shards", str(len(shards)), "--shard-id", str(index)]
        yield Task(name, command + flags, outputs, inputs, keeps=keeps)
    links = {str(index): name for index, name in enumerate(shards)}
    merge = ["wumbr", "merge", *(f"in/{link}/{POOL}" for link in links), "--output", POOL]
    yield Task(_whole(settings, pool), merge, [POOL], links)


def _shards(settings: ExperimentConfig, pool: Decoding) -> list[str]:
    if settings.shards == 1:
        return [f"decode/{pool.name}"]
    return [f"decode/{pool.name}-shard{index}" for index in range(settings.shards)]


def _whole(settings: ExperimentConfig, pool: Decoding) -> str:
    return f"{'decode' if settings.shards == 1 else 'merge'}/{pool.name}"


def _rerank(settings: ExperimentConfig, system: Selection, keep_pool: bool) -> Task:
    command = ["wumbr", "rerank", f"in/pool/{POOL}", "--source", "in/data/source.txt"]
    if system.used.searches < system.pool.searches:
        command += ["--members", str(system.used.searches)]
    if system.used.samples < system.pool.samples:
        command += ["--samples", str(system.used.samples)]
    if system.estimator == "none":
        command += ["--utility", "none"]
    else:
        command += ["--estimator", system.estimator, *settings.rerank_flags]
    command += ["--output", POOL] * keep_pool
    inputs = {"pool": _whole(settings, system.pool), "data": "prepare"}
    return Task(f"rerank/{system.name}", command, [STDOUT, *[POOL] * keep_pool], inputs)


def _experiment(
    settings: ExperimentConfig,
    design: Design,
    pools: dict[str, Decoding],
    tokenised: list[str],
    paper: dict[str, dict[str, float]],
) -> Task:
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
    corpus = CORPORA[settings.corpus]
    chosen = ["choose/runs", *["choose/snapshots"] * ("snapshot" in settings.posteriors)]
    recipe = {
        "title": corpus.title,
        "lowercase": corpus.lowercased,
        "notes": [f"M = {len(settings.seeds)} and N = {settings.samples}, unless a label differs."],
        "chosen": chosen,
        "systems": systems,
        "greedy": {name: _whole(settings, pool) for name, pool in design.greedy.items()},
        "layout": design.layout,
    }
    needs = ["prepare", *chosen, *(f"rerank/{name}" for name in systems)]
    for pool in pools.values():
        needs += [*_shards(settings, pool), _whole(settings, pool)]
    command, outputs = ["experiment.py", "recipe.json"], ["experiment.json", "files/*"]
    files = {"recipe.json": json.dumps(recipe, indent=1)}
    return Task("experiment", command, outputs, {name: name for name in needs}, files)


def _read_paper(path: Path) -> dict[str, dict[str, float]]:
    rows = csv.DictReader(read_lines(path)) if path.exists() else []
    return {
        row["system"]: {key: float(text) for key, text in row.items() if text and key != "system"}
        for row in rows
    }
