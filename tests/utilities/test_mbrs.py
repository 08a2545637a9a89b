"""`mbrs:NAME` against mbrs itself, which `make test-slow` installs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from comet_rig import build, cached_on_the_hub, save_encoder
from encoder_rig import save_bert

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings, WumbrError, rerank
from fairseq_wumbr.core.signature import provenance_of
from fairseq_wumbr.mbr.signature import build_signature

TEXTS = ["A dog runs.", "a dog is running", "The cat sat on the mat."]
SOURCE = "Ein Hund rennt."
# mbrs knows these models by name. A folder of that name in the working directory comes first.
BLEURT = "lucadiliello/bleurt-tiny-128"
METRICX = ["google/metricx-24-hybrid-large-v2p6", "google/metricx-23-large-v2p0"]


def matrix(utility, config=None, **options):
    options |= {"utility": utility, "mbrs_config": config, "matrix": True}
    return rerank(TEXTS, references=TEXTS[:2], **options).matrix


def test_a_name_takes_a_weight_and_its_config_is_signed():
    settings = Settings("mbrs:bleurt:0.5,chrf", mbrs_config="model=a/b")
    signature = build_signature(settings, members=1, samples=2)
    assert signature.startswith("utility:chrf,mbrs:bleurt:0.5|mbrs:model=a/b|")
    assert provenance_of(signature) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, config, fields, sign",
    [("chrf", "word_order=2", {"word_order": 2}, 1), ("ter", None, {}, -1)],
)
def test_values_are_those_of_mbrs_and_higher_is_better(name, config, fields, sign):
    from mbrs.metrics import get_metric

    kind = get_metric(name)
    expected = kind(kind.Config(**fields)).pairwise_scores(TEXTS, TEXTS[:2]).numpy()
    np.testing.assert_allclose(matrix(f"mbrs:{name}", config), sign * expected)


@pytest.mark.slow
def test_its_bertscore_equals_ours(tmp_path):
    folder = save_bert(tmp_path)
    theirs = matrix("mbrs:bertscore", f"model_type={folder},num_layers=2,score_type=f1")
    ours = matrix("bertscore", bertscore_model=f"{folder}:2")
    np.testing.assert_allclose(100 * theirs, ours, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "utility, options, message",
    [
        ("mbrs:nist", {}, "mbrs has only .*bleurt"),
        ("mbrs:chrf", {"config": "order=2"}, "its config has no 'order=2'"),
        ("mbrs:bertscore", {"config": "score_type=f2"}, "must be one of precision"),
        ("mbrs:chrf", {"neural_precision": "bfloat16"}, "cannot run it in bfloat16"),
    ],
)
def test_mistakes(utility, options, message):
    with pytest.raises(WumbrError, match=message):
        matrix(utility, **options)


def their_matrix(name, model):
    """Pair by pair, which is not the method that we call."""
    from mbrs.metrics import get_metric

    kind = get_metric(name)
    metric = kind(kind.Config(model=model, cpu=True))
    values = np.array([[metric.score(c, r, SOURCE) for r in TEXTS[:2]] for c in TEXTS])
    assert abs(values[0, 1] - values[1, 0]) > 1e-3  # so the two texts cannot be swapped
    return values


def save_bleurt(folder):
    from bleurt_pytorch import BleurtConfig, BleurtForSequenceClassification
    from transformers import AutoConfig

    folder.mkdir(parents=True)
    bert = AutoConfig.from_pretrained(save_bert(folder))  # for its tokenizer and sizes
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    config = BleurtConfig(
        **{name: getattr(bert, name) for name in sizes}, num_labels=1, initializer_range=0.5
    )
    BleurtForSequenceClassification(config).save_pretrained(folder)


def save_metricx(folder):
    from transformers import MT5Config, MT5ForConditionalGeneration, T5Tokenizer

    T5Tokenizer.from_pretrained("google-t5/t5-small").save_pretrained("google/mt5-xl")
    torch.manual_seed(0)
    config = MT5Config(d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    model = MT5ForConditionalGeneration(config)
    # MetricX clips one logit to between 0 and 25. This keeps it inside.
    model.shared.weight.data[0, 0] = 5
    model.lm_head.weight.data[:, 0] = 4
    model.save_pretrained(folder)


@pytest.mark.slow
def test_bleurt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_bleurt(Path(BLEURT))
    ours = matrix("mbrs:bleurt", f"model={BLEURT},batch_size=4")
    np.testing.assert_allclose(ours, their_matrix("bleurt", BLEURT), atol=1e-4)

    Path(BLEURT).rename("mine")
    with pytest.raises(WumbrError, match="mbrs does not know mine"):
        matrix("mbrs:bleurt", "model=mine")


@pytest.mark.slow
@pytest.mark.parametrize("model", METRICX)
def test_metricx_counts_errors_so_its_sign_is_turned(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    save_metricx(model)
    ours = matrix("mbrs:metricx", f"model={model},batch_size=4", source=SOURCE)
    np.testing.assert_allclose(ours, -their_matrix("metricx", model), atol=1e-4)
    if "24" in model:
        with pytest.raises(WumbrError, match="requires the source text"):
            matrix("mbrs:metricx", f"model={model}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:pkg_resources is deprecated")
def test_its_cometkiwi_is_a_scorer_and_equals_ours(tmp_path, monkeypatch):
    encoder = save_encoder(tmp_path)
    folder = cached_on_the_hub("lab/kiwi", tmp_path, monkeypatch)  # mbrs takes no path for it
    build(folder, encoder, "unified_metric", input_segments=["mt", "src"])

    lists = {SOURCE: TEXTS, "Hunde": TEXTS[:2]}
    pools = [Pool(0, list(map(Hypothesis, texts)), source) for source, texts in lists.items()]
    theirs, ours = (
        np.concatenate([each.utilities for each in Reranker(settings).decide(pools)])
        for settings in (
            Settings("mbrs:cometkiwi", mbrs_config="model=lab/kiwi"),
            Settings("cometqe", cometqe_model=str(folder)),
        )
    )
    assert np.ptp(ours) > 0.05
    np.testing.assert_allclose(100 * theirs, ours, atol=1e-3)
