"""`--mbr-precision` in fairseq-generate."""

import numpy as np
import pytest
import torch
from harness import run

from fairseq_wumbr import WumbrError
from fairseq_wumbr.decoding.cpu_products import check_precision
from fairseq_wumbr_native import decoder as native

SEARCH = "--mbr-aggregation tok --posterior-samples 2 --beam 3 --mbr-features ensemble_logprob"


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_scores_are_close_to_those_of_float32(generate, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)  # or it is refused
    exact, reduced = generate(SEARCH), generate(f"{SEARCH} --mbr-precision {precision}")
    assert f"|precision:{precision}|" in reduced.records[0]["signature"]
    assert "precision" not in exact.records[0]["signature"]
    gaps = np.subtract(reduced.hypotheses("score"), exact.hypotheses("score"))[:, 0]
    assert 1e-5 < np.abs(gaps).max() < 0.05
    for each in reduced.records[0]["hypotheses"]:
        assert each["features"]["ensemble_logprob"] == pytest.approx(each["logprob"], abs=0.02)


def test_int8_does_not_depend_on_the_batch_and_takes_a_rule_from_float32(
    generate, corpus, tmp_path
):
    rule, references = tmp_path / "rule.json", corpus / "test.src-tgt.tgt"
    run("wumbr", "tune", generate(SEARCH).pool, "--reference", references, "--output", rule)
    flags = f"{SEARCH} --mbr-precision int8 --mbr-rule {rule}"
    together, alone = generate(flags), generate(f"{flags} --batch-size 1")
    assert together.hypotheses("score") == alone.hypotheses("score")


@pytest.mark.parametrize(("precision", "cause"), [("int8", "AVX2"), ("bfloat16", "AVX-512 BF16")])
def test_a_precision_that_cannot_pay_is_refused(generate, monkeypatch, precision, cause):
    monkeypatch.setattr(native, "SUPPORTED", [native.portable])
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    with pytest.raises(WumbrError, match=f"{precision} would be slower than float32.*{cause}"):
        generate(f"{SEARCH} --mbr-precision {precision}")


def test_it_is_never_ignored(generate):
    with pytest.raises(WumbrError, match="cannot honour --mbr-precision"):
        generate(f"{SEARCH} --mbr-precision int8 --mbr-decoder stock")
    with pytest.raises(WumbrError, match="cannot go with --fp16"):
        generate(f"{SEARCH} --mbr-precision int8 --fp16 --cpu")
    with pytest.raises(WumbrError, match="is for a CPU; add --cpu"):
        check_precision("int8", torch.empty(1, device="meta"))
