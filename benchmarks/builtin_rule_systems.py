"""The models of benchmarks/builtin_rule.py, trained and decoded by the real commands."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from decoding_data import printed_lines
from rules_scoring import TESTS
from rules_system import WUMBR, rerank, run
from tuning import SHARED

from fairseq_wumbr.formats.lines import read_lines

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = f"{SHARED} --encoder-normalize-before --decoder-normalize-before --max-epoch 6"
ADAM = "--optimizer adam --adam-betas (0.9,0.98)"
IVON_RUNS = [f"ivon{seed}" for seed in (1, 2, 3, 4)]
ADAM_RUNS = [f"adam{seed}" for seed in (1, 2, 3, 4)]
RECIPES = {
    **{name: f"--optimizer ivon --lr 0.15 --dropout 0 --seed {name[-1]}" for name in IVON_RUNS},
    **{name: f"{ADAM} --lr 0.006 --dropout 0 --seed {name[-1]}" for name in ADAM_RUNS},
    "smooth": f"{ADAM} --lr 0.005 --weight-decay 0.1 --clip-norm 1 --dropout 0.1"
    " --criterion label_smoothed_cross_entropy --label-smoothing 0.1",
}
# For each split: fairseq's subsets with their files of Multi30k.
CAPTIONS = {"dev": {"valid": "val"}, "test": TESTS}
# For each split: the year of news, and the step between the lines that are taken.
NEWS = {"dev": ("newstest2013", 6), "test": ("newstest2014", 3)}


def prepare(data: Path, out: Path) -> None:
    if not (out / "data" / "bin").exists():
        script = EXAMPLES / "stages" / "binarize.py"
        run(sys.executable, script, data / "multi30k", out / "data", "--test", *TESTS.values())


def train(out: Path, name: str) -> None:
    """A finished run resumes and ends at once."""
    flags = f"{SMALL} {RECIPES[name]} --no-epoch-checkpoints --save-dir".split()
    run(WUMBR.with_name("fairseq-train"), out / "data" / "bin", *flags, out / name)


@dataclass(frozen=True)
class Captions:
    """Multi30k models. Several `runs` are an ensemble, and `flags` follow `--mbr-aggregation`."""

    data: Path
    out: Path
    runs: Sequence[str]
    flags: str = "seq"

    def references(self, split: str) -> list[str]:
        names = CAPTIONS[split].values()
        return [line for name in names for line in read_lines(self.data / f"multi30k/{name}.en")]

    def beam(self, split: str) -> list[str]:
        """What stock fairseq prints with its default beam of 5."""
        lines = []
        for subset in CAPTIONS[split]:
            log = self._file(subset, "stock.log")
            if not log.exists():
                log.write_text(self._generate(subset), encoding="utf-8")
            lines += printed_lines(log, "D")
        return lines

    def pools(self, split: str) -> list[Path]:
        pools = []
        for subset in CAPTIONS[split]:
            pool = self._file(subset, f"{self.flags.replace(' ', '')}.jsonl")
            if not pool.exists():
                flags = "--mbr-aggregation", *self.flags.split(), "--mbr-output", pool
                self._generate(subset, *flags)
            pools.append(pool)
        return pools

    def _file(self, subset: str, ending: str) -> Path:
        (self.out / "pools").mkdir(exist_ok=True)
        return self.out / "pools" / f"{'+'.join(self.runs)}.{subset}.{ending}"

    def _generate(self, subset: str, *flags: object) -> str:
        paths = os.pathsep.join(str(self.out / name / "checkpoint_last.pt") for name in self.runs)
        command = WUMBR.with_name("fairseq-generate"), self.out / "data" / "bin", "--path", paths
        common = f"--gen-subset {subset} --remove-bpe sentencepiece --num-workers 0"
        return run(*command, *common.split(), *flags)


@dataclass(frozen=True)
class News:
    """t5-small, English to German, through the Hugging Face example."""

    data: Path
    out: Path

    def references(self, split: str) -> list[str]:
        return self._lines(split, "de")

    def beam(self, split: str) -> list[str]:
        flags = "--beam", 5, "--references", 0, "--batch-size", 16
        return rerank(self._search(split, "beam", *flags), "--utility", "none")

    def pools(self, split: str) -> list[Path]:
        decided = self.out / "pools" / f"t5.{split}.decided.jsonl"
        rerank(self._search(split, "undecided"), "--output", decided)
        return [decided]

    def _lines(self, split: str, language: str) -> list[str]:
        name, step = NEWS[split]
        return list(read_lines(self.data / "wmt14" / f"{name}.{language}"))[::step]

    def _search(self, split: str, label: str, *flags: object) -> Path:
        (self.out / "pools").mkdir(exist_ok=True)
        pool = self.out / "pools" / f"t5.{split}.{label}.jsonl"
        if not pool.exists():
            source = pool.with_suffix(".en")
            source.write_text("".join(f"{line}\n" for line in self._lines(split, "en")), "utf-8")
            script = EXAMPLES / "huggingface" / "write_pool.py"
            prefix = "--prefix", "translate English to German: "
            run(sys.executable, script, "google-t5/t5-small", source, pool, *prefix, *flags)
        return pool
