"""Scorers, which read no references: alone, in a mix, and beside the utility matrix."""

import numpy as np
import pytest
from command_rig import write, wumbr
from sacrebleu import sentence_chrf

from fairseq_wumbr import Settings, WumbrError, rerank
from fairseq_wumbr.core.signature import provenance_of
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.utilities.catalogue import UTILITIES, options_read_by

FIRST, SECOND = ["a cat", "a cat", "the cat sat"], ["a cat", "dogs"]
BOTH = FIRST + SECOND
LENGTHS = np.array([len(text) for text in BOTH])


def chrf(candidates, references):
    return np.array([[sentence_chrf(c, [r]).score for r in references] for c in candidates])


@pytest.fixture(autouse=True)
def own_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("scorers.py", ["def letters(candidates, source): return [len(c) for c in candidates]"])


def test_a_scorer_alone_ranks_by_its_scores():
    calls = []

    def like_source(candidates, source):
        calls.append((candidates, source))
        return [-abs(len(text) - len(source)) for text in candidates]

    decision = rerank(FIRST, SECOND, source="Hund", utility=like_source)
    assert calls == [(["a cat", "the cat sat", "dogs"], "Hund")]
    assert (decision.output, decision.utilities) == ("dogs", (-1, -1, -7, -1, 0))
    assert (decision.confidence.best, decision.confidence.mean) == (0, -2)
    assert (decision.confidence.disagreement, decision.comparisons) == (None, 0)


@pytest.mark.parametrize("estimator", ["pooled", "blocks"])
def test_a_mix_adds_the_scores_to_the_expected_utility(estimator):
    plain = rerank(FIRST, SECOND, utility="chrf:0.5", estimator=estimator)
    mixed = rerank(FIRST, SECOND, utility="chrf:0.5,scorers:letters:9", estimator=estimator)
    assert mixed.utilities == pytest.approx(plain.utilities + 9 * LENGTHS)
    assert (plain.output, mixed.output) == ("a cat", "the cat sat")
    mean = (LENGTHS[:3].mean() + LENGTHS[3:].mean()) / 2
    assert mixed.confidence.mean == pytest.approx(plain.confidence.mean + 9 * mean)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"utility": lambda candidates, source: [1]}, "one finite number for each candidate"),
        ({"utility": lambda candidates, source: [np.nan] * 2}, "NaN or infinity"),
        ({"utility": "scorers:letters", "estimator": "blocks"}, "estimator has no effect"),
        ({"utility": "scorers:letters", "matrix": True}, "compares no pairs"),
        ({"utility": "similarity", "weighting": "model"}, "weighting has no effect"),
        ({"utility": "chrf,similarity"}, "utility similarity needs the source text"),
        ({"embedding_model": "other"}, "embedding_model has no effect with utility bleu"),
        ({"neural_precision": "bfloat16"}, "neural_precision has no effect"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(WumbrError, match=message):
        rerank(FIRST, **options)


@pytest.mark.parametrize("name", [name for name, entry in UTILITIES.items() if entry.neural])
def test_a_model_is_in_the_signature_but_is_no_part_of_the_search(name):
    option = options_read_by(name)[0]
    settings = Settings(name, neural_precision="bfloat16", **{option: "lab/model"})
    signature = build_signature(settings, members=1, samples=2)
    assert ":lab/model|neural:bfloat16|" in signature
    assert provenance_of(signature) == {}


def test_the_matrix_has_a_row_for_each_hypothesis_and_a_column_for_each_reference(monkeypatch):
    assert rerank(BOTH).matrix is None
    decision = rerank(BOTH, references=SECOND * 2, utility="chrf,scorers:letters", matrix=True)
    np.testing.assert_allclose(decision.matrix, chrf(BOTH, SECOND * 2) + LENGTHS[:, None])
    assert decision.utilities == pytest.approx(decision.matrix.mean(axis=1))

    expected = chrf(BOTH, BOTH)
    expected[2, 4] = expected[4, 2] = np.nan  # no member has both
    blocks = rerank(FIRST, SECOND, utility="chrf", estimator="blocks", matrix=True)
    np.testing.assert_allclose(blocks.matrix, expected)

    monkeypatch.setattr("fairseq_wumbr.mbr.expected_utility.MAX_PAIRS", 24)
    with pytest.raises(WumbrError, match="matrix has more than the limit of 24 pairs"):
        rerank(BOTH, matrix=True)


def test_wumbr_rerank_saves_the_matrices(tmp_path):
    command = ["rerank", write("text", [*FIRST, *SECOND, "x"]), "-n", 3, "--utility", "chrf"]
    assert wumbr(*command, "--matrices", "m.npz").lines == wumbr(*command).lines
    with np.load("m.npz") as saved:
        assert list(saved) == ["0", "1"]
        np.testing.assert_allclose(saved["0"], chrf(FIRST, FIRST))
        np.testing.assert_allclose(saved["1"], chrf([*SECOND, "x"], [*SECOND, "x"]))

    assert "would replace an input" in wumbr(*command, "--matrices", "text").error
    assert "both name m" in wumbr(*command, "--matrices", "m", "--output", "m").error
    assert "no matrix" in wumbr(*command[:-1], "scorers:letters", "--matrices", "m").error
    assert not (tmp_path / "m").exists()
