"""What a run takes over from earlier ones, and which of its warnings are passed on."""

import json

import pytest
from pipeline_rig import BARE, TINY, pipeline, write_toy_corpus

# isort: split
from carry_on import inherit_epochs
from log_warnings import read_warnings, summarise
from run_files import saved_epochs


def write_run(folder, flags, epochs=(), data="abc", finished=()):
    (folder / "in/data").mkdir(parents=True)
    (folder / "in/data/done.json").write_text(json.dumps({"digest": data}))
    (folder / "log.txt").write_text(f"$ train.py in/data/bin {flags}\n")
    for epoch in epochs:
        (folder / f"checkpoint{epoch}.pt").write_text(folder.name)
    if finished:
        run = {"metric": "loss", "maximize": False, "best": 1, "scores": dict.fromkeys(finished, 1)}
        (folder / "run.json").write_text(json.dumps(run))
    return folder


@pytest.mark.parametrize(
    ("flags", "options", "max_epoch", "expected"),
    [
        ("--lr 1 --max-epoch 3 --patience 2", {}, 9, [1, 2, 3]),
        ("--lr 1 --max-epoch 3 --patience -1", {}, 2, [1, 2]),
        ("--lr 2 --max-epoch 3 --patience -1", {}, 9, []),
        ("--lr 1 --max-epoch 3 --patience -1", {"data": "other"}, 9, []),
        ("--lr 1 --max-epoch 3", {"epochs": [1, 3], "finished": [1, 2, 3]}, 9, [1]),
    ],
)
def test_only_a_run_of_the_same_recipe_and_data_is_carried_on(
    tmp_path, flags, options, max_epoch, expected
):
    earlier = write_run(tmp_path / "a", flags, **{"epochs": [1, 2, 3], **options})
    own = write_run(tmp_path / "b", f"--lr 1 --max-epoch {max_epoch} --patience -1")
    inherit_epochs(own, [earlier, own, tmp_path / "none"], max_epoch)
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

    def train(work, max_epoch):
        # With the default --beta2, so few updates learn no Hessian.
        settings = {**TINY, **BARE, "ivon_flags": "--lr 0.6", "max_epoch": max_epoch}
        job = ("multi30k", tmp_path / work, data, settings)
        result = pipeline(*job, "--until", "train", "--jobs", 1)
        return (tmp_path / work / "train/ivon-2").resolve(), result.stderr

    short, warnings = train("work", 1)
    assert "WARNING: train/ivon-1: the Hessian is still" in warnings
    longer, unbroken = train("work", 2)[0], train("other", 2)[0]
    assert (longer / "checkpoint1.pt").samefile(short / "checkpoint1.pt")
    assert (longer / "run.json").read_text() == (unbroken / "run.json").read_text()
    one, other = (read_checkpoint(each / "checkpoint2.pt")["model"] for each in (longer, unbroken))
    assert all(one[name].equal(other[name]) for name in one if "_float_tensor" not in name)
    again, warnings = train("work", 1)
    assert again == short
    assert "WARNING: train/ivon-1, train/ivon-2: the Hessian is still" in warnings
