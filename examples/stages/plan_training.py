"""The tasks from the data to the checkpoints that are decoded with."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from corpora import CUSTOM, Corpus
from fetch import local_files
from run_files import given_checkpoints
from settings import ExperimentConfig
from tasks import Task

PLUGIN = ("--user-dir", "fairseq_wumbr")
LONG_RUN, CYCLES = "extend/long", "extend/cycles"
RUN_OUTPUTS = ("run.json", "best.pt")


def data_tasks(settings: ExperimentConfig, corpus: Corpus, data: Path | None) -> Iterator[Task]:
    outputs = ["bin/*.bin", "bin/*.idx", "bin/dict.*", "source.txt", "reference*.txt"]
    languages = [corpus.source, corpus.target]
    if settings.corpus == CUSTOM:
        paths = {name: str(path.resolve()) for name, path in corpus.files.items()}
        files = {"files.json": json.dumps(paths), **_stamps(corpus.files.values())}
        force = [] if settings.check_alignment else ["--force"]
        yield Task("fetch", ["fetch_own.py", *force], ["raw/*"], files=files)
        command = ["prepare_text.py", "in/fetch/raw", *languages, str(settings.subwords)]
        if corpus.binarised:
            command = [
                "prepare_binarised.py",
                *force,
                "in/fetch/raw",
                *languages,
                *corpus.detokenize,
            ]
        outputs.append("valid-reference.txt")
    else:
        command, files = ["fetch.py", settings.corpus], {}
        if data is not None:
            command += ["--data", str(data.resolve())]
            files = _stamps(local_files(settings.corpus, data))
        yield Task("fetch", command, ["raw/*"], files=files, resumes=True)
        command = ["prepare.py", settings.corpus, "in/fetch/raw", str(settings.subwords)]
    yield Task("prepare", command, outputs, {"fetch": "fetch"})

    if settings.has_extra("rule"):
        command = ["choose_dev.py"]
        if corpus.valid_reference:
            command += ["--reference", corpus.valid_reference]
        command += ["in/data/bin", *languages, str(settings.tune_sentences), *corpus.detokenize]
        outputs = ["bin/valid.*", "bin/dict.*", "reference.txt"]
        yield Task("choose/dev", command, outputs, {"data": "prepare", "fetch": "fetch"})


def training_tasks(settings: ExperimentConfig, corpus: Corpus) -> Iterator[Task]:
    if settings.runs:
        runs = [_adopt(f"run-{n}", path, "runs") for n, path in enumerate(settings.runs, 1)]
        adams = [_adopt(f"adam-{n}", p, "adam_runs") for n, p in enumerate(settings.adam_runs, 1)]
    else:
        runs = [_train(settings, corpus, f"ivon-{seed}", seed) for seed in settings.seeds]
        seeds = settings.seeds[: settings.adam_members]
        names = ["adam", *(f"adam-{seed}" for seed in seeds[1:])]
        adams = [_train(settings, corpus, *each) for each in zip(names, seeds, strict=False)]
    yield from (*runs, *adams)

    yield _choose("runs", runs)
    command = ["model_folder.py", "in/runs/1.pt", "in/data"]
    inputs = {"runs": "choose/runs", "data": "prepare"}
    yield Task("model", command, ["model.pt", "dict.*.txt"], inputs)
    if len(adams) > 1:
        yield _choose("adam", adams)
    if "snapshot" in settings.posteriors:
        flags = ["--snapshots-from", str(settings.first_snapshot_epoch)]
        if len(runs) != settings.members:
            flags += ["--members", str(settings.members)]
        yield _choose("snapshots", runs, *flags)
    if settings.has_extra("average"):
        yield _choose("average", runs, "--average", str(settings.average_epochs))
    if settings.has_extra("long_run"):
        inputs = {"data": "prepare", **_links(runs)}
        command = [*_recipe(settings, corpus, "ivon", settings.seeds[0]), "--patience", "-1"]
        for link in _links(runs):
            command += ["--as-long-as", f"in/{link}"]
        yield Task(LONG_RUN, command, RUN_OUTPUTS, inputs, resumes=True, gpu=True)
    if settings.has_extra("cycles"):
        _, *flags = _recipe(settings, corpus, "adam", settings.seeds[0])
        command = ["cycles.py", *flags, "--trunk", "in/adam", "--cycles", str(settings.members)]
        inputs = {"data": "prepare", "adam": adams[0].name}
        yield Task(CYCLES, command, ["*.pt", "chosen.txt"], inputs, resumes=True, gpu=True)


def models_of(settings: ExperimentConfig, posterior: str, members: int) -> tuple[str, list[str]]:
    """The task whose folder has a posterior's checkpoints, and their names."""
    if posterior == "long":
        return LONG_RUN, ["best.pt"]
    if posterior == "adam" and settings.adam_members == 1:
        return "train/adam-1" if settings.runs else "train/adam", ["best.pt"]
    tasks = {
        "adam": "choose/adam",
        "adams": "choose/adam",
        "snapshot": "choose/snapshots",
        "average": "choose/average",
        "cycles": CYCLES,
    }
    count = 1 if posterior == "unimodal" else members
    return tasks.get(posterior, "choose/runs"), [f"{n}.pt" for n in range(1, count + 1)]


def _recipe(settings: ExperimentConfig, corpus: Corpus, optimizer: str, seed: int) -> list[str]:
    command = ["train.py", "in/data/bin", *settings.model_flags, *settings.train_flags]
    if settings.corpus == CUSTOM:
        command += ["-s", corpus.source, "-t", corpus.target]
    if optimizer == "ivon":
        command += [*PLUGIN, "--optimizer", "ivon", *settings.ivon_flags]
    else:
        command += ["--optimizer", "adam", *settings.adam_flags]
    return [*command, "--seed", str(seed)]


def _train(settings: ExperimentConfig, corpus: Corpus, name: str, seed: int) -> Task:
    command = _recipe(settings, corpus, name.partition("-")[0], seed)
    command += ["--max-epoch", str(settings.max_epoch), "--patience", str(settings.patience or -1)]
    inputs = {"data": "prepare"}
    return Task(f"train/{name}", command, RUN_OUTPUTS, inputs, resumes=True, gpu=True)


def _adopt(name: str, given: str, setting: str) -> Task:
    chosen, epochs = given_checkpoints(given, setting)
    command = ["adopt.py", str(Path(given).expanduser().resolve())]
    # The data is no input of the command, but no run is taken on before the data is accepted.
    files = _stamps([chosen, *epochs.values()])
    return Task(f"train/{name}", command, RUN_OUTPUTS, {"data": "prepare"}, files)


def _choose(name: str, runs: list[Task], *flags: str) -> Task:
    command = ["choose.py", *(f"in/{link}" for link in _links(runs)), *flags]
    return Task(f"choose/{name}", command, ["*.pt", "chosen.txt"], _links(runs))


def _links(runs: list[Task]) -> dict[str, str]:
    return {run.name.partition("/")[2]: run.name for run in runs}


def _stamps(paths: Iterable[Path]) -> dict[str, str]:
    """A changed file is read again. What follows is redone only if its content changed."""
    found = (path.stat() for path in paths)
    return {"stamps.json": json.dumps([(each.st_size, each.st_mtime_ns) for each in found])}
