"""IVON against Adam on Multi30k, at equal updates and with equal tuning effort.

    python benchmarks/tuning.py PREPARED REFERENCE OUT [--jobs 2]

PREPARED is the output of examples/stages/binarize.py, and REFERENCE the raw English test set.
Each of TRIALS runs for three epochs with seed 1, and the lowest validation losses pick those that
run in full with each of SEEDS. Finished runs are kept in OUT.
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
from dataclasses import dataclass, replace
from pathlib import Path

import sacrebleu

from fairseq_wumbr.core.atomic import atomic_path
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
# Each line is a learning rate and further flags. On a model, both optimizers get as many.
TRIALS = {
    ("pre-norm", "adam"): """
        0.003
        0.006
        0.012
        0.005 --adam-betas (0.7,0.98) --weight-decay 0.1 --clip-norm 1
    """,
    ("pre-norm", "ivon"): """
        0.075
        0.15
        0.3
        0.035 --ess 3e8 --beta1 0.8 --clip-radius 0.04 --weight-decay 1e-4 --beta2 0.9999
    """,
    ("post-norm", "adam"): """
        0.0015
        0.003
        0.004
        0.006
        0.004 --adam-betas (0.8,0.98)
        0.004 --adam-betas (0.8,0.95)
        0.004 --adam-betas (0.8,0.999)
        0.006 --adam-betas (0.7,0.98)
        0.004 --adam-betas (0.8,0.98) --clip-norm 1
        0.004 --adam-betas (0.8,0.98) --weight-decay 0.1
        0.004 --adam-betas (0.8,0.98) --weight-decay 0.3
        0.003 --adam-betas (0.8,0.98) --weight-decay 0.2
        0.005 --adam-betas (0.8,0.98) --weight-decay 0.2
        0.004 --adam-betas (0.7,0.98) --weight-decay 0.2
        0.004 --adam-betas (0.8,0.98) --weight-decay 0.2 --clip-norm 1
        0.006 --adam-betas (0.8,0.98) --weight-decay 0.2 --clip-norm 1
        0.005 --adam-betas (0.7,0.98) --weight-decay 0.1 --clip-norm 1
    """,
    ("post-norm", "ivon"): """
        0.0375
        0.075
        0.15
        0.075 --ess 1e9
        0.075 --ess 1e8
        0.11 --ess 1e8
        0.075 --ess 1e8 --hess-init 1e-4 --weight-decay 1e-6
        0.075 --ess 1e8 --beta2 0.9999
        0.04 --ess 1e8 --clip-radius 0.04
        0.075 --ess 1e8 --beta1 0.95
        0.11 --ess 1e8 --beta1 0.8
        0.15 --ess 1e8 --beta1 0.7
        0.2 --ess 1e8 --beta1 0.6
        0.11 --ess 1e8 --beta1 0.8 --weight-decay 1e-4
        0.035 --ess 1e8 --beta1 0.8 --clip-radius 0.04 --weight-decay 1e-4
        0.045 --ess 1e8 --beta1 0.7 --clip-radius 0.04 --weight-decay 1e-4 --beta2 0.998
        0.035 --ess 3e8 --beta1 0.8 --clip-radius 0.04 --weight-decay 1e-4 --beta2 0.9999
    """,
}
SEEDS = (1, 2, 3)
SCREENING_EPOCHS = 3
EPOCHS = 6


@dataclass(frozen=True)
class Run:
    model: str
    optimizer: str
    rate: float
    seed: int
    flags: str = ""

    @property
    def name(self) -> str:
        flags = re.findall(r"[\w.]+", self.flags)
        return "-".join([self.model, self.optimizer, str(self.rate), str(self.seed), *flags])

    @property
    def cells(self) -> str:
        return f"| {self.model} | {self.optimizer} | `--lr {f'{self.rate} {self.flags}'.strip()}` |"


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
        flags = f"{SHARED} {MODELS[run.model]} {OPTIMIZERS[run.optimizer]} {run.flags}".split()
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


def trials(model: str, optimizer: str) -> list[Run]:
    lines = map(str.split, TRIALS[model, optimizer].strip().splitlines())
    return [Run(model, optimizer, float(rate), 1, " ".join(flags)) for rate, *flags in lines]


def finalists(losses: dict[Run, float]) -> list[Run]:
    """Each optimizer's best trial on each model; on pre-norm, also its best with a rate alone."""
    groups = [[run for run in trials("pre-norm", name) if not run.flags] for name in OPTIMIZERS]
    groups += [trials(*arm) for arm in TRIALS]
    return list(dict.fromkeys(min(group, key=losses.__getitem__) for group in groups))


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("prepared", "reference", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--user-dir", default="fairseq_wumbr")
    args = parser.parse_args()

    with ThreadPoolExecutor(args.jobs) as pool:
        tried = [run for arm in TRIALS for run in trials(*arm)]
        losses = pool.map(lambda run: train(run, SCREENING_EPOCHS, args)[1], tried)
        screened = dict(zip(tried, losses, strict=True))
        best = finalists(screened)
        chosen = [replace(run, seed=seed) for run in best for seed in SEEDS]
        final = dict(zip(chosen, pool.map(lambda run: measure(run, args), chosen), strict=True))

    print("| Model | Optimizer | Flags | Validation loss |\n|---|---|---|--:|")
    for run, loss in screened.items():
        print(f"{run.cells} {loss:.3f} |")
    print("\n| Model | Optimizer | Flags | Updates | Validation loss | Test BLEU |")
    print("|---|---|---|--:|--:|--:|")
    for run in best:
        results = [final[replace(run, seed=seed)] for seed in SEEDS]
        loss, bleu = spread([r.loss for r in results], 3), spread([r.bleu for r in results], 2)
        print(f"{run.cells} {results[0].updates} | {loss} | {bleu} |")


if __name__ == "__main__":
    main()
