"""Tries the tasks' flags on the commands' own code, before any task starts. Nothing is trained.

This runs in a process of its own, so that the pipeline does not hold fairseq and the models for
days, and in an empty folder, where a relative path fails as it would in a task's.
"""

import hashlib
import json
import logging
import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace

from check import blaming
from corpora import Corpus
from settings import ExperimentConfig
from tasks import Task, Workspace
from wumbr_flags import mbr_settings, with_tokenizer

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.options import MetricOptions

# In the work folder: a hash of the last plan that passed.
PASSED = "checked.txt"


def rehearse_once(settings: ExperimentConfig, corpus: Corpus, workspace: Workspace) -> None:
    """Every unfinished task is tried, also those after --until."""
    plan = json.dumps([(task.command, task.files) for task in workspace.tasks.values()])
    digest, record = hashlib.sha256(plan.encode()).hexdigest(), workspace.root / PASSED
    if not (record.is_file() and record.read_bytes() == digest.encode()):
        rehearse(
            settings, corpus, [t for t in workspace.tasks.values() if not workspace.is_done(t)]
        )
        workspace.root.mkdir(parents=True, exist_ok=True)
        record.write_text(digest)


def rehearse(settings: ExperimentConfig, corpus: Corpus, tasks: Sequence[Task]) -> None:
    if not {task.stage for task in tasks} & {"train", "extend", "decode", "tune", "rerank"}:
        return
    corpus = replace(corpus, files={name: path.resolve() for name, path in corpus.files.items()})
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process,
    ):
        try:
            process.submit(_rehearse, settings, corpus, tasks, folder).result()
        except BrokenExecutor:
            raise WumbrError(
                "the check of the settings was killed; it needs the memory for fairseq and any "
                "neural model of rerank_flags or tune_flags"
            ) from None


def _rehearse(
    settings: ExperimentConfig, corpus: Corpus, tasks: Sequence[Task], folder: str
) -> None:
    from fairseq_wumbr.evaluation.metrics import bleu
    from fairseq_wumbr.mbr.reranker import Reranker

    logging.disable(logging.WARNING)  # the tasks will warn
    stages = {task.stage for task in tasks}
    if settings.runs and "decode" in stages:
        from rehearse_fairseq import check_runs

        check_runs(settings, corpus)
    os.chdir(folder)
    with blaming("tokenize"):
        bleu(MetricOptions(tokenize=corpus.tokenize))
    if stages & {"train", "extend", "decode"}:
        from rehearse_fairseq import check_commands

        check_commands(corpus, tasks)
    for command in ("tune", "rerank"):
        if command in stages:
            flags = with_tokenizer(command, getattr(settings, f"{command}_flags"), corpus.tokenize)
            with blaming(f"{command}_flags"):
                # Under Slurm there is no GPU here. This also downloads what the nodes cannot.
                mbr = replace(mbr_settings(command, flags), neural_precision="float32")
                Reranker(mbr, 1, "cpu").load_models()
