"""Tiny trained Transformers, and fairseq's generation commands run in this process."""

import contextlib
import copy
import functools
import io
import json
import random
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import torch
from fairseq.data import Dictionary, data_utils
from fairseq.dataclass.utils import (
    convert_namespace_to_omegaconf,
    omegaconf_no_object_check,
    overwrite_args_by_name,
)
from fairseq.models import ARCH_CONFIG_REGISTRY
from fairseq.models.transformer import TransformerModel
from fairseq.registry import REGISTRIES
from fairseq_cli import generate as generate_command

from fairseq_wumbr.decoding.cpu_ops import CpuOps
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.fast_engine import FastEngine, Group
from fairseq_wumbr.decoding.ops import Workspace
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Search, Vocabulary
from fairseq_wumbr.decoding.torch_ops import MASKED_ROWS, TorchOps
from fairseq_wumbr.plugin.generation.engines import describe, obstacle
from fairseq_wumbr_native import decoder as native

#: The index of each instruction set that this processor has, as `make_ops` takes it.
INSTRUCTION_SETS = range(len(native.SUPPORTED))


def dictionary(words):
    symbols = Dictionary()
    for index in range(words):
        symbols.add_symbol(f"w{index}")
    return symbols


def sentences(symbols, count, seed=0, left_pad=True):
    """Random padded sentences of 1 to 7 words, unknown ones among them."""
    rng = random.Random(seed)
    words = range(symbols.unk(), len(symbols))
    rows = [[*rng.choices(words, k=rng.randint(1, 7)), symbols.eos()] for _ in range(count)]
    return data_utils.collate_tokens(
        list(map(torch.tensor, rows)), symbols.pad(), left_pad=left_pad
    )


def untrained(symbols, **options):
    # Widths that are no multiple of a vector register, to reach the kernels' edge cases.
    sizes = {"embed_dim": 40, "ffn_embed_dim": 72, "attention_heads": 2, "layers": 2}
    defaults = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    args = Namespace(**{**defaults, "dropout": 0.0, **options})
    ARCH_CONFIG_REGISTRY["transformer"](args)
    task = Namespace(source_dictionary=symbols, target_dictionary=symbols)
    return TransformerModel.build_model(args, task)


@functools.cache
def copier(words=70, seed=0, updates=25, **options):
    """A model that has begun to learn to copy, loaded as from a checkpoint, and its dictionary."""
    torch.manual_seed(seed)
    symbols = dictionary(words)
    model = untrained(symbols, **options)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for update in range(updates):
        source, target = (sentences(symbols, 16, update, left) for left in (True, False))
        previous = torch.cat([torch.full((16, 1), symbols.eos()), target[:, :-1]], 1)
        logits, _ = model(source, None, previous)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, target, ignore_index=symbols.pad()).backward()
        optimizer.step()
    loaded = untrained(symbols, **options)
    loaded.load_state_dict(model.state_dict())
    return loaded.eval().requires_grad_(False), symbols


def make_ops(kind):
    """`kind` is an instruction set's index, or a device with `16` after it for half precision."""
    if isinstance(kind, int):
        return CpuOps(Workspace(torch.device("cpu"), torch.float32), kind)
    dtype = torch.float16 if kind.endswith("16") else torch.float32
    ops = TorchOps(Workspace(torch.device(kind.removesuffix("16")), dtype))
    if kind == "cpu":
        ops.masked_rows = MASKED_ROWS  # as on a GPU
    return ops


def engine_of(groups, ops):
    def group(models):
        assert obstacle(models[0]) is None
        placed = copy.deepcopy(models[0]).to(ops.work.device, ops.work.dtype)
        return Group(describe(placed), [model.state_dict for model in models])

    return FastEngine([group(models) for models in groups], ops)


def search_of(symbols, size, **options):
    vocabulary = Vocabulary(len(symbols), symbols.pad(), symbols.unk(), symbols.eos())
    return Search(vocabulary, size, **{"max_length": 20, **options})


def decode(groups, source, search, kind=-1, ids=None, max_tokens=12000, start=None, prefix=None):
    """What the fast decoder finds, by sentence and group."""
    ops = make_ops(kind)
    device = ops.work.device
    ids = torch.arange(len(source)) if ids is None else ids
    scheduler = Scheduler(engine_of(groups, ops), device, max_tokens)
    prefix = None if prefix is None else prefix.to(device)
    batch = Batch(ids.to(device), source.to(device), prefix, start=start)
    return scheduler.run(batch, [search])[0]


def token_lists(found):
    return [tuple(row[:n]) for row, n in zip(found.tokens.tolist(), found.lengths, strict=True)]


@dataclass(frozen=True)
class Run:
    printed: str
    pool: Path

    def lines(self, kind):
        """The fields after the id of each line of a kind, such as `D`, in source order."""
        rows = [line.split("\t") for line in self.printed.splitlines() if line[:2] == f"{kind}-"]
        return [row[1:] for row in sorted(rows, key=lambda row: int(row[0][2:]))]

    @property
    def outputs(self):
        return [text for _, text in self.lines("D")]

    @property
    def records(self):
        records = map(json.loads, self.pool.read_text().splitlines())
        return sorted(records, key=lambda record: record["id"])

    def hypotheses(self, key="text", member=None):
        return [
            [each[key] for each in record["hypotheses"] if member in (None, each.get("member"))]
            for record in self.records
        ]


def generate_words(data, paths, flags):
    paths = paths if isinstance(paths, list) else [paths]
    common = f"--dataset-impl raw -s src -t tgt --num-workers 0 --max-len-b 12 {flags}"
    device = [] if "--fp16" in flags else ["--cpu"]
    return [str(data), "--path", ":".join(map(str, paths)), *common.split(), *device]


def generate(data, paths, flags, pool):
    """What `fairseq-generate` does."""
    return run_generate(generate_words(data, paths, flags), pool)


def run_generate(words, pool):
    if "--mbr-aggregation" in words or "translation_mbr" in words:
        words = ["--mbr-output", str(pool), *words]
    parser = generate_command.options.get_generation_parser()
    args = generate_command.options.parse_args_and_arch(parser, words)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        generate_command.main(configuration(args))
    return Run(printed.getvalue(), pool)


_composed = {}


def configuration(args):
    """hydra takes a second to compose a configuration, so it does one for each kind of run.

    test_commands.py checks that a real command gives the same output.
    """
    flags = dict(vars(args))
    kind = args.task, frozenset(flags), *map(flags.get, REGISTRIES)
    if kind not in _composed:
        _composed[kind] = flags, convert_namespace_to_omegaconf(args)
    first, cfg = _composed[kind]
    cfg = copy.deepcopy(cfg)
    with omegaconf_no_object_check():
        cfg.task = copy.deepcopy(cfg.task)  # omegaconf 2.3 would share it between the copies
    overwrite_args_by_name(cfg, {name: flags[name] for name in flags if flags[name] != first[name]})
    return cfg
