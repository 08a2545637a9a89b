"""Tiny runs of fairseq's real training code, in this process, and fixtures built from them."""

import copy
import functools
import logging
import random

import fairseq_cli.train
import pytest
import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass.utils import (
    convert_namespace_to_omegaconf,
    omegaconf_no_object_check,
    overwrite_args_by_name,
)
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import metrics
from fairseq.models import BaseFairseqModel
from fairseq.trainer import Trainer

import fairseq_wumbr.plugin  # noqa: F401
from fairseq_wumbr.posterior.checkpoint import read_checkpoint

WORDS = [f"w{index}" for index in range(20)]
COMMON = (
    "--cpu --distributed-world-size 1 --num-workers 0 --log-format simple --dataset-impl raw"
    " --no-epoch-checkpoints"
)
# Post-norm with ReLU, in which fairseq 0.12.2 runs a loaded encoder on its shadow weights.
MODEL = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --share-all-embeddings"
    " --encoder-embed-dim 16 --decoder-embed-dim 16 --encoder-ffn-embed-dim 32"
    " --decoder-ffn-embed-dim 32 --encoder-attention-heads 2 --decoder-attention-heads 2"
    " --source-lang src --target-lang tgt --batch-size 8"
)
SCHEDULE = "--lr-scheduler inverse_sqrt --warmup-updates 4"
# The defaults of release 0.1, so that a test's model does not depend on the length of its run.
RELEASED_DEFAULTS = (
    "--ess 1e7 --hess-init 1e-3 --beta1 0.9 --beta2 0.9995 --weight-decay 1e-5 --clip-radius 0.01"
    " --hessian-estimator plain"
)
IVON = f"--optimizer ivon --lr 0.15 {RELEASED_DEFAULTS}"
MIRRORED = {"hessian_estimator": "mirrored", "mirror_interval": 2}
ADAM = "--optimizer adam --lr 0.002"


def write_corpus(folder):
    """Sentences to reverse, for translation and, without the language suffix, language modelling.

    The 104 training pairs make 13 batches, which neither two ranks nor --update-freq 2 divide.
    """
    generator = random.Random(0)
    for name in ("dict", "dict.src", "dict.tgt"):
        (folder / f"{name}.txt").write_text("".join(f"{word} 1\n" for word in WORDS))
    for split, size in {"train": 104, "valid": 8, "test": 8}.items():
        sentences = [generator.choices(WORDS, k=generator.randint(4, 7)) for _ in range(size)]
        for suffix, order in {"": 1, ".src-tgt.src": 1, ".src-tgt.tgt": -1}.items():
            lines = (" ".join(sentence[::order]) + "\n" for sentence in sentences)
            (folder / f"{split}{suffix}").write_text("".join(lines))
    return folder


def command_line(data, save_dir, flags, model=MODEL):
    return [str(data), "--save-dir", str(save_dir), *f"{COMMON} {model} {SCHEDULE} {flags}".split()]


def parse_args(arguments):
    return options.parse_args_and_arch(options.get_training_parser(), list(arguments))


@functools.cache
def _composed(*arguments):
    return vars(parse_args(arguments)), convert_namespace_to_omegaconf(parse_args(arguments))


def _copy(cfg):
    cfg = copy.deepcopy(cfg)
    with omegaconf_no_object_check():
        cfg.model = copy.deepcopy(cfg.model)  # omegaconf 2.3 would share it between the copies
    return cfg


def parse(arguments, model=MODEL):
    """hydra takes a second to compose a configuration, so it does one for each kind of run."""
    args = parse_args(arguments)
    kind = f"--optimizer {args.optimizer} --lr-scheduler {args.lr_scheduler}"
    base, cfg = _composed("data", *f"{COMMON} {model} {kind} --criterion {args.criterion}".split())
    cfg = _copy(cfg)
    overwrite_args_by_name(cfg, {k: v for k, v in vars(args).items() if v != base.get(k)})
    return cfg


def train(data, save_dir, flags, model=MODEL):
    """What `fairseq-train` does; returns the path of the last checkpoint."""
    # fairseq keeps these between calls, where a new process would not.
    vars(checkpoint_utils.save_checkpoint).clear()
    vars(fairseq_cli.train.should_stop_early).clear()
    cfg = parse(command_line(data, save_dir, flags, model), model)
    distributed_utils.call_main(cfg, fairseq_cli.train.main)
    return save_dir / "checkpoint_last.pt"


def learned(path):
    """The mean, Hessian and momentum in a checkpoint, as one flat dict with the step count."""
    state = read_checkpoint(path)
    optimizer = state["last_optimizer_state"]
    result = {"steps": torch.tensor(optimizer["steps"])}
    for name in optimizer["hess"]:
        result[f"mean {name}"] = state["model"][name].clone()
        result[f"hess {name}"] = optimizer["hess"][name].clone()
        result[f"momentum {name}"] = optimizer["momentum"][name].clone()
    return result


def stops(path):
    """The updates after which the run was saved and then resumed, and last the one in `path`.

    A run that quietly started afresh would otherwise pass for one that resumed exactly.
    """
    return [entry["num_updates"] for entry in read_checkpoint(path)["optimizer_history"]]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def snapshot(trainer):
    """Copies of a live optimizer's tensors, each kind as one vector."""
    slots = trainer.optimizer.optimizer.slots
    return {
        part: torch.cat([getattr(slot, part).detach().reshape(-1) for slot in slots])
        for part in ("weight", "mean", "hess", "momentum")
    }


@functools.cache
def _base_config():
    return parse(["unused", *f"{COMMON} {MODEL} {IVON} --dropout 0".split()])


def config(**groups):
    """A constant learning rate and the defaults, changed as in `config(common={"fp16": True})`."""
    cfg = _copy(_base_config())
    for group, changes in groups.items():
        for option, value in changes.items():
            cfg[group][option] = value
    return cfg


def translation_trainer(data, **groups):
    """A real Trainer around the tiny Transformer, and a function from sentence ids to a batch."""
    cfg = config(task={"data": str(data)}, **groups)
    metrics.reset()
    torch.manual_seed(0)
    task = tasks.setup_task(cfg.task)
    task.load_dataset("train")
    dataset = task.dataset("train")
    criterion = task.build_criterion(cfg.criterion)
    criterion.sentence_avg = cfg.optimization.sentence_avg
    trainer = Trainer(cfg, task, task.build_model(cfg.model), criterion)
    return trainer, lambda ids: dataset.collater([dataset[index] for index in ids])


CURVATURES = (0.1, 10.0)


class Bowl(BaseFairseqModel):
    """A quadratic loss whose Hessian is 0.1 in one tensor and 10 in the other."""

    def __init__(self):
        super().__init__()
        self.flat = torch.nn.Parameter(torch.full((20, 20), 0.5))
        self.steep = torch.nn.Parameter(torch.full((400,), 0.5))

    def forward(self):
        parts = zip(CURVATURES, (self.flat, self.steep), strict=True)
        return sum(curvature / 2 * weight.float().square().sum() for curvature, weight in parts)


class SummedLoss(FairseqCriterion):
    """The model's loss once for each of `size` examples. A batch can ask for trouble."""

    def forward(self, model, sample):
        loss = model() * sample["size"] * sample.get("factor", 1)
        if sample.get("out_of_memory"):
            loss.backward()
            raise RuntimeError("CUDA out of memory")
        return loss, sample["size"], {"loss": loss.detach(), "ntokens": 1, "nsentences": 1}

    @staticmethod
    def logging_outputs_can_be_summed():
        return True

    @staticmethod
    def reduce_metrics(logging_outputs):
        metrics.log_scalar("loss", sum(log["loss"] for log in logging_outputs))


def toy_trainer(model=None, criterion=SummedLoss, **groups):
    """A real Trainer, by default around a `Bowl` and with settings that learn it in 120 updates."""
    settings = {"ess": 100.0, "hess_init": 1.0, "beta2": 0.95, "clip_radius": 1.0}
    cfg = config(**groups | {"optimizer": settings | groups.get("optimizer", {})})
    metrics.reset()
    task = tasks.FairseqTask(cfg.task)
    return Trainer(cfg, task, model or Bowl(), criterion(None))


def assert_learns_the_bowl(trainer, batches):
    for _ in range(120):
        trainer.train_step(batches)
    flat, steep = trainer.optimizer.optimizer.slots
    for slot, curvature in zip((flat, steep), CURVATURES, strict=True):
        assert slot.hess.mean().item() == pytest.approx(curvature, rel=0.15)
        assert slot.mean.mean().abs().item() < 0.2  # from 0.5


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def ivon_checkpoint(corpus, tmp_path_factory):
    """Twenty updates, with a β₂ low enough for the Hessian to count as learned."""
    return train(corpus, tmp_path_factory.mktemp("ivon"), f"{IVON} --beta2 0.98 --max-update 20")


@pytest.fixture(scope="session")
def adam_checkpoint(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("adam"), f"{ADAM} --max-update 20")


@pytest.fixture
def logs(caplog, monkeypatch):
    """`caplog`, even after a `wumbr` command has taken over our logger in this process."""
    logger = logging.getLogger("fairseq_wumbr")
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "handlers", [])
    caplog.set_level(logging.INFO)
    return caplog


class RunsCode:
    """Unpickling one of these creates the file `marker`."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def spoil(checkpoint, how, path):
    """Write a bad copy of `checkpoint`. If it runs code, the file `ran` appears beside it."""
    data = bytearray(checkpoint.read_bytes())
    if how == "truncated":
        path.write_bytes(data[: len(data) // 2])
    elif how == "flipped bit":
        weights = read_checkpoint(checkpoint)["model"]["decoder.layers.0.fc1.weight"]
        data[data.index(weights.numpy().tobytes()) + 100] ^= 1
        path.write_bytes(data)
    else:
        state = read_checkpoint(checkpoint) | {"note": RunsCode(path.with_name("ran"))}
        torch.save(state, path, _use_new_zipfile_serialization=how == "malicious")
    return path


SPOILED = {
    "truncated": "cut short, damaged",
    "flipped bit": "cut short, damaged",
    "malicious": r"names _?io\.open, which could run code",
    "malicious, old format": r"names _?io\.open, which could run code",
}


def code_that_makes(marker):
    """A setting that is a valid list of cutoffs, and makes the folder `marker` on the way."""
    return f"__import__('os').mkdir({str(marker)!r}) or [8]"


def edited(checkpoint, path, edit):
    """Write a copy of `checkpoint` after `edit` has changed its state."""
    state = read_checkpoint(checkpoint)
    edit(state)
    torch.save(state, path)
    return path
