import random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.utilities.lexical import Bleu, Chrf, ExactMatch
from fairseq_wumbr.utilities.protocol import Comparison

METRICS = {
    "bleu": (Bleu, BLEU(effective_order=True)),
    "chrf": (Chrf, CHRF()),
    "chrf++": (lambda **options: Chrf(words=True, **options), CHRF(word_order=2)),
}

# Few pieces, so that n-grams repeat, and among them everything that 13a treats specially.
PIECES = [
    *["a", "b", "the ", "cat ", " ", " ", "1", "9", ".", ",", "-", "'", "(", ")", "/", "_", "~"],
    *["&", "&amp;", "&quot;", "&lt;", "&gt;", "amp;", "lt;", "<skipped>", "<skip", "ped>"],
    *["\n", "-\n", "\t", "\x1c", "\x85", "\xa0", "\u2028", "\u3000", "\u200b", "\0"],
    *["猫", "。", "да", "é", "٣", "😀"],
]
TEXT = st.one_of(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.text(max_size=12))
TEXTS = st.lists(TEXT, min_size=1, max_size=4, unique=True)


def pair_by_pair(metric, candidates, references):
    return [[metric.sentence_score(c, [r]).score for r in references] for c in candidates]


def assert_equal_scores(utility, metric, candidates, references):
    (matrix,) = utility.matrices([Comparison(candidates, references)])
    expected = pair_by_pair(metric, candidates, references)
    np.testing.assert_allclose(matrix, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", METRICS)
@given(candidates=TEXTS, references=TEXTS)
@example(candidates=["", " ", "a", "a a a a a a"], references=["", "a", "a a", "a a a a a"])
@example(candidates=["(hi)", "(", "()", "x-\n"], references=["(hi )", "( )", "x"])
def test_scores_equal_sacrebleu(name, candidates, references):
    build, metric = METRICS[name]
    assert_equal_scores(build(), metric, candidates, references)
    assert_equal_scores(build(), metric, candidates, candidates)


@pytest.mark.parametrize("name", METRICS)
@given(candidates=TEXTS, references=TEXTS.filter(all))
def test_statistics_equal_sacrebleu_with_several_references(name, candidates, references):
    build, metric = METRICS[name]
    (rows,) = build().statistics([Comparison(candidates, references)])
    streams = [[reference] * len(candidates) for reference in references]
    assert rows.tolist() == metric._extract_corpus_statistics(candidates, streams)


@settings(max_examples=500)
@given(TEXT | st.text("1a.,- ", max_size=12))
def test_built_in_13a_splits_as_sacrebleu_does(text):
    # Spaced-out tokens can tokenize differently again, so the score is compared, not assumed.
    metric = METRICS["bleu"][1]
    assert_equal_scores(Bleu(), metric, [text], [metric.tokenizer(text), " ".join(text)])


def test_every_ascii_character_and_every_space_is_classed_as_sacrebleu_does():
    characters = [chr(code) for code in range(0x3001) if code < 256 or chr(code).isspace()]
    for build, metric in METRICS.values():
        for c in characters:
            assert_equal_scores(build(), metric, [f"x{c}y z{c} 1{c}2"], [f"x {c} y z {c} 1 {c} 2"])


@pytest.mark.parametrize("tokenize", ["zh", "char", "intl", "none"])
def test_other_tokenizers_with_one_and_two_threads(tokenize):
    texts = ["这是一只猫。", "这是一只狗。 ", "它是 1,000 只猫 (cats)!", ""]
    metric = BLEU(tokenize=tokenize, effective_order=True)
    batch = [Comparison(texts[start:], texts) for start in range(4)]
    one, two = (Bleu(tokenize, threads).matrices(batch) for threads in (1, 2))
    assert all(map(np.array_equal, one, two))
    np.testing.assert_allclose(one[0], pair_by_pair(metric, texts, texts), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", METRICS)
def test_large_comparison_shared_between_threads(name):
    # Common words are matched through rows, rare ones through lists.
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=4)) for _ in range(300)]
    weights = [1 / rank for rank in range(1, 301)]
    texts = list(
        {" ".join(rng.choices(words, weights, k=rng.randrange(12))): 0 for _ in range(600)}
    )
    texts += ["ab " * 400, "ab " * 300]  # more matches than a byte holds
    build, metric = METRICS[name]
    one, two = (build(threads=n).matrices([Comparison(texts, texts)])[0] for n in (1, 2))
    assert np.array_equal(one, two)
    expected = pair_by_pair(metric, [texts[0], texts[-1]], texts)
    np.testing.assert_allclose(two[[0, -1]], expected, rtol=0, atol=1e-6)


def test_more_threads_than_could_be_started():
    batch = [Comparison(["a b", "a"], ["a b"])] * 2
    assert np.array_equal(Chrf(threads=10**6).matrices(batch), Chrf(threads=1).matrices(batch))


def test_exact_match():
    (matrix,) = ExactMatch().matrices([Comparison(["a", "b", "A"], ["b", "a"])])
    assert matrix.tolist() == [[0, 100], [100, 0], [0, 0]]


def test_unknown_tokenizer_names_the_flag_and_the_choices():
    with pytest.raises(WumbrError, match=r"--tokenize: unknown tokenizer 'jp'.*ja-mecab"):
        Bleu("jp", flag="--tokenize")
