"""Sentence embeddings as a metric, a utility and a scorer, against sentence-transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from command_rig import read_records, write, wumbr
from encoder_rig import batch_sizes, save_bert
from rule_rig import noisy_lists

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings, WumbrError, rerank
from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.utilities import pretrained

SOURCES = ["Ein Hund rennt über die Wiese.", "Zwei Kinder spielen Fußball.", "Es regnet."]
FAITHFUL = ["A dog runs across the meadow.", "Two children are playing football.", "It rains."]
INVENTED = ["The minister resigned on Monday.", "", "It rains."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from sentence_transformers import SentenceTransformer

    folder = tmp_path_factory.mktemp("labse")
    SentenceTransformer(save_bert(folder)).save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


@pytest.fixture(scope="module")
def cosines(folder):
    from sentence_transformers import SentenceTransformer, util

    model = SentenceTransformer(folder, device="cpu")
    return lambda rows, columns: 100 * util.cos_sim(*map(model.encode, (rows, columns))).numpy()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_scores_are_the_librarys_cosines(folder, monkeypatch, device):
    from sentence_transformers import SentenceTransformer, util

    monkeypatch.setattr("fairseq_wumbr.evaluation.metrics.CHUNK", 4)
    scorer = make_scorer("labse", [], SOURCES, MetricOptions(labse_model=folder, device=device))
    model = SentenceTransformer(folder, device="cpu")
    for scores, outputs in zip(scorer([FAITHFUL, INVENTED]), [FAITHFUL, INVENTED], strict=True):
        expected = 100 * util.cos_sim(model.encode(SOURCES), model.encode(outputs)).diagonal()
        assert scores.sentences == pytest.approx(expected.numpy(), abs=1e-3)
        assert scores.corpus == pytest.approx(float(expected.mean()), abs=1e-3)


@pytest.mark.parametrize("precision, error", [("float32", 1e-3), ("bfloat16", 1), ("float16", 0.2)])
def test_embedding_and_similarity_are_the_librarys_cosines(folder, cosines, precision, error):
    texts = [*FAITHFUL, *INVENTED, "very " * 30]
    options = {"embedding_model": folder, "neural_precision": precision, "source": SOURCES[0]}
    matrix = rerank(texts, references=FAITHFUL, utility="embedding", matrix=True, **options).matrix
    np.testing.assert_allclose(matrix, cosines(texts, FAITHFUL), atol=error, rtol=0)
    assert (np.abs(matrix - cosines(texts, FAITHFUL)).max() > 1e-3) == (precision != "float32")
    scores = rerank(texts, utility="similarity", **options).utilities
    np.testing.assert_allclose(scores, cosines(texts, SOURCES[:1])[:, 0], atol=error, rtol=0)


def test_each_string_is_encoded_once_and_sources_share_batches(folder, monkeypatch):
    lists = zip(SOURCES, FAITHFUL, INVENTED, strict=True)
    pools = [Pool(0, list(map(Hypothesis, texts)), source) for source, *texts in lists]
    settings = Settings("embedding,similarity", embedding_model=folder)
    reranker = Reranker(settings)
    with batch_sizes() as sizes:
        decisions = reranker.decide(pools)
        assert reranker.decide(pools) == decisions
    assert sizes == [len({*FAITHFUL, *INVENTED}), len(SOURCES)]

    monkeypatch.setattr(pretrained, "CACHE_BYTES", 0)
    monkeypatch.setattr(pretrained, "GROUP_TEXTS", 1)
    monkeypatch.setitem(pretrained.BATCH_TOKENS, "cpu", 30)
    for small, large in zip(Reranker(settings).decide(pools), decisions, strict=True):
        assert small.utilities == pytest.approx(large.utilities, abs=1e-3)


@pytest.fixture
def stored(folder, tmp_path, monkeypatch):
    """A pool file with both kinds of values, and the flags that name their model."""
    monkeypatch.chdir(tmp_path)
    lists = list(noisy_lists(24, 0, size=3))
    write("text", [text for _, copies in lists for text, _ in copies])
    write("ref", [reference for reference, _ in lists])
    model = ["--embedding-model", shutil.copytree(folder, "model")]
    flags = "-n 3 --search beam --source ref --utility embedding --features similarity"
    assert wumbr("rerank", "text", *flags.split(), *model, "--output", "pool").lines
    return model


def test_stored_values_spare_tuning_and_reranking_the_model(stored, cosines):
    shutil.rmtree("model")
    record = read_records("pool")[0]
    texts = [each["text"] for each in record["hypotheses"]]
    expected = cosines(texts, [record["source"]])[:, 0]
    for each, score in zip(record["hypotheses"], expected, strict=True):
        own = {"similarity": score, "embedding": each["utility"]}
        assert each["features"] == pytest.approx(own, abs=1e-3)

    tune = ["tune", "pool", "--reference", "ref", "--output", "rule"]
    tune += ["--features", "chrf,similarity,embedding"]
    assert wumbr(*tune, *stored, "--utility", "embedding").lines
    assert wumbr(*tune, *stored).lines
    assert json.loads(Path("rule").read_text())["settings"]["embedding_model"] == "model"
    assert len(wumbr("rerank", "pool", "--rule", "rule").lines) == 24
    # A score holds in any subset or union.
    alone = ["--utility", "similarity", *stored]
    assert wumbr("rerank", "pool", "pool", *alone).lines[0] == texts[expected.argmax()]
    assert wumbr("rerank", "pool", "--samples", 1, *alone).lines[0] == texts[0]


@pytest.mark.parametrize(
    "name, flags, reason",
    [
        ("similarity", "--embedding-model ./model", "embedding was model and is now ./model"),
        ("similarity", "--neural-precision bfloat16", "neural was not set and is now bfloat16"),
        ("similarity", "--source other --force", "the source has changed"),
        ("embedding", "--samples 2", "the pool has changed"),
        ("embedding", "--estimator blocks", "estimator was pooled and is now blocks"),
    ],
)
def test_stale_values_are_computed_again(stored, name, flags, reason):
    write("other", ["x"] * 24)
    flags = ["--features", name, *stored, *flags.split(), "--output", "again"]
    with batch_sizes() as sizes:
        messages = wumbr("rerank", "pool", *flags).stderr
    assert sizes and messages.count(f"computing the stored {name} again, since {reason}") == 1


def test_a_folder_cannot_run_code(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Module: ...")
    modules = json.loads((copy / "modules.json").read_text())
    modules[-1]["type"] = "trap.Module"
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(WumbrError, match=r"modules.json names the class trap.Module, which could"):
        rerank(FAITHFUL, utility="embedding", embedding_model=str(copy))
    assert not (tmp_path / "ran").exists()


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(WumbrError, match=f"^cannot load the LaBSE model {tmp_path}: "):
        make_scorer("labse", [], SOURCES, MetricOptions(labse_model=str(tmp_path)))


@pytest.mark.slow
def test_labse_itself_tells_a_translation_from_a_hallucination():
    faithful, invented = make_scorer("labse", [], SOURCES, MetricOptions())([FAITHFUL, INVENTED])
    assert faithful.sentences.min() > 80
    assert invented.sentences[:2].max() < 40
