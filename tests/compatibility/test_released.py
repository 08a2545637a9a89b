"""Programs, commands and files of each release keep working. release_rig.py made the records."""

import json
import re
import shutil
from pathlib import Path

import pytest
import release_rig
import sacrebleu
from decoding_rig import Run, generate
from harness import run
from training_rig import write_corpus

from fairseq_wumbr import load_posterior

RELEASE = Path(__file__).parent / "release_1"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
NUMBER = re.compile(r"-?\d+\.\d{7,}(?:e-?\d+)?")


def test_released_calls_still_bind():
    today = release_rig.api()
    for name, released in INTERFACE["api"].items():
        assert name in today
        if released is None:
            continue
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert today[name][: len(positional)] == positional, name
        assert [each for each in released if each not in today[name]] == [], name
        added = [each for each in today[name] if each not in released]
        assert "required" not in [default for _, _, default in added], name


def test_released_flags_keep_their_defaults_and_choices():
    today = release_rig.flags()
    for flag, released in INTERFACE["flags"].items():
        now = today[flag]
        assert set(released.get("choices") or ()) <= set(now.get("choices") or ()), flag
        assert now | {"choices": None} == released | {"choices": None}, flag


@pytest.mark.parametrize("name", release_rig.RUNS)
def test_commands_print_and_write_what_they_did(name, tmp_path):
    released = json.loads((RELEASE / "outputs.json").read_text())[name]
    today = release_rig.wumbr(release_rig.RUNS[name], RELEASE, tmp_path)
    # The last digits of a sum depend on the processor.
    assert NUMBER.sub("", today) == NUMBER.sub("", released)
    numbers = [list(map(float, NUMBER.findall(text))) for text in (today, released)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-9)


def test_released_checkpoints_give_the_released_pools(tmp_path):
    corpus = write_corpus(tmp_path)
    ivon, slim = release_rig.write_checkpoints(corpus, tmp_path)
    for checkpoint, name in ((ivon, "seq"), (slim, "tok")):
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
