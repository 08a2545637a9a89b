"""The extra `cycles`: its tasks, what each cycle starts from, and its rows in the report."""

import json
import re
import shutil
import sys

import pytest
import sacrebleu
from harness import run
from pipeline_rig import BARE, EXAMPLES, TINY, lines_of, pipeline, write_toy_corpus

# isort: split
from binarize import binarize
from plan import plan_tasks
from settings import load_settings

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

WEIGHT = "decoder.layers.0.fc1.weight"


def planned(*overrides):
    settings = load_settings(EXAMPLES / "multi30k/settings.ini", ["extras=cycles", *overrides])
    return {task.name: task for task in plan_tasks(settings, None, EXAMPLES / "none.csv")}


def weight(path):
    return read_checkpoint(path)["model"][WEIGHT]


def test_the_cycles_follow_the_adam_run_and_are_tested_against_it():
    tasks = planned()
    assert tasks["extend/cycles"].inputs["adam"] == "train/adam"
    assert tasks["decode/beam-tok-cycles-M4-N20"].inputs["models"] == "extend/cycles"
    rows = json.loads(tasks["experiment"].files["recipe.json"])["layout"]["tables"][1]["rows"]
    labels = {row["system"]: row["label"] for row in rows}
    assert {row["label"]: labels[row["baseline"]] for row in rows[-2:]} == {
        "Adam cycles, no MBR": "Adam, no MBR",
        "Adam cycles": "Adam, N = 20",
    }


def test_cycles_without_an_adam_run_are_refused():
    with pytest.raises(WumbrError, match="set adam_flags and no runs, or drop cycles"):
        planned("adam_flags=")


def test_each_cycle_restarts_from_the_average_before_it_and_a_kill_changes_nothing(tmp_path):
    splits = ("train", "val", "test")
    binarize(write_toy_corpus(tmp_path / "raw", splits), tmp_path / "data", splits, 90)
    flags = f"{TINY['model_flags']} {TINY['train_flags']} --max-tokens 1000 --optimizer adam"
    flags = [*flags.split(), "--lr", "0.01", "--seed", "1"]
    trunk, work = tmp_path / "trunk", tmp_path / "work"

    def stage(folder, script, *own, **options):
        folder.mkdir(exist_ok=True)
        command = [EXAMPLES / "stages" / script, "../data/bin", *flags, *own]
        return run(sys.executable, *command, cwd=folder, **options)

    stage(trunk, "train.py", "--max-epoch", 8)
    cycles = (work, "cycles.py", "--trunk", trunk, "--cycles", 2)
    log = stage(*cycles).stdout
    assert re.findall(r"Loaded checkpoint (\S+)", log) == ["../0.pt", "../1.pt"]
    for number, folder in enumerate([trunk, work / "cycle1", work / "cycle2"]):
        mean = (weight(folder / "checkpoint3.pt") + weight(folder / "checkpoint4.pt")) / 2
        assert weight(work / f"{number}.pt").equal(mean)
    # A cycle counts its updates from 0, and so its rate takes the same course as the trunk's.
    states = [read_checkpoint(each / "checkpoint1.pt") for each in (trunk, work / "cycle2")]
    first, last = (state["optimizer_history"][-1]["num_updates"] for state in states)
    assert first == last
    assert [state["cfg"]["common"]["seed"] for state in states] == [1, 101]

    unbroken = weight(work / "2.pt")
    for name in ("2.pt", "cycle2/checkpoint3.pt", "cycle2/checkpoint4.pt"):
        (work / name).unlink()
    assert re.findall(r"begin training epoch (\d+)", stage(*cycles).stdout) == ["3", "4"]
    assert weight(work / "2.pt").equal(unbroken)

    shutil.rmtree(work)
    (trunk / "checkpoint3.pt").unlink()
    assert f"the cycles need {trunk}/checkpoint3.pt" in stage(*cycles, check=False).stderr


@pytest.mark.slow
def test_the_report_has_the_cycles(tmp_path):
    data, work = write_toy_corpus(tmp_path / "raw"), tmp_path / "work"
    own = {"adam_flags": "--lr 0.02", "extras": "cycles", "searches": "beam", "posteriors": ""}
    pipeline("multi30k", work, data, TINY | BARE | own, "--jobs", 1)
    references = [lines_of(data / "test_2016_flickr.en")]
    cycles, trunk = (
        lines_of(work / f"rerank/beam-{name}-N4-top/stdout.txt")
        for name in ("tok-cycles-M2", "adam-M1")
    )
    chrf = sacrebleu.CHRF(references=references)
    assert chrf.corpus_score(cycles, None).score > chrf.corpus_score(trunk, None).score
    bleu = sacrebleu.corpus_bleu(cycles, references).score
    report = (work / "report/report.md").read_text(encoding="utf-8").replace("**", "")
    assert f"| Adam cycles, no MBR | {bleu:.2f} ±" in report
    assert "The 2 cycles have 2 epoch(s) each, and start from epoch 2 of adam." in report
