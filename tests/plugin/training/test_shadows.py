"""Checkpoints load with or without fairseq 0.12.2's shadow weights, in either version."""

import os
import sys
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils
from harness import run
from training_rig import IVON, command_line, learned, train

from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.members import plan_members
from fairseq_wumbr.posterior.shadow_weights import SHADOWS, drop_shadows, shadow_names

SOURCE = torch.arange(4, 14)[None]


def encode(model):
    with torch.no_grad():
        return model.encoder(SOURCE)["encoder_out"][0]


def load(checkpoint):
    return checkpoint_utils.load_model_ensemble([str(checkpoint)])[0][0].eval()


def test_an_ivon_checkpoint_has_no_shadow_weights(ivon_checkpoint):
    names = read_checkpoint(ivon_checkpoint)["model"]
    assert "encoder.layers.0.fc1.weight" in names
    assert [name for name in names if name.endswith(("_weight", "_bias"))] == []


def test_a_members_noise_reaches_the_encoder(ivon_checkpoint):
    (member,) = plan_members([ivon_checkpoint], 1, 100.0, 1)
    # Only the layer's weights are drawn, so nothing else can make the outputs differ.
    layer = {name: value for name, value in member.weights().items() if "encoder.layers" in name}
    model = load(ivon_checkpoint)
    at_mean = encode(model)
    model.load_state_dict(drop_shadows(model.state_dict()) | layer)
    assert (encode(model) - at_mean).abs().max() > 0.01
    drawn = encode(model)
    model.encoder.layers[0].ever_training = True  # 0.12.2 then never turns to its shadows
    torch.testing.assert_close(encode(model), drawn, atol=1e-5, rtol=0)


def test_stale_shadow_keys_are_ignored(ivon_checkpoint):
    model = load(ivon_checkpoint)
    expected = encode(model)
    stale = {f"encoder.layers.0.{shadow}": torch.zeros(1) for shadow in SHADOWS}
    model.load_state_dict(model.state_dict() | stale)
    torch.testing.assert_close(encode(model), expected)


@pytest.fixture(scope="module")
def train_elsewhere(corpus):
    """Like `train`, in the environment that has the other fairseq: 0.12.2 or conda-forge's."""
    prefix = os.environ.get("WUMBR_OTHER_FAIRSEQ")
    if not prefix:
        pytest.skip("set WUMBR_OTHER_FAIRSEQ to an environment with the other fairseq version")
    python = Path(prefix, "bin", "python")
    probe = "from fairseq.modules import transformer_layer as m; print(open(m.__file__).read())"
    sources = (run(each, "-c", probe).stdout for each in (python, sys.executable))
    assert {"self.fc1_weight = " in source for source in sources} == {True, False}

    def train_elsewhere(save_dir, flags):
        arguments = command_line(corpus, save_dir, f"--user-dir fairseq_wumbr {flags}")
        run(python, "-m", "fairseq_cli.train", *arguments)
        return save_dir / "checkpoint_last.pt"

    return train_elsewhere


@pytest.mark.slow
def test_an_ivon_run_moves_to_the_other_version_and_back(corpus, tmp_path, train_elsewhere):
    flags = f"{IVON} --dropout 0 --max-update"
    train(corpus, tmp_path / "moved", f"{flags} 3")
    train_elsewhere(tmp_path / "moved", f"{flags} 6")
    moved, stayed = (train(corpus, tmp_path / name, f"{flags} 9") for name in ("moved", "stayed"))
    history = read_checkpoint(moved)["optimizer_history"]
    assert [entry["num_updates"] for entry in history] == [3, 6, 9]
    torch.testing.assert_close(learned(moved), learned(stayed), rtol=1e-2, atol=1e-4)


@pytest.mark.slow
def test_adam_weights_move_to_the_other_version_and_back(
    adam_checkpoint, tmp_path, train_elsewhere
):
    flags = f"--optimizer adam --lr 1e-12 --max-update 1 --finetune-from-model {adam_checkpoint}"
    returned = train_elsewhere(tmp_path, flags)
    paths = (adam_checkpoint, returned)
    assert {bool(shadow_names(read_checkpoint(path)["model"])) for path in paths} == {True, False}
    torch.testing.assert_close(*(encode(load(path)) for path in paths))
