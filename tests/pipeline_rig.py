"""Small corpora and settings for the pipelines in examples/. Also makes their stages importable."""

import os
import random
import re
import signal
import subprocess
import sys
import time

from harness import ROOT, run

EXAMPLES = ROOT / "examples"
sys.path.append(str(EXAMPLES / "stages"))

WORDS = {
    "Hund": "dog",
    "Frau": "woman",
    "sieht": "sees",
    "roter": "red",
    "Ball": "ball",
    "spielt": "plays",
    "draußen": "outside",
    "<b>": "<b>",
}
CHINESE = dict(zip(WORDS, ["狗", "女人", "看见", "红色", "球", "玩", "外面", "，"], strict=True))
TEST_SIZE = 24

TINY = {
    "subwords": 90,
    "model_flags": "--arch transformer --encoder-layers 1 --decoder-layers 1 --dropout 0 "
    "--encoder-embed-dim 32 --encoder-ffn-embed-dim 32 --share-all-embeddings "
    "--encoder-attention-heads 2 --decoder-attention-heads 2 "
    "--encoder-normalize-before --decoder-normalize-before",
    "train_flags": "--max-tokens 100 --lr-scheduler inverse_sqrt --warmup-updates 10 "
    "--num-workers 0",
    "ivon_flags": "--lr 0.6",
    "max_epoch": 4,
    "first_snapshot_epoch": 2,
    "seeds": "1 2",
    "samples": 4,
    "decode_flags": "--max-len-b 12 --num-workers 0",
    "report_flags": "--neural none",
}
# The fewest fairseq processes that still make a report.
BARE = {
    "searches": "sampling",
    "posteriors": "mixture",
    "aggregations": "seq",
    "figures": "",
    "adam_flags": "",
    "extras": "",
}


def write_toy_corpus(folder, splits=("train", "val", "test_2016_flickr"), target="en"):
    """A word-for-word language pair, by default in Multi30k's file names."""
    rng = random.Random(0)
    folder.mkdir(parents=True)
    table, space, stop = (CHINESE, "", "。") if target == "zh" else (WORDS, " ", ".")
    for name, size in zip(splits, (600, 20, TEST_SIZE), strict=True):
        sources = [rng.choices(list(WORDS), k=rng.randint(4, 7)) for _ in range(size)]
        sides = {
            "de": [" ".join(words) + "." for words in sources],
            target: [space.join(table[word] for word in words) + stop for words in sources],
        }
        for language, lines in sides.items():
            text = "".join(f"{line}\n" for line in lines)
            (folder / f"{name}.{language}").write_text(text, encoding="utf-8")
    return folder


def write_own_corpus(folder, target="en"):
    return write_toy_corpus(folder, ("train", "valid", "test"), target)


def command(corpus, work, data, settings, *flags):
    overrides = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    words = [EXAMPLES / corpus / "run.sh", "--work", work, *overrides, *flags]
    words += ["--data", data] if data else []
    return ["env", f"PYTHON={sys.executable}", *map(str, words)]


def pipeline(corpus, work, data, settings, *flags, **options):
    return run(*command(corpus, work, data, settings, *flags), **options)


def unfinished(corpus, work, data, settings):
    """The names of the steps that a run would do."""
    lines = pipeline(corpus, work, data, settings, "--status").stdout.splitlines()
    paths = [line[8:].removeprefix(f"{work}/") for line in lines if not line.startswith("done")]
    return {path.rpartition(".")[0] for path in paths}


def kill_when(job, condition):
    """Start a pipeline, and kill it with all its processes once `condition` holds."""
    process = subprocess.Popen(command(*job, "--jobs", 1), start_new_session=True)
    try:
        wait_until(lambda: process.poll() is not None or condition(), 800)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def planned(corpus, *overrides, only=None):
    """The settings, the corpus and the steps of a shipped pipeline."""
    from corpora import find_corpus
    from plan import plan_steps
    from settings import load_settings

    settings = load_settings(EXAMPLES / corpus / "settings.ini", overrides)
    found = find_corpus(settings, None)
    return settings, found, plan_steps(settings, found, EXAMPLES / corpus / "paper.csv", only)


def report_of(work):
    """The Markdown report, without bold marks or the spaces that line up its columns."""
    text = (work / "report/report.md").read_text(encoding="utf-8")
    return re.sub(" +", " ", text.replace("**", ""))


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def lines_of(path):
    return path.read_text(encoding="utf-8").split("\n")[:-1]
