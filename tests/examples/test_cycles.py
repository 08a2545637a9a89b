"""The extra `cycles`: its tasks, what each cycle starts from, and its rows in the report."""

import re
import subprocess
import sys

import pytest
import sacrebleu
from harness import run
from pipeline_rig import (
    BARE,
    EXAMPLES,
    TINY,
    lines_of,
    pipeline,
    planned,
    report_of,
    wait_until,
    write_toy_corpus,
)

# isort: split
from binarize import binarize
from design import Design
from run_files import saved_epochs

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

WEIGHT = "decoder.layers.0.fc1.weight"


def weight(path):
    return read_checkpoint(path)["model"][WEIGHT]


def test_the_cycles_follow_the_adam_run_and_are_tested_against_it():
    settings, _, steps = planned("multi30k", "extras=cycles")
    assert steps["extend/cycles"].inputs["adam"] == "train/adam"
    assert "--keep-all" in steps["train/adam"].command
    assert steps["decode/beam-tok-cycles-M4-N20"].inputs["models"] == "extend/cycles"
    rows = Design(settings).tables[1].rows
    labels = {row.system: row.label for row in rows}
    assert {row.label: labels[row.baseline] for row in rows if "cycles" in row.label} == {
        "Adam cycles, no MBR": "Adam, no MBR",
        "Adam cycles": "Adam, N = 20",
    }


def test_cycles_without_an_adam_run_are_refused():
    with pytest.raises(WumbrError, match="set adam_flags and no runs, or drop cycles"):
        planned("multi30k", "extras=cycles", "adam_flags=")


@pytest.mark.slow
def test_each_cycle_restarts_from_the_average_before_it_and_a_kill_changes_nothing(tmp_path):
    splits = ("train", "val", "test")
    binarize(write_toy_corpus(tmp_path / "raw", splits), tmp_path / "data", splits, 90)
    flags = f"{TINY['model_flags']} {TINY['train_flags']} --max-tokens 1000 --optimizer adam"
    flags = [*flags.split(), "--lr", "0.01", "--seed", "1"]
    trunk, work, other = (tmp_path / name for name in ("trunk", "work", "other"))
    for folder in (trunk, work, other):
        folder.mkdir()
    train, cycles = (
        [sys.executable, EXAMPLES / "stages" / script, "../data/bin", *flags]
        for script in ("train.py", "cycles.py")
    )
    cycles += ["--trunk", trunk, "--cycles", "2"]

    run(*train, "--max-epoch", 8, "--keep-all", cwd=trunk)
    log = run(*cycles, cwd=work).stdout
    assert re.findall(r"Loaded checkpoint (\S+)", log) == ["../0.pt", "../1.pt"]
    epochs = saved_epochs(trunk)
    assert weight(work / "0.pt").equal((weight(epochs[3]) + weight(epochs[4])) / 2)
    # A cycle counts its updates from 0, and so its rate takes the same course as the trunk's.
    states = [read_checkpoint(path) for path in (epochs[4], work / "2.pt")]
    first, last = (state["optimizer_history"][-1]["num_updates"] for state in states)
    assert first == last
    assert [state["cfg"]["common"]["seed"] for state in states] == [1, 101]

    with subprocess.Popen(cycles, cwd=other) as killed:
        wait_until(lambda: killed.poll() is not None or (other / "cycle2/run.json").exists())
        killed.kill()
    assert "1" not in re.findall(r"begin training epoch (\d+)", run(*cycles, cwd=other).stdout)
    assert weight(other / "2.pt").equal(weight(work / "2.pt"))

    epochs[3].unlink()
    (work / "0.pt").unlink()
    assert f"the cycles need epoch 3 of {trunk}" in run(*cycles, cwd=work, check=False).stderr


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
    report = report_of(work)
    assert f"| Adam cycles, no MBR | {bleu:.2f} ±" in report
    assert "The 2 cycles have 2 epoch(s) each, and start from epoch 2 of adam." in report
