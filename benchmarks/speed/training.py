"""IVON's cost in training, beside fairseq's Adam and the ivon-opt package.

    python benchmarks/speed/training.py [--threads 2] [--device cuda]

It needs no data: the time of an update does not depend on which tokens a batch holds. A whole
update is one call of fairseq's `Trainer.train_step`, logging included. A round has 16 of them, so
that IVON's mean includes one mirrored pair. An optimizer step is a draw, the return to the mean and
the update, on gradients that are already there. The two sides take turns; the table has the median
of each side's times, and the median of the rounds' ratios.
"""

import argparse
import ctypes
import logging
import statistics
import sys
import time
import warnings
from dataclasses import dataclass

import ivon
import torch
from fairseq import options
from fairseq.data import Dictionary, LanguagePairDataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer

import fairseq_wumbr.plugin  # noqa: F401
from fairseq_wumbr.posterior.hyperparameters import Hyperparameters
from fairseq_wumbr.posterior.ivon import IVON

SENTENCE_LENGTH = 20
# The defaults mirror one update in so many, in a run of this length. --ess stands in for a corpus.
MIRROR_INTERVAL = 16
IVON_FLAGS = "--optimizer ivon --ess 1e8 --max-update 100000"
# For the step beside ivon-opt, which has the plain estimator. None of them changes the time.
SETTINGS = {
    "ess": 1e7,
    "hess_init": 1e-3,
    "beta1": 0.9,
    "beta2": 0.9995,
    "weight_decay": 1e-5,
    "clip_radius": 0.01,
}


@dataclass(frozen=True)
class Model:
    flags: str
    vocabularies: tuple[int, int]
    tokens: int  # in a batch
    rounds: int


MODELS = {
    "small": Model(
        "--arch transformer --share-all-embeddings --dropout 0"
        + "".join(
            f" --{side}-layers 2 --{side}-embed-dim 128 --{side}-ffn-embed-dim 512"
            f" --{side}-attention-heads 4 --{side}-normalize-before"
            for side in ("encoder", "decoder")
        ),
        vocabularies=(4000, 4000),
        tokens=2048,
        rounds=5,  # enough to include one computation of the log's diagnostics
    ),
    "transformer_iwslt_de_en": Model(
        "--arch transformer_iwslt_de_en --share-decoder-input-output-embed --dropout 0.3",
        vocabularies=(8848, 6632),
        tokens=4096,
        rounds=2,
    ),
}


def keep_freed_memory():
    """glibc returns large blocks to the system at once, which slows the peers more than us."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def dictionary(size):
    result = Dictionary()
    for index in range(size - len(result)):
        result.add_symbol(str(index))
    return result


def build_trainer(model, optimizer, device):
    flags = f"data {model.flags} {optimizer} --max-tokens {model.tokens}".split()
    flags += ["--cpu"] if device == "cpu" else ["--distributed-world-size", "1"]
    args = options.parse_args_and_arch(options.get_training_parser(), flags)
    cfg = convert_namespace_to_omegaconf(args)
    task = TranslationTask(cfg.task, *map(dictionary, model.vocabularies))
    return Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))


def whole_updates(model, device, tokens):
    """Two functions that each make a round of updates: ours and Adam's."""
    ours = build_trainer(model, IVON_FLAGS, device)
    adam = build_trainer(model, "--optimizer adam --lr 0.0001", device)
    count = (tokens or model.tokens) // SENTENCE_LENGTH
    source, target = (torch.randint(4, n, (count, SENTENCE_LENGTH)) for n in model.vocabularies)
    source[:, -1] = target[:, -1] = ours.task.tgt_dict.eos()
    sizes = [SENTENCE_LENGTH] * count
    data = LanguagePairDataset(source, sizes, ours.task.src_dict, target, sizes, ours.task.tgt_dict)
    batch = data.collater([data[index] for index in range(count)])

    def make_round(trainer):
        for _ in range(MIRROR_INTERVAL):
            trainer.train_step([batch])

    return lambda: make_round(ours), lambda: make_round(adam)


def optimizer_steps(device):
    """Our optimizer step and ivon-opt's on the larger model, and its number of parameters."""
    model = build_trainer(MODELS["transformer_iwslt_de_en"], IVON_FLAGS, device).model
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    parameters = list(weights.values())
    copies = [torch.nn.Parameter(weight.detach().clone()) for weight in parameters]
    gradients = [1e-4 * torch.randn_like(weight) for weight in parameters]
    ours = IVON(parameters, 0.01, Hyperparameters(**SETTINGS))
    ours.bind(weights, seed=1)
    theirs = ivon.IVON(copies, lr=0.01, rescale_lr=False, **SETTINGS)

    def backward(tensors):
        """Runs the tensors' hooks as a backward pass does, and allocates nothing."""
        torch.autograd.grad(tensors, tensors, gradients)
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = gradient

    def our_step():
        before = ours.slots[-1].hess.clone()
        with ours.sampled_weights():
            backward(parameters)
        ours.count(1)
        ours.step()
        if ours.slots[-1].hess.equal(before):
            raise RuntimeError("the step did not reach the Hessian, so its time means nothing")

    def their_step():
        with theirs.sampled_params(train=True):
            backward(copies)
        theirs.step()

    return our_step, their_step, sum(weight.numel() for weight in parameters)


def race(ours, peer, rounds, clock):
    """Our median time, the peer's, and the median of ours over the peer's, after a warm-up."""
    times = {ours: [], peer: []}
    for turn in range(1 + rounds):
        for work in (ours, peer) if turn % 2 else (peer, ours):
            start = clock()
            work()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[work].append(clock() - start)
    our_times, peer_times = times[ours][1:], times[peer][1:]
    ratios = [mine / other for mine, other in zip(our_times, peer_times, strict=True)]
    return map(statistics.median, (our_times, peer_times, ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=[*MODELS, "step"], help="run one row")
    parser.add_argument("--rounds", type=int, help="timed rounds of each row")
    parser.add_argument("--tokens", type=int, help="tokens in a batch, instead of each model's own")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="count this process's CPU time, for a busy machine; use it with --threads 1",
    )
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    keep_freed_memory()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    clock = time.process_time if args.cpu_time else time.perf_counter

    def row(work, peer_name, ours, peer, result):
        print(f"| {work} | {peer_name} | {1000 * peer:,.0f} | {1000 * ours:,.0f} | {result} |")

    print(f"{args.device}, {args.threads} threads, torch {torch.__version__}\n")
    print("| Work | Peer | Peer, ms | Ours, ms | Result |\n|---|---|--:|--:|---|")
    for name, model in MODELS.items():
        if args.only in (None, name):
            updates = whole_updates(model, args.device, args.tokens)
            ours, adam, ratio = race(*updates, args.rounds or model.rounds, clock)
            work = f"whole update, {name}, {args.tokens or model.tokens:,} tokens"
            ours, adam = ours / MIRROR_INTERVAL, adam / MIRROR_INTERVAL
            row(work, "fairseq's Adam", ours, adam, f"{ratio:.3f}× its time")
            del updates
    if args.only in (None, "step"):
        *steps, size = optimizer_steps(args.device)
        ours, theirs, ratio = race(*steps, args.rounds or 9, clock)
        work = f"optimizer step with its draw, {size:,} parameters"
        row(work, "ivon-opt", ours, theirs, f"{1 / ratio:.1f}× as fast")


if __name__ == "__main__":
    main()
