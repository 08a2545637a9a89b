"""IVON against Adam on Multi30k, at equal updates and with equal tuning effort.

    python benchmarks/tuning.py PREPARED REFERENCE OUT [--jobs 2]

PREPARED is the output of examples/stages/binarize.py, and REFERENCE the raw English test set.
Each optimizer tries as many learning rates for three epochs with seed 1. The one with the lowest
validation loss is run in full with each of SEEDS. Finished runs are kept in OUT.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import sacrebleu

from fairseq_wumbr.atomic import atomic_path
from fairseq_wumbr.formats.lines import read_lines

SHARED = """
    --arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 128
    --encoder-ffn-embed-dim 512 --encoder-attention-heads 4 --decoder-attention-heads 4
    --share-all-embeddings --max-tokens 2048 --lr-scheduler inverse_sqrt --warmup-updates 200
    --num-workers 0 --log-format json --log-interval 50
"""
MODELS = {
    "pre-norm": "--encoder-normalize-before --decoder-normalize-before --dropout 0",
    "post-norm": "--dropout 0.1",
}
OPTIMIZERS = {"adam": "--optimizer adam --adam-betas (0.9,0.98)", "ivon": "--optimizer ivon"}
RATES = {
    ("pre-norm", "adam"): (0.003, 0.006, 0.012),
    ("pre-norm", "ivon"): (0.075, 0.15, 0.3),
    ("post-norm", "adam"): (0.0015, 0.003, 0.006),
    ("post-norm", "ivon"): (0.0375, 0.075, 0.15),
}
SEEDS = {"pre-norm": (1, 2, 3), "post-norm": (1,)}
SCREENING_EPOCHS = 3
EPOCHS = 6


@dataclass(frozen=True)
class Run:
    model: str
    optimizer: str
    rate: float
    seed: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.optimizer}-{self.rate}-{self.seed}"


@dataclass(frozen=True)
class Result:
    updates: int
    loss: float
    bleu: float


def fairseq(command: str, *args: object) -> str:
    """One thread a run, so that the figures do not depend on --jobs."""
    words = [sys.executable, "-m", f"fairseq_cli.{command}", *map(str, args)]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(words, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(run: Run, epochs: int, args: argparse.Namespace) -> tuple[int, float]:
    """The updates and the validation loss, in nats a token, after so many epochs."""
    folder = args.out / run.name
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "train.log"
    if not (folder / f"checkpoint{epochs}.pt").exists():
        flags = f"{SHARED} {MODELS[run.model]} {OPTIMIZERS[run.optimizer]}".split()
        flags += ["--user-dir", args.user_dir] if run.optimizer == "ivon" else []
        flags += ["--lr", run.rate, "--seed", run.seed, "--max-epoch", epochs]
        fairseq("train", args.prepared / "bin", *flags, "--save-dir", folder, "--log-file", log)
    valid = json.loads(re.findall(rf'{{"epoch": {epochs}, "valid_loss".*}}', log.read_text())[-1])
    return int(valid["valid_num_updates"]), float(valid["valid_loss"]) * math.log(2)


def measure(run: Run, args: argparse.Namespace) -> Result:
    saved = args.out / run.name / "result.json"
    if not saved.exists():
        updates, loss = train(run, EPOCHS, args)
        flags = ["--path", saved.with_name("checkpoint_last.pt"), "--remove-bpe", "sentencepiece"]
        flags += ["--beam", 5, "--max-tokens", 2048]
        printed = fairseq("generate", args.prepared / "bin", *flags)
        found = {int(i): text for i, text in re.findall(r"^D-(\d+)\t.*\t(.*)$", printed, re.M)}
        references = list(read_lines(args.reference))
        bleu = sacrebleu.corpus_bleu([found[i] for i in range(len(references))], [references])
        with atomic_path(saved) as temporary:
            temporary.write_text(json.dumps([updates, loss, bleu.score]))
    return Result(*json.loads(saved.read_text()))


def spread(values: list[float], digits: int) -> str:
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("prepared", "reference", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--user-dir", default="fairseq_wumbr")
    args = parser.parse_args()

    with ThreadPoolExecutor(args.jobs) as pool:
        tried = [Run(*arm, rate, 1) for arm in RATES for rate in RATES[arm]]
        losses = pool.map(lambda run: train(run, SCREENING_EPOCHS, args)[1], tried)
        grid = dict(zip(tried, losses, strict=True))
        best = {
            arm: min(rates, key=lambda rate: grid[Run(*arm, rate, 1)])
            for arm, rates in RATES.items()
        }
        chosen = [Run(*arm, best[arm], seed) for arm in RATES for seed in SEEDS[arm[0]]]
        final = dict(zip(chosen, pool.map(lambda run: measure(run, args), chosen), strict=True))

    print("| Model | Optimizer | Validation loss by learning rate |\n|---|---|---|")
    for arm, rates in RATES.items():
        cell = ", ".join(f"{rate}: {grid[Run(*arm, rate, 1)]:.3f}" for rate in rates)
        print(f"| {arm[0]} | {arm[1]} | {cell} |")
    print("\n| Model | Optimizer | lr | Updates | Validation loss | Test BLEU |")
    print("|---|---|---|---|---|---|")
    for arm in RATES:
        results = [final[Run(*arm, best[arm], seed)] for seed in SEEDS[arm[0]]]
        loss, bleu = spread([r.loss for r in results], 3), spread([r.bleu for r in results], 2)
        print(f"| {arm[0]} | {arm[1]} | {best[arm]} | {results[0].updates} | {loss} | {bleu} |")


if __name__ == "__main__":
    main()
