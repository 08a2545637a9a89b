"""TER, WER, CER, BERTScore and sentence embeddings, beside the libraries that define them.

    python benchmarks/speed/other_utilities.py DATA [--only edit-rates bertscore embedding]

DATA holds samples1024.txt, 1,024 distinct translations of one sentence, and tatoeba/. All times are
CPU seconds with one thread, so that a busy machine slows both sides alike.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "1"

import numpy as np
from measuring import timed

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings, rerank

SIZE = 80
BERT = "google-bert/bert-base-multilingual-cased"
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def timed_command(*words):
    """The CPU time of a whole Python command, and the lines that it prints."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, result.stdout.splitlines()


def wumbr_rerank(path, *flags):
    return timed_command(Path(sys.executable).with_name("wumbr"), "rerank", path, *flags)


def write_pools(path, pools):
    path.write_text("".join(f"{text}\n" for pool in pools for text in pool), encoding="utf-8")
    return path


def print_row(work, peer, theirs, ours):
    print(f"| {work} | {peer} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f}× |", flush=True)


def edit_rates(data, folder, pools=100, rows=10):
    """Ours is the whole command. The peer only scores, on part of one pool, and is scaled up."""
    import jiwer
    from sacrebleu.metrics import TER

    texts, rng = read_samples(data), random.Random(0)
    lists = [rng.sample(texts, SIZE) for _ in range(pools)]
    path, ter = write_pools(folder / "edits.txt", lists), TER()
    peers = {
        "ter": ("sacreBLEU", lambda text, reference: ter.sentence_score(text, [reference]).score),
        "wer": ("jiwer", lambda text, reference: 100 * jiwer.wer(reference, text)),
        "cer": ("jiwer", lambda text, reference: 100 * jiwer.cer(reference, text)),
    }
    for name, (peer, rate) in peers.items():
        pairs = product(lists[0][:rows], lists[0])
        theirs, rates = timed(lambda f=rate, pairs=pairs: [f(*pair) for pair in pairs])
        matrix = rerank(lists[0], utility=name, matrix=True).matrix
        np.testing.assert_allclose(matrix[:rows].ravel(), np.maximum(0, 100 - np.array(rates)))
        ours, _ = wumbr_rerank(path, "-n", SIZE, "--utility", name)
        print_row(f"`{name}`, {pools} pools of {SIZE}", peer, theirs * pools * SIZE / rows, ours)


def bertscore(data, folder, pools=4):
    """Whole commands on both sides. No two pools share a string, which would favour us."""
    texts = read_samples(data)
    lists = [texts[start : start + SIZE] for start in range(0, pools * SIZE, SIZE)]
    inputs = {
        SIZE: write_pools(folder / "pools.txt", lists),
        1: write_pools(folder / "one.txt", [texts[:1]]),
    }
    mbrs = f"-m mbrs.cli.decode --metric bertscore --metric.model_type {BERT}".split()
    mbrs += ["--metric.num_layers", "9", "--quiet", "true"]
    peer = {n: timed_command(*mbrs, "-n", n, path) for n, path in inputs.items()}
    for precision in ("float32", "bfloat16"):
        flags = "--utility", "bertscore", "--bertscore-model", BERT, "--neural-precision", precision
        ours = {n: wumbr_rerank(path, "-n", n, *flags) for n, path in inputs.items()}
        if precision == "float32" and ours[SIZE][1] != peer[SIZE][1]:
            sys.exit("mbrs disagrees with our winners")
        work = f"`bertscore` in {precision}, {pools} pools of {SIZE}"
        print_row(work, "mbrs", peer[SIZE][0], ours[SIZE][0])
        scoring = (each[SIZE][0] - each[1][0] for each in (peer, ours))
        print_row("the same, less start-up", "mbrs", *scoring)


def embedding(data, _folder, pools=40, size=10):
    """Without loading. The library encodes each source with its beam list, in one call."""
    from sentence_transformers import SentenceTransformer, util

    sources, texts = (
        (data / "tatoeba" / name).read_text(encoding="utf-8").splitlines()
        for name in ("source.en", "beam10.fr")
    )
    lists = [(sources[i], texts[i * size : (i + 1) * size]) for i in range(pools)]
    model = SentenceTransformer(MINILM, device="cpu")

    def library():
        vectors = [model.encode([source, *own]) for source, own in lists]
        return [100 * util.cos_sim(each[1:], each[:1])[:, 0].numpy() for each in vectors]

    theirs, expected = timed(library)
    for precision, error in ("float32", 1e-3), ("bfloat16", 1):
        settings = Settings("similarity", embedding_model=MINILM, neural_precision=precision)
        reranker = Reranker(settings, device="cpu")
        reranker.load_models()
        batch = [Pool(0, list(map(Hypothesis, own)), source) for source, own in lists]
        ours, decisions = timed(lambda r=reranker, batch=batch: r.decide(batch))
        np.testing.assert_allclose([each.utilities for each in decisions], expected, atol=error)
        work = f"`similarity` in {precision}, {pools} pools of {size}"
        print_row(work, "sentence-transformers", theirs, ours)


def read_samples(data):
    return (data / "samples1024.txt").read_text(encoding="utf-8").splitlines()


def main():
    parts = {"edit-rates": edit_rates, "bertscore": bertscore, "embedding": embedding}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    print("| Work | Peer | Peer, s | Ours, s | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            parts[name](args.data, Path(folder))


if __name__ == "__main__":
    main()
