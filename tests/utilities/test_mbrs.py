"""`mbrs:NAME` against mbrs itself, which `make test-slow` installs."""

import numpy as np
import pytest
from encoder_rig import save_bert

from fairseq_wumbr import Settings, WumbrError, rerank
from fairseq_wumbr.core.signature import provenance_of
from fairseq_wumbr.mbr.signature import build_signature

TEXTS = ["A dog runs.", "a dog is running", "The cat sat on the mat."]


def matrix(utility, config=None, **options):
    options |= {"utility": utility, "mbrs_config": config, "matrix": True}
    return rerank(TEXTS, references=TEXTS[:2], **options).matrix


def test_a_name_takes_a_weight_and_its_config_is_signed():
    settings = Settings("mbrs:bleurt:0.5,chrf", mbrs_config="model=a/b")
    signature = build_signature(settings, members=1, samples=2)
    assert signature.startswith("utility:chrf,mbrs:bleurt:0.5|mbrs:model=a/b|")
    assert provenance_of(signature) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, config, fields, sign",
    [("chrf", "word_order=2", {"word_order": 2}, 1), ("ter", None, {}, -1)],
)
def test_values_are_those_of_mbrs_and_higher_is_better(name, config, fields, sign):
    from mbrs.metrics import get_metric

    kind = get_metric(name)
    expected = kind(kind.Config(**fields)).pairwise_scores(TEXTS, TEXTS[:2]).numpy()
    np.testing.assert_allclose(matrix(f"mbrs:{name}", config), sign * expected)


@pytest.mark.slow
def test_its_bertscore_equals_ours(tmp_path):
    folder = save_bert(tmp_path)
    theirs = matrix("mbrs:bertscore", f"model_type={folder},num_layers=2,score_type=f1")
    ours = matrix("bertscore", bertscore_model=f"{folder}:2")
    np.testing.assert_allclose(100 * theirs, ours, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "utility, options, message",
    [
        ("mbrs:nist", {}, "mbrs has only .*bleurt"),
        ("mbrs:chrf", {"config": "order=2"}, "its config has no 'order=2'"),
        ("mbrs:bertscore", {"config": "score_type=f2"}, "must be one of precision"),
        ("mbrs:chrf", {"neural_precision": "bfloat16"}, "cannot run it in bfloat16"),
    ],
)
def test_mistakes(utility, options, message):
    with pytest.raises(WumbrError, match=message):
        matrix(utility, **options)
