"""What each approximation of MBR with BERTScore costs and keeps, beside those of mbrs.

    python benchmarks/speed/approximation.py POOL [--peer-pools 2] [--no-peers]

POOL is a pool file with 1,024 samples for each source. Its first 256 make the smaller pools. The
gain is the winner's exact expected utility less that of a random hypothesis, summed over the pools
and over several orders of each. It is found by looking pairs up in the exact matrix. Times are CPU
seconds with one thread, on the real model, over our exact MBR's on the same pools. mbrs is slow,
so it is timed on the first few.
"""

import argparse
import os
import random
from collections import Counter, defaultdict
from functools import partial

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch
from mbrs.decoders import DecoderProbabilisticMBR, DecoderPruningMBR
from mbrs.metrics import Metric, MetricBERTScore
from measuring import timed

from fairseq_wumbr import Hypothesis, Pool, Settings, rerank
from fairseq_wumbr.formats.pool_file import read_pool_file
from fairseq_wumbr.mbr.expected_utility import Estimate
from fairseq_wumbr.mbr.objective import Objective
from fairseq_wumbr.utilities import pretrained as encoding
from fairseq_wumbr.utilities.protocol import Comparison

MODEL, LAYER = "sentence-transformers/all-MiniLM-L6-v2", 6
SIZES, ORDERS = (256, 1024), 4
OURS = ["prune:4", "prune:8", "prune:16", "shortlist:32", "shortlist:64", "shortlist:128"]
# Aggregation needs the tokens' vectors, so its choices cannot be looked up in the exact matrix.
AGGREGATIONS = ["aggregate:16", "aggregate:64", "aggregate:256"]
PEERS = {
    "mbrs pruning, alpha 0.99": (DecoderPruningMBR, {"alpha": 0.99}),
    "mbrs pruning, alpha 0.8": (DecoderPruningMBR, {"alpha": 0.8}),
    "mbrs low rank, 1/16": (DecoderProbabilisticMBR, {"reduction_factor": 16}),
    "mbrs low rank, 1/64": (DecoderProbabilisticMBR, {"reduction_factor": 64}),
}


class Table(Metric):
    """The exact matrix, as a utility of ours and as a metric of mbrs."""

    def __init__(self, texts, matrix):
        super().__init__(Metric.Config())
        self._places, self._matrix = {text: i for i, text in enumerate(texts)}, matrix

    def __call__(self, candidates, references, source):
        return self._matrix[np.ix_(self._find(candidates), self._find(references))]

    def _find(self, texts):
        return [self._places[text] for text in texts]

    def score(self, hypothesis, reference, source=None):
        return self.scores([hypothesis], [reference]).item()

    def scores(self, hypotheses, references, sources=None):
        return torch.tensor(self._matrix[self._find(hypotheses), self._find(references)] / 100)

    def pairwise_scores(self, hypotheses, references, source=None):
        return torch.tensor(self(hypotheses, references, source) / 100).float()


class EncodedBertScore(MetricBERTScore):
    """Encodes a pool beforehand, so that its decoders' times leave the encoder out."""

    def prepare(self, texts):
        self._encoded = super().encode(texts)

    def encode(self, sentences):
        return self._encoded


def peer_choice(name, metric, texts):
    decoder, fields = PEERS[name]
    return decoder(decoder.Config(**fields), metric).decode(texts, texts).idx[0]


class Benchmark:
    """`sums[size, method]` adds up the gains and the times, each beside exact MBR's."""

    def __init__(self, peers):
        self._peers = peers
        self._model = {"bertscore_model": f"{MODEL}:{LAYER}"}
        self._options = Settings("bertscore", **self._model).build_options(1, "cpu")
        self._objective("exact")
        self._bertscore = self._options.built["bertscore"]
        config = MetricBERTScore.Config(model_type=MODEL, num_layers=LAYER, cpu=True)
        self._peer = EncodedBertScore(config) if peers else None
        self.sums = defaultdict(Counter)
        self.confidence = defaultdict(list)

    def add(self, texts, time_peers):
        distinct = list(dict.fromkeys(texts))
        whole = {name: self._whole_time(name, texts) for name in OURS if "shortlist" in name}
        self._forget()
        encoder, _ = timed(lambda: self._bertscore.matrices([Comparison(distinct, distinct[:1])]))
        exact, (matrix,) = timed(lambda: self._bertscore.matrices([Comparison(distinct, distinct)]))
        table = Table(distinct, matrix)
        self._add_gains(texts, table)

        times = {name: (self._timed(name, texts)[0], encoder) for name in OURS}
        gains = table(distinct, texts, None).mean(axis=1)
        gains -= table(texts, texts, None).mean()
        for name in AGGREGATIONS:  # these are not random, so one order of the pool is enough
            seconds, (valuation,) = self._timed(name, texts)
            times[name] = seconds, encoder
            gain = gains[valuation.utilities.argmax()]
            self.sums[len(texts), name].update(gain=gain, exact_gain=gains.max())
        if time_peers and self._peers:
            own_encoder, _ = timed(partial(self._peer.prepare, texts))
            for name in self._peers:
                times[name] = timed(partial(peer_choice, name, self._peer, texts))[0], own_encoder
        for name, (pairs, encoding_time) in times.items():
            self.sums[len(texts), name].update(
                pairs=pairs,
                whole=whole.get(name, pairs + encoding_time),
                exact_pairs=exact,
                exact_whole=exact + encoder,
            )

    def _add_gains(self, texts, table):
        for seed in range(ORDERS):
            order = random.Random(seed).sample(texts, len(texts))
            exact = rerank(order, utility=table)
            gains = np.array(exact.utilities) - np.mean(exact.utilities)
            decisions = {name: rerank(order, utility=table, approximate=name) for name in OURS}
            winners = {name: each.ranking[0] for name, each in decisions.items()}
            winners |= {name: peer_choice(name, table, order) for name in self._peers}
            for name, winner in winners.items():
                self.sums[len(texts), name].update(gain=gains[winner], exact_gain=gains.max())
            for name, each in decisions.items():
                own, true = each.confidence, exact.confidence
                self.confidence[len(texts), name].append(
                    [own.best - true.best, own.mean - true.mean]
                )

    def _objective(self, name):
        return Objective(Settings("bertscore", approximate=name, **self._model), self._options)

    def _timed(self, name, texts):
        pool, objective = Pool(0, list(map(Hypothesis, texts))), self._objective(name)
        return timed(lambda: objective.values([Estimate(pool, Settings())], matrices=False))

    def _whole_time(self, name, texts):
        self._forget()
        return self._timed(name, texts)[0]

    def _forget(self):
        """Empty the cache of embeddings, by encoding one string while the cache's size is 0."""
        room, encoding.CACHE_BYTES = encoding.CACHE_BYTES, 0
        self._bertscore.matrices([Comparison([""], [""])])
        encoding.CACHE_BYTES = room


def results(sums):
    """The share of the gain that is kept, and the speed-ups without and with the encoder."""
    ratios = (sums[f"exact_{key}"] / sums[key] for key in ("pairs", "whole"))
    return 100 * sums["gain"] / sums["exact_gain"], *ratios


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pool")
    parser.add_argument("--peer-pools", type=int, default=2)
    parser.add_argument("--no-peers", action="store_true", help="leave mbrs's decoders out")
    args = parser.parse_args()
    peers = [] if args.no_peers else list(PEERS)
    benchmark = Benchmark(peers)
    for number, record in enumerate(read_pool_file(args.pool)):
        texts = [each.text for each in record.pool.hypotheses]
        for size in SIZES:
            benchmark.add(texts[:size], number < args.peer_pools)

    print("| Pool | Method | Gain kept | Pairs alone | Whole | Error of `best`, `mean` |")
    print("|--:|---|--:|--:|--:|--:|")
    for size in SIZES:
        for name in [*OURS, *AGGREGATIONS, *peers]:
            cells = "{:.1f}% | {:.2f}× | {:.2f}×".format(*results(benchmark.sums[size, name]))
            errors = benchmark.confidence[size, name]
            error = "{:.1f}, {:.1f}".format(*np.abs(errors).mean(axis=0)) if errors else ""
            print(f"| {size:,} | {name} | {cells} | {error} |")


if __name__ == "__main__":
    main()
