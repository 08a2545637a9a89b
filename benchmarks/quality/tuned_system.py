"""One trained model with a rule that is tuned on Multi30k's `val`, for a wide search."""

from dataclasses import dataclass
from pathlib import Path

from commands import WUMBR, rerank, run
from systems import TESTS, Captions

# A beam of 20 proposes the candidates, and 40 samples are the pseudo-references.
SEARCH = "--mbr-aggregation tok --beam 20 --mbr-reference-samples 40 --sampling-epsilon 0.02"


@dataclass(frozen=True)
class TunedSystem:
    """Its pools and its rule are kept in the model's `out`, and a second run uses them again."""

    model: Captions

    @property
    def dev_reference(self) -> Path:
        return self.model.data / "multi30k" / "val.en"

    def dev_pool(self) -> Path:
        return self._decode("valid", "--mbr-utility", "bleu")

    def rule(self) -> Path:
        rule = self.model.file("valid", "wide.rule.json")
        if not rule.exists():
            run(WUMBR, "tune", self.dev_pool(), "--reference", self.dev_reference, "--output", rule)
        return rule

    def test_pools(self) -> list[Path]:
        """Decided by the rule. What fairseq printed lies beside each pool, as NAME.log."""
        flags = "--mbr-rule", self.rule(), "--mbr-word-confidence"
        return [self._decode(subset, *flags) for subset in TESTS]

    def outputs(self) -> list[str]:
        return [line for pool in self.test_pools() for line in rerank(pool)]

    def _decode(self, subset: str, *flags: object) -> Path:
        pool = self.model.file(subset, "wide.jsonl")
        if not pool.exists():
            # Unlike --remove-bpe, --bpe leaves the subwords in the H- lines, one for each score.
            subwords = self.model.out / "data" / "spm.model"
            printed = self.model.generate(
                subset,
                *("--bpe", "sentencepiece", "--sentencepiece-model", subwords),
                *(*SEARCH.split(), "--posterior-samples", 0, *flags, "--mbr-output", pool),
            )
            pool.with_suffix(".log").write_text(printed, encoding="utf-8")
        return pool
