"""When a run stops, which epochs it keeps, and what it takes over from earlier runs."""

import json
import random
from pathlib import Path

import pytest
from pipeline_rig import BARE, TINY, pipeline, write_toy_corpus

# isort: split
import train
from last_release import OLD_DEFAULTS
from log_warnings import read_warnings, summarise
from run_files import saved_epochs, shuffled

MAXIMIZE = "--maximize-best-checkpoint-metric"


@pytest.mark.parametrize(
    ("scores", "flags", "expected"),
    [
        ([3, 2, 1], "--patience 2", (3, 3, False)),
        ([3, 2, 1], "--max-epoch 2", (2, 2, True)),
        ([3, 2, 1], f"{MAXIMIZE} --patience 2", (1, 3, True)),
        ([1, 5, 5, 4], f"{MAXIMIZE} --patience 3", (2, 4, False)),
        ([1, 5, 4, 4, 9], f"{MAXIMIZE} --patience 2", (2, 4, True)),
        ([1, 5, 4, 4, 9], f"{MAXIMIZE} --patience -1", (5, 5, False)),
    ],
)
def test_the_best_epoch_and_the_last_that_counts(scores, flags, expected):
    run, is_finished = train.within_limits(dict(enumerate(scores, 1)), flags.split())
    assert (run.best, max(run.scores), is_finished) == expected


@pytest.mark.parametrize("seed", range(3))
def test_few_epochs_are_kept_and_they_are_those_that_keeping_all_would_use(
    tmp_path, monkeypatch, seed
):
    import torch

    monkeypatch.chdir(tmp_path)
    flags = ["--keep-snapshots", "4", "--snapshots-from", "10", "--keep-average", "3"]
    keep, rng, scores = train.own_flags().parse_args(flags), random.Random(seed), {}
    for epoch in range(1, 31):
        scores[epoch] = rng.random() - epoch / 50
        state = {"model": {"weight": torch.tensor([float(epoch)])}, "last_optimizer_state": {}}
        torch.save(state, f"checkpoint{epoch}.pt")
        run, _ = train.within_limits(scores, [])
        train.delete_unused(run, keep)

        saved = saved_epochs(Path())
        assert len(saved) <= 4 + 2 * 3
        whole = {e for e, path in saved.items() if "last_optimizer_state" in torch.load(path)}
        assert whole == {run.best, epoch}
        assert set(range(max(1, run.best - 2), run.best)) <= saved.keys()
        snapshots = [
            shuffled(e for e in each if 10 <= e != run.best)[:3] for each in (saved, scores)
        ]
        assert snapshots[0] == snapshots[1]
    assert all(torch.load(path)["model"]["weight"] == epoch for epoch, path in saved.items())


def write_run(folder, flags, epochs=(), data="abc", is_old=False):
    (folder / "in/data").mkdir(parents=True)
    (folder / "in/data/done.json").write_text(json.dumps({"digest": data}))
    (folder / "log.txt").write_text(f"$ train.py in/data/bin {flags}\n")
    for epoch in epochs:
        (folder / f"checkpoint{epoch}.pt").write_text(folder.name)
    if epochs:
        run = {"metric": "loss", "maximize": False, "best": 3, "scores": {1: 3, 2: 2, 3: 1}}
        (folder / "run.json").write_text(json.dumps(run))
    if is_old:
        (folder / ".lock").touch()
    return folder


@pytest.mark.parametrize(
    ("flags", "options", "max_epoch", "expected"),
    [
        (f"{OLD_DEFAULTS} --lr 1 --max-epoch 3 --keep-average 2", {"epochs": [3]}, 9, [3]),
        (f"{OLD_DEFAULTS} --lr 1 --max-epoch 3", {}, 2, [1, 2]),
        (f"{OLD_DEFAULTS} --lr 1 --max-epoch 3", {"epochs": [3]}, 2, []),
        (f"{OLD_DEFAULTS} --lr 2 --max-epoch 3", {}, 9, []),
        (f"{OLD_DEFAULTS} --lr 1 --max-epoch 3", {"data": "other"}, 9, []),
        ("--lr 1 --max-epoch 3 --patience 2", {"is_old": True}, 9, [1, 2, 3]),
        ("--lr 1 --max-epoch 3 --patience 2", {}, 9, []),
    ],
)
def test_only_a_run_of_the_same_recipe_and_data_is_carried_on(
    tmp_path, monkeypatch, flags, options, max_epoch, expected
):
    earlier = write_run(tmp_path / "a", flags, **{"epochs": [1, 2, 3], **options})
    own_flags = f"{OLD_DEFAULTS} --lr 1 --max-epoch {max_epoch} --patience -1"
    monkeypatch.chdir(own := write_run(tmp_path / "b", own_flags))
    train.take_over([earlier, own, tmp_path / "none"], own_flags.split())
    assert list(saved_epochs(own)) == expected


def test_a_warning_about_an_epoch_counts_only_if_that_epoch_is_used(tmp_path):
    start = "2026-01-02 09:56:14 | WARNING | fairseq_wumbr.posterior.diagnostics | "
    lines = [f"{start}/a b/checkpoint{epoch}.pt: still {90 - epoch}%" for epoch in (1, 2)]
    lines += ["WARNING: twice", "S-1\tWARNING: a sentence", "WARNING: twice"]
    (log := tmp_path / "log.txt").write_text("\n".join(lines))
    for best, expected in ((2, ["still 88%", "twice"]), (3, ["twice"])):
        (tmp_path / "best.pt").unlink(missing_ok=True)
        (tmp_path / "best.pt").symlink_to(f"checkpoint{best}.pt")
        assert read_warnings(log) == expected
    assert summarise({"a": ["x", "y"], "b": ["x"], "c": []}) == ["a, b: x", "a: y"]


@pytest.mark.slow
def test_a_higher_max_epoch_gives_the_weights_of_an_unbroken_run(tmp_path):
    from fairseq_wumbr.posterior.checkpoint import read_checkpoint

    data = write_toy_corpus(tmp_path / "raw")

    def trained(work, max_epoch):
        # With every flag given, none follows the run's length. So few updates learn no Hessian.
        settings = TINY | BARE | {"ivon_flags": f"{OLD_DEFAULTS} --lr 0.6", "max_epoch": max_epoch}
        result = pipeline("multi30k", tmp_path / work, data, settings, "--until", "train")
        return (tmp_path / work / "train/ivon-2").resolve(), result.stderr

    short, _ = trained("work", 1)
    longer, unbroken = trained("work", 2)[0], trained("other", 2)[0]
    assert "carrying on after epoch 1" in (longer / "log.txt").read_text()
    assert (longer / "run.json").read_text() == (unbroken / "run.json").read_text()
    one, other = (read_checkpoint(each / "checkpoint2.pt")["model"] for each in (longer, unbroken))
    assert all(one[name].equal(other[name]) for name in one if "_float_tensor" not in name)
    again, warnings = trained("work", 1)
    assert again == short and (short / "best.pt").exists()
    assert "WARNING: train/ivon-1, train/ivon-2: the Hessian is still" in warnings
