"""BERTScore against the bert-score package."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from encoder_rig import batch_sizes, save_bert

from fairseq_wumbr import WumbrError, rerank
from fairseq_wumbr.utilities import pretrained
from fairseq_wumbr.utilities.bertscore import LAYERS
from fairseq_wumbr.utilities.catalogue import DEFAULT_BERTSCORE_MODEL

CANDIDATES = ["A dog runs.", " dogs ", "一只狗", "a [SEP] b", "on and " * 20, "A dog is running."]
REFERENCES = ["A dog runs.", "The meadow is green, and a dog runs across it.", "x"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


def oracle(model, layer, candidates, references):
    from bert_score import score

    sides = map(list, zip(*product(candidates, references), strict=True))
    f1 = score(*sides, model_type=model, num_layers=layer, device="cpu", nthreads=0)[2]
    return 100 * f1.numpy().reshape(len(candidates), -1)


def matrix(model, candidates=CANDIDATES, references=REFERENCES, **options):
    options |= {"utility": "bertscore", "bertscore_model": model, "matrix": True}
    return rerank(candidates, references=references, **options).matrix


@pytest.mark.parametrize("layer, tokens", [(1, 512), (2, 30)])
def test_scores_equal_the_packages_however_they_are_batched(folder, monkeypatch, layer, tokens):
    monkeypatch.setitem(pretrained.BATCH_TOKENS, "cpu", tokens)
    with batch_sizes() as sizes:
        ours = matrix(f"{folder}:{layer}")
    assert sum(sizes) == len({*CANDIDATES, *REFERENCES})
    np.testing.assert_allclose(ours, oracle(folder, layer, CANDIDATES, REFERENCES), atol=1e-3)
    few = matrix(f"{folder}:{layer}", CANDIDATES[3:5])  # fewer than the references
    np.testing.assert_allclose(few, ours[3:5], atol=1e-3)


def aggregated(model, references, approximate="aggregate", **options):
    options |= {"utility": "bertscore", "bertscore_model": model, "approximate": approximate}
    return np.array(rerank(CANDIDATES, references=references, **options).utilities)


def test_aggregating_one_reference_without_repeated_tokens_loses_nothing(folder):
    expected = oracle(folder, 2, CANDIDATES, ["a dog runs"])[:, 0]
    model, copies = f"{folder}:2", ["a dog runs"] * 3
    np.testing.assert_allclose(aggregated(model, copies), expected, atol=1e-3)
    assert np.abs(aggregated(model, copies, "aggregate:3") - expected).max() > 1


def test_aggregation_counts_copies_and_takes_empty_texts(folder):
    model = f"{folder}:2"
    copies = aggregated(model, ["dogs", "dogs", "dogs", "a cat"])
    # These are other strings, with the same tokens.
    spellings = aggregated(model, ["dogs", " dogs", "Dogs", "a cat"])
    np.testing.assert_allclose(copies, spellings, atol=1e-3)
    assert np.abs(copies - aggregated(model, ["dogs", "a cat"])).max() > 1
    assert not aggregated(model, [""]).any()


def test_only_bertscore_aggregates():
    with pytest.raises(WumbrError, match="aggregate serves only utility bertscore"):
        rerank(CANDIDATES, utility="chrf", approximate="aggregate")


def test_half_precision_is_close(folder):
    error = matrix(f"{folder}:2", neural_precision="bfloat16") - matrix(f"{folder}:2")
    assert 0 < np.abs(error).max() < 1


def test_an_empty_text_scores_zero(folder):
    np.testing.assert_allclose(
        matrix(f"{folder}:2", ["", "a"], ["", "a"]), [[0, 0], [0, 100]], 1e-5
    )


def test_the_usual_layers_are_the_packages():
    from bert_score.utils import model2layers

    assert LAYERS.items() <= model2layers.items()


@pytest.mark.parametrize("layer, message", [("", "say which layer"), (":3", "has only 2 layers")])
def test_a_wrong_layer_is_named(folder, layer, message):
    with pytest.raises(WumbrError, match=f"^cannot load the BERTScore model {folder}.*{message}"):
        matrix(folder + layer)


def test_a_folder_cannot_run_code(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "trap", "auto_map": {"AutoConfig": "trap.Config"}}
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(WumbrError, match="contains custom code"):
        matrix(f"{copy}:1")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [DEFAULT_BERTSCORE_MODEL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_published_models_equal_the_package(model):
    expected = oracle(model, LAYERS[model.partition("/")[2]], CANDIDATES, REFERENCES)
    np.testing.assert_allclose(matrix(model), expected, atol=1e-3)
