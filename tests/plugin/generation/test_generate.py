"""`fairseq-generate --mbr-aggregation`, against stock fairseq and sacreBLEU."""

import math
import threading

import numpy as np
import pytest
import sacrebleu
import torch
from training_rig import IVON, train

from fairseq_wumbr import Hypothesis, WumbrError, load_posterior, rerank
from fairseq_wumbr.core.threshold import Threshold
from fairseq_wumbr.decoding import scheduler
from fairseq_wumbr.formats.fitted_files import threshold_json
from fairseq_wumbr.plugin.generation.generator import PosteriorSequenceGenerator
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

SEQ = "--mbr-aggregation seq"
SAMPLING = "--sampling --beam 5 --nbest 5"


def save_draw(checkpoint, index, folder, component=0, temperature=1.0):
    weights = load_posterior(checkpoint).draw(1, index, temperature, component)
    path = folder / f"draw{component}-{index}.pt"
    torch.save(read_checkpoint(checkpoint) | {"model": weights}, path)
    return path


def assert_search_is(run, member, stock):
    """`stock` is a run of plain fairseq with --nbest equal to --beam."""
    assert stock.outputs
    assert [text for row in run.hypotheses(member=member) for text in row] == stock.outputs
    scores = [float(score) * math.log(2) for score, _ in stock.lines("H")]
    np.testing.assert_allclose(np.ravel(run.hypotheses("score", member)), scores, atol=1e-4)


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_a_member_is_stock_fairseq_on_the_same_weights(
    generate, ivon_checkpoint, tmp_path, decoder, logs
):
    search = "--beam 3 --max-len-a 1 --max-len-b 1 --lenpen 0.5 --min-len 2 --max-tokens 40"
    run = generate(f"{SEQ} {search} --posterior-temperature 30 --mbr-decoder {decoder}")
    assert ("with the fast decoder" in logs.text) == (decoder == "auto")
    assert run.hypotheses("member") == [[0] * 3 + [1] * 3 + [2] * 3 + [3] * 3] * 8
    draw = save_draw(ivon_checkpoint, 2, tmp_path, temperature=30)
    assert_search_is(run, 2, generate(f"{search} --nbest 3", draw))
    assert run.hypotheses("score", 2) != run.hypotheses("score", 1)


def test_tok_is_a_stock_ensemble(generate, ivon_checkpoint, adam_checkpoint):
    paths, search = [ivon_checkpoint, adam_checkpoint], "--beam 3 --unnormalized"
    run = generate(f"--mbr-aggregation tok --task translation {search}", paths)
    assert_search_is(run, 0, generate(f"{search} --nbest 3", paths))
    weighted = generate(f"--mbr-aggregation tok {search} --mbr-member-weights 0,1", paths)
    assert_search_is(weighted, 0, generate(f"{search} --nbest 3", adam_checkpoint))


def test_hier_pools_each_checkpoints_ensemble(
    generate, ivon_checkpoint, second_checkpoint, tmp_path, logs
):
    paths = [ivon_checkpoint, second_checkpoint]
    run = generate("--mbr-aggregation hier --posterior-samples 2 --beam 3", paths)
    assert "the fast decoder" in logs.text
    draws = [save_draw(second_checkpoint, index, tmp_path, component=1) for index in range(2)]
    assert_search_is(run, 1, generate("--beam 3 --nbest 3", draws))


def test_members_of_different_depths_under_tok(generate, ivon_checkpoint, second_checkpoint, logs):
    paths = [ivon_checkpoint, second_checkpoint]
    run = generate("--mbr-aggregation tok --beam 3", paths)
    assert "fairseq's generator, because the members of one search differ" in logs.text
    assert_search_is(run, 0, generate("--beam 3 --nbest 3", paths))


def test_another_architecture_runs_on_the_same_members(generate, corpus, tmp_path, logs):
    # fconv has weight norm, whose parameters fairseq renames before it decodes.
    layers = " ".join(
        f"--{side}-embed-dim 8 --{side}-layers [(8,3)]" for side in ("encoder", "decoder")
    )
    model = f"--arch fconv {layers} -s src -t tgt --batch-size 8"
    checkpoint = train(corpus, tmp_path, f"{IVON} --max-update 3", model)
    run = generate(f"{SEQ} --posterior-samples 2 --beam 2", checkpoint)
    assert "because the model is a FConvModel" in logs.text
    assert_search_is(run, 1, generate("--beam 2 --nbest 2", save_draw(checkpoint, 1, tmp_path)))


def test_an_option_that_only_fairseq_has(generate, logs):
    flags = "--beam 2 --prefix-size 2 --print-alignment"
    run = generate(f"{SEQ} --posterior-samples 0 --mbr-utility none {flags}")
    assert "because --print-alignment is set" in logs.text
    stock = generate(flags)
    assert len(stock.lines("A")) == 8
    assert (run.outputs, run.lines("A")) == (stock.outputs, stock.lines("A"))


@pytest.mark.parametrize("decoder", ["auto", "stock"])
def test_the_dictionary_may_grow_between_batches(generate, decoder, monkeypatch, logs):
    # This joins the whole line into a new word, which fairseq adds to the dictionary.
    flags = "--beam 2 --batch-size 2 --remove-bpe sentencepiece"
    monkeypatch.setattr(scheduler, "DEFAULT_WEIGHT_BYTES", 0)  # members are rebuilt for each batch
    run = generate(f"{SEQ} {flags} --posterior-temperature 0 --mbr-decoder {decoder}")
    assert "computed again for each batch" in logs.text
    assert_search_is(run, 3, generate(f"{flags} --nbest 2"))


def test_temperature_zero_prints_what_stock_fairseq_prints(generate):
    flags = "--beam 4 --nbest 3 --remove-bpe"
    run = generate(f"--task translation_mbr --posterior-temperature 0 --mbr-utility none {flags}")
    stock = generate(flags)
    assert (run.lines("S"), run.lines("T")) == (stock.lines("S"), stock.lines("T"))
    assert run.outputs == stock.outputs
    for kind in "HP":
        ours, theirs = (
            [float(x) for row in each.lines(kind) for x in row[0].split()] for each in (run, stock)
        )
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
    assert run.printed.splitlines()[-1] == stock.printed.splitlines()[-1]


def test_the_winner_is_sacrebleus_and_the_pool_explains_it(generate):
    run = generate(f"{SEQ} {SAMPLING} --posterior-samples 2")
    assert [record["id"] for record in run.records] == list(range(8))
    rows = zip(run.records, run.hypotheses(), run.outputs, run.lines("P"), strict=True)
    for record, texts, output, (positional,) in rows:
        utilities = [np.mean([sacrebleu.sentence_bleu(c, [r]).score for r in texts]) for c in texts]
        winner = record["hypotheses"][np.argmax(utilities)]
        assert output == record["output"] == winner["text"]
        assert record["confidence"]["best"] == pytest.approx(max(utilities))
        assert (len(texts), record["total"]) == (10, 8)
        printed = sum(map(float, positional.split())) * math.log(2)
        assert winner["logprob"] == pytest.approx(printed, abs=1e-3)
    assert [[record["source"]] for record in run.records] == run.lines("S")


def test_samples_survive_rebatching_and_sharding(generate):
    flags = f"{SEQ} {SAMPLING} --posterior-samples 2"
    whole = generate(flags)
    shard = generate(f"{flags} --num-shards 3 --shard-id 1 --batch-size 1")
    assert [(r["id"], r["total"]) for r in shard.records] == [(1, 8), (4, 8), (7, 8)]
    assert shard.hypotheses() == whole.hypotheses()[1::3]
    assert generate(f"{flags} --seed 2").hypotheses() != whole.hypotheses()


def test_the_look_ahead_searches_each_later_batch_once(generate, monkeypatch):
    """What a GPU run does: search the next batch while this one is reranked."""
    flags = f"{SEQ} {SAMPLING} --posterior-samples 2 --batch-size 3 --prefix-size 2"
    plain = generate(flags)
    always = property(lambda self: True, lambda self, value: None)
    monkeypatch.setattr(PosteriorSequenceGenerator, "overlap", always, raising=False)
    stock, ahead = scheduler.Scheduler.run, []

    def run(*arguments):
        ahead.append(threading.current_thread() is not threading.main_thread())
        return stock(*arguments)

    monkeypatch.setattr(scheduler.Scheduler, "run", run)
    assert generate(flags).hypotheses() == plain.hypotheses()
    assert ahead == [False, True, True]
    for texts, (reference,) in zip(plain.hypotheses(), plain.lines("T"), strict=True):
        assert {tuple(text.split()[:2]) for text in texts} == {tuple(reference.split()[:2])}


def test_skipped_sentences_keep_their_place_in_the_pool_file(generate, corpus):
    flags = "--max-source-positions 6 --skip-invalid-size-inputs-valid-test --num-shards 2"
    run = generate(f"{SEQ} --beam 2 {flags}")
    lines = (corpus / "test.src-tgt.src").read_text().splitlines()[::2]
    too_long = [len(line.split()) >= 6 for line in lines]
    assert set(too_long) == {True, False}
    assert [record["id"] for record in run.records] == [0, 2, 4, 6]
    assert [record.get("skipped", False) for record in run.records] == too_long
    assert len(run.outputs) == too_long.count(False)


@pytest.mark.parametrize(
    "flags",
    [
        f"{SEQ} {SAMPLING} --posterior-samples 2",
        f"{SEQ} --posterior-samples 0 --beam 2",
        f"--mbr-aggregation tok {SAMPLING} --sampling-topp 0.8 --prefix-size 1"
        " --no-repeat-ngram-size 2",
    ],
)
def test_both_decoders_draw_the_same_samples(generate, flags):
    def texts(run):
        lists = (each["hypotheses"] + each.get("references", []) for each in run.records)
        return [[each["text"] for each in own] for own in lists]

    assert texts(generate(f"{flags} --mbr-decoder stock --max-tokens 20")) == texts(generate(flags))


def test_the_stock_generator_samples_by_sentence_too(generate):
    flags = f"{SEQ} {SAMPLING} --posterior-samples 0 --mbr-decoder stock --sampling-epsilon 0.03"
    whole = generate(flags)
    assert generate(f"{flags} --batch-size 3").hypotheses() == whole.hypotheses()
    assert any(row != sorted(row, reverse=True) for row in whole.hypotheses("score"))
    tokens = [float(x) for (row,) in whole.lines("P") for x in row.split()[:-1]]
    assert min(tokens) >= math.log2(0.03) - 1e-3


@pytest.mark.parametrize("decoder", ["auto", "stock"])
@pytest.mark.parametrize("flags", ["--temperature 0.05", "--posterior-temperature 1e7"])
def test_sampling_reaches_the_maximum_length(generate, flags, decoder):
    run = generate(f"{SEQ} {SAMPLING} --max-len-b 3 {flags} --mbr-decoder {decoder}")
    assert all(len(row) == 20 for row in run.hypotheses())
    assert max(len(text.split()) for row in run.hypotheses() for text in row) == 3


def test_references_weights_and_nbest(generate, ivon_checkpoint, adam_checkpoint):
    flags = "--beam 3 --mbr-reference-samples 6 --mbr-member-weights 3,1 --mbr-nbest 2"
    flags += " --mbr-utility bleu:0.5,chrf:0.5 --mbr-weighting model --mbr-estimator blocks"
    run = generate(f"{SEQ} {flags}", [ivon_checkpoint, adam_checkpoint])
    for number, record in enumerate(run.records):
        candidates, references = (
            [Hypothesis(each["text"], each["member"], each["logprob"]) for each in record[key]]
            for key in ("hypotheses", "references")
        )
        assert [each.member for each in references] == [0] * 6 + [1] * 6
        decision = rerank(
            candidates[:3],
            candidates[3:],
            references=references,
            utility="bleu:0.5,chrf:0.5",
            weighting="model",
            estimator="blocks",
            member_weights=[3, 1],
        )
        best = [candidates[index].text for index in decision.ranking[:2]]
        assert run.outputs[2 * number : 2 * number + 2] == best


def test_abstentions_keep_lines_aligned(generate, tmp_path):
    flags = f"{SEQ} {SAMPLING} --remove-bpe"
    plain = generate(flags)
    scores = [record["confidence"]["best"] for record in plain.records]
    threshold = Threshold("best", float(np.median(scores)), plain.records[0]["signature"])
    (tmp_path / "threshold.json").write_text(threshold_json(threshold, {}))
    flags += f" --mbr-abstain {tmp_path / 'threshold.json'}"
    run = generate(flags)
    rejected = [score < threshold.value for score in scores]
    assert sum(rejected) == 4
    assert [record["abstained"] for record in run.records] == rejected
    assert run.outputs == ["" if no else t for no, t in zip(rejected, plain.outputs, strict=True)]
    assert [record["output"] for record in run.records] == plain.outputs
    with pytest.raises(WumbrError, match="temperature"):
        generate(f"{flags} --posterior-temperature 2")


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("aggregation", ["seq", "tok"])
def test_half_precision(generate, aggregation, cuda):
    flags = f"--mbr-aggregation {aggregation} --beam 3 --batch-size 3"
    half = generate(f"{flags} --fp16 {'' if cuda else '--cpu'}")
    best = [np.max(run.hypotheses("score"), axis=1) for run in (half, generate(flags))]
    np.testing.assert_allclose(*best, atol=0.02)
    assert np.abs(best[0] - best[1]).max() > 1e-5  # or --fp16 was ignored
