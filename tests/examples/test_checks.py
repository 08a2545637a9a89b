"""Settings that would fail after training are refused before it."""

import re

import pytest
from pipeline_rig import EXAMPLES, pipeline, write_toy_corpus

# isort: split
from corpora import CORPORA
from own_corpus import find_corpus
from plan import plan_tasks
from rehearse import rehearse
from settings import load_settings

from fairseq_wumbr.core.errors import WumbrError


def planned(*overrides, corpus="multi30k"):
    settings = load_settings(EXAMPLES / corpus / "settings.ini", overrides)
    return settings, plan_tasks(settings, None, EXAMPLES / "none.csv")


@pytest.fixture
def try_flags(tmp_path, monkeypatch):
    """In this process, which has imported fairseq once for all the cases."""
    from rehearse_fairseq import check_commands

    monkeypatch.chdir(tmp_path)

    def try_flags(prefix, *overrides, corpus="multi30k"):
        tasks = planned(*overrides, corpus=corpus)[1]
        check_commands(CORPORA[corpus], [task for task in tasks if task.name.startswith(prefix)])

    return try_flags


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["scaling_members=512", "scaling_samples=20"], "10,240 hypotheses"),
        (["samples=1000"], "set tune_sentences to"),
        (["temperatures=0"], "temperatures must be above 0"),
        (["train_flags=--max-epoch=3"], "train_flags: drop --max-epoch; the setting max_epoch"),
        (["decode_flags=--beam 5"], "decode_flags: drop --beam; the setting samples"),
        (["rerank_flags=--utility blue"], "rerank_flags: "),
        (["rerank_flags=--utilty chrf"], "rerank_flags: unrecognized arguments: --utilty"),
        (["rerank_flags=--estim blocks"], "rerank_flags: drop --estimator"),
        (["rerank_flags=--approximate prune"], "in the rows of seq with blocks"),
        (["tune_flags=--features chrf,lenght"], "there is no feature lenght"),
        (["tune_flags=--metric blue"], "tune_flags: "),
        (["report_flags=--neural bert"], "report_flags: --neural takes"),
        (["source=de"], "source is a setting of examples/custom/run.sh"),
    ],
)
def test_mistakes_that_the_plan_shows(overrides, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        planned(*overrides)


@pytest.mark.parametrize(
    ("prefix", "override", "message"),
    [
        ("decode", "decode_flags=--sampling-epsilon 0.02", "move it to the setting sampling_flags"),
        ("decode", "decode_flags=--lenpan 1", "unrecognized arguments: --lenpan"),
        ("decode/sampling", "sampling_flags=--sampling-epsilon 2", "must be at least 0 and below"),
        ("train/adam", "adam_flags=--ess 1", "adam_flags: unrecognized arguments: --ess"),
    ],
)
def test_mistakes_that_fairseq_shows(try_flags, prefix, override, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        try_flags(prefix, override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corpus", "overrides"),
    [
        ("iwslt14", []),
        ("wmt14", ["shards=2"]),
        ("multi30k", ["ivon_flags=--lr 0.15 --ess auto", "sampling_flags=--sampling-epsilon 0.02"]),
    ],
)
def test_good_settings_pass(try_flags, corpus, overrides):
    try_flags("", *overrides, corpus=corpus)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "override", "message"),
    [
        ("train/ivon", "ivon_flags=--lr 0.1 --beta1 2", "IVON needs --beta1"),
        ("train/ivon", "model_flags=--arch transformer --encoder-attention-heads 7", "divisible"),
        ("train/adam", "adam_flags=--lr 0.1 --adam-betas (0.9", "fairseq refuses them"),
        ("train/adam", "train_flags=", "add --max-tokens"),
    ],
)
def test_a_model_or_optimizer_that_cannot_be_built(try_flags, prefix, override, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        try_flags(prefix, override)


@pytest.mark.parametrize(
    ("override", "message"),
    [("rerank_flags=--utility no_such_module:f", "no_such_module"), ("tokenize=cn", "one of")],
)
def test_what_cannot_be_loaded(override, message):
    settings, tasks = planned(override)
    with pytest.raises(WumbrError, match=message):
        rehearse(settings, find_corpus(settings, None), [t for t in tasks if t.stage == "rerank"])


@pytest.mark.slow
def test_the_command_says_so_once_and_makes_no_folder(tmp_path):
    job = ("multi30k", tmp_path / "work", write_toy_corpus(tmp_path / "raw"))
    settings = {"decode_flags": "--sampling-epsilon 0.02"}
    result = pipeline(*job, settings, "--until", "train", check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("error: decode_flags: ") and result.stderr.count("\n") == 1
    assert not (tmp_path / "work").exists()
