"""Steps of shell commands under the real Snakemake, and work folders of the last release."""

import json
import subprocess
import sys
import textwrap
from argparse import Namespace

import pytest
from pipeline_rig import EXAMPLES, planned, wait_until

# isort: split
import last_release
from launch import run_snakemake
from pipeline import check_finished, name_folders
from plan import plan_steps
from steps import Step, run_step

from fairseq_wumbr.core.errors import WumbrError


def shell(name, script, *inputs, **options):
    return Step(name, ["sh", "-c", script], {each: each for each in inputs}, **options)


def run_all(work, *steps, jobs=1):
    by_name = {step.name: step for step in steps}
    args = Namespace(slurm=False, jobs=jobs, threads=None)
    run_snakemake(work, steps, name_folders(work, by_name), args, None)
    check_finished(work, name_folders(work, by_name))


def test_a_failure_stops_only_what_needs_it_and_leaves_no_output(tmp_path):
    bad = shell("bad", "echo half > out; echo 'it broke' >&2; exit 3")
    good, skipped = shell("good", "echo whole > out"), shell("skip", "touch skipped.txt")
    others = shell("later", "true", "bad"), shell("needless", "exit 1", "skip")
    with pytest.raises(WumbrError) as failure:
        run_all(tmp_path, bad, good, skipped, *others)
    assert (
        str(failure.value) == f"bad failed; see {tmp_path / bad.folder}.partial/log.txt\n  it broke"
    )
    assert (tmp_path / "good/out").read_text() == "whole\n"
    assert (tmp_path / "needless/skipped.txt").exists()
    assert not any((tmp_path / name).exists() for name in ("bad", f"{bad.folder}/out", "later"))


def test_each_gpu_has_one_step_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    script = (
        'cd .. && mkdir "on$CUDA_VISIBLE_DEVICES" && sleep 1 && rmdir "on$CUDA_VISIBLE_DEVICES"'
    )
    script += ' && echo "$CUDA_VISIBLE_DEVICES" >> used'
    run_all(tmp_path, *(shell(f"s{number}", script) for number in range(4)), jobs=None)
    used = (tmp_path / "used").read_text().split()
    assert len(used) == 4 and set(used) <= {"3", "5"}


def test_a_second_attempt_finds_only_what_it_can_resume_from(tmp_path):
    step = shell(
        "a", "ls > ../found; touch x.resume x.half; test -e ../again", resumes_from="*.resume"
    )
    name_folders(tmp_path, {"a": step})
    assert not run_step(tmp_path, step, {})
    (tmp_path / "again").touch()
    assert run_step(tmp_path, step, {})
    assert (tmp_path / "found").read_text().split() == ["log.txt", "x.resume"]
    assert json.loads((tmp_path / "a/done.json").read_text())["resumed"]


@pytest.mark.slow
def test_the_steps_end_with_the_pipeline(tmp_path):
    program = f"""
        import sys
        from pathlib import Path
        sys.path[:0] = {[str(EXAMPLES.parent / "tests"), str(EXAMPLES.parent / "tests/examples")]}
        from test_steps import run_all, shell
        script = "trap 'touch ../ended; exit 1' TERM; touch ../begun; sleep 60 & wait"
        run_all(Path.cwd(), shell("a", script))
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)], cwd=tmp_path
    ) as process:
        wait_until((tmp_path / "begun").exists)
        process.kill()
    wait_until((tmp_path / "ended").exists, 30)


def test_a_work_folder_of_the_last_release_is_not_trained_again(tmp_path):
    """The folders are as that release left them, with the commands that it logged for IWSLT14."""

    def old_step(name, command, **inputs):
        folder = tmp_path / f"{name}.0123456789"
        (folder / "in").mkdir(parents=True)
        (folder / ".lock").touch()
        (folder / "log.txt").write_text(f"$ {command}\nmore of the log\n")
        (folder / "done.json").write_text(json.dumps({"version": 1, "digest": f"of {name}"}))
        for link, other in inputs.items():
            (folder / "in" / link).symlink_to(tmp_path / f"{other}.0123456789")

    old_step("fetch", "fetch.py iwslt14")
    old_step("prepare", "prepare.py iwslt14 in/fetch/raw 10000", fetch="fetch")
    old_step(
        "train/ivon-1",
        "train.py in/data/bin --arch transformer_iwslt_de_en --share-decoder-input-output-embed "
        "--dropout 0.2 --max-tokens 4096 --lr-scheduler inverse_sqrt --warmup-updates 4000 "
        "--eval-bleu --eval-bleu-remove-bpe --eval-bleu-detok moses --eval-bleu-args "
        """'{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}' --best-checkpoint-metric bleu """
        "--maximize-best-checkpoint-metric --user-dir fairseq_wumbr --optimizer ivon --lr 0.0035 "
        "--ess auto:200 --beta1 0.8 --clip-radius 0.04 --weight-decay 1e-4 --seed 1 "
        "--max-epoch 100 --patience 3",
        data="prepare",
    )

    def unfinished(*overrides):
        settings, corpus, _ = planned("iwslt14", *overrides)
        steps = plan_steps(
            last_release.keep_ivon_flags(tmp_path, settings), corpus, tmp_path / "no"
        )
        return {step.name: step for step in name_folders(tmp_path, steps)}

    todo = unfinished()
    assert not {"fetch", "prepare", "train/ivon-1"} & todo.keys()
    assert "--hessian-estimator plain --lr 0.0035" in todo["train/ivon-2"].command_line
    for override in ("recipe=paper", "ivon_flags=--lr 0.1", "subwords=9000"):
        assert "train/ivon-1" in unfinished(override)
