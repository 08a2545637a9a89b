import shutil
import signal
import sys

import pytest
import torch
from harness import run
from training_rig import IVON, SPOILED, assert_same_bits, command_line, learned, spoil, stops, train

from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.slim import plain_checkpoint

# The flags of the fixture `ivon_checkpoint`.
SAME = f"{IVON} --beta2 0.98"


def save_dir_with(checkpoint, folder):
    shutil.copy(checkpoint, folder / "checkpoint_last.pt")
    return folder


def test_20_updates_equal_10_and_10(corpus, ivon_checkpoint, tmp_path, logs):
    train(corpus, tmp_path, f"{SAME} --max-update 10")
    logs.clear()
    assert_same_bits(
        learned(train(corpus, tmp_path, f"{SAME} --max-update 20")), learned(ivon_checkpoint)
    )
    assert "@ 10 updates" in logs.text
    assert "WARNING" not in logs.text


KILL_DURING_SECOND_COPY = """
import os, shutil, signal, sys
from fairseq_cli.train import cli_main

copyfile, copies = shutil.copyfile, []

def copy_half_and_die(source, target, **kwargs):
    copies.append(copyfile(source, target, **kwargs))
    if len(copies) == 2:
        os.truncate(target, os.path.getsize(target) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return target

shutil.copyfile = copy_half_and_die
cli_main()
"""


def test_a_run_killed_while_saving_resumes_from_its_last_whole_checkpoint(
    corpus, ivon_checkpoint, tmp_path, logs
):
    flags = f"{SAME} --max-update 20 --save-interval-updates 4 --disable-validation"
    arguments = command_line(corpus, tmp_path, f"{flags} --user-dir fairseq_wumbr")
    result = run(sys.executable, "-c", KILL_DURING_SECOND_COPY, *arguments, check=False)
    assert result.returncode == -signal.SIGKILL
    assert_same_bits(learned(train(corpus, tmp_path, flags)), learned(ivon_checkpoint))
    assert "@ 4 updates)" in logs.text
    assert not list(tmp_path.glob("*.tmp"))


def test_patience_keeps_counting_across_a_restart(corpus, tmp_path):
    # The loss falls, so when it is to be maximised the first validation stays the best.
    flags = f"{IVON} --patience 3 --maximize-best-checkpoint-metric --validate-interval-updates 3"
    train(corpus, tmp_path, f"{flags} --max-update 6")
    assert stops(train(corpus, tmp_path, f"{flags} --max-update 99")) == [6, 12]


@pytest.mark.parametrize(
    "limit",
    [
        "--max-update 2",
        "--stop-time-hours 1e-09",
        "--patience 1 --maximize-best-checkpoint-metric --validate-interval-updates 2",
    ],
)
def test_a_finished_run_that_is_started_again_changes_nothing(corpus, tmp_path, logs, limit):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    train(corpus, tmp_path, f"{IVON} {limit}")
    before = files()
    train(corpus, tmp_path, f"{IVON} {limit}")
    assert files() == before
    assert f"checkpoint_last.pt has reached {' '.join(limit.split()[:2])};" in logs.text


def test_dropout_and_a_scheduler_that_is_reset_may_change(corpus, ivon_checkpoint, tmp_path, logs):
    flags = f"{SAME} --dropout 0.3 --lr-scheduler fixed --reset-lr-scheduler --max-update 21"
    assert learned(train(corpus, save_dir_with(ivon_checkpoint, tmp_path), flags))["steps"] == 21
    assert "--dropout was 0.1 and is now 0.3: the new value applies" in logs.text


def test_changed_flags_are_applied_or_reported(corpus, ivon_checkpoint, tmp_path, logs):
    flags = (
        "--optimizer ivon --lr 0.3 --ess 1e8 --hess-init 0.5 --mc-samples 2 --clip-radius 1e-6"
        " --beta2 0.98 --optimizer-overrides {'beta1':0.5} --max-update 21"
    )
    resumed = train(corpus, save_dir_with(ivon_checkpoint, tmp_path), flags)
    state = read_checkpoint(resumed)["last_optimizer_state"]
    assert state["settings"].items() >= {"ess": 1e8, "hess_init": 1e-3, "beta1": 0.5}.items()
    assert state["lr"] == pytest.approx(0.3 * (4 / 21) ** 0.5)
    name = "mean encoder.layers.0.fc1.weight"
    assert 0 < (learned(resumed)[name] - learned(ivon_checkpoint)[name]).abs().max() < 2e-7
    reports = [line for line in logs.messages if " and is now " in line]
    assert {line.split()[0] for line in reports} == {
        "--lr",
        "--ess",
        "--mc-samples",
        "--clip-radius",
    }


def test_a_new_lr_applies_under_the_plateau_scheduler(corpus, tmp_path):
    flags = "--optimizer ivon --lr-scheduler reduce_lr_on_plateau --warmup-updates 0"
    train(corpus, tmp_path, f"{flags} --lr 0.1 --max-update 1")
    resumed = train(corpus, tmp_path, f"{flags} --lr 0.2 --max-update 2")
    assert read_checkpoint(resumed)["last_optimizer_state"]["lr"] == 0.2


def test_a_restart_between_epochs_loses_no_step_of_the_plateau_scheduler(corpus, tmp_path):
    # The loss falls, so when it is to be maximised every epoch but the first is a plateau.
    flags = (
        f"{IVON} --lr-scheduler reduce_lr_on_plateau --warmup-updates 0 --batch-size 56"
        " --lr-patience 1 --maximize-best-checkpoint-metric --max-epoch"
    )
    whole = train(corpus, tmp_path / "whole", f"{flags} 4")
    assert read_checkpoint(whole)["last_optimizer_state"]["lr"] == pytest.approx(0.015)
    for epochs in (1, 3, 4):
        resumed = train(corpus, tmp_path / "resumed", f"{flags} {epochs}")
    assert stops(resumed) == [2, 6, 8]
    assert_same_bits(learned(resumed), learned(whole))


def test_an_adam_checkpoint_cannot_be_resumed_but_can_be_fine_tuned(
    corpus, adam_checkpoint, tmp_path
):
    with pytest.raises(SystemExit, match=r"checkpoint_last\.pt: .*--finetune-from-model"):
        train(corpus, save_dir_with(adam_checkpoint, tmp_path), f"{IVON} --max-update 21")
    flags = f"{IVON} --finetune-from-model {adam_checkpoint} --max-update 2"
    tuned = learned(train(corpus, tmp_path / "tuned", flags))
    start = read_checkpoint(adam_checkpoint)["model"]["encoder.layers.0.fc1.weight"]
    assert 0 < (tuned["mean encoder.layers.0.fc1.weight"] - start).abs().max() < 0.15 * 0.01
    assert tuned["steps"] == 2


def test_an_export_cannot_be_resumed(corpus, ivon_checkpoint, tmp_path):
    state = read_checkpoint(ivon_checkpoint)
    torch.save(plain_checkpoint(state, state["model"]), tmp_path / "export.pt")
    with pytest.raises(SystemExit, match=r"export\.pt: it holds no state of --optimizer ivon"):
        train(corpus, tmp_path, f"{IVON} --restore-file {tmp_path}/export.pt --max-update 1")
    flags = f"{IVON} --finetune-from-model {tmp_path}/export.pt --max-update 1"
    assert learned(train(corpus, tmp_path, flags))["steps"] == 1


@pytest.mark.parametrize(
    ("how", "flag"),
    [
        ("truncated", "--restore-file"),
        ("flipped bit", "--finetune-from-model"),
        ("malicious", "--restore-file"),
        ("malicious", "--finetune-from-model"),
    ],
)
def test_a_spoiled_checkpoint_gives_one_error(corpus, ivon_checkpoint, tmp_path, how, flag):
    path = spoil(ivon_checkpoint, how, tmp_path / "bad.pt")
    with pytest.raises(SystemExit, match=f"^error: {path} .*{SPOILED[how]}"):
        train(corpus, tmp_path, f"{IVON} {flag} {path} --max-update 21")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoder-ffn-embed-dim 8", "--encoder-ffn-embed-dim was 32 and is now 8"),
        ("--encoder-layers 2 --reset-optimizer", "do not fit this model .*layers.1"),
        ("--sentence-avg", "a loss without --sentence-avg; drop that flag"),
        ("--optimizer-overrides {'lr':0.5}", "the scheduler sets the rate; drop it"),
        ("--optimizer-overrides {'ess':5} --reset-optimizer", "this run starts a new one"),
        ("--decoder-attention-heads 4", "--decoder-attention-heads was 2 and is now 4"),
        ("--activation-fn gelu", "--activation-fn was relu and is now gelu"),
        ("--no-scale-embedding", "--no-scale-embedding was False and is now True"),
        ("--lr-scheduler fixed", "--lr-scheduler was inverse_sqrt and is now fixed"),
        ("--criterion label_smoothed_cross_entropy", "another --criterion"),
        ("--optimizer-overrides {'betas':0.5}", "cannot set betas"),
        ("--optimizer-overrides {'ess':-1}", "--ess to be a positive"),
    ],
)
def test_a_run_that_does_not_match_is_refused(corpus, ivon_checkpoint, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(corpus, save_dir_with(ivon_checkpoint, tmp_path), f"{SAME} {flags} --max-update 21")
