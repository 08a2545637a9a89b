import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from training_rig import SPOILED, RunsCode, assert_same_bits, spoil

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint

WEIGHT = "encoder.layers.0.fc1.weight"


@pytest.mark.parametrize(("how", "message"), SPOILED.items())
def test_a_spoiled_checkpoint_is_refused_by_name_and_runs_nothing(
    ivon_checkpoint, tmp_path, how, message
):
    with pytest.raises(WumbrError, match=f"bad.pt .*{message}"):
        read_checkpoint(spoil(ivon_checkpoint, how, tmp_path / "bad.pt"))
    assert not (tmp_path / "ran").exists()


def test_the_malicious_checkpoint_is_malicious(ivon_checkpoint, tmp_path):
    torch.load(spoil(ivon_checkpoint, "malicious", tmp_path / "bad.pt"), weights_only=False)
    assert (tmp_path / "ran").exists()


def test_an_environment_variable_cannot_lift_the_restriction(
    ivon_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(WumbrError, match="could run code"):
        read_checkpoint(spoil(ivon_checkpoint, "malicious", tmp_path / "bad.pt"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.write_bytes(b""), "not a checkpoint"),
        (lambda path: path.write_text("version https://git-lfs"), "not a checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps(RunsCode("ran"))), "not a checkpoint"),
        (lambda path: torch.save([1, 2], path), "not a fairseq checkpoint"),
        (lambda path: torch.save({"model": {"a": 1}}, path), "not a fairseq checkpoint"),
        (lambda path: torch.save({"model": {1: torch.ones(1)}}, path), "not a fairseq checkpoint"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, monkeypatch, write, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other.pt")
    with pytest.raises(WumbrError, match=f"other.pt.*{message}"):
        read_checkpoint(tmp_path / "other.pt")
    assert not (tmp_path / "ran").exists()


def test_another_projects_checkpoint_is_not_offered_as_a_mean(tmp_path):
    torch.save({"model": torch.nn.Linear(2, 2).state_dict(), "epoch": 3}, tmp_path / "other.pt")
    with pytest.raises(WumbrError, match=r"other\.pt is not a fairseq checkpoint"):
        load_posterior(tmp_path / "other.pt")


@settings(max_examples=40)
@given(place=st.floats(0, 1, exclude_max=True), change=st.integers(1, 255))
def test_no_damaged_byte_changes_a_draw_unnoticed(ivon_checkpoint, tmp_path_factory, place, change):
    data = bytearray(ivon_checkpoint.read_bytes())
    data[int(place * len(data))] ^= change
    path = tmp_path_factory.mktemp("damaged") / "damaged.pt"
    path.write_bytes(data)
    try:
        posterior = load_posterior(path)
    except WumbrError as error:
        assert "damaged.pt" in str(error)
    else:  # the byte was padding
        drawn, expected = posterior.draw(1, 0), load_posterior(ivon_checkpoint).draw(1, 0)
        assert_same_bits(
            {name: drawn[name] for name in posterior.log_sigma},
            {name: expected[name] for name in posterior.log_sigma},
        )


def test_the_format_from_before_torch_1_6_is_read(ivon_checkpoint, tmp_path):
    old = tmp_path / "old.pt"
    torch.save(read_checkpoint(ivon_checkpoint), old, _use_new_zipfile_serialization=False)
    assert_same_bits(load_posterior(old).log_sigma, load_posterior(ivon_checkpoint).log_sigma)


def test_sigma_comes_from_the_saved_optimizer_and_not_from_the_saved_flags(
    ivon_checkpoint, tmp_path
):
    state = read_checkpoint(ivon_checkpoint)
    state["cfg"]["optimizer"]["ess"] = 1.0
    torch.save(state, tmp_path / "edited.pt")
    sigma = load_posterior(tmp_path / "edited.pt").log_sigma[WEIGHT].exp()
    hess = state["last_optimizer_state"]["hess"][WEIGHT]
    torch.testing.assert_close(sigma, (1e7 * (hess + 1e-5)).rsqrt())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.update(ivon_version=2), "version 2.*upgrade"),
        (lambda state: state.pop("settings"), "missing or malformed"),
        (lambda state: state["hess"].update(other=torch.ones(1)), "other, but no such weight"),
        (lambda state: state["hess"].update({WEIGHT: torch.ones(3)}), "fits no weight"),
        (lambda state: state["hess"].update({WEIGHT: "text"}), "missing or malformed"),
        (lambda state: state["hess"][WEIGHT].fill_(torch.nan), "no finite, positive variance"),
        (lambda state: state["hess"][WEIGHT].fill_(-1), "no finite, positive variance"),
    ],
)
def test_a_malformed_posterior_is_refused_by_name(ivon_checkpoint, tmp_path, edit, message):
    state = read_checkpoint(ivon_checkpoint)
    edit(state["last_optimizer_state"])
    torch.save(state, tmp_path / "edited.pt")
    with pytest.raises(WumbrError, match=f"edited.pt.*{message}"):
        load_posterior(tmp_path / "edited.pt")
