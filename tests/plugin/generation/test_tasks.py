"""`--mbr-aggregation` under other tasks than `translation`, against stock fairseq."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
from decoding_rig import run_generate
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from task_rig import RECIPES, decoding_flags

from fairseq_wumbr import Translator, WumbrError, load_posterior
from fairseq_wumbr.core.rule import Predictor, Rule
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.formats.fitted_files import rule_json
from fairseq_wumbr.plugin.generation.generator import PosteriorSequenceGenerator
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

SEQ = "--mbr-aggregation seq"
TAG = re.compile(r"__\w+__|\[\w+\]|<lang:\w+>")
NAMES = [pytest.param(n, marks=pytest.mark.slow) if n == "tag as start" else n for n in RECIPES]


@pytest.fixture
def decode(trained, task_data, tmp_path):
    numbers = itertools.count()

    def run(name, flags, path=None):
        words = [str(task_data), "--path", str(path or trained(name)), "--num-workers", "0"]
        pool = tmp_path / f"pool{next(numbers)}.jsonl"
        return run_generate([*words, *decoding_flags(name), *flags.split()], pool)

    return run


def assert_search_is(run, member, stock):
    """fairseq strips only the tags that it expects, and a model may write others."""
    expected = [" ".join(TAG.sub("", text).split()) for text in stock.outputs]
    assert [text for row in run.hypotheses(member=member) for text in row] == expected
    scores = [float(score) * math.log(2) for score, _ in stock.lines("H")]
    np.testing.assert_allclose(np.ravel(run.hypotheses("score", member)), scores, atol=1e-4)


def assert_forced_scores_are_the_searchs(run):
    features = np.ravel(run.hypotheses("features"))
    scores = [each["ensemble_logprob"] for each in features]
    np.testing.assert_allclose(scores, np.ravel(run.hypotheses("logprob")), atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_draw_is_stock_fairseq_on_the_same_weights(name, decode, trained, tmp_path, logs):
    run = decode(name, f"{SEQ} --beam 3 --posterior-samples 2 --posterior-temperature 9")
    engine = "fairseq's generator" if name == "speech" else "the fast decoder"
    assert f"decoding with {engine}" in logs.text
    weights = load_posterior(trained(name)).draw(1, 1, 9)
    torch.save(read_checkpoint(trained(name)) | {"model": weights}, tmp_path / "draw.pt")
    stock = decode(name, "--beam 3 --nbest 3", tmp_path / "draw.pt")
    assert_search_is(run, 1, stock)
    assert run.hypotheses("score", 0) != run.hypotheses("score", 1)
    assert (run.lines("S"), run.lines("T")) == (stock.lines("S"), stock.lines("T"))
    assert [record["output"] for record in run.records] == run.outputs
    assert f"|task:{RECIPES[name].both.split()[1]}|" in run.records[0]["signature"]


@pytest.mark.parametrize("name", NAMES)
def test_samples_rules_and_confidence(name, decode, task_data, tmp_path):
    weights, predictor = {"ensemble_logprob": 1.0, "chrf": 0.1}, Predictor("chrf", 1, {"chrf": 2})
    rule = tmp_path / "rule.json"
    rule.write_text(rule_json(Rule(weights, predictor, {}, "M:1|N:12"), {}))
    # So hot that the model writes tags where it likes.
    flags = f"{SEQ} --sampling --beam 12 --nbest 12 --temperature 5 --posterior-samples 1"
    flags += f" --mbr-rule {rule} --mbr-features chrf --mbr-word-confidence --mbr-print-confidence"
    run = decode(name, f"{flags} --num-shards 2 --shard-id 1")
    assert [record["id"] for record in run.records] == [1, 3, 5]
    assert not TAG.search(run.pool.read_text())
    assert_forced_scores_are_the_searchs(run)
    sources = (task_data / "test.txt").read_text().splitlines()[1::2]
    for record, source, printed in zip(run.records, sources, run.lines("Q"), strict=True):
        assert record.get("source") == (None if name == "speech" else source)
        rows = [(each["features"], each["text"]) for each in record["hypotheses"] if each["text"]]
        best, text = max(rows, key=lambda row: row[0]["ensemble_logprob"] + row[0]["chrf"] / 10)
        assert record["output"] == text
        assert record["confidence"]["predicted"] == pytest.approx(min(100, 1 + 2 * best["chrf"]))
        assert f"predicted={record['confidence']['predicted']:.2f}" in printed
        assert len(record["words"]) >= len(text.split())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mbart", "m2m", "multilingual"])
def test_the_two_engines_agree(name, decode):
    flags = f"{SEQ} --posterior-samples 1 --beam 3 --mbr-reference-samples 5 --min-len 5"
    flags += " --no-repeat-ngram-size 2 --mbr-features ensemble_logprob"
    tuned, stock = decode(name, flags), decode(name, f"{flags} --mbr-decoder stock")
    assert tuned.hypotheses() == stock.hypotheses()
    assert {len(record["references"]) for record in stock.records} == {5}
    assert_forced_scores_are_the_searchs(stock)


@pytest.mark.slow
def test_speech_in_chunks(decode):
    flags = f"{SEQ} --posterior-samples 0 --beam 12 --max-len-a 0.2 --max-len-b 0"
    run = decode("speech", f"{flags} --max-tokens 150 --mbr-features ensemble_logprob")
    assert [len(row) for row in run.hypotheses()] == [12] * 6


@pytest.mark.slow
def test_translator_takes_the_paths_of_speech(trained, task_data):
    config = (task_data / "config.yaml").read_text().replace("true", "false")
    (task_data / "untagged.yaml").write_text(config)
    flags = "--task speech_to_text --config-yaml untagged.yaml --max-len-b 8 --cpu"
    translator = Translator(trained("speech"), task_data, beam=2, flags=flags.split())
    paths = [str(task_data / name) for name in ("test0.npy", "absent.npy", "test1.npy")]
    first, absent, last, blank = translator.translate([*paths, ""], return_errors=True)
    assert first.output and last.output
    assert str(absent).startswith("sources[1] cannot be read")
    assert str(blank).startswith("sources[3] cannot be read")


@pytest.mark.parametrize(
    "name", ["m2m", *(pytest.param(n, marks=pytest.mark.slow) for n in ("multilingual", "mbart"))]
)
def test_translator_adds_the_tags_too(name, decode, trained, task_data):
    flags = [*decoding_flags(name), "--max-source-positions", "8"]
    translator = Translator(trained(name), task_data, beam=2, flags=flags)
    sources = (task_data / "test.txt").read_text().splitlines()
    *results, blank, long = translator.translate([*sources, "", "w1 " * 8], return_errors=True)
    expected = decode(name, f"{SEQ} --beam 2")
    scores = [[each.score for each in result.pool.hypotheses] for result in results]
    np.testing.assert_allclose(scores, expected.hypotheses("score"), atol=1e-4)
    assert blank.output == "" and "sources[7] is longer" in str(long)


@register_task("own_multilingual")
class OwnMultilingualTask(TranslationMultiSimpleEpochTask):
    pass


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-s src -t same", "trained with --task translation_multi_simple_epoch, not translation"),
        (f"{RECIPES['m2m'].both}", "needs --source-lang and --target-lang"),
        (
            RECIPES["m2m"].both.replace("--decoder-langtok", "-s src -t same"),
            "trained with --decoder-langtok; give that flag",
        ),
        (
            RECIPES["m2m"].both.replace("src,rev,same", "src,same,rev -s src -t same"),
            "in another order; give --langs src,rev,same",
        ),
        (
            "--task own_multilingual --lang-pairs src-rev,src-same -s src -t same",
            "trained with --encoder-langtok src; give that flag",
        ),
    ],
)
def test_tags_are_not_lost_in_silence(flags, message, trained, task_data, tmp_path):
    words = [str(task_data), "--path", str(trained("m2m")), *f"{SEQ} {flags}".split()]
    with pytest.raises(WumbrError, match=message):
        run_generate(words, tmp_path / "pool.jsonl")


@register_task("third_party")
class ThirdPartyTask(TranslationTask):
    """Starts on another token, forces a word, and may have its own idea of a generator."""

    @classmethod
    def add_args(cls, parser):
        TranslationTask.add_args(parser)
        parser.add_argument("--own-unk-penalty", type=float, default=0)

    def build_generator(self, models, args, **options):
        generator = super().build_generator(models, args, **options)
        generator.unk_penalty = self.cfg.own_unk_penalty
        return generator

    def inference_step(self, generator, models, sample, **_forced):
        prefix = sample["net_input"]["src_tokens"][:, -2:-1]
        return generator.generate(models, sample, prefix_tokens=prefix, bos_token=generator.unk)


@pytest.mark.parametrize(
    ("penalty", "engine"), [(0, "the fast decoder"), (-3, "the task sets its generator's unk")]
)
def test_a_third_partys_task(generate, logs, penalty, engine):
    flags = f"--task third_party --own-unk-penalty {penalty} --beam 3"
    run = generate(f"{flags} {SEQ} --posterior-samples 0")
    assert engine in logs.text
    assert_search_is(run, 0, generate(f"{flags} --nbest 3"))


def test_a_task_with_a_step_of_its_own_can_run_its_models(generate, monkeypatch):
    logits = []

    def step(_task, generator, models, sample, **_forced):
        logits.append(models[0](**sample["net_input"])[0])
        return generator.generate(models, sample)

    monkeypatch.setattr(ThirdPartyTask, "inference_step", step)
    for flags in ("", f"{SEQ} --posterior-samples 0"):
        generate(f"--task third_party --beam 1 {flags}")
    stock, ours = logits
    assert ours.allclose(stock, atol=1e-5)


def twice(generator, models, sample):
    generator.generate(models, sample)
    return generator.generate(models, sample)


def with_another_beam(generator, models, sample):
    generator.beam_size = 2
    return generator.generate(models, sample)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (twice, "does not search once"),
        (lambda *_: [], "does not search once"),
        (with_another_beam, "changes its generator's beam_size"),
        (lambda generator, *rest: generator.generate(*rest, hint=1), "gives its generator hint"),
    ],
)
def test_a_task_that_we_cannot_follow_is_refused(generate, monkeypatch, step, message):
    monkeypatch.setattr(ThirdPartyTask, "inference_step", lambda _, *args, **__: step(*args))
    with pytest.raises(WumbrError, match=message):
        generate(f"--task third_party --beam 1 {SEQ} --posterior-samples 0")


@pytest.mark.parametrize(("prefix_is_fixed", "searches"), [(True, 3), (False, 4)])
def test_looking_ahead_calls_the_task_once_for_each_batch(
    generate, monkeypatch, prefix_is_fixed, searches
):
    """A language tag is foreseen. Any other prefix costs one search in vain, and no result."""
    steps, runs, run = [], [], Scheduler.run

    def inference_step(_task, generator, models, sample, **_forced):
        steps.append(1)
        source = sample["net_input"]["src_tokens"]
        prefix = source.new_full((len(source), 1), 5 if prefix_is_fixed else 5 + len(steps))
        return generator.generate(models, {"net_input": sample["net_input"]}, prefix_tokens=prefix)

    monkeypatch.setattr(ThirdPartyTask, "inference_step", inference_step)
    flags = f"--task third_party --beam 2 {SEQ} --posterior-samples 0 --batch-size 3"
    expected = generate(flags).hypotheses()
    steps.clear()
    always = property(lambda self: True, lambda self, value: None)
    monkeypatch.setattr(PosteriorSequenceGenerator, "overlap", always, raising=False)
    monkeypatch.setattr(Scheduler, "run", lambda *args: runs.append(1) or run(*args))
    assert generate(flags).hypotheses() == expected
    assert (len(steps), len(runs)) == (3, searches)
