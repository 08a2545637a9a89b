import math
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu import sentence_bleu, sentence_chrf

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.mbr.reranker import Reranker
from fairseq_wumbr.mbr.settings import Settings

LOGPROBS = {"a b c": -1.0, "a b": -2.5, "b c d e": -0.3, "a b c d e": -900.0, "": -4.0}
MEMBER = st.lists(st.sampled_from(list(LOGPROBS)), min_size=1, max_size=4)
BLEU = {(c, r): sentence_bleu(c, [r]).score for c in LOGPROBS for r in LOGPROBS}


def hypotheses(members):
    return [
        Hypothesis(text, number, LOGPROBS.get(text))
        for number, texts in enumerate(members)
        for text in texts
    ]


def decide(members, references=None, **settings):
    pool = Pool(0, hypotheses(members), None, references and hypotheses(references))
    return Reranker(Settings(**settings)).decide([pool])[0]


def toy(candidates, references, source):
    return [[1 if c == r else 0.8 * (c[0] == r[0]) for r in references] for c in candidates]


def test_pooled_and_blocks_can_pick_different_winners():
    members = [["a", "a"], ["b1", "b2"], ["b3", "b4"]]
    pooled, blocks = (decide(members, utility=toy, estimator=e) for e in ("pooled", "blocks"))
    assert (pooled.output, pooled.comparisons) == ("b1", 36)
    assert pooled.utilities == pytest.approx([1 / 3] * 2 + [3.4 / 6] * 4)
    assert (blocks.output, blocks.comparisons) == ("a", 12)
    assert blocks.utilities == pytest.approx([1 / 3] * 2 + [0.3] * 4)


def test_duplicates_count_as_references():
    decision = decide([["b1", "a", "a", "a", "b2"]], utility=toy)
    assert decision.utilities == pytest.approx([0.36, 0.6, 0.6, 0.6, 0.36])
    assert decision.ranking == (1, 0, 4)


def expectation(candidate, references, weighting):
    if weighting == "uniform":
        return mean(BLEU[candidate, r] for r in references)
    top = max(LOGPROBS[r] for r in references)
    mass = {r: math.exp(LOGPROBS[r] - top) for r in references}
    return sum(p * BLEU[candidate, r] for r, p in mass.items()) / sum(mass.values())


@given(
    searches=st.lists(st.tuples(MEMBER, MEMBER, st.integers(1, 3)), min_size=1, max_size=3),
    separate=st.booleans(),
    estimator=st.sampled_from(["pooled", "blocks"]),
    weighting=st.sampled_from(["uniform", "model"]),
)
def test_utilities_equal_a_plain_loop(searches, separate, estimator, weighting):
    members, references, weights = zip(*searches, strict=True)
    decision = decide(
        members,
        references if separate else None,
        estimator=estimator,
        weighting=weighting,
        member_weights=weights,
    )
    expected = [
        sum(
            weight / sum(weights) * expectation(candidate, other if separate else own, weighting)
            for own, other, weight in searches
            if estimator == "pooled" or candidate in own
        )
        for texts in members
        for candidate in texts
    ]
    assert decision.utilities == pytest.approx(expected, abs=1e-9)
    assert decision.ranking[0] == next(
        i for i, u in enumerate(expected) if u > max(expected) - 1e-9
    )
    assert decision.confidence.best == pytest.approx(max(expected), abs=1e-9)


@given(st.lists(MEMBER, min_size=2, max_size=3))
def test_confidence_equals_a_plain_loop(members):
    pairs = {
        (a, b): mean(BLEU[c, r] for c in first for r in second)
        for a, first in enumerate(members)
        for b, second in enumerate(members)
    }
    within = mean(value for (a, b), value in pairs.items() if a == b)
    across = mean(value for (a, b), value in pairs.items() if a != b)
    lone = all(len(texts) == 1 for texts in members)
    for estimator in ("pooled", "blocks"):
        confidence = decide(members, estimator=estimator).confidence
        assert confidence.mean == pytest.approx(mean(pairs.values()) if lone else within)
        if estimator == "pooled" or lone:
            assert confidence.disagreement == pytest.approx(within - across, abs=1e-9)
        else:
            assert confidence.disagreement is None


def test_disagreement_is_zero_for_equal_members_and_undefined_for_one():
    assert decide([["a b c", "a b"]] * 3).confidence.disagreement == pytest.approx(0, abs=1e-9)
    assert decide([["a b c", "a b"]]).confidence.disagreement is None


@pytest.mark.parametrize("utility", ["bleu", "chrf", "chrf++", "exact"])
def test_empty_and_short_strings(utility):
    assert decide([["", "Thank you", "Thank you", "Thanks"]], utility=utility).output == "Thank you"
    empty = decide([["", ""], [""]], utility=utility)
    assert empty.output == ""
    assert np.isfinite([*empty.utilities, empty.confidence.mean, empty.confidence.best]).all()


def test_equal_member_weights_are_no_weights():
    members = [["a b c", "a b"], ["b c d e"], ["a b", "a b c d e"]]
    assert decide(members, member_weights=[0.1] * 3) == decide(members)


def test_a_tie_goes_to_the_first_despite_rounding():
    def tied(candidates, references, source):
        return [[0.3, 0.0], [0.1 + 0.2, 0.0]]

    assert decide([["x", "y"]], utility=tied).output == "x"


def test_mix_is_the_weighted_sum():
    decision = decide([["a b c"]], [["a b c d e"]], utility="bleu:0.25,chrf:2,exact:-1")
    chrf = sentence_chrf("a b c", ["a b c d e"]).score
    assert decision.utilities == pytest.approx([0.25 * BLEU["a b c", "a b c d e"] + 2 * chrf])


def test_blocks_only_scores_pairs_within_members():
    seen = []

    def spy(candidates, references, source):
        seen.append((candidates, references))
        return toy(candidates, references, source)

    decide([["a", "a", "b"], ["c", "d"]], utility=spy, estimator="blocks")
    assert seen == [(["a", "b"], ["a", "b"]), (["c", "d"], ["c", "d"])]


def test_bands_of_rows_give_the_same_decision(monkeypatch):
    members = [list(LOGPROBS), ["a b", "b c d e"]]
    whole = decide(members)
    monkeypatch.setattr("fairseq_wumbr.mbr.expected_utility.MAX_PAIRS", 11)
    banded = decide(members)
    assert banded.ranking == whole.ranking
    assert banded.utilities == pytest.approx(whole.utilities)


def test_none_ranks_by_model_score():
    scored = [("a", -3.0), ("b", -2.0), ("a", -1.0), ("c", -2.0)]
    pool = Pool(0, [Hypothesis(text, score=score) for text, score in scored])
    (decision,) = Reranker(Settings("none")).decide([pool])
    assert (decision.ranking, decision.comparisons) == ((0, 1, 3), 0)


@pytest.mark.parametrize("scores", [[-1e20, -2, -1], [-5, -2e-13, -1e-13], [-1.7e308] * 2 + [-1]])
def test_none_tells_small_scores_apart_beside_a_huge_one(scores):
    pool = Pool(0, [Hypothesis(text, score=s) for text, s in zip("abc", scores, strict=True)])
    (decision,) = Reranker(Settings("none")).decide([pool])
    assert decision.output == "c"
    assert decision.confidence.mean == pytest.approx(sum(score / 3 for score in scores))


def test_one_huge_utility_does_not_make_the_others_tie():
    def values(candidates, references, source):
        return [[value] * 3 for value in (-1e20, -2, -1)]

    assert decide([["a", "b", "c"]], utility=values).ranking == (2, 1, 0)


@pytest.mark.parametrize("members", [["aab", "aac", "aad"], ["b", "a", "a"]])
def test_blocks_choose_alike_when_the_utility_is_shifted_below_zero(members):
    def shifted(candidates, references, source):
        return [[100 * (c == r) - 100 for r in references] for c in candidates]

    below = decide(members, utility=shifted, estimator="blocks")
    above = decide(members, utility="exact", estimator="blocks")
    assert below.output == "a"
    assert below.utilities == pytest.approx([value - 100 for value in above.utilities])


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        ([["x"]], {"utility": "blue"}, "--mbr-utility: unknown utility 'blue'"),
        ([["x"]], {"utility": "bleu:nan"}, "weight in 'bleu:nan'"),
        ([["x"]], {"utility": "bleu:0"}, "always zero"),
        ([["x"]], {"utility": "bleu,bleu"}, "twice"),
        ([["x"]], {"utility": "no_such_module:f"}, "--mbr-utility no_such_module:f cannot be"),
        ([["x"]], {"utility": "math:pi"}, "not callable"),
        ([["x"]], {"utility": lambda c: [[1]]}, r"take the arguments \(candidates, ref"),
        ([["x"]], {"utility": lambda c, r, s: [1.0]}, r"shape \(1,\) instead of \(1, 1\)"),
        ([["x"]], {"utility": lambda c, r, s: [[math.nan]]}, "NaN"),
        ([["x"]], {"utility": "none"}, "--mbr-utility none needs the model score"),
        ([["a b"]], {"utility": "none"}, '"score", which "logprob" does not replace'),
        ([["x"]], {"utility": "exact:1e308"}, "--mbr-utility are too large to add up"),
        ([["x"]], {"utility": "chrf", "tokenize": "zh"}, "--mbr-tokenize has no effect"),
        ([["x"]], {"estimator": "block"}, "--mbr-estimator must be pooled or blocks"),
        ([["x"]], {"weighting": "model"}, "--mbr-weighting model needs the log-probability"),
        ([["x"]], {"weighting": "model"}, '"logprob", which "score" does not replace'),
        ([["x"]], {"member_weights": [math.nan]}, "--mbr-member-weights must be finite"),
        ([["x"]], {"member_weights": [2, -1]}, "--mbr-member-weights must be finite"),
        ([["x"], ["y"]], {"member_weights": [1]}, "one for each member"),
        ([["x"], ["y"]], {"estimator": "blocks", "references": [["z"]]}, "from each member"),
        ([[]], {}, "at least one hypothesis"),
        ([["x"] * 10_001], {}, "limit of 10,000 hypotheses"),
        ([["x" * 20_001]], {}, "limit of 20,000"),
        ([["x" * 20_000] * 251], {}, "limit of 5,000,000 characters"),
        ([["x"]] * 1025, {}, "limit of 1,024 members"),
    ],
)
def test_mistakes_name_the_flag_or_the_limit(members, settings, message):
    with pytest.raises(WumbrError, match=message):
        decide(members, flag_prefix="--mbr-", **settings)
