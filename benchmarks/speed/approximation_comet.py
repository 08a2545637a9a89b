"""Times the approximations on one pool with a model of COMET-22's shape, beside those of mbrs.

    python benchmarks/speed/approximation_comet.py POOL

POOL is a pool file, whose first record is used. The weights are random, so nothing is said of
quality. The regression head has its real size. The encoder has 2 of the 24 layers, and its time is
multiplied by 12. Exact MBR is scaled up from 32 candidates. Times are CPU seconds with one thread.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from comet_utility import build_model, load_mbrs
from mbrs.decoders import DecoderAggregateMBR, DecoderCentroidMBR
from transformers import AutoTokenizer, XLMRobertaConfig

from fairseq_wumbr import Pool, Reranker, Settings
from fairseq_wumbr.formats.pool_file import read_pool_file

LAYERS, ALL_LAYERS, ROWS = 2, 24, 32


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def save_encoder(folder):
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    XLMRobertaConfig(
        len(tokenizer), num_hidden_layers=LAYERS, max_position_embeddings=514, **sizes
    ).save_pretrained(folder)
    return str(folder)


def ours(checkpoint, name, pool):
    """The times of the pairs and of the encoder. The second run finds all embeddings cached."""
    reranker = Reranker(Settings("comet", comet_model=checkpoint, approximate=name), device="cpu")
    first, second = (seconds(lambda: reranker.decide([pool])) for _ in range(2))
    return second, first - second


def peers(checkpoint, pool):
    metric, texts = load_mbrs(checkpoint), [each.text for each in pool.hypotheses]
    encoded = {}
    encoder = seconds(lambda: encoded.update({len(texts): metric.encode(texts)}))
    encoded[1] = metric.encode([pool.source])
    metric.encode = lambda sentences: encoded[len(sentences)]
    for name, kind in ("aggregation", DecoderAggregateMBR), ("centroids", DecoderCentroidMBR):
        decoder = kind(kind.Config(), metric)
        yield (
            f"mbrs {name}",
            (seconds(lambda d=decoder: d.decode(texts, texts, pool.source)), encoder),
        )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pool")
    pool = next(read_pool_file(parser.parse_args().pool)).pool
    distinct = list({each.text: each for each in pool.hypotheses}.values())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = str(build_model(folder, save_encoder(folder / "encoder")))
        band = Pool(0, distinct[:ROWS], pool.source, pool.hypotheses)
        pairs, encoder = ours(checkpoint, "exact", band)
        times = {"exact": (pairs * len(distinct) / ROWS, encoder)}
        times["prune"] = ours(checkpoint, "prune", pool)[0], encoder
        times["shortlist"] = ours(checkpoint, "shortlist", pool)
        times.update(peers(checkpoint, pool))

    print(f"{len(pool.hypotheses):,} hypotheses, {len(distinct):,} distinct\n")
    print("| Method | Pairs, s | Encoder, s | Whole, s |\n|---|--:|--:|--:|")
    for name, (pairs, encoder) in times.items():
        encoder *= ALL_LAYERS / LAYERS
        print(f"| {name} | {pairs:.1f} | {encoder:.0f} | {pairs + encoder:.0f} |")


if __name__ == "__main__":
    main()
