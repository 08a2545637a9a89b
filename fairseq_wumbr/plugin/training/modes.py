"""The ways of training that IVON cannot serve, refused before any work is done."""

from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.training import auto_ess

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
    auto_ess.hyperparameters(cfg.optimizer)
    if cfg.optimizer.mc_samples < 1:
        raise WumbrError(f"IVON needs --mc-samples to be 1 or more, not {cfg.optimizer.mc_samples}")


def _refusal(flag: str, reason: str) -> WumbrError:
    return WumbrError(f"IVON cannot train with {flag}: {reason}")
