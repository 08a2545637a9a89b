"""Real COMET models with a tiny random encoder and XLM-R's tokenizer, against `model.predict`."""

import json
import logging
import os
import shutil
import sys
from itertools import chain, product

import numpy as np
import pytest
import torch
from comet_rig import build, cached_on_the_hub, save_encoder
from encoder_rig import batch_sizes

from fairseq_wumbr.cli.main import main
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.formats.pool_file import read_pool_file
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.utilities import comet as comet_module
from fairseq_wumbr.utilities import pretrained
from fairseq_wumbr.utilities.comet import Comet, CometQe
from fairseq_wumbr.utilities.protocol import Comparison

pytestmark = [
    pytest.mark.filterwarnings("ignore:::pytorch_lightning"),
    pytest.mark.filterwarnings("ignore:The `srun` command"),
    pytest.mark.filterwarnings("ignore:pkg_resources is deprecated"),
]

SOURCE = "Ein Hund rennt über die Wiese."
LONG = "A dog runs, and " * 20
CANDIDATES = ["A dog runs.", "", "一只狗跑过草地。", LONG + "stops.", "a <pad> b </s> c", "Dogs"]
REFERENCES = ["Dogs", LONG + "barks.", "A dog is running across the meadow.", " "]
TOLERANCE = {"atol": 1e-3, "rtol": 0}  # on a scale of 100, in single precision

# The settings of Unbabel/wmt22-comet-da, but for the sizes.
COMET_22 = {"layer": "mix", "layer_transformation": "sparsemax", "layer_norm": False, "pool": "avg"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("comet")
    build(folder, encoder, **COMET_22)
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    from comet import load_from_checkpoint

    return load_from_checkpoint(folder / "checkpoints/model.ckpt")


@pytest.fixture
def comet(folder):
    return Comet(str(folder), "cpu")


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(autouse=True)
def own_logger(monkeypatch):
    # `main` keeps our messages from the root logger, where pytest listens.
    monkeypatch.setattr(logging.getLogger("fairseq_wumbr"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("fairseq_wumbr"), "handlers", [])


def predict(model, triples):
    samples = [{"src": source, "mt": text, "ref": reference} for source, text, reference in triples]
    return 100 * np.array(model.predict(samples, gpus=0, progress_bar=False).scores)


def predict_matrix(model, each):
    triples = product([each.source], each.candidates, each.references)
    return predict(model, triples).reshape(len(each.candidates), -1)


def assert_equals_predict(comet, model, batch):
    for each, matrix in zip(batch, comet.matrices(batch), strict=True):
        expected = predict_matrix(model, each)
        assert np.ptp(expected) > 50 * TOLERANCE["atol"], "the model tells nothing apart"
        np.testing.assert_allclose(matrix, expected, **TOLERANCE)


def rewrite(folder, change):
    path = folder / "checkpoints/model.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, path)


@pytest.mark.parametrize("tokens, pairs", [(512, 1024), (20, 9)])
def test_matrices_equal_predict_however_they_are_batched(comet, oracle, monkeypatch, tokens, pairs):
    monkeypatch.setitem(pretrained.BATCH_TOKENS, "cpu", tokens)
    monkeypatch.setattr(comet_module, "HEAD_PAIRS", pairs)
    batch = [
        Comparison(CANDIDATES, REFERENCES, SOURCE),
        Comparison(REFERENCES, REFERENCES, SOURCE),
        Comparison(CANDIDATES, ["Dogs"], ""),
    ]
    assert_equals_predict(comet, oracle, batch)


def test_each_distinct_string_is_encoded_once(comet):
    with batch_sizes() as rows:
        comet.matrices([Comparison(texts, texts, SOURCE) for texts in (CANDIDATES, REFERENCES)])
    assert sum(rows) == len({SOURCE, *CANDIDATES, *REFERENCES})


@pytest.mark.parametrize(
    "kind, settings, message",
    [
        ("regression_metric", {"pool": "max", "layer_norm": True, "final_activation": "Tanh"}, ""),
        ("ranking_metric", {}, "pair by pair"),
        ("unified_metric", {}, "pair by pair"),
        ("xcomet_metric", {"word_layer": 2}, "pair by pair"),
        ("referenceless_regression_metric", {}, "reads no references"),
    ],
)
def test_other_models_equal_predict(tmp_path, encoder, caplog, kind, settings, message):
    model = build(tmp_path, encoder, kind, **settings)
    comet = Comet(str(tmp_path / "checkpoints/model.ckpt"), "cpu")
    warnings = [each.message for each in caplog.records if each.name == comet_module.__name__]
    assert [message in warning for warning in warnings] == [True] * bool(message)
    assert_equals_predict(comet, model, [Comparison(CANDIDATES, REFERENCES, SOURCE)])


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("referenceless_regression_metric", {}),
        ("unified_metric", {"input_segments": ["mt", "src"]}),  # as CometKiwi
        ("xcomet_metric", {"word_layer": 2}),
    ],
)
def test_cometqe_equals_predict_and_sources_share_batches(tmp_path, encoder, kind, settings):
    model = build(tmp_path, encoder, kind, **settings)
    lists = {SOURCE: CANDIDATES[:3], "Hunde": REFERENCES[:2]}
    pools = [Pool(0, list(map(Hypothesis, texts)), source) for source, texts in lists.items()]
    samples = [{"src": source, "mt": text} for source, texts in lists.items() for text in texts]
    expected = 100 * np.array(model.predict(samples, gpus=0, progress_bar=False).scores)
    assert np.ptp(expected) > 50 * TOLERANCE["atol"]
    # XCOMET also counts the errors that it marks, and rounding can add or drop one.
    rounding = 10 if kind == "xcomet_metric" else 2
    for precision, error in ("float32", TOLERANCE["atol"]), ("bfloat16", rounding):
        settings = Settings("cometqe", cometqe_model=str(tmp_path), neural_precision=precision)
        with batch_sizes() as sizes:
            decisions = Reranker(settings, device="cpu").decide(pools)
        scores = [score for each in decisions for score in each.utilities]
        np.testing.assert_allclose(scores, expected, atol=error, rtol=0)
        assert len(sizes) == 1


def test_cometqe_refuses_a_model_that_needs_references(folder):
    with pytest.raises(WumbrError, match="cannot score without references"):
        CometQe(str(folder))


def test_half_precision_is_close(comet, folder):
    batch = [Comparison(CANDIDATES, REFERENCES, SOURCE)]
    error = Comet(str(folder), "cpu", "bfloat16").matrices(batch)[0] - comet.matrices(batch)[0]
    assert 0 < np.abs(error).max() < 1


def test_reranker_picks_what_predict_would(folder, oracle):
    texts = [*CANDIDATES, "Dogs"]
    reranker = Reranker(Settings(utility="comet", comet_model=str(folder)), device="cpu")
    (decision,) = reranker.decide([Pool(0, [Hypothesis(text) for text in texts], SOURCE)])
    expected = predict_matrix(oracle, Comparison(texts, texts, SOURCE)).mean(axis=1)
    np.testing.assert_allclose(decision.utilities, expected, **TOLERANCE)


def test_wumbr_rerank_picks_what_predict_would(folder, oracle, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pools = {SOURCE: [*CANDIDATES[:3], CANDIDATES[0]], "Hunde": REFERENCES}
    for name, lines in {"src": pools, "text": chain(*pools.values())}.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    command = ["rerank", "text", "-n", "4", "--utility", "comet", "--comet-model", str(folder)]
    with pytest.raises(SystemExit, match="needs the source text; give it with --source"):
        main(command)
    main([*command, "--source", "src", "--output", "pool"])
    printed, messages = capsys.readouterr()
    assert f"utility:comet|comet:{folder}|" in messages

    rows = zip(pools.items(), read_pool_file("pool"), printed.splitlines(), strict=True)
    for (source, texts), record, winner in rows:
        expected = predict_matrix(oracle, Comparison(texts, texts, source)).mean(axis=1)
        np.testing.assert_allclose(record.utilities, expected, **TOLERANCE)
        assert winner == texts[expected.argmax()]


def test_evaluate_gives_the_mean_over_sentences_and_references(
    folder, oracle, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("fairseq_wumbr.evaluation.metrics.CHUNK", 12)
    monkeypatch.chdir(tmp_path)
    files = {
        "src": [SOURCE, "Hunde", "Ja.", "Nein."],
        "a": CANDIDATES[:4],
        "b": CANDIDATES[2:],
        "r1": REFERENCES,
        "r2": CANDIDATES[1:5],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    flags = ["--source", "src", "-r", "r1", "-r", "r2", "--metrics", "comet", "--json"]
    main(["evaluate", "a", "b", *flags, "--comet-model", str(folder)])
    result = json.loads(capsys.readouterr().out)

    for row in result["systems"]:
        triples = zip(
            2 * files["src"], 2 * files[row["file"]], files["r1"] + files["r2"], strict=True
        )
        expected = predict(oracle, triples).mean()
        assert row["scores"]["comet"]["score"] == pytest.approx(expected, abs=TOLERANCE["atol"])
    assert result["signatures"]["comet"].startswith(f"nrefs:2|model:{folder}|version:")


def test_a_hub_name_is_found_in_the_cache(folder, oracle, tmp_path, monkeypatch):
    cached = cached_on_the_hub("lab/comet", tmp_path, monkeypatch)
    shutil.copytree(folder, cached, copy_function=os.symlink)
    assert_equals_predict(Comet("lab/comet"), oracle, [Comparison(CANDIDATES, ["Dogs"], SOURCE)])
    with pytest.raises(WumbrError, match=r"COMET model lab/absent: there is no such file"):
        Comet("lab/absent")


def test_a_gated_model_is_called_that(tmp_path, monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    def refuse(*_args, **_kwargs):
        raise GatedRepoError("401 Client Error.")

    cached_on_the_hub("lab/other", tmp_path, monkeypatch)
    with pytest.raises(WumbrError, match=r"cometkiwi-da: it is gated.*licence.*HF_TOKEN"):
        CometQe(Settings("cometqe").cometqe_model)
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", refuse)
    with pytest.raises(WumbrError, match=r"it is gated.*huggingface\.co/lab/gated"):
        Comet("lab/gated")


def test_old_callback_state_and_the_softmax_mark_load_as_in_comet(copy, comet):
    from comet import load_from_checkpoint
    from pytorch_lightning.callbacks import ModelCheckpoint

    (copy / "hparams.yaml").write_text(
        "class_identifier: regression_metric\nlayer_transformation: sparsemax_patch\n"
    )
    model = load_from_checkpoint(copy / "checkpoints/model.ckpt")
    rewrite(copy, lambda checkpoint: checkpoint.update(callbacks={ModelCheckpoint: {"best": 1}}))
    each = Comparison(CANDIDATES, REFERENCES, SOURCE)
    assert not np.allclose(comet.matrices([each])[0], predict_matrix(model, each), **TOLERANCE)
    assert_equals_predict(Comet(str(copy)), model, [each])


def test_a_checkpoint_cannot_run_code(copy, tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    # This makes torch unpickle anything, unless the caller says otherwise.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    rewrite(copy, lambda checkpoint: checkpoint.update(callbacks=Trap()))
    with pytest.raises(WumbrError, match=f"{copy}: .* could run code"):
        Comet(str(copy))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda at: (at / "hparams.yaml").unlink(), "hparams.yaml"),
        (lambda at: (at / "hparams.yaml").write_text("a: b"), "needs a class_identifier"),
        (lambda at: os.truncate(at / "checkpoints/model.ckpt", 5000), "checkpoint is damaged"),
        (lambda at: rewrite(at, dict.clear), "not a checkpoint that COMET saved"),
        (
            lambda at: rewrite(at, lambda saved: saved["state_dict"].pop("estimator.ff.0.bias")),
            "lacks 1 weights, such as estimator.ff.0.bias",
        ),
    ],
)
def test_a_broken_model_is_an_error_that_names_it(copy, damage, message):
    damage(copy)
    with pytest.raises(WumbrError, match=f"^cannot load the COMET model {copy}: .*{message}"):
        Comet(str(copy))


def test_a_missing_extra_or_device_is_named(folder, monkeypatch):
    with pytest.raises(WumbrError, match="cannot use the device cuda:99"):
        Comet(str(folder), "cuda:99")
    monkeypatch.setitem(sys.modules, "comet.models", None)
    with pytest.raises(WumbrError, match=r"pip install 'fairseq_wumbr\[comet\]'"):
        Comet(str(folder))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["regression_metric", "unified_metric"])
def test_the_gpu_is_the_default_and_equals_predict(tmp_path, encoder, kind):
    model = build(tmp_path, encoder, kind)
    comet = Comet(str(tmp_path))
    assert comet._model.device.type == "cuda"
    assert_equals_predict(comet, model, [Comparison(CANDIDATES, REFERENCES, SOURCE)])
