"""A second rule, which weighs `similarity` among the best candidates of a first one."""

from dataclasses import dataclass
from pathlib import Path

from rules_system import WUMBR, rerank, run


@dataclass(frozen=True)
class SecondRule:
    """Its files are beside the pools, and scores that are there are used again."""

    first_rule: Path
    size: int
    model: str
    precision: str

    def tune(self, pool: Path, reference: Path) -> Path:
        scored = self._scored(pool)
        rule = scored.with_suffix(".json")
        fitting = "--reference", reference, "--features", "score,length,similarity"
        print(run(WUMBR, "tune", scored, *fitting, *self._flags, "--output", rule))
        return rule

    def outputs(self, pool: Path, rule: Path) -> list[str]:
        return rerank(self._scored(pool), "--rule", rule)

    @property
    def _flags(self) -> tuple[str, ...]:
        return "--embedding-model", self.model, "--neural-precision", self.precision

    def _scored(self, pool: Path) -> Path:
        label = f"{Path(self.model).name}.{self.precision}.best{self.size}"
        scored = pool.with_suffix(f".{label}.jsonl")
        if not scored.exists():
            best = rerank(pool, "--rule", self.first_rule, "--nbest", self.size, "--print", "nbest")
            nbest = scored.with_suffix(".nbest")
            nbest.write_text("".join(f"{line}\n" for line in best), encoding="utf-8")
            scoring = "--source", pool, "--features", "similarity", *self._flags
            rerank(nbest, *scoring, "--output", scored)
        return scored
