"""What decides, and which search runs, when the user names neither."""

import json
import re
import shutil
from statistics import median

import pytest
import sacrebleu
from command_rig import wumbr
from decoding_rig import generate as generate_in_process
from fairseq.models.transformer import TransformerModel
from training_rig import ADAM, train

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.core.signature import parse_signature, provenance_of
from fairseq_wumbr.mbr.builtin_rule import BEAM, BUILT_IN_RULE, EPSILON, REFERENCES

SEQ = "--mbr-aggregation seq"


def fields(run):
    return parse_signature(run.records[0]["signature"])


def test_the_built_in_rule_is_its_formula_on_stock_fairseqs_beam(generate, adam_checkpoint):
    ours = generate(SEQ, adam_checkpoint)
    stock = generate(f"--beam {BEAM} --nbest {BEAM}", adam_checkpoint)
    assert [text for own in ours.hypotheses() for text in own] == stock.outputs
    assert (fields(ours)["refs"], fields(ours)["epsilon"]) == (str(REFERENCES), str(EPSILON))
    weights = BUILT_IN_RULE.weights
    for record, printed in zip(ours.records, ours.outputs, strict=True):
        samples = [each["text"] for each in record["references"]]
        tokens = median(len(each["text"].split()) + 1 for each in record["hypotheses"])
        totals = {}
        for each in record["hypotheses"]:
            chrfs = [sacrebleu.sentence_chrf(each["text"], [sample]).score for sample in samples]
            totals[each["text"]] = each["score"] * tokens + weights["chrf"] * sum(chrfs) / len(
                chrfs
            )
        assert totals[printed] == pytest.approx(max(totals.values()))
        assert printed == record["output"] and 0 <= record["confidence"]["predicted"] <= 100
    assert ours.outputs != stock.outputs[::BEAM]


def test_the_draws_search_apart_and_score_together(generate):
    seq, tok = generate(SEQ), generate("--mbr-aggregation tok")
    assert [fields(seq)[key] for key in ("M", "draws", "refs")] == ["4", "4", str(2 * REFERENCES)]
    assert [fields(tok)[key] for key in ("M", "draws", "refs")] == ["1", "4", str(REFERENCES)]
    shared = 0
    for apart, together in zip(seq.records, tok.records, strict=True):
        assert {each["member"] for each in apart["references"]} == {0, 1, 2, 3}
        scores = {each["text"]: each["score"] for each in together["hypotheses"]}
        weighed = apart["rule"]["features"]["scaled_score"]
        tokens = median(len(text.split()) + 1 for text in {h["text"] for h in apart["hypotheses"]})
        for each, value in zip(apart["hypotheses"], weighed, strict=True):
            if each["text"] in scores:
                shared += 1
                assert value == pytest.approx(scores[each["text"]] * tokens, abs=1e-3)
    assert shared


@pytest.mark.parametrize(
    "flags",
    ["--mbr-utility bleu", "--mbr-estimator blocks", "--sampling --nbest 5", "--diversity-rate 1"],
)
def test_plain_mbr_keeps_fairseqs_search(generate, flags):
    run = generate(f"{SEQ} --posterior-samples 0 {flags}")
    assert (fields(run)["utility"], fields(run)["N"]) == ("bleu", "5")
    assert not {"rule", "refs", "epsilon"} & fields(run).keys()
    assert "predicted" not in run.records[0]["confidence"]


def test_flags_override_the_built_in_search(generate):
    flags = "--beam 5 --mbr-reference-samples 3 --sampling-epsilon 0 --posterior-samples 2"
    found = fields(generate(f"{SEQ} {flags}"))
    assert (found["N"], found["refs"], found.get("epsilon")) == ("5", "6", None)
    assert found["rule"] == BUILT_IN_RULE.digest


def test_metrics_see_words_whatever_fairseq_prints(generate, corpus, adam_checkpoint, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "pieces")
    for path in [*data.glob("dict.*.txt"), *data.glob("test.*")]:
        path.write_text(path.read_text().replace("w", "▁w"), encoding="utf-8")
    search = f"{SEQ} --unkpen 99"  # <unk> has no marker, and would join the word before it
    expected = generate(search, adam_checkpoint)
    for flags in ("", "--remove-bpe", "--remove-bpe sentencepiece"):
        run = generate_in_process(data, adam_checkpoint, f"{search} {flags}", tmp_path / "pool")
        assert run.records == expected.records
        assert ("▁" in run.outputs[0]) == ("sentencepiece" not in flags)


def test_a_convolutional_model_scores_each_sentence_against_its_own_source(corpus, tmp_path):
    sizes = {"embed-dim": 8, "ffn-embed-dim": 8, "attention-heads": 2, "layers": 1}
    model = "--arch lightconv --source-lang src --target-lang tgt --batch-size 8"
    for side in ("encoder", "decoder"):
        model += "".join(f" --{side}-{name} {size}" for name, size in sizes.items())
        model += f" --{side}-kernel-size-list 3"
    checkpoint = train(corpus, tmp_path, f"{ADAM} --max-update 2", model)
    flags = f"{SEQ} --beam 3 --mbr-features ensemble_logprob"
    for record in generate_in_process(corpus, checkpoint, flags, tmp_path / "pool").records:
        for each in record["hypotheses"]:
            assert each["features"]["ensemble_logprob"] == pytest.approx(each["logprob"], abs=1e-3)


SEARCHES = [
    "--mbr-aggregation hier --posterior-samples 2 --posterior-temperature 0.5 --beam 3 --lenpen 0.6"
    " --mbr-reference-samples 4 --sampling-epsilon 0.1 --no-repeat-ngram-size 2 --min-len 2"
    " --mbr-member-weights 2,1",
    "--mbr-aggregation tok --sampling --beam 4 --nbest 4 --sampling-topk 5 --temperature 0.8"
    " --max-len-a 0.5 --unkpen 1 --mbr-member-weights 2,1",
]


@pytest.mark.parametrize("search", SEARCHES, ids=["beam", "sampling"])
def test_a_rule_brings_its_search(search, generate, corpus, ivon_checkpoint, second_checkpoint):
    paths = [ivon_checkpoint, second_checkpoint if "hier" in search else ivon_checkpoint]
    dev = generate(search, paths)
    rule = dev.pool.with_name("rule.json")
    assert wumbr(
        "tune", dev.pool, "--reference", corpus / "test.src-tgt.tgt", "--output", rule
    ).lines
    pool = dev.pool.with_name("ruled.jsonl")
    ruled = generate_in_process(corpus, paths, f"--mbr-rule {rule} --mbr-output {pool}", pool)
    assert provenance_of(ruled.records[0]["signature"]) == provenance_of(
        dev.records[0]["signature"]
    )
    assert fields(ruled).get("weights") == fields(dev).get("weights")
    assert ruled.hypotheses() == dev.hypotheses()
    assert ruled.outputs == wumbr("rerank", dev.pool, "--rule", rule).lines
    assert generate(f"{search} --mbr-rule {rule}", paths).outputs == ruled.outputs
    for flag in ("--beam 5", "--mbr-aggregation seq", "--posterior-samples 1", "--max-len-b 200"):
        with pytest.raises(WumbrError, match=f"rule.json was fitted .* drop {flag.split()[0]},"):
            generate(f"--mbr-rule {rule} {flag}", paths)


def test_python_gets_the_rules_search_too(generate, corpus, ivon_checkpoint, tmp_path):
    dev, rule = generate(f"{SEQ} --posterior-samples 2 --beam 3"), tmp_path / "rule.json"
    assert wumbr(
        "tune", dev.pool, "--reference", corpus / "test.src-tgt.tgt", "--output", rule
    ).lines
    assert json.loads(rule.read_text())["weights"] == BUILT_IN_RULE.weights
    sources = (corpus / "test.src-tgt.src").read_text().splitlines()
    translator = Translator(ivon_checkpoint, flags=["--mbr-rule", rule, "--cpu"])
    assert [each.output for each in translator.translate(sources)] == dev.outputs

    hub = TransformerModel.from_pretrained(
        str(ivon_checkpoint.parent), ivon_checkpoint.name, str(corpus)
    )
    assert hub.translate(sources, mbr_rule=rule) == dev.outputs
    with pytest.raises(WumbrError, match=re.escape("(N was 3 and is now 5); drop --beam")):
        hub.translate(sources, beam=5, mbr_rule=rule)
    assert hub.translate(sources, mbr_aggregation="seq", max_len_b=12) == generate(SEQ).outputs
