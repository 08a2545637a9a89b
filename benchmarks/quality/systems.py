"""The models that the benchmarks of rules use, trained and decoded by the real commands."""

import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from commands import WUMBR, rerank, run, write_lines
from small_model import IVON, SMALL_MODEL

from fairseq_wumbr.formats.lines import read_lines

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN_TEXT = "--remove-bpe", "sentencepiece"
ADAM = "--optimizer adam --adam-betas (0.9,0.98)"
IVON_RUNS = [f"ivon{seed}" for seed in (1, 2, 3, 4)]
ADAM_RUNS = [f"adam{seed}" for seed in (1, 2, 3, 4)]
RECIPES = {
    **{name: f"{IVON} --seed {name[-1]}" for name in IVON_RUNS},
    **{name: f"{ADAM} --lr 0.006 --seed {name[-1]}" for name in ADAM_RUNS},
    "smooth": f"{ADAM} --lr 0.005 --weight-decay 0.1 --clip-norm 1 --dropout 0.1"
    " --criterion label_smoothed_cross_entropy --label-smoothing 0.1",
}
# The name of each subset in the binarised data, and of its file in Multi30k.
TESTS = {"test": "test_2016_flickr", "test1": "test_2017_mscoco"}
CAPTIONS = {"dev": {"valid": "val"}, "test": TESTS}
# For each split: the year of news, and the step between the lines that are taken.
NEWS = {"dev": ("newstest2013", 6), "test": ("newstest2014", 3)}
T5, T5_PREFIX = "google-t5/t5-small", "translate English to German: "


def train_all(data: Path, out: Path, names: Iterable[str], jobs: Executor) -> None:
    """Binarise Multi30k and train these runs. A run that has finished earlier ends at once."""
    binarised = out / "data" / "bin"
    if not binarised.exists():
        script = EXAMPLES / "stages" / "binarize.py"
        run(sys.executable, script, data / "multi30k", out / "data", "--test", *TESTS.values())

    def train(name: str) -> None:
        flags = f"{SMALL_MODEL} {RECIPES[name]} --no-epoch-checkpoints".split()
        run(WUMBR.with_name("fairseq-train"), binarised, *flags, "--save-dir", out / name)

    list(jobs.map(train, names))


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
            log = self.file(subset, "stock.log")
            if not log.exists():
                log.write_text(self.generate(subset, *PLAIN_TEXT), encoding="utf-8")
            lines += rerank(log, "--utility", "none")
        return lines

    def pools(self, split: str) -> list[Path]:
        pools = []
        for subset in CAPTIONS[split]:
            pool = self.file(subset, f"{self.flags.replace(' ', '')}.jsonl")
            if not pool.exists():
                flags = "--mbr-aggregation", *self.flags.split(), "--mbr-output", pool
                self.generate(subset, *PLAIN_TEXT, *flags)
            pools.append(pool)
        return pools

    def file(self, subset: str, ending: str) -> Path:
        (self.out / "pools").mkdir(exist_ok=True)
        return self.out / "pools" / f"{'+'.join(self.runs)}.{subset}.{ending}"

    def generate(self, subset: str, *flags: object) -> str:
        paths = os.pathsep.join(str(self.out / name / "checkpoint_last.pt") for name in self.runs)
        command = WUMBR.with_name("fairseq-generate"), self.out / "data" / "bin", "--path", paths
        return run(*command, "--gen-subset", subset, "--num-workers", 0, *flags)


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
            source = write_lines(pool.with_suffix(".en"), self._lines(split, "en"))
            script = EXAMPLES / "huggingface" / "write_pool.py"
            prefix = "--prefix", T5_PREFIX
            run(sys.executable, script, T5, source, pool, *prefix, *flags)
        return pool
