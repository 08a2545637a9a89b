"""Prepare data, train with IVON, translate and compare. `make demo` runs this."""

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

from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.explanation.terminal import marked
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.formats.pool_file import read_pool_file
from fairseq_wumbr.formats.record import Record

STAGES = Path(__file__).parents[1] / "stages"
TEST = "test_2016_flickr"
UPDATES = {"Multi30k": 800, "generated": 500}

TRAIN = """
    --optimizer ivon
    --arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 128
    --encoder-ffn-embed-dim 512 --encoder-attention-heads 4 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings --dropout 0
    --max-tokens 2048 --lr-scheduler inverse_sqrt --warmup-updates 200 --distributed-world-size 1
    --no-epoch-checkpoints --disable-validation --num-workers 0 --log-format json --log-interval 10
"""
PLAIN_TEXT = "--remove-bpe sentencepiece"
OURS = "--mbr-aggregation seq"
PAPER = f"{OURS} --posterior-samples 4 --sampling --beam 20 --nbest 20"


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
    # With these beside the checkpoint, `wumbr translate` needs nothing but the folder.
    for path in [*data.glob("dict.*.txt"), data.with_name("spm.model")]:
        shutil.copy(path, folder)
    return folder / "checkpoint_last.pt"


def decode(data: Path, checkpoint: Path, flags: str, *more: object) -> tuple[list[str], str]:
    """The translations in source order, and the seconds that fairseq reports."""
    lines = list(fairseq("generate", data, f"{flags} {PLAIN_TEXT}", "--path", checkpoint, *more))
    fields = [line.removesuffix("\n").split("\t") for line in lines if line.startswith("D-")]
    fields.sort(key=lambda each: int(each[0].removeprefix("D-")))
    seconds = re.findall(r"Translated .* in ([\d.]+)s", "".join(lines))[-1]
    return [each[-1] for each in fields], seconds


def translate(model: Path, sources: list[str]) -> None:
    """Show `wumbr translate` at work on raw text."""
    words = ["translate", str(model), "--print-confidence"]
    text = "".join(f"{line}\n" for line in sources)
    print(f"$ wumbr {shlex.join(words)}\n{text}", flush=True)
    wumbr = Path(sys.executable).parent / "wumbr"
    done = subprocess.run([wumbr, *words], input=text, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise WumbrError(f"wumbr translate failed:\n{done.stderr}")
    print(done.stdout, end="")


def by_confidence(pool: Path) -> list[Record]:
    """The most confident first."""
    return sorted(read_pool_file(pool), key=lambda record: -record.confidence.predicted)


def show_examples(records: list[Record], references: list[str]) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    legend = (
        "Red words are doubtful, and yellow"
        if colour
        else "[[Such]] words are doubtful, and [such]"
    )
    print(f"{legend} ones unsure.")
    for place in sorted({0, len(records) // 4, len(records) // 2, len(records) * 3 // 4}):
        record = records[place]
        predicted = record.confidence.predicted
        print(f"\npredicted chrF {predicted:.0f}, rank {place + 1} of {len(records)}")
        print(f"  source     {record.pool.source}")
        print(f"  output     {marked(record.output, record.words, colour)}")
        print(f"  reference  {references[record.pool.id]}")


def score_row(name: str, outputs: list[str], references: list[str], seconds: str = "") -> str:
    metrics = sacrebleu.BLEU(force=True), sacrebleu.CHRF()
    bleu, chrf = (metric.corpus_score(outputs, [references]).score for metric in metrics)
    return f"{name:<40}{bleu:>6.1f}{chrf:>6.1f}{seconds:>9}".rstrip()


def half_rows(records: list[Record], references: list[str]) -> Iterator[str]:
    middle = len(records) // 2
    for name, half in (("more", records[:middle]), ("less", records[middle:])):
        outputs = [record.output for record in half]
        own = [references[record.pool.id] for record in half]
        yield score_row(f"  its {name} confident half", outputs, own)


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multi30k", default=os.environ.get("MULTI30K"), metavar="DIR")
    parser.add_argument("--offline", action="store_true", help="do not try to download")
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    parser.add_argument("--updates", type=int, help="train for more or fewer updates")
    parser.add_argument(
        "--sentences", type=int, default=300, help="in a generated dev and test set, 2 or more"
    )
    args = parser.parse_args()
    start = time.perf_counter()

    corpus, raw = find_corpus(args)
    say("Learning subwords and binarising")
    if status := subprocess.run([sys.executable, STAGES / "binarize.py", raw, args.out]).returncode:
        sys.exit(status)
    # For the commands of the README and the tutorial, which need the text before it was split.
    for name, stem in (("dev", "val"), ("test", TEST)):
        for language in ("de", "en"):
            shutil.copyfile(raw / f"{stem}.{language}", args.out / f"{name}.{language}")
    say("Training with IVON")
    data, model, pool = args.out / "bin", args.out / "model", args.out / "test.jsonl"
    checkpoint = train(data, model, args.updates or UPDATES[corpus])

    say("Translating raw text: each line's id, predicted chrF and translation")
    translate(model, list(read_lines(args.out / "test.de"))[:3])

    references, rows = list(read_lines(args.out / "test.en")), []
    methods = {
        "stock beam search, 5 wide": ("",),
        "the paper's MBR, 4 draws x 20 samples": (PAPER,),
        "the built-in rule": (OURS, "--mbr-word-confidence", "--mbr-output", pool),
    }
    for name, flags in methods.items():
        say(f"Decoding the test set: {name}")
        outputs, seconds = decode(data, checkpoint, *flags)
        rows.append(score_row(name, outputs, references, seconds))

    say("The built-in rule's outputs, from the most confident down")
    records = by_confidence(pool)
    show_examples(records, references)
    say(f"{len(references)} test sentences ({corpus})")
    rows += half_rows(records, references)
    print(f"{'':<40}{'BLEU':>6}{'chrF':>6}{'seconds':>9}", *rows, sep="\n")
    print(f"\nDone in {time.perf_counter() - start:.0f} s. The model and pool are in {args.out}.")
    explain = "wumbr", "explain", pool, "--html", args.out / "check.html"
    print(f"To see why each line won: {shlex.join(map(str, explain))}")
    print("docs/tutorial.md goes on from here.")


if __name__ == "__main__":
    main()
