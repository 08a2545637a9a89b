import pytest
import torch

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.metrics import make_scorer
from fairseq_wumbr.evaluation.options import MetricOptions

SOURCES = ["Ein Hund rennt über die Wiese.", "Zwei Kinder spielen Fußball.", "Es regnet."]
FAITHFUL = ["A dog runs across the meadow.", "Two children are playing football.", "It rains."]
INVENTED = ["The minister resigned on Monday.", "", "It rains."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A real sentence-transformers model: a tiny random BERT over letters."""
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizerFast

    folder = tmp_path_factory.mktemp("labse")
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    BertModel(BertConfig(len(words), **sizes)).save_pretrained(folder)
    SentenceTransformer(str(folder)).save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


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


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(WumbrError, match=f"^cannot load the LaBSE model {tmp_path}: "):
        make_scorer("labse", [], SOURCES, MetricOptions(labse_model=str(tmp_path)))


@pytest.mark.slow
def test_labse_itself_tells_a_translation_from_a_hallucination():
    faithful, invented = make_scorer("labse", [], SOURCES, MetricOptions())([FAITHFUL, INVENTED])
    assert faithful.sentences.min() > 80
    assert invented.sentences[:2].max() < 40
