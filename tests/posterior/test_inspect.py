import json
import shutil
from argparse import Namespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from harness import run
from hypothesis import given
from hypothesis import strategies as st
from training_rig import IVON, train

from fairseq_wumbr.cli import inspect
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint
from fairseq_wumbr.posterior.diagnostics import thin
from fairseq_wumbr.posterior.inspection import inspect_checkpoint
from fairseq_wumbr.posterior.plot import plot_report
from fairseq_wumbr.posterior.slim import slim_checkpoint

LAYERS = ["encoder.embed_tokens", "encoder.layers.0", "decoder.layers.0", "all"]


def test_the_rows_equal_numpys_figures(ivon_checkpoint):
    state = read_checkpoint(ivon_checkpoint)
    hessians = state["last_optimizer_state"]["hess"]
    rows = json.loads(inspect_checkpoint(ivon_checkpoint).to_json())["rows"]
    assert [row["name"] for row in rows] == LAYERS
    for row in rows:
        names = [name for name in hessians if row["name"] == "all" or name.startswith(row["name"])]
        hess, mean = (
            np.concatenate([tensors[name].numpy().ravel() for name in names])
            for tensors in (hessians, state["model"])
        )
        sigma = (1e7 * (hess + 1e-5)) ** -0.5
        assert row["weights"] == hess.size
        assert row["hess"] == pytest.approx(np.quantile(hess, [0.01, 0.5, 0.99]), rel=1e-3)
        assert row["sigma"][1] == pytest.approx(np.median(sigma), rel=1e-3)
        assert row["noise"] == pytest.approx(np.linalg.norm(sigma) / np.linalg.norm(mean), rel=1e-3)


def test_the_command_prints_a_table_and_warns_of_an_unlearned_hessian(corpus, tmp_path):
    result = run("wumbr", "inspect", train(corpus, tmp_path, f"{IVON} --max-update 3"))
    lines = result.stdout.splitlines()
    assert lines[0].startswith("3 updates with --ess 1e+07")
    assert [line.split()[0] for line in lines[-5:]] == ["layer", *LAYERS]
    assert "the Hessian is still 100% its initial value" in result.stderr


def test_a_slim_posterior_shows_the_same_spread_and_no_hessian(ivon_checkpoint, tmp_path):
    slim = slim_checkpoint(read_checkpoint(ivon_checkpoint), load_posterior(ivon_checkpoint))
    torch.save(slim, tmp_path / "slim.pt")
    report, full = (inspect_checkpoint(p, True) for p in (tmp_path / "slim.pt", ivon_checkpoint))
    assert ["hess" in each.to_table() for each in (report, full)] == [False, True]
    assert "encoder.layers.0.fc1.bias" in report.to_table()
    for row, expected in zip(report.rows, full.rows, strict=True):
        assert row.summary.sigma == pytest.approx(expected.summary.sigma, rel=1e-4)


def test_the_plot_names_each_layer(ivon_checkpoint, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_report(inspect_checkpoint(ivon_checkpoint), str(tmp_path / "plot.svg"))
    assert set(LAYERS) <= set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


def test_an_unknown_plot_format_is_refused(ivon_checkpoint, tmp_path):
    with pytest.raises(WumbrError, match="must end in"):
        plot_report(inspect_checkpoint(ivon_checkpoint), str(tmp_path / "plot.txt"))


def test_the_plot_cannot_replace_the_checkpoint(ivon_checkpoint, tmp_path):
    (tmp_path / "plot.svg").symlink_to(shutil.copy(ivon_checkpoint, tmp_path))
    args = Namespace(checkpoint=tmp_path / ivon_checkpoint.name, plot=tmp_path / "plot.svg")
    with pytest.raises(WumbrError, match="would replace an input"):
        inspect.run(args)


@given(st.lists(st.integers(0, 300), min_size=1, max_size=8), st.integers(1, 200))
def test_thinning_is_even_across_tensors(sizes, limit):
    kept = thin(torch.arange(sum(sizes)).split(sizes), limit)
    # The stride is rounded up to one without small factors, at worst from 2 to 11.
    assert min(sum(sizes), limit) / 11 <= len(kept) <= limit
    stride = int(kept[1]) if len(kept) > 1 else max(sum(sizes), 1)
    assert kept.tolist() == list(range(0, sum(sizes), stride))
