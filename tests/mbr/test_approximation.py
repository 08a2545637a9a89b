"""`--approximate`, against exact MBR."""

import random

import numpy as np
import pytest
from command_rig import read_records, write, wumbr
from rule_rig import WORDS, write_rule

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings, WumbrError, rerank
from fairseq_wumbr.utilities.edit_rates import Wer
from fairseq_wumbr.utilities.protocol import Comparison

NAMES = ["prune", "shortlist:64"]


def samples(count, seed=0):
    """Copies of one sentence, each with some of its words replaced."""
    rng = random.Random(seed)
    sentence = rng.sample(WORDS, 12)
    rates = (rng.uniform(0.2, 0.8) for _ in range(count))
    return [" ".join(rng.choice(WORDS) if rng.random() < p else w for w in sentence) for p in rates]


def wer_noting(pairs):
    def utility(candidates, references, source):
        pairs.extend((c, r) for c in candidates for r in references)
        return Wer().matrices([Comparison(candidates, references)])[0]

    return utility


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(3))
def test_few_pairs_keep_most_of_the_gain(name, seed):
    texts, pairs = samples(600, seed), []
    exact = np.array(rerank(texts, utility="wer").utilities)
    decision = rerank(texts, utility=wer_noting(pairs), approximate=name)
    assert exact[decision.ranking[0]] - exact.mean() > 0.95 * (exact.max() - exact.mean())
    assert decision.comparisons == len(pairs) == len(set(pairs)) < 600**2 / 20
    assert np.corrcoef(decision.utilities, exact)[0, 1] > 0.8
    assert decision.confidence.mean == pytest.approx(np.mean(decision.utilities))
    if name == "prune":
        assert decision.confidence.best == pytest.approx(exact[decision.ranking[0]])
        assert decision.confidence.mean == pytest.approx(exact.mean(), abs=2)
    else:
        assert len({text for pair in pairs for text in pair}) <= 128
        by_chrf = rerank(texts, utility="chrf").ranking
        assert set(decision.ranking[:63]) < set(by_chrf[:64])
        assert decision.ranking[65:] == by_chrf[65:]


@pytest.mark.parametrize("name", NAMES)
def test_a_small_pool_is_exact(name):
    first, second = samples(9) * 2, samples(6, 1)
    options = {"utility": "wer:2,bleu", "member_weights": [1, 3]}
    decision = rerank(first, second, approximate=name, **options)
    assert decision.utilities == pytest.approx(rerank(first, second, **options).utilities)
    assert decision.confidence.disagreement is None


@pytest.mark.parametrize("name", NAMES)
def test_references_are_drawn_by_their_weights(name):
    first, second = samples(200), samples(200, 1)
    options = {"utility": "wer", "approximate": name}
    assert rerank(first, second, member_weights=[4, 1], **options).output in first
    assert rerank(first, second, member_weights=[0, 1], **options).output in second
    likely = [Hypothesis(text, logprob=-9 * (text in first)) for text in first + second]
    assert rerank(first + second, references=likely, weighting="model", **options).output in second


@pytest.mark.parametrize("name", NAMES)
def test_a_decision_does_not_depend_on_its_batch(name):
    pools = [Pool(seed, list(map(Hypothesis, samples(200, seed)))) for seed in range(2)]
    reranker = Reranker(Settings("wer", approximate=name))
    assert reranker.decide(pools)[1:] == reranker.decide(pools[1:])


def test_it_is_signed_and_binds_a_threshold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("text", [text for seed in range(4) for text in samples(40, seed)])
    assert wumbr("rerank", "text", "-n", 40, "--approximate", "prune", "--output", "pool").lines
    assert "|approximate:prune:8|" in read_records("pool")[0]["signature"]
    assert not wumbr("abstain", "fit", "pool", "--coverage", 0.5, "--output", "threshold").error
    command = "rerank", "pool", "--abstain", "threshold"
    assert wumbr(*command, "--approximate", "prune:8").lines.count("") == 2
    assert wumbr(*command).lines.count("") == 2
    assert "approximate was prune:8 and is now not set" in wumbr(*command, "--utility=bleu").error


def test_features_stay_exact():
    pool = Pool(0, list(map(Hypothesis, samples(100))))
    (decision,) = Reranker(Settings("wer", features=["wer"], approximate="prune")).decide([pool])
    assert decision.features["wer"] == Reranker(Settings("wer")).decide([pool])[0].utilities


@pytest.mark.parametrize(
    "options, message",
    [
        ({"approximate": "centroids"}, "takes exact, prune, shortlist, aggregate"),
        ({"approximate": "shortlist:1"}, "a size from 2 to 1024"),
        ({"approximate": "prune:"}, "a size from 2 to 1024"),
        ({"estimator": "blocks"}, "approximate needs estimator pooled"),
        ({"utility": "none"}, "approximate has no effect with utility none"),
        ({"utility": "chrf,similarity"}, "cannot serve the scorer similarity"),
        ({"matrix": True}, "scores only some pairs"),
        ({"rule": "rule"}, "approximate is for plain MBR"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_rule("rule", {"chrf": 1})
    with pytest.raises(WumbrError, match=message):
        rerank(["a"], **{"approximate": "prune"} | options)
