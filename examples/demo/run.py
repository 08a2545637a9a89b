"""Prepare data, train with IVON, tune a rule, decode and compare. `make demo` runs this."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import sacrebleu
import toy_corpus
from tqdm import tqdm

from fairseq_wumbr import Word
from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.explanation.terminal import marked
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.pool_file import read_pool_file

STAGES = Path(__file__).parents[1] / "stages"
TEST = "test_2016_flickr"
UPDATES = {"Multi30k": 800, "generated": 500}

TRAIN = """
    --user-dir fairseq_wumbr --optimizer ivon --lr 0.15
    --arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 128
    --encoder-ffn-embed-dim 512 --encoder-attention-heads 4 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings --dropout 0
    --max-tokens 2048 --lr-scheduler inverse_sqrt --warmup-updates 200 --distributed-world-size 1
    --no-epoch-checkpoints --disable-validation --num-workers 0 --log-format json --log-interval 10
"""
DECODE = "--user-dir fairseq_wumbr --remove-bpe sentencepiece --num-workers 0 --quiet"
MEAN = "--mbr-aggregation tok --posterior-samples 0"
BEAM = f"{MEAN} --beam 5 --mbr-utility none"
PAPER = "--mbr-aggregation seq --sampling --beam 20 --nbest 20"
SEARCH = f"{MEAN} --beam 20 --mbr-reference-samples 40 --sampling-epsilon 0.02"


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def fairseq(command: str, data: Path, flags: str, *more: object) -> Iterator[str]:
    """Show a command, run it, and yield what it prints."""
    words = [str(data), *flags.split(), *map(str, more)]
    print(f"$ fairseq-{command} {shlex.join(words)}", flush=True)
    with subprocess.Popen(
        [sys.executable, "-m", f"fairseq_cli.{command}", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ) as process:
        printed = []
        for line in process.stdout or ():
            printed.append(line)
            yield line
    if process.returncode:
        raise WumbrError(f"fairseq-{command} failed:\n{''.join(printed[-20:])}")


def find_corpus(args: argparse.Namespace) -> tuple[str, Path]:
    if args.multi30k:
        say(f"Using Multi30k from {args.multi30k}")
        return "Multi30k", Path(args.multi30k)
    if not args.offline:
        say("Downloading Multi30k")
        folder = args.out / "multi30k"
        if subprocess.run([sys.executable, STAGES / "fetch_multi30k.py", folder]).returncode == 0:
            return "Multi30k", folder
    say("Multi30k is not available, so this run uses a small GENERATED corpus.")
    print("Its scores say nothing about real translation. For real data: make demo MULTI30K=DIR")
    toy_corpus.write(
        args.out / "generated", {"train": 6000, "val": args.sentences, TEST: args.sentences}
    )
    return "generated", args.out / "generated"


def train(data: Path, folder: Path, updates: int) -> Path:
    shutil.rmtree(folder, ignore_errors=True)  # or fairseq would resume an earlier demo
    lines = fairseq("train", data, TRAIN, "--max-update", updates, "--save-dir", folder)
    bar = None
    for line in lines:
        bar = bar or tqdm(total=updates, unit="update")
        if logged := re.search(r'\{.*"num_updates".*\}', line):
            state = json.loads(logged[0])
            bar.set_postfix(perplexity=state["ppl"], refresh=False)
            bar.update(int(state["num_updates"]) - bar.n)
    return folder / "checkpoint_last.pt"


def decode(checkpoint: Path, flags: str, pool: Path, *more: object) -> str:
    """Returns the seconds that it took, as fairseq reports them."""
    more = "--path", checkpoint, "--mbr-output", pool, *more
    log = "".join(fairseq("generate", pool.parent / "bin", f"{DECODE} {flags}", *more))
    return re.findall(r"Translated .* in ([\d.]+)s", log)[-1]


def wumbr(*words: object) -> None:
    """Show a command and run it."""
    print(f"$ wumbr {shlex.join(map(str, words))}", flush=True)
    if status := subprocess.run(
        [Path(sys.executable).parent / "wumbr", *map(str, words)]
    ).returncode:
        sys.exit(status)


def show_examples(pool: Path, references: list[str]) -> None:
    records = sorted(
        map(json.loads, pool.read_bytes().splitlines()),
        key=lambda each: -each["confidence"]["predicted"],
    )
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    legend = (
        "Red words are doubtful, and yellow"
        if colour
        else "[[Such]] words are doubtful, and [such]"
    )
    print(f"{legend} ones unsure.")
    for place in sorted({0, len(records) // 4, len(records) // 2, len(records) * 3 // 4}):
        record = records[place]
        words = tuple(Word(**word) for word in record["words"])
        predicted = record["confidence"]["predicted"]
        print(f"\npredicted chrF {predicted:.0f}, rank {place + 1} of {len(records)}")
        print(f"  source     {record['source']}")
        print(f"  output     {marked(record['output'], words, colour)}")
        print(f"  reference  {references[record['id']]}")


def score_row(name: str, pool: Path, seconds: str, references: list[str]) -> str:
    outputs = [record.output for record in read_pool_file(pool)]
    metrics = sacrebleu.BLEU(force=True), sacrebleu.CHRF()
    bleu, chrf = (metric.corpus_score(outputs, [references]).score for metric in metrics)
    return f"{name:<40}{bleu:>6.1f}{chrf:>6.1f}{seconds:>9}"


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi30k", default=os.environ.get("MULTI30K"), metavar="DIR")
    parser.add_argument("--offline", action="store_true", help="do not try to download")
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    parser.add_argument("--updates", type=int, help="train for more or fewer updates")
    parser.add_argument(
        "--sentences", type=int, default=300, help="in a generated dev and test set"
    )
    args = parser.parse_args()
    start = time.perf_counter()

    corpus, raw = find_corpus(args)
    say("Learning subwords and binarising")
    if status := subprocess.run([sys.executable, STAGES / "binarize.py", raw, args.out]).returncode:
        sys.exit(status)
    # For the commands of the README and the tutorial, which need the text before it was split.
    shutil.copyfile(raw / "val.en", args.out / "dev.en")
    shutil.copyfile(raw / f"{TEST}.en", args.out / "test.en")
    say("Training with IVON")
    checkpoint = train(args.out / "bin", args.out / "model", args.updates or UPDATES[corpus])

    say("Tuning a rule on the validation set")
    dev, rule = args.out / "dev.jsonl", args.out / "rule.json"
    decode(checkpoint, f"{SEARCH} --gen-subset valid", dev)
    wumbr("tune", dev, "--reference", args.out / "dev.en", "--output", rule)

    references, rows = list(read_lines(raw / f"{TEST}.en")), []
    methods = {
        "beam search, 5 wide": ("beam", BEAM),
        "the paper's MBR, 4 draws x 20 samples": ("paper", PAPER),
        "the tuned rule": ("test", f"{SEARCH} --mbr-word-confidence", "--mbr-rule", rule),
    }
    for name, (file, flags, *more) in methods.items():
        say(f"Decoding the test set: {name}")
        pool = args.out / f"{file}.jsonl"
        rows.append(score_row(name, pool, decode(checkpoint, flags, pool, *more), references))

    say("The rule's outputs, from the most confident down")
    show_examples(pool, references)
    say(f"{len(references)} test sentences ({corpus})")
    print(f"{'':<40}{'BLEU':>6}{'chrF':>6}{'seconds':>9}", *rows, sep="\n")
    print(f"\nDone in {time.perf_counter() - start:.0f} s. The model and pools are in {args.out}.")
    explain = "wumbr", "explain", pool, "--rule", rule, "--html", args.out / "check.html"
    print(f"To see why each line won: {shlex.join(map(str, explain))}")
    print("docs/tutorial.md goes on from here.")


if __name__ == "__main__":
    main()
