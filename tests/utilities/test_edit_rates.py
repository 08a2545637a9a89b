import random

import jiwer
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sacrebleu.metrics import TER

from fairseq_wumbr import rerank
from fairseq_wumbr.utilities.edit_rates import EDIT_RATES, Ter, error_rate
from fairseq_wumbr.utilities.protocol import Comparison

ORACLES = {
    "ter": lambda text, reference: TER().sentence_score(text, [reference]).score,
    "wer": lambda text, reference: 100 * jiwer.wer(reference, text),
    "cer": lambda text, reference: 100 * jiwer.cer(reference, text),
}
PIECES = ["a ", "A ", "b ", "c ", "d ", "e", " ", "\t", "\xa0", "\n", ".", "İ", "猫", "😀"]
TEXTS = st.lists(
    st.lists(st.sampled_from(PIECES), max_size=14).map("".join), min_size=1, max_size=3, unique=True
)


def assert_equal_rates(name, candidates, references, threads=1):
    utility = EDIT_RATES[name](threads)
    rates = np.array([[ORACLES[name](c, r) for r in references] for c in candidates])
    (matrix,) = utility.matrices([Comparison(candidates, references)])
    np.testing.assert_allclose(matrix, np.maximum(0, 100 - rates), rtol=0, atol=1e-9)
    # The utility hides whatever is past 100.
    columns = utility.statistics([Comparison(candidates, [each]) for each in references])
    np.testing.assert_allclose(error_rate(name, np.stack(columns, 1)), rates, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ORACLES)
@given(candidates=TEXTS, references=TEXTS)
@example(candidates=["", " ", "a", "a b c"], references=["", " ", "c a b"])
def test_rates_equal_the_oracles(name, candidates, references):
    assert_equal_rates(name, candidates, references)


def scrambled(words, rng, moves):
    words = list(words)
    for _ in range(moves):
        start = rng.randrange(len(words))
        block = words[start : start + rng.randint(1, 12)]
        del words[start : start + len(block)]
        place = rng.randint(0, len(words))
        words[place:place] = block if rng.random() < 0.8 else ["x"]
    return " ".join(words)


# Each reaches a limit of the search: the band, 64 words, the farthest match, the most trials.
@pytest.mark.parametrize(
    "length, vocabulary", [(12, 3), (24, 4), (25, 9), (30, 2), (45, 40), (64, 99), (65, 99)]
)
def test_ter_equals_sacrebleu_on_moved_blocks(length, vocabulary):
    rng = random.Random(length)
    words = [str(rng.randrange(vocabulary)) for _ in range(length)]
    candidates = [scrambled(words, rng, moves) for moves in (2, 4)]
    assert_equal_rates("ter", candidates, [" ".join(words)], threads=2)


def test_ter_equals_sacrebleu_far_from_the_diagonal():
    words = [f"w{number}" for number in range(120)]
    parts = [words[:2], words[-30:], words[:28], words[58:62] + words[:58], words]
    texts = [" ".join(part) for part in parts]
    assert_equal_rates("ter", texts[:4], texts[2:])
    assert_equal_rates("ter", texts[4:], texts[:3])


def test_several_references_count_as_in_sacrebleu():
    texts, references = ["the cat sat", "on a mat the cat"], ["the cat is on a mat", "a cat sat"]
    (rows,) = Ter().statistics([Comparison(texts, references)])
    expected = TER().corpus_score(texts, [[each] * 2 for each in references]).score
    assert error_rate("ter", rows.sum(axis=0)) == pytest.approx(expected)


@pytest.mark.parametrize("name, value", [("ter", 75), ("wer", 50), ("cer", 100 - 400 / 7)])
def test_each_is_a_utility(name, value):
    decision = rerank(["d a b c"], references=["a b c d"], utility=name)
    assert decision.utilities == pytest.approx([value])


@pytest.mark.slow
def test_ter_equals_sacrebleu_on_real_translations(data_dir):
    texts = (data_dir / "samples1024.txt").read_text(encoding="utf-8").splitlines()
    assert_equal_rates("ter", texts[:40], texts[20:60])
