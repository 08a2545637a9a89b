"""BLEU and chrF for all pairs, beside sacreBLEU, mbrs and fastChrF.

    python benchmarks/speed/bleu_and_chrf.py DATA [--threads 2]

DATA holds samples1024.txt, 1,024 distinct translations of one sentence from fastChrF's repository.
Each pool is 80 of them. Our time for a command includes starting Python, reading and printing; a
peer's covers only its scoring call, on the first few pools, scaled up. Each time is the best of
three. sacreBLEU has one thread, the others as many as we do.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

POOLS, SIZE = 1000, 80


def best_of_three(work):
    """The shortest time, and what the work returned."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def wumbr_rerank(*args):
    command = [Path(sys.executable).with_name("wumbr"), "rerank", *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout


def peers(threads):
    """For each peer: our name for its utility, the pools to time it on, and pools → matrices."""
    from fastchrf import pairwise_chrf
    from mbrs.metrics import MetricBLEU
    from sacrebleu.metrics import BLEU

    sacrebleu = BLEU(effective_order=True)
    mbrs = MetricBLEU(MetricBLEU.Config(num_workers=threads))

    def pair_by_pair(pools):
        return [
            [[sacrebleu.sentence_score(c, [r]).score for r in pool] for c in pool] for pool in pools
        ]

    return {
        "sacreBLEU": ("bleu", 2, pair_by_pair),
        "mbrs": ("bleu", 2, lambda pools: [mbrs.pairwise_scores(p, p).numpy() for p in pools]),
        "fastChrF": ("chrf", 10, lambda pools: pairwise_chrf(pools, pools)),
    }


def check_winners(output, pools, matrices):
    """Ours must be the peer's best, up to the peer's precision (mbrs has 32 bits)."""
    for winner, pool, matrix in zip(output.splitlines(), pools, matrices, strict=False):
        scores = np.mean(matrix, axis=1)
        if scores[pool.index(winner)] < scores.max() - 1e-4:
            sys.exit(f"the peer disagrees with our winner: {winner}")


def print_row(work, peer, theirs, ours):
    print(f"| {work} | {peer} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.0f}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(args.threads)

    from fairseq_wumbr.utilities.lexical import Bleu, Chrf
    from fairseq_wumbr.utilities.protocol import Comparison

    samples = args.data / "samples1024.txt"
    texts = samples.read_text(encoding="utf-8").splitlines()
    rng = random.Random(0)
    pools = [rng.sample(texts, SIZE) for _ in range(POOLS)]
    utilities = {"bleu": Bleu(threads=args.threads), "chrf": Chrf(threads=args.threads)}
    scorers = peers(args.threads)

    print("| Work | Peer | Peer (s) | Ours (s) | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pools.txt")
        path.write_text("".join(f"{text}\n" for pool in pools for text in pool), encoding="utf-8")
        for peer, (name, count, score) in scorers.items():
            theirs, matrices = best_of_three(lambda s=score, n=count: s(pools[:n]))
            theirs /= count

            one = [Comparison(pools[0], pools[0])]
            ours, (matrix,) = best_of_three(lambda u=utilities[name], b=one: u.matrices(b))
            np.testing.assert_allclose(matrix, matrices[0], atol=1e-4)
            print_row(f"{SIZE} × {SIZE} matrix, {name}", peer, theirs, ours)

            ours, output = best_of_three(
                lambda u=name: wumbr_rerank(path, "-n", SIZE, "--utility", u)
            )
            check_winners(output, pools, matrices)
            work = f"`wumbr rerank`, {POOLS:,} pools of {SIZE}, {name}"
            print_row(work, f"{peer}, scaled from {count} pools", theirs * POOLS, ours)

    # This one is long enough to time once.
    start = time.perf_counter()
    matrices = scorers["fastChrF"][2]([texts])
    theirs = time.perf_counter() - start
    ours, output = best_of_three(
        lambda: wumbr_rerank(samples, "-n", len(texts), "--utility", "chrf")
    )
    check_winners(output, [texts], matrices)
    print_row(f"`wumbr rerank`, one pool of {len(texts):,}, chrf", "fastChrF", theirs, ours)


if __name__ == "__main__":
    main()
