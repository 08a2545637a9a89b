"""One set of checkpoints in benchmarks/rules.py, decoded and tuned by the real commands."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rules_scoring import TESTS

from fairseq_wumbr.formats.pool_file import read_pool_file

SEARCH = "tok --beam 20 --mbr-reference-samples 40 --sampling-epsilon 0.02"
WUMBR = Path(sys.executable).parent / "wumbr"


def run(*command: object) -> str:
    env = {**os.environ, "OMP_NUM_THREADS": "1", "LOGLEVEL": "ERROR"}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def rerank(*words: object) -> list[str]:
    """The lines that `wumbr rerank` prints."""
    return run(WUMBR, "rerank", *words).split("\n")[:-1]


@dataclass(frozen=True, eq=False)
class System:
    name: str
    checkpoints: Sequence[Path]
    args: argparse.Namespace
    search: str = SEARCH

    def decode_all(self) -> None:
        for subset in TESTS:
            self.pool(subset)

    def beam(self, subset: str) -> list[str]:
        """Beam 5 on the checkpoints' ensemble, which the tests hold equal to stock fairseq's."""
        pool = self._decode(f"beam.{subset}", subset, "tok --beam 5 --mbr-utility none")
        return [record.output or "" for record in read_pool_file(pool)]

    def pool(self, subset: str) -> Path:
        """A test set is decoded with the default rule. fairseq's lines are kept beside the pool."""
        if subset == "valid":
            return self._decode(subset, subset, self.search, "--mbr-utility", "bleu")
        rule = "--mbr-rule", self.tune("default"), "--mbr-word-confidence"
        return self._decode(subset, subset, self.search, *rule)

    def tune(self, label: str, *flags: str) -> Path:
        rule = self.args.out / f"{self.name}.{label}.json"
        if not rule.exists():
            reference = "--reference", self.args.raw / "val.en"
            run(WUMBR, "tune", self.pool("valid"), *reference, "--output", rule, *flags)
        return rule

    def outputs(self) -> dict[str, list[str]]:
        return {name: rerank(self.pool(name), "--rule", self.tune("default")) for name in TESTS}

    def _decode(self, label: str, subset: str, search: str, *more: object) -> Path:
        pool = self.args.out / f"{self.name}.{label}.jsonl"
        if not pool.exists():
            flags = f"--mbr-aggregation {search} --posterior-samples 0 --gen-subset {subset}"
            flags += " --num-workers 0 --bpe sentencepiece"
            printed = run(
                *(sys.executable, "-m", "fairseq_cli.generate", self.args.data / "bin"),
                *("--sentencepiece-model", self.args.data / "spm.model", *flags.split(), *more),
                *("--path", os.pathsep.join(map(str, self.checkpoints)), "--mbr-output", pool),
            )
            pool.with_suffix(".log").write_text(printed, encoding="utf-8")
        return pool
