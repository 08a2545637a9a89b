"""How runs were trained, read from their checkpoints, so that defaults show too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from run_files import Run, trained_with

from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.learned import is_own_state
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

MODEL = (
    *("arch", "encoder_layers", "decoder_layers", "encoder_embed_dim", "encoder_ffn_embed_dim"),
    *("encoder_attention_heads", "encoder_normalize_before", "share_all_embeddings"),
    *("share_decoder_input_output_embed", "dropout"),
)
TRAINING = (
    *("criterion", "label_smoothing", "max_tokens", "batch_size", "update_freq", "sentence_avg"),
    *("lr_scheduler", "warmup_updates", "fp16", "amp"),
)
OPTIMIZER = (
    *("optimizer", "lr", "ess", "hess_init", "beta1", "beta2", "adam_betas", "adam_eps"),
    *("weight_decay", "clip_radius", "clip_norm", "mc_samples"),
)


def describe_runs(folders: Mapping[str, Path]) -> dict[str, str]:
    """The rows of the report's table. Runs with equal settings share a row."""
    groups: dict[tuple[str, str], list[str]] = {}
    lengths = []
    for name, folder in folders.items():
        state, run = read_checkpoint(folder / "best.pt"), Run.read(folder)
        flags = trained_with(state)
        if is_own_state(state.get("last_optimizer_state")):
            flags |= state["last_optimizer_state"]["settings"]  # with the number for `--ess auto`
        rows = {
            "Model": f"{_size(state['model'])}; {_spelled(flags, MODEL)}",
            "Training": _spelled(flags, TRAINING),
            "Optimizer": _spelled(flags, OPTIMIZER),
        }
        for row in rows.items():
            groups.setdefault(row, []).append(name)
        used = f"{state['optimizer_history'][-1]['num_updates']:,} updates"
        if run.best:
            used = f"epoch {run.best} of {max(run.scores)}, {used}"
        lengths.append(f"{name}: seed {flags.get('seed')}, {used}")

    table = {}
    for kind in ("Model", "Training", "Optimizer"):
        for (own_kind, text), names in groups.items():
            if own_kind == kind:
                table[kind if len(names) == len(folders) else f"{kind} of {', '.join(names)}"] = (
                    text
                )
    return {**table, "Checkpoints": "; ".join(lengths)}


def _size(weights: Mapping[str, Any]) -> str:
    """A tied tensor counts once. fairseq's buffers have one element each."""
    tensors = {tensor.data_ptr(): tensor.numel() for tensor in drop_shadows(weights).values()}
    text = f"{sum(size for size in tensors.values() if size > 1):,} parameters"
    if (table := weights.get("decoder.embed_tokens.weight")) is not None:
        text += f", {len(table):,} target symbols"
    return text


def _spelled(flags: Mapping[str, Any], names: Sequence[str]) -> str:
    """Leaves out what is switched off, but for a dropout of 0."""
    parts = []
    for name in names:
        value, words = flags.get(name), name.replace("_", " ")
        if value is True:
            parts.append(words)
        elif value or (name == "dropout" and value is not None):
            values = value if isinstance(value, list | tuple) else [value]
            texts = (f"{each:g}" if isinstance(each, float) else str(each) for each in values)
            parts.append(f"{words} {' '.join(texts)}")
    return ", ".join(parts)
