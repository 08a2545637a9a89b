"""Commands and files of each release keep working. release_rig.py made the records."""

import json
import re
import shutil
from pathlib import Path

import pytest
import release_rig
import sacrebleu
from command_rig import wumbr
from decoding_rig import Run, generate
from harness import run
from training_rig import logs, write_corpus  # noqa: F401

from fairseq_wumbr import load_posterior

RELEASE = Path(__file__).parent / "release_1"
SECOND = Path(__file__).parent / "release_2"
NUMBER = re.compile(r"-?\d+\.\d{7,}(?:e-?\d+)?")


@pytest.fixture(scope="module")
def released_model(tmp_path_factory):
    """The corpus and the IVON checkpoint."""
    folder = tmp_path_factory.mktemp("released")
    return write_corpus(folder), release_rig.write_checkpoints(folder, folder)[0]


@pytest.mark.parametrize("name", release_rig.RUNS)
def test_commands_print_and_write_what_they_did(name, tmp_path):
    released = json.loads((RELEASE / "outputs.json").read_text())[name]
    today = release_rig.wumbr(release_rig.RUNS[name], RELEASE, tmp_path)
    # The last digits of a sum depend on the processor.
    assert NUMBER.sub("", today) == NUMBER.sub("", released)
    numbers = [list(map(float, NUMBER.findall(text))) for text in (today, released)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-9)


def test_released_checkpoints_give_the_released_pools(released_model, tmp_path):
    corpus, ivon = released_model
    for checkpoint, name in ((ivon, "seq"), (ivon.with_name("slim.pt"), "tok")):
        assert not load_posterior(checkpoint).edited
        today = generate(corpus, checkpoint, release_rig.DECODES[name], tmp_path / "pool.jsonl")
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
    assert f"| two draws | {bleu:.2f} |" in (folder / "report" / "report.md").read_text()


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
