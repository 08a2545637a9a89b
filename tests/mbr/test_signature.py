import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_wumbr.core.pool import Hypothesis, Pool
from fairseq_wumbr.core.signature import differences, parse_signature, provenance_of
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.mbr.settings import Settings
from fairseq_wumbr.mbr.signature import build_signature
from fairseq_wumbr.mbr.stored_decision import stored_flags


def signature(decoding=None, samples=20, **settings):
    return build_signature(Settings(**settings), members=2, samples=samples, provenance=decoding)


def test_signature_names_every_setting():
    facts = {"search": "sampling", "temperature": 1.0, "topk": None}
    assert signature(facts, utility="chrf:0.5,bleu:0.5", member_weights=[3, 1]) == (
        "utility:bleu:0.5,chrf:0.5|tok:13a|estimator:pooled|weighting:uniform|weights:0.75,0.25"
        "|M:2|N:20|search:sampling|temperature:1|v:1"
    )


def test_equivalent_settings_have_one_signature():
    assert signature(utility="bleu:1", member_weights=[2, 2], flag_prefix="--mbr-") == signature()


@pytest.mark.parametrize(
    "options",
    [
        {"utility": "bleu:2,chrf", "tokenize": "zh", "estimator": "blocks", "weighting": "model"},
        {"utility": "bertscore", "bertscore_model": "a|b:3", "approximate": "aggregate:8"},
        {"utility": "comet,cometqe", "comet_model": "a", "cometqe_model": "b"},
        {"utility": "similarity", "embedding_model": "a", "neural_precision": "float16"},
        {"utility": "mbrs:bleurt", "mbrs_config": "model=a/b,batch_size=2"},
    ],
)
def test_a_pool_file_gives_back_the_settings_that_signed_it(options):
    record = Record(Pool(0, [Hypothesis("a")]), "pool", 1, signature=signature(**options))
    assert Settings.from_flags(stored_flags(record), "--") == Settings(**options)


@given(st.text())
def test_decoding_facts_survive_reranking(value):
    first = signature({"search": value}, utility="chrf", samples=5)
    assert parse_signature(first)["search"] == value
    assert signature(provenance_of(first)) == signature({"search": value})


def test_differences_ignore_only_what_is_incidental():
    first = signature({"seed": 1, "search": "beam"})
    assert differences(first, signature({"seed": 2, "search": "beam"})) == {}
    assert differences(first, signature(samples=5)) == {"N": ("20", "5"), "search": ("beam", None)}


def test_any_option_before_the_sizes_is_a_setting_and_not_provenance():
    signed = signature({"search": "beam"}).replace("|M:", "|new_option:3|M:")
    assert provenance_of(signed) == {"search": "beam"}
