"""`wumbr inspect --data`, against stock fairseq and worked answers."""

import argparse
import json
import math
import re
import shutil
import statistics
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.sequence_scorer import SequenceScorer
from harness import run
from hypothesis import given
from hypothesis import strategies as st
from training_rig import code_that_makes, edited

from fairseq_wumbr.cli import inspect
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin import validation
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.draw_check import (
    TokenScores,
    calibration_error,
    compare_scores,
    ratio_with_margin,
)
from fairseq_wumbr.posterior.slim import slim_checkpoint


def wumbr_inspect(*words):
    parser = argparse.ArgumentParser()
    inspect.add_arguments(parser)
    inspect.run(parser.parse_args(map(str, words)))


def test_the_means_loss_is_that_of_fairseq_validate(corpus, ivon_checkpoint, tmp_path, capsys):
    flags = "--path", ivon_checkpoint, "--batch-size", 8, "--dataset-impl", "raw", "--cpu"
    flags += "--num-workers", 0
    stock = run("fairseq-validate", corpus, *flags, "--task", "translation", "--log-format", "json")
    loss = float(re.search(r'"valid_loss": "([\d.]+)"', stock.stdout + stock.stderr)[1])
    slim = slim_checkpoint(read_checkpoint(ivon_checkpoint), load_posterior(ivon_checkpoint))
    torch.save(slim, tmp_path / "slim.pt")
    for path in (ivon_checkpoint, tmp_path / "slim.pt"):
        wumbr_inspect(path, "--data", corpus, "--temperatures", "1", "--json")
        mean, _ = json.loads(capsys.readouterr().out)["validation"]["rows"]
        assert mean["loss"] == pytest.approx(loss, abs=6e-4)


def test_the_draws_loss_is_that_of_fairseqs_ensemble(corpus, ivon_checkpoint):
    models, _, task = checkpoint_utils.load_model_ensemble_and_task([str(ivon_checkpoint)] * 3)
    for index, model in enumerate(models):
        model.eval().load_state_dict(load_posterior(ivon_checkpoint).draw(5, index, 30000.0))
    task.load_dataset("test")
    batch = task.dataset("test").collater(list(task.dataset("test")))
    scored = SequenceScorer(task.target_dictionary).generate(models, batch)
    loss = -torch.cat([each[0]["positional_scores"] for each in scored]).mean() / math.log(2)

    options = {"subset": "test", "samples": 3, "temperatures": [30000.0], "seed": 5, "cpu": True}
    _, draws = validation.check_draws(ivon_checkpoint, corpus, **options).rows
    assert draws.loss == pytest.approx(loss.item(), abs=1e-4)
    assert abs(draws.change) > 1e-2


def test_the_decoder_gives_the_plain_models_figures(corpus, ivon_checkpoint, monkeypatch):
    options = {"subset": "train", "temperatures": [30000.0], "cpu": True}
    tuned = validation.check_draws(ivon_checkpoint, corpus, **options)
    monkeypatch.setattr(validation, "obstacle", lambda model: "this test says so")
    plain = validation.check_draws(ivon_checkpoint, corpus, **options)
    for ours, theirs in zip(tuned.rows, plain.rows, strict=True):
        assert 0 < ours.accuracy < 1
        assert vars(ours) == pytest.approx(vars(theirs), abs=1e-4)


def test_the_table_and_the_plot_have_each_temperature(corpus, ivon_checkpoint, tmp_path, capsys):
    matplotlib = pytest.importorskip("matplotlib")
    flags = "--data", corpus, "--temperatures", "3,0.7", "--plot", tmp_path / "plot.svg"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        wumbr_inspect(ivon_checkpoint, *flags, "--posterior-samples", 2)
    assert re.findall(r"2 draws, T = (\S+)", capsys.readouterr().out) == ["0.7", "3"]
    texts = set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {"0.7", "3", "the mean", "calibration error, %"} <= texts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 2", "--seed has no effect without --data"),
        ("--data DATA --temperatures 1,0", "--temperatures takes"),
        ("--data DATA --temperatures 1;2", "--temperatures takes"),
        ("--data DATA --posterior-samples 0", "between 1 and"),
        ("--data DATA/none", "is no folder"),
        ("--data DATA --plot DATA/none/plot.svg", "folder does not exist"),
        ("--data DATA --valid-subset dev", "cannot read --data .*dev"),
    ],
)
def test_bad_flags_are_refused(corpus, ivon_checkpoint, flags, message):
    with pytest.raises(WumbrError, match=message):
        wumbr_inspect(ivon_checkpoint, *flags.replace("DATA", str(corpus)).split())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dict.tgt.txt", "w0 1\n", "dictionary of"),
        ("dict.src.txt", None, "cannot read --data"),
        ("valid.src-tgt.tgt", None, "has no translations"),
        ("valid.src-tgt.tgt", "w1\n", "cannot read --data"),
    ],
)
def test_bad_data_is_refused(corpus, ivon_checkpoint, tmp_path, name, text, message):
    data = shutil.copytree(corpus, tmp_path / "data")
    (data / name).unlink()
    if text:
        (data / name).write_text(text)
    with pytest.raises(WumbrError, match=message):
        wumbr_inspect(ivon_checkpoint, "--data", data)


def test_a_checkpoint_chooses_no_task_and_runs_no_code(corpus, ivon_checkpoint, tmp_path):
    def other_task(state):
        state["cfg"]["task"]["_name"] = "language_modeling"

    def code(state):
        state["cfg"]["model"].adaptive_softmax_cutoff = code_that_makes(tmp_path / "ran")

    for edit, message in {other_task: "serves --task translation", code: "cutoff"}.items():
        with pytest.raises(WumbrError, match=message):
            wumbr_inspect(edited(ivon_checkpoint, tmp_path / "edited.pt", edit), "--data", corpus)
    assert not (tmp_path / "ran").exists()


def scores(*probabilities):
    """Sentences of one token, each of which is the top one."""
    logs = np.log(probabilities)
    return TokenScores(np.arange(len(logs)), logs, logs)


def test_only_a_significant_gain_names_a_temperature():
    mean = scores(0.4, 0.4, 0.4, 0.4)
    steady, better = scores(0.45, 0.46, 0.45, 0.46), scores(0.5, 0.51, 0.5, 0.51)
    lucky = scores(0.99, 0.99, 0.3, 0.3)  # the lowest loss
    check = compare_scores(mean, {0.5: steady, 1: better, 2: lucky}, 4)
    assert check.to_table().count("--posterior-temperature 1.") == 1
    assert "Use the mean" in compare_scores(mean, {1: lucky, 2: mean}, 4).to_table()
    assert "No higher temperature" in compare_scores(mean, {1: steady}, 4).to_table()


def test_calibration_error_of_a_worked_case():
    # Two tokens at 0.9 with one right, and two at 0.3 with both right: (2 × 0.4 + 2 × 0.7) / 4.
    confidence, correct = np.array([0.9, 0.9, 0.3, 0.3]), np.array([True, False, True, True])
    assert calibration_error(confidence, correct) == pytest.approx(0.55)
    assert calibration_error(np.array([1.0, 0.5, 0.5]), np.array([True, True, False])) == 0


@given(st.lists(st.floats(-50, 50), min_size=2, max_size=30), st.integers(1, 40))
def test_with_equal_lengths_the_margin_is_the_standard_errors(sums, length):
    by_token = np.array(sums) / length
    expected = by_token.mean(), 1.96 * statistics.stdev(by_token) / math.sqrt(len(sums))
    found = ratio_with_margin(np.array(sums), np.full(len(sums), length))
    assert found == pytest.approx(expected, abs=1e-6)
