"""Data-parallel training, with two real processes."""

import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, run
from training_rig import IVON, assert_same_bits, command_line, learned

from fairseq_wumbr.posterior.checkpoint import read_checkpoint


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    env = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    return run("torchrun", *launcher, *arguments, env=env, timeout=600)


def test_torchrun_starts_fairseq_train_and_each_rank_loads_the_plugin(corpus, tmp_path):
    flags = f"{IVON} --max-epoch 1 --distributed-backend gloo"
    result = torchrun("--no-python", "fairseq-train", *command_line(corpus, tmp_path, flags))
    assert "training on 2 devices" in result.stdout
    assert learned(tmp_path / "checkpoint_last.pt")["steps"] == 7  # 13 batches, two at a time


@pytest.fixture(scope="module")
def ranks(corpus, tmp_path_factory):
    """What each rank of two_ranks.py ended up with. It also checks that they learn a quadratic."""
    output = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("two_ranks.py"), corpus, output)
    return [torch.load(output / f"rank{rank}.pt") for rank in range(2)]


def test_two_ranks(ranks):
    """One test, so that a parallel suite starts the processes once."""
    first, second = ranks
    for name in ("pytorch_ddp", "legacy_ddp", "resumed", "bowl pytorch_ddp", "bowl legacy_ddp"):
        assert_same_bits(first[name], second[name])
    assert_same_bits(first["resumed"], first["pytorch_ddp"])
    torch.testing.assert_close(first["legacy_ddp"], first["pytorch_ddp"], rtol=1e-2, atol=1e-4)
    draws = torch.stack([rank["first draw pytorch_ddp"] for rank in ranks])
    assert torch.corrcoef(draws)[0, 1].abs() < 0.2


# A spawned worker runs this file again, but for its last line.
SAVE_EACH_RANK = """
import torch
from fairseq.trainer import Trainer
from fairseq_cli.train import cli_main

def step_and_save(trainer, samples, *args, step=Trainer.train_step):
    log = step(trainer, samples, *args)
    state = [(slot.mean.detach(), slot.hess) for slot in trainer.optimizer.optimizer.slots]
    torch.save(state, f"{trainer.cfg.checkpoint.save_dir}/rank{trainer.data_parallel_rank}.pt")
    return log

Trainer.train_step = step_and_save
if __name__ == "__main__":
    cli_main()
"""


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["", "--fp16", "--amp"])
def test_fairseq_trains_and_resumes_on_every_gpu(corpus, tmp_path, precision):
    """With several GPUs fairseq spawns its own workers."""
    script = tmp_path / "save_each_rank.py"
    script.write_text(SAVE_EACH_RANK)
    losses, gpus = [], torch.cuda.device_count()
    for epochs in (1, 6):
        flags = f"{IVON} --mc-samples 2 --max-epoch {epochs} {precision}"
        arguments = command_line(corpus, tmp_path, f"{flags} --distributed-world-size {gpus}")
        arguments.remove("--cpu")
        result = run(sys.executable, script, *arguments, timeout=600)
        losses.append(read_checkpoint(tmp_path / "checkpoint_last.pt")["extra_state"]["val_loss"])
    assert f"training on {gpus} devices" in result.stdout
    assert losses[1] < losses[0]
    first, *others = (torch.load(tmp_path / f"rank{rank}.pt", "cpu") for rank in range(gpus))
    for other in others:
        assert_same_bits(other, first)
