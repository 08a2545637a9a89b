"""Runs the benchmarks in speed/, one after another. `make benchmark` calls this.

    python benchmarks/run.py DATA [--only decoding training] [--sentences 250]

DATA is laid out as docs/architecture.md says. The two models are trained first, and kept in --out.
Where there is a GPU, it is used, and decoding runs in half precision. The benchmark `published`
always runs on the CPU. It downloads bart-large-cnn, and its models take about 9 GB of disk.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from quality.small_model import IVON, SMALL_MODEL

ROOT = Path(__file__).resolve().parents[1]
SPEED = ROOT / "benchmarks" / "speed"
# The file of DATA that each benchmark needs.
NEEDS = {
    "utilities": "samples1024.txt",
    "comet": "samples1024.txt",
    "peers": "samples1024.txt",
    "rerank": "tatoeba/beam10.fr",
    "training": "",
    "launches": "",
    "scale": "multi30k/train.de",
    "precision": "multi30k/train.de",
    "decoding": "multi30k/train.de",
    "start-up": "multi30k/train.de",
    "published": "wmt14/newstest2014.en",
}
RECIPES = {
    "small": f"{SMALL_MODEL} {IVON}",
    # One epoch or so gives outputs of realistic lengths. Pre-norm decodes at the same cost as
    # post-norm, which learns too slowly for that: its beams repeat a word up to the length limit.
    "paper-size": f"""
        {IVON}
        --arch transformer_iwslt_de_en --encoder-normalize-before --decoder-normalize-before
        --dropout 0 --lr 0.015 --ess 1e8 --beta1 0.8 --clip-radius 0.04 --max-tokens 1024
        --lr-scheduler inverse_sqrt --warmup-updates 100 --max-update 700 --num-workers 0
    """,
}


def python(*words: object, quiet: bool = False) -> None:
    print(f"\n$ python {' '.join(map(str, words))}", flush=True)
    command = [sys.executable, *map(str, words)]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode:
        sys.exit(status)


def trained(data: Path, out: Path) -> tuple[Path, Path, Path]:
    """The binarised data and the two checkpoints. A finished run resumes and ends at once."""
    if not (out / "bin").exists():
        python(ROOT / "examples/stages/binarize.py", data / "multi30k", out)
    common = "--no-epoch-checkpoints --disable-validation --distributed-world-size 1"
    for name, recipe in RECIPES.items():
        flags = f"{common} {recipe}".split()
        python("-m", "fairseq_cli.train", out / "bin", *flags, "--save-dir", out / name, quiet=True)
    small, large = (out / name / "checkpoint_last.pt" for name in RECIPES)
    return out / "bin", small, large


def decode_on_cpu(data: Path, small: Path, large: Path, sentences: int) -> None:
    """Rows with a slow peer take only a part of the sentences: one in `share`."""
    for checkpoint, share, flags in (
        (small, 1, "--work rule --repeats 3"),
        (small, 1, "--work default draws --max-tokens 12000 --repeats 3"),
        (small, 4, "--work wide seq tok one --search beam --repeats 3"),
        (small, 4, "--work seq tok one --search sampling"),
        (large, 5, "--work default --max-tokens 12000 --repeats 3"),
        (large, 25, "--work rule seq one --int8 --repeats 3"),
        (large, 25, "--work tok --search beam --int8 --repeats 3"),
    ):
        count = max(1, sentences // share)
        python(SPEED / "decoding.py", data, checkpoint, "--sentences", count, *flags.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", nargs="+", choices=NEEDS, default=list(NEEDS))
    parser.add_argument("--sentences", type=int, default=1000, help="of the test set")
    args = parser.parse_args()
    for name in args.only:
        if not (args.data / NEEDS[name]).exists():
            sys.exit(
                f"error: the {name} benchmark needs {args.data / NEEDS[name]}; set WUMBR_DATA to a"
                " folder that has it, or choose other benchmarks with FLAGS='--only NAME'"
            )

    gpu = torch.cuda.is_available()
    if {"decoding", "precision", "scale", "start-up"} & set(args.only):
        data, small, large = trained(args.data, args.out)
    scripts = {
        "utilities": "bleu_and_chrf",
        "comet": "comet_utility",
        "peers": "other_utilities",
        "rerank": "rerank_scaling",
    }
    for name, script_name in scripts.items():
        if name in args.only:
            python(SPEED / f"{script_name}.py", args.data)
    if "training" in args.only:
        python(SPEED / "training.py", "--device", "cuda" if gpu else "cpu")
    if "launches" in args.only:
        python(SPEED / "simulated_gpu_counts.py")
    if "scale" in args.only:
        python(SPEED / "decoding_scale.py", data, small, large)
    if "precision" in args.only:
        for checkpoint in (small, large):
            python(SPEED / "decoding_precision.py", data, checkpoint, "--sentences", args.sentences)
    if "decoding" in args.only and gpu:
        flags = "--fp16", "--max-tokens", 8000, "--work", "seq", "tok"
        python(SPEED / "decoding.py", data, large, "--sentences", args.sentences, *flags)
    elif "decoding" in args.only:
        decode_on_cpu(data, small, large, args.sentences)
    if "start-up" in args.only:
        python(SPEED / "start_up.py", data, large)
    if "published" in args.only:
        python(SPEED / "published.py", args.data, args.out / "published")


if __name__ == "__main__":
    main()
