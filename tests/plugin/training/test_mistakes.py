import pytest
import torch
from harness import run
from training_rig import ADAM, IVON, train

from fairseq_wumbr.posterior.checkpoint import read_checkpoint


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", r"absent\.pt does not exist$"),
        ("--reset-optimizer", "can not be set together with either --reset-optimizer"),
        ("--restore-file other.pt", "can not be specified together$"),
    ],
)
def test_a_mistake_in_fine_tuning_gives_one_line(corpus, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=f"^error: --finetune-from-model .*{message}"):
        train(corpus, tmp_path, f"{IVON} --finetune-from-model {tmp_path}/absent.pt {flags}")


def test_a_mistyped_restore_file_does_not_start_afresh_over_the_run(corpus, tmp_path):
    flags = f"{IVON} --max-update 1 --restore-file {tmp_path}/checkpoint_last.pt"
    last = train(corpus, tmp_path, flags)
    before = last.read_bytes()
    with pytest.raises(SystemExit, match=r"^error: --restore-file checkpoint1\.pt does not exist"):
        train(corpus, tmp_path, f"{IVON} --max-update 2 --restore-file checkpoint1.pt")
    assert last.read_bytes() == before


def test_adam_in_half_precision_cannot_resume_an_ivon_run(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)  # asked even with --cpu
    train(corpus, tmp_path, f"{IVON} --fp16 --max-update 1")
    with pytest.raises(SystemExit, match="is a run of --optimizer ivon"):
        train(corpus, tmp_path, f"{ADAM} --fp16 --max-update 2")


def test_adam_cannot_resume_an_ivon_run_but_can_fine_tune_it(corpus, ivon_checkpoint, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: {ivon_checkpoint} is a run of --optimizer ivon"):
        train(corpus, tmp_path, f"{ADAM} --restore-file {ivon_checkpoint} --max-update 21")
    flags = f"{ADAM} --finetune-from-model {ivon_checkpoint} --max-update 1"
    (history,) = read_checkpoint(train(corpus, tmp_path, flags))["optimizer_history"][-1:]
    assert (history["optimizer_name"], history["num_updates"]) == ("FairseqAdam", 1)


def test_a_mistake_between_stock_optimizers_keeps_its_stock_error(
    corpus, adam_checkpoint, tmp_path
):
    with pytest.raises(AssertionError, match="Optimizer does not match"):
        train(corpus, tmp_path, f"--optimizer sgd --lr 0.1 --restore-file {adam_checkpoint}")


def test_cpu_ranks_under_torchrun_need_gloo(tmp_path, monkeypatch):
    torchrun = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "2", "RANK": "0"}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="--distributed-backend gloo"):
        train(tmp_path / "no data", tmp_path, IVON)


def test_cpu_ranks_need_torchrun(tmp_path):
    flags = f"{IVON} --distributed-world-size 999 --distributed-backend gloo"
    with pytest.raises(SystemExit, match="needs torchrun"):
        train(tmp_path / "no data", tmp_path, flags)


def test_hydra_reports_a_crash_without_one_of_its_own(tmp_path):
    flags = "task=language_modeling", f"task.data={tmp_path}", "model=transformer_lm"
    flags += "dataset.batch_size=1", "distributed_training.distributed_world_size=1"
    printed = run("fairseq-hydra-train", *flags, cwd=tmp_path, check=False).stderr
    assert "dict.txt" in printed.partition("\nFileNotFoundError")[2]
    assert "TypeError" not in printed
