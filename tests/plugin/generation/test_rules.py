"""Rules and the ensemble's features in fairseq's commands and in the Translator."""

import json
import math

import pytest
from decoding_rig import Run, generate_words
from decoding_rig import generate as generate_in_process
from harness import run
from rule_rig import write_rule

from fairseq_wumbr import Translator, WumbrError

SEARCH = "--mbr-aggregation seq --beam 3 --mbr-reference-samples 4 --posterior-samples 2"
WEIGHTS = {"chrf": 0.02, "ensemble_score": 1, "length": -0.3, "repeats": -1}


@pytest.fixture
def rule(generate, corpus, tmp_path):
    """What `wumbr tune` writes, with weights that eight sentences are too few to give."""
    dev, path = generate(f"{SEARCH} --mbr-features ensemble_score"), tmp_path / "rule.json"
    run("wumbr", "tune", dev.pool, "--reference", corpus / "test.src-tgt.tgt", "--output", path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights": WEIGHTS}))
    return path


def test_every_route_gives_the_same_result(generate, rule, corpus, ivon_checkpoint, tmp_path):
    flags = f"--mbr-rule {rule} --mbr-word-confidence"
    decoded, plain = (
        generate(f"{SEARCH} {flags}"),
        generate(f"{SEARCH} --mbr-features ensemble_score"),
    )
    assert decoded.outputs != plain.outputs
    pool = tmp_path / "reranked.jsonl"
    reranked = run(
        "wumbr", "rerank", plain.pool, "--rule", rule, "--word-confidence", "--output", pool
    )
    assert reranked.stdout.splitlines() == decoded.outputs and "WARNING" not in reranked.stderr
    assert Run("", pool).records == decoded.records

    sources = (corpus / "test.src-tgt.src").read_text().splitlines()
    words = generate_words(corpus, ivon_checkpoint, f"{SEARCH} {flags}")
    typed = run("fairseq-interactive", *words, "--mbr-print-confidence", input="\n".join(sources))
    interactive = Run(typed.stdout, pool)
    assert interactive.outputs == decoded.outputs
    predicted = [record["confidence"]["predicted"] for record in decoded.records]
    printed = [float(fields[-1].removeprefix("predicted=")) for fields in interactive.lines("Q")]
    assert printed == pytest.approx(predicted, abs=0.01)
    assert f"QW-0\t{decoded.records[0]['words'][0]['text']} " in typed.stdout
    assert len(run("wumbr", "rerank", "-", input=typed.stdout).stdout.splitlines()) == 8

    decisions = Translator(ivon_checkpoint, corpus, flags=words[3:]).translate(sources)
    assert [each.output for each in decisions] == decoded.outputs
    assert [each.confidence.predicted for each in decisions] == pytest.approx(predicted, abs=0.01)


def test_another_search_or_a_thresholds_other_checkpoints_are_refused(
    generate, rule, second_checkpoint, caplog, tmp_path
):
    for flags, message in {
        "--beam 4": "N was 3 and is now 4",
        "--lenpen 2": "lenpen was 1 and is now 2",
        "--mbr-utility chrf": "fitted with --mbr-utility bleu, and not chrf",
    }.items():
        with pytest.raises(WumbrError, match=message):
            generate(f"{SEARCH} --mbr-rule {rule} {flags}")
    with pytest.raises(WumbrError, match="needs the feature LM0, which decoding does not give"):
        generate(f"{SEARCH} --mbr-rule {write_rule(tmp_path / 'moses', {'LM0': 1}, 'refs:var')}")

    threshold, pool = tmp_path / "threshold", generate(f"{SEARCH} --mbr-rule {rule}").pool
    run("wumbr", "abstain", "fit", pool, "--coverage", 0.5, "--force", "--output", threshold)
    assert "other checkpoints" not in caplog.text
    with pytest.raises(WumbrError, match=f"{threshold} was fitted with other checkpoints"):
        generate(f"{SEARCH} --mbr-rule {rule} --mbr-abstain {threshold}", second_checkpoint)
    assert generate(f"{SEARCH} --mbr-rule {rule}", second_checkpoint).outputs
    assert f"{rule} was fitted with other checkpoints" in caplog.text


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_the_ensembles_logprob_is_what_stock_fairseq_gives_the_same_text(
    generate, corpus, ivon_checkpoint, second_checkpoint, tmp_path, decoder
):
    paths = [ivon_checkpoint, second_checkpoint]
    flags = f"--mbr-aggregation seq --beam 2 --mbr-utility bleu --mbr-decoder {decoder}"
    assert "features" not in generate(flags, paths).records[0]["hypotheses"][0]
    records = generate(f"{flags} --mbr-features ensemble_logprob,ensemble_score", paths).records
    found = [(record["source"], each) for record in records for each in record["hypotheses"]]
    for name in ("dict.src.txt", "dict.tgt.txt"):
        (tmp_path / name).write_bytes((corpus / name).read_bytes())
    (tmp_path / "test.src-tgt.src").write_text("".join(f"{source}\n" for source, _ in found))
    (tmp_path / "test.src-tgt.tgt").write_text("".join(f"{each['text']}\n" for _, each in found))
    stock = generate_in_process(tmp_path, paths, "--score-reference", None)
    for (_, ours), (bits,), (score, _) in zip(
        found, stock.lines("P"), stock.lines("H"), strict=True
    ):
        logprob = math.log(2) * sum(map(float, bits.split()))
        assert ours["features"]["ensemble_logprob"] == pytest.approx(logprob, abs=2e-3)
        assert ours["features"]["ensemble_score"] == pytest.approx(
            math.log(2) * float(score), abs=1e-3
        )
