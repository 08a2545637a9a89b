import pytest

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import Hypothesis
from fairseq_wumbr.mbr.reranker import rerank


def test_each_list_is_a_member():
    assert rerank(["a", "a", "b"], ["b"]).output == "b"
    assert rerank(["a", "a", "b"], ["b"], member_weights=[9, 1]).output == "a"


def test_references_source_and_log_probabilities():
    references = ["a", "a", "b"]
    assert rerank(["b", "a"], references=references).output == "a"
    weighted = [Hypothesis(text, logprob=-1 if text == "b" else -5) for text in references]
    assert rerank(["a", "b"], references=weighted, weighting="model").output == "b"

    def copies(candidates, references, source):
        return [[c == source for _ in references] for c in candidates]

    assert rerank(["a", "b"], source="b", utility=copies).output == "b"


def test_a_misspelled_option_is_not_ignored():
    with pytest.raises(TypeError, match="utilty"):
        rerank(["a"], utilty="chrf")


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        (["one string"], {}, "member 0 must be a list"),
        ([[["a"], ["b"]]], {}, "member 0 must be a list"),
        ([["a"], []], {}, "member 1 must be a list"),
        ([], {}, "at least one hypothesis"),
        ([["a"]], {"member_weights": [1, 2]}, "^member_weights needs one weight"),
        ([["a"]], {"estimator": "x"}, "^estimator must be"),
    ],
)
def test_mistakes(members, options, message):
    with pytest.raises(WumbrError, match=message):
        rerank(*members, **options)
