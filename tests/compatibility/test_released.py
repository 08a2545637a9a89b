"""Every kind of file that an earlier release stored still opens whole.

The files in release_1 and release_2 were written by those releases, and never change. Checkpoints
are too large to keep, so `write_checkpoints` spells out their format instead.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from command_rig import read_records, wumbr
from decoding_rig import Run, generate
from harness import run
from training_rig import ADAM, logs, train, write_corpus  # noqa: F401

from fairseq_wumbr import load_posterior
from fairseq_wumbr.core.signature import format_signature, parse_signature
from fairseq_wumbr.formats.fitted_files import load_rule, load_threshold, rule_json, threshold_json

RELEASE = Path(__file__).parent / "release_1"
SECOND = Path(__file__).parent / "release_2"
POOLS = [
    RELEASE / "seq.jsonl",
    RELEASE / "tok.jsonl",
    SECOND / "ruled.jsonl",
    SECOND / "imported.jsonl",
]
# The flags with which release 1 decoded its two pool files.
DECODES = {
    "seq": "--mbr-aggregation seq --sampling --beam 3 --nbest 3 --posterior-samples 2",
    "tok": "--mbr-aggregation tok --beam 3 --mbr-reference-samples 4 --mbr-utility chrf --seed 2",
}


def write_checkpoints(corpus, folder):
    """An IVON checkpoint and a slim posterior of version 1, written out key by key."""
    state = torch.load(train(corpus, folder, f"{ADAM} --max-update 1"), weights_only=True)
    tied = dict.fromkeys(
        ("decoder.embed_tokens.weight", "decoder.output_projection.weight"),
        "encoder.embed_tokens.weight",
    )
    model, hess = state["model"], {}
    for name in sorted(model):
        if name.endswith((".weight", ".bias")) and name not in tied:
            rng = np.random.RandomState(zlib.crc32(name.encode()))
            mean = rng.normal(name.endswith("norm.weight"), 0.2, model[name].shape)
            model[name].copy_(torch.from_numpy(mean))
            hess[name] = torch.from_numpy(rng.uniform(0.5, 2, model[name].shape)).float()
    heads = torch.cat([model[name].flatten()[:256] for name in hess])
    common = {
        "tied": tied,
        "initial_share": 0.1,
        "fingerprint": zlib.crc32(heads.numpy().tobytes()),
    }
    optimizer = {
        "ivon_version": 1,
        "hess": hess,
        "momentum": {name: torch.zeros_like(each) for name, each in hess.items()},
        "settings": {"ess": 1e3, "weight_decay": 0.01, "beta1": 0.9, "clip_radius": 0.01},
        "steps": 5000,
    }
    torch.save(state | {"last_optimizer_state": optimizer | common}, folder / "ivon.pt")
    log_sigma = {name: -0.5 * torch.log(1e3 * (each + 0.01)) for name, each in hess.items()}
    slim = {"version": 1, "log_sigma": log_sigma, "edited": False}
    del state["last_optimizer_state"]
    torch.save(state | {"wumbr_posterior": slim | common}, folder / "slim.pt")
    return folder / "ivon.pt", folder / "slim.pt"


@pytest.fixture(scope="module")
def released_model(tmp_path_factory):
    """The corpus and the IVON checkpoint."""
    folder = tmp_path_factory.mktemp("released")
    return write_corpus(folder), write_checkpoints(folder, folder)[0]


@pytest.mark.parametrize("pool", POOLS, ids=lambda path: path.stem)
def test_a_released_pool_file_is_written_back_whole(pool, tmp_path):
    released = sorted(read_records(pool), key=lambda record: record["id"])
    copy = tmp_path / "copy.jsonl"
    flags = ["--word-confidence"] if "words" in released[0] else []
    printed = wumbr("rerank", pool, "--output", copy, *flags).lines
    assert printed == [record["output"] for record in released]
    assert sorted(copy.read_bytes().splitlines()) == sorted(pool.read_bytes().splitlines())


@pytest.mark.parametrize("pool", POOLS, ids=lambda path: path.stem)
def test_a_released_signature_is_written_back_whole(pool):
    signature = read_records(pool)[0]["signature"]
    assert format_signature(parse_signature(signature)) == signature


@pytest.mark.parametrize(
    ("path", "load", "dump"),
    [
        (SECOND / "rule.json", load_rule, rule_json),
        (RELEASE / "threshold.json", load_threshold, threshold_json),
    ],
    ids=["rule", "threshold"],
)
def test_a_released_rule_or_threshold_is_written_back_whole(path, load, dump):
    text = path.read_text()
    assert dump(load(path), json.loads(text)["fit"]) == text


def test_a_released_threshold_keeps_the_half_that_it_was_fitted_to_keep():
    pool, threshold = RELEASE / "seq.jsonl", RELEASE / "threshold.json"
    lines = wumbr("rerank", pool, "--abstain", threshold).lines
    surest = sorted(read_records(pool), key=lambda record: record["confidence"]["mean"])[4:]
    kept = {number: line for number, line in enumerate(lines) if line}
    assert kept == {record["id"]: record["output"] for record in surest}


def test_released_checkpoints_give_the_released_pools(released_model, tmp_path):
    corpus, ivon = released_model
    for checkpoint, name in ((ivon, "seq"), (ivon.with_name("slim.pt"), "tok")):
        assert not load_posterior(checkpoint).edited
        today = generate(corpus, checkpoint, DECODES[name], tmp_path / "pool.jsonl")
        released = Run("", RELEASE / f"{name}.jsonl")
        assert today.hypotheses() == released.hypotheses()
        for now, then in zip(today.records, released.records, strict=True):
            assert (now["output"], now["signature"]) == (then["output"], then["signature"])
            assert now.keys() - {"checkpoints"} == then.keys()
            assert now["confidence"] == pytest.approx(then["confidence"])
            for ours, theirs in zip(now["hypotheses"], then["hypotheses"], strict=True):
                assert ours == pytest.approx(theirs, abs=1e-3)


def test_a_released_experiment_is_reported(tmp_path):
    folder = shutil.copytree(RELEASE, tmp_path / "experiment")
    run("wumbr", "report", folder, "--neural", "none")
    outputs, references = (
        (folder / name).read_text().splitlines() for name in ("seq.txt", "reference.txt")
    )
    bleu = sacrebleu.corpus_bleu(outputs, [references]).score
    report = (folder / "report" / "report.md").read_text()
    assert f"| two draws | **{bleu:.2f} ± " in report


def test_a_pool_that_a_released_rule_decided_keeps_its_outputs():
    pool = SECOND / "ruled.jsonl"
    outputs = [record["output"] for record in Run("", pool).records]
    assert wumbr("rerank", pool).lines == outputs != wumbr("rerank", pool, "--utility=bleu").lines
    assert wumbr("rerank", pool, "--rule", SECOND / "rule.json").lines == outputs
    explained = wumbr("explain", pool, "--id", 1).stdout
    assert explained.startswith("id 1: predicted score") and f"\n1  {outputs[1]}  (" in explained


def test_a_released_rule_brings_its_search(released_model, tmp_path):
    pool = tmp_path / "pool.jsonl"
    today = generate(*released_model, f"--mbr-rule {SECOND}/rule.json --mbr-output {pool}", pool)
    for now, then in zip(today.records, Run("", SECOND / "ruled.jsonl").records, strict=True):
        assert (now["output"], now["signature"]) == (then["output"], then["signature"])


def test_a_released_resume_file_carries_on_as_plain_mbr(released_model, tmp_path, logs):  # noqa: F811
    header, batch = (SECOND / "pool.jsonl.resume").read_text().splitlines()
    fields = json.loads(header)
    del fields["run"]["the checksum of --path"]  # the file holds the name of its temporary folder
    (tmp_path / "pool.jsonl.resume").write_text(f"{json.dumps(fields)}\n{batch}\n")
    flags = "--mbr-aggregation seq --posterior-samples 0 --beam 2 --batch-size 4 --mbr-utility bleu"
    resumed = generate(*released_model, f"{flags} --mbr-resume", tmp_path / "pool.jsonl")
    assert "resuming after the 1 batches" in logs.text
    assert resumed.outputs == generate(*released_model, flags, tmp_path / "whole.jsonl").outputs
