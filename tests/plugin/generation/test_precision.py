"""`--mbr-precision` in fairseq-generate."""

import numpy as np
import pytest
import torch
from harness import run

from fairseq_wumbr import WumbrError
from fairseq_wumbr.decoding.cpu_ops import INSTRUCTIONS, check_precision

SEARCH = "--mbr-aggregation tok --posterior-samples 2 --beam 3 --mbr-features ensemble_logprob"


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_scores_are_close_to_those_of_float32(generate, precision, logs):
    exact, reduced = generate(SEARCH), generate(f"{SEARCH} --mbr-precision {precision}")
    assert f"|precision:{precision}|" in reduced.records[0]["signature"]
    assert "precision" not in exact.records[0]["signature"]
    assert ("this CPU lacks" in logs.text) != getattr(torch.cpu, INSTRUCTIONS[precision][1])()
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


def test_it_is_never_ignored(generate):
    with pytest.raises(WumbrError, match="cannot honour --mbr-precision"):
        generate(f"{SEARCH} --mbr-precision int8 --mbr-decoder stock")
    with pytest.raises(WumbrError, match="cannot go with --fp16"):
        generate(f"{SEARCH} --mbr-precision int8 --fp16 --cpu")
    with pytest.raises(WumbrError, match="is for a CPU; add --cpu"):
        check_precision("int8", torch.empty(1, device="meta"))
