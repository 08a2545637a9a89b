"""The warning of a GPU that torch cannot use. An empty file stands in for the GPU's device file."""

import pytest
import torch
from decoding_rig import generate_words, run_generate
from fairseq_cli import train
from training_rig import IVON, command_line, parse

from fairseq_wumbr.plugin import unused_gpu


@pytest.fixture
def device_file(monkeypatch, tmp_path):
    path = tmp_path / "nvidia0"
    path.touch()
    monkeypatch.setattr(unused_gpu, "DEVICE_FILES", str(path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return path


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.name == unused_gpu.__name__]


@pytest.mark.parametrize("visible", ["", "-1"])
def test_it_is_silent_if_the_gpu_is_hidden(device_file, caplog, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    unused_gpu.warn_of_unused_gpu(False)
    assert not warnings(caplog)


def test_it_is_silent_without_a_gpu(device_file, caplog):
    device_file.unlink()
    unused_gpu.warn_of_unused_gpu(False)
    assert not warnings(caplog)


@pytest.mark.parametrize("cpu", [False, True])
@pytest.mark.parametrize("command", ["train", "generate"])
def test_the_commands_warn_once(
    device_file, corpus, ivon_checkpoint, tmp_path, caplog, command, cpu
):
    if command == "train":
        cfg = parse(command_line(corpus, tmp_path, f"{IVON} --max-update 1 --no-save"))
        cfg.common.cpu = cpu
        train.main(cfg)
    else:
        words = generate_words(corpus, ivon_checkpoint, "--mbr-aggregation tok --beam 1")
        run_generate([word for word in words if cpu or word != "--cpu"], tmp_path / "pool")
    assert len(warnings(caplog)) == (0 if cpu else 1)
