"""The ways of training that IVON cannot serve, refused before any work is done."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.training.settings import read_request
from fairseq_wumbr.plugin.training.train_step import explaining_memory

_TORCHRUN = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"}

_SHARDS = "it splits the weights or the optimizer between ranks; train data-parallel instead"
_DRIFTS = "it lets each rank keep weights of its own, and so a posterior of its own"
_COARSE = "bfloat16 rounds much of the noise away; use --fp16 or --amp"

# The option's group, name and refused value, then the flag and reason to show.
# --bf16 comes before --tpu because fairseq switches on the one with the other.
_REFUSED: tuple[tuple[str, str, Any, str, str], ...] = (
    (
        "distributed_training",
        "ddp_backend",
        "fully_sharded",
        "--ddp-backend fully_sharded",
        _SHARDS,
    ),
    ("distributed_training", "zero_sharding", "os", "--zero-sharding os", _SHARDS),
    ("distributed_training", "pipeline_model_parallel", True, "--pipeline-model-parallel", _SHARDS),
    ("distributed_training", "ddp_backend", "slowmo", "--ddp-backend slowmo", _DRIFTS),
    ("optimization", "use_bmuf", True, "--use-bmuf", _DRIFTS),
    ("common", "memory_efficient_bf16", True, "--memory-efficient-bf16", _COARSE),
    ("common", "bf16", True, "--bf16", _COARSE),
    ("common", "tpu", True, "--tpu", "it runs on CPUs and CUDA GPUs only"),
    (
        "common",
        "memory_efficient_fp16",
        True,
        "--memory-efficient-fp16",
        "it keeps no fp32 copy of the mean; use --fp16",
    ),
    (
        "checkpoint",
        "write_checkpoints_asynchronously",
        True,
        "--write-checkpoints-asynchronously",
        "a run killed while it saves could not be resumed",
    ),
)


def uses_ivon(cfg: Any) -> bool:
    """Whether IVON is the optimizer, or a part of a composite one."""
    optimizer = getattr(cfg, "optimizer", None)
    if getattr(optimizer, "_name", None) == "composite":
        return any(map(uses_ivon, getattr(optimizer, "groups", {}).values()))
    return getattr(optimizer, "_name", None) == "ivon"


def check_and_launch(call_main: Callable[..., None], cfg: Any, *args: Any, **kwargs: Any) -> None:
    """Here a refusal is printed once, before fairseq starts a process for each GPU."""
    if not uses_ivon(cfg):
        call_main(cfg, *args, **kwargs)
        return
    with explaining_memory():
        check_modes(cfg)
        _check_ranks(cfg)
        call_main(cfg, *args, **kwargs)


def check_modes(cfg: Any) -> None:
    if cfg.optimizer._name == "composite":
        raise _refusal("--optimizer composite", "it must train every parameter itself")
    for group, option, value, flag, reason in _REFUSED:
        if cfg[group][option] == value:
            raise _refusal(flag, reason)
    if cfg.common.model_parallel_size > 1:
        raise _refusal("--model-parallel-size", _SHARDS)
    if getattr(cfg.model, "base_layers", 0):
        raise _refusal("--base-layers", _SHARDS)
    if cfg.common.quantization_config_path is not None:
        raise _refusal("--quantization-config-path", "it replaces parameters during training")
    if cfg.checkpoint.no_save_optimizer_state and not cfg.checkpoint.no_save:
        raise _refusal(
            "--no-save-optimizer-state",
            "the posterior is in that state; `wumbr export` makes smaller files afterwards",
        )
    read_request(cfg)


def _refusal(flag: str, reason: str) -> WumbrError:
    return WumbrError(f"IVON cannot train with {flag}: {reason}")


def _check_ranks(cfg: Any) -> None:
    """fairseq starts ranks itself only on GPUs, and its default backend needs them too."""
    if torch.cuda.is_available() and not cfg.common.cpu:
        return
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return  # a script has connected the ranks itself, and fairseq uses its backend
    ranks = cfg.distributed_training
    by_torchrun = os.environ.keys() >= _TORCHRUN
    launched = by_torchrun or ranks.distributed_init_method or ranks.distributed_port > 0
    if not launched and ranks.distributed_world_size == 1:
        return
    can_start = launched or ranks.distributed_world_size <= torch.cuda.device_count()
    if not can_start or ranks.distributed_backend == "nccl":
        raise WumbrError(
            "data-parallel training on CPUs needs torchrun and --distributed-backend gloo;"
            " for one process, run fairseq-train itself with --distributed-world-size 1"
        )


def data_parallel(module: Any, **options: Any) -> DistributedDataParallel:
    """fairseq's default --ddp-backend always names a GPU, which torch refuses for a CPU model."""
    if next(module.parameters()).is_cpu:
        options |= {"device_ids": None, "output_device": None}
    return DistributedDataParallel(module, **options)
