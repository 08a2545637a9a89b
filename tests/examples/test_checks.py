"""Settings that would fail after training are refused before it."""

import logging
import re

import pytest
from harness import run
from pipeline_rig import command, pipeline, planned, write_toy_corpus

# isort: split
import check

from fairseq_wumbr.core.errors import WumbrError


@pytest.fixture
def try_flags(tmp_path, monkeypatch):
    """In this process, which imports fairseq once for all the cases."""
    monkeypatch.chdir(tmp_path)

    def try_flags(prefix, *overrides):
        settings, corpus, steps = planned("multi30k", *overrides)
        todo = [step for name, step in steps.items() if name.startswith(prefix)]
        if prefix.startswith(("train", "decode")):
            check.check_fairseq(settings, corpus, todo, tmp_path)
        else:
            check.check_wumbr(settings, corpus, {prefix}, tmp_path)

    yield try_flags
    logging.disable(logging.NOTSET)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("prefix", "override", "message"),
    [
        ("", "scaling_samples=400", "12,800 hypotheses"),
        ("", "samples=1000", "set tune_sentences to"),
        ("", "temperatures=0", "temperatures must be above 0"),
        ("", "train_flags=--max-epoch=3", "train_flags: drop --max-epoch; the setting max_epoch"),
        ("", "decode_flags=--beam 5", "decode_flags: drop --beam; the setting samples"),
        ("", "decode_flags=--sampling-epsilon 0.02", "move it to the setting sampling_flags"),
        ("", "rerank_flags=--estim blocks", "rerank_flags: drop --estimator"),
        ("", "slurm_flags=-J mine", "slurm_flags: drop -J; Snakemake sets it"),
        ("", "source=de", "source is a setting of examples/custom/run.sh"),
        ("rerank", "rerank_flags=--utility no_such_module:f", "no_such_module"),
        ("rerank", "rerank_flags=--utilty chrf", "rerank_flags: unrecognized arguments: --utilty"),
        ("rerank", "rerank_flags=--approximate prune", "in the rows of seq with blocks"),
        ("rerank", "tokenize=cn", "tokenize: --tokenize"),
        ("tune", "tune_flags=--features chrf,lenght", "lenght"),
        ("report", "report_flags=--neural bert", "report_flags: --neural takes"),
        ("decode", "decode_flags=--lenpan 1", "unrecognized arguments: --lenpan"),
        ("train/adam", "adam_flags=--ess 1", "adam_flags: unrecognized arguments: --ess"),
        slow("decode/sampling", "sampling_flags=--sampling-epsilon 2", "at least 0 and below"),
        slow("train/ivon", "ivon_flags=--beta1 2", "IVON needs --beta1"),
        slow("train", "model_flags=--arch transformer --encoder-attention-heads 7", "divisible"),
        slow("train/adam", "adam_flags=--lr 0.1 --adam-betas (0.9", "fairseq refuses them"),
        slow("train/adam", "train_flags=", "add --max-tokens"),
    ],
)
def test_mistakes_are_named(try_flags, prefix, override, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        try_flags(prefix, override)


def test_a_rule_may_weigh_a_feature_that_decoding_stores(try_flags):
    feature = "ensemble_logprob"
    with pytest.raises(WumbrError, match=feature):
        try_flags("tune", f"tune_flags=--features {feature}")
    try_flags("tune", f"tune_flags=--features {feature}", f"decode_flags=--mbr-features {feature}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corpus", "settings", "gigabytes"),
    [
        ("iwslt14", {"recipe": "paper", "decode_flags": "--fp16"}, (20, 60)),
        ("wmt14", {"shards": 2}, (40, 80)),
        ("custom", {"source": "fi", "target": "zh"}, (0, 2)),
    ],
)
def test_a_dry_run_needs_no_data_and_leaves_nothing(tmp_path, corpus, settings, gigabytes):
    words = command(corpus, "work", None, settings, "--dry-run")
    result = run(*words, cwd=tmp_path)
    for program in ("train.py", "fairseq-generate", "wumbr rerank", "wumbr report"):
        assert f"\n{program} in/" in result.stdout
    assert gigabytes[0] < float(re.search(r"up to ([\d.]+) GB", result.stdout)[1]) < gigabytes[1]
    assert result.stderr == "" and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_says_so_once_and_makes_no_folder(tmp_path):
    job = ("multi30k", tmp_path / "work", write_toy_corpus(tmp_path / "raw"))
    result = pipeline(*job, {"decode_flags": "--lenpen nan"}, "--until", "train", check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("error: decode_flags") and result.stderr.count("\n") == 1
    assert not (tmp_path / "work").exists()
