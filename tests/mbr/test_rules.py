"""Features, rules and word confidence from Python, against values worked out by hand."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rule_rig import write_rule
from sacrebleu import sentence_chrf

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings, Word, WumbrError, rerank
from fairseq_wumbr.core.signature import search_differences

TEXTS = st.lists(st.sampled_from(["a", "B", "猫", ",", " ", " ", "é"]), max_size=12).map("".join)


def test_each_feature_has_the_value_that_the_manual_gives():
    hypotheses = [
        Hypothesis("Green and green and grey", 0, -4, -0.8, {"lm": 1}),
        Hypothesis("我的 猫猫", 0, -9, -3, {"lm": 2}),
        Hypothesis("我的 猫猫", 1, -6, -2, {"lm": 3}),
    ]
    expected = {
        "logprob": (-4, -6, -6),  # of a string's copies, the best stands for all
        "score": (-0.8, -2, -2),
        "lm": (1, 3, 3),
        "length": (5, 4, 4),
        "repeats": (1, 1, 1),
        "rank": (0, 0, 0),
        "member1": (0, 1, 1),
        "ratio": (math.log(25 / 6), 0, 0),
        "ratio_squared": (math.log(25 / 6) ** 2, 0, 0),
    }
    reranker = Reranker(Settings(features=[*expected, "chrf"]))
    (decision,) = reranker.decide([Pool(0, hypotheses, "Katze")])
    for name, values in expected.items():
        assert decision.features[name] == pytest.approx(values), name
    first = [sentence_chrf(hypotheses[0].text, [each.text]).score for each in hypotheses]
    assert decision.features["chrf"][0] == pytest.approx(first[0] / 4 + first[1] / 4 + first[2] / 2)


@given(st.lists(st.lists(TEXTS, min_size=1, max_size=4), min_size=1, max_size=3))
def test_a_rule_of_one_utility_is_plain_mbr(tmp_path_factory, members):
    rule = write_rule(tmp_path_factory.getbasetemp() / "chrf.json", {"chrf": 1}, "M:var|N:var")
    plain = rerank(*members, utility="chrf", member_weights=[1] * len(members))
    assert rerank(*members, rule=rule).ranking == plain.ranking


def test_a_rule_decides_by_its_weighted_sum(tmp_path):
    rule = write_rule(tmp_path / "rule", {"exact": 0.01, "length": 1}, predictor={"length": 60})
    decision = rerank(["a", "a", "a", "b c"], rule=rule)
    assert (decision.output, decision.scores) == ("b c", (1.75, 1.75, 1.75, 2.25))
    assert decision.confidence.predicted == 100
    assert decision.confidence.best == decision.utilities[3] < decision.utilities[0]
    with pytest.raises(WumbrError, match="refs was not set and is now 1"):
        rerank(["a"], references=["a"], rule=rule)
    with pytest.raises(WumbrError, match="fitted with utility bleu, and not chrf"):
        rerank(["a"], utility="chrf", rule=rule)


@pytest.mark.parametrize("name", ["utility", "estimator", "comet_model"])
def test_a_number_in_place_of_a_rules_text_setting_is_refused(tmp_path, name):
    path = tmp_path / "rule"
    write_rule(path, {"chrf": 1})
    stored = json.loads(path.read_text())
    stored["settings"][name] = 5
    path.write_text(json.dumps(stored))
    with pytest.raises(WumbrError, match=f'rule: .*the setting "{name}" must be a string'):
        Settings(rule=path)


@pytest.mark.parametrize(
    ("first", "second", "changed"),
    [
        ("search:beam|draws:0|seed:1", "search:beam|draws:0|seed:2", []),
        ("search:beam|draws:0", "search:beam|draws:4|epsilon:0.1", ["draws", "epsilon"]),
        ("search:beam|draws:0", "input:fairseq|search:beam|lenpen:1.0", []),
        ("search:beam|draws:0", "input:fairseq|search:beam|lenpen:2.0", ["lenpen"]),
        ("search:beam|lenpen:2", "input:text", []),
    ],
)
def test_searches_differ_only_in_what_both_sides_tell(first, second, changed):
    assert list(search_differences(first, second)) == changed


def words_of(output, references, **options):
    return rerank([output], references=references, word_confidence=True, **options).words


def test_a_word_has_the_share_of_the_references_that_have_it():
    references = ["A dog runs.", "A dog runs.", "A cat runs", "Now runs A cat."]
    assert words_of("A cat runs.", references)[:3] == (
        Word("A", 1),
        Word("cat", 0.5, "dog"),
        Word("runs", 1),
    )
    assert words_of("A cat runs.", references[:3])[3] == Word(".", 0.666667, "")
    assert [word.confidence for word in words_of("wild wild dog", ["wild dog"])] in (
        [1, 0.5, 1],
        [0.5, 1, 1],
    )
    assert words_of("a dog a", ["a dog"]) == (Word("a", 1), Word("dog", 1), Word("a", 1))
    assert words_of("我有猫", ["我有狗", "我有猫"]) == (
        Word("我", 1),
        Word("有", 1),
        Word("猫", 0.5, "狗"),
    )


def test_words_follow_the_members_weights():
    decision = rerank(["a cat"], ["a dog"], member_weights=[3, 1], word_confidence=True)
    assert decision.words == (Word("a", 1), Word("cat", 0.75, "dog"))


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=4))
def test_words_cover_the_output_in_order(output, references):
    words = words_of(output, references)
    assert "".join(word.text for word in words) == output.replace(" ", "")
    for word in words:
        assert references.count(output) / len(references) - 1e-6 <= word.confidence <= 1
        assert (word.alternative is None) == (word.confidence == 1)


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ("A Black dog and a black dog", 1),
        ("我的狗和你的猫", 0),
        ("市场上的市场市场", 2),
        ("ประเทศไทยมีประชากร", 0),
        ("ประเทศไทยประเทศ", 1),
    ],
)
def test_a_repeat_is_as_long_as_a_word_in_any_script(text, repeats):
    pool = Pool(0, [Hypothesis(text)])
    (decision,) = Reranker(Settings(features=["word_repeats"])).decide([pool])
    assert decision.features["word_repeats"] == (repeats,)


@given(st.lists(st.tuples(st.floats(-50, -0.1), st.integers(1, 40)), min_size=1, max_size=6))
def test_the_scaled_score_is_the_same_for_a_vocabulary_of_smaller_pieces(found):
    def scaled(pieces):
        hypotheses = [
            Hypothesis(str(number), 0, logprob, logprob / (pieces * tokens))
            for number, (logprob, tokens) in enumerate(found)
        ]
        (decision,) = Reranker(Settings(features=["scaled_score"])).decide([Pool(0, hypotheses)])
        return decision.features["scaled_score"]

    assert scaled(3) == pytest.approx(scaled(1))
