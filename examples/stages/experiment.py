"""Gathers outputs and costs into a folder that `wumbr report` reads, on this machine or another.

plan.py has written a draft of experiment.json. This adds what only the finished steps can tell.
"""

import json
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from log_warnings import read_warnings, summarise
from parallel_text import write_lines
from plan import POOL, RULE, SUMMARY
from run_files import Run, trained_with
from steps import DONE, LOG, SKIPPED, STDOUT

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.report.experiment import MANIFEST, Experiment, System

INPUTS, FILES = Path("in"), Path("files")
# The flags that Table 5 shows, by its rows.
SHOWN_FLAGS = {
    "Model": "arch encoder_layers decoder_layers encoder_embed_dim encoder_ffn_embed_dim "
    "encoder_attention_heads encoder_normalize_before share_all_embeddings "
    "share_decoder_input_output_embed dropout",
    "Training": "criterion label_smoothing max_tokens batch_size update_freq sentence_avg "
    "lr_scheduler warmup_updates fp16 amp",
    "Optimizer": "optimizer lr ess hess_init beta1 beta2 adam_betas adam_eps weight_decay "
    "clip_radius clip_norm mc_samples hessian_estimator",
}


def keep(path: Path, name: str) -> str | None:
    """Copy a file into the experiment, if it exists. Returns the path of the copy."""
    return str(shutil.copyfile(path, FILES / name)) if path.exists() else None


def leave_out_skipped(experiment: Experiment) -> None:
    """Snapshots are skipped if training stopped too early. No other row is tested against them."""

    def was_made(step: str) -> bool:
        return not (INPUTS / step / SKIPPED).exists()

    systems = {
        name: each for name, each in experiment.systems.items() if was_made(f"rerank/{name}")
    }
    experiment.systems = systems
    experiment.greedy = {name: step for name, step in experiment.greedy.items() if was_made(step)}
    experiment.diversity = [point for point in experiment.diversity if point.system in systems]
    for table in experiment.tables:
        table.rows = [row for row in table.rows if row.system in systems]


def complete(system: System, name: str, source: dict[str, Any]) -> None:
    reranked, shards = INPUTS / "rerank" / name, [INPUTS / step for step in source["decoded_by"]]
    shutil.copyfile(reranked / STDOUT, system.output)
    system.pool = keep(reranked / POOL, f"{name}.jsonl.gz")
    summary = json.loads((reranked / SUMMARY).read_bytes())
    system.signature, system.comparisons = summary["signature"], summary["comparisons"]

    own, *decoding = (json.loads((folder / DONE).read_bytes()) for folder in (reranked, *shards))
    system.prorated = source["share"] < 1
    if not any(each["resumed"] for each in decoding):  # a killed attempt has recorded no time
        for key in ("seconds", "cpu_seconds"):
            shared = source["share"] * sum(each[key] for each in decoding)
            setattr(system, key, round(own[key] + shared, 2))
    if source["tokenised"]:
        system.tokenised = str(FILES / f"{name}.tokenised.txt")
        outputs = list(read_lines(system.output))
        write_lines(system.tokenised, tokens_of(outputs, [shard / STDOUT for shard in shards]))


def tokens_of(outputs: Sequence[str], logs: Sequence[Path]) -> list[str]:
    """Each output as fairseq's H- line has it. The D- line after that one has its plain text."""
    found: dict[int, str] = {}
    tokens = ""
    for log in logs:
        for line in read_lines(log, 1_000_000):
            if match := re.fullmatch(r"([HD])-(\d+)\t[^\t]*\t(.*)", line):
                kind, index, text = match[1], int(match[2]), match[3]
                if kind == "H":
                    tokens = text
                elif text == outputs[index]:
                    found.setdefault(index, tokens)
    return [found[index] for index in range(len(outputs))]


def reference_tokens(target: str) -> list[str]:
    """The test set as fairseq's T- lines have it. The paper's corpora are German and English."""
    from read_binarised import Binarised

    languages = ("de", "en") if target == "en" else ("en", "de")
    return Binarised(INPUTS / "prepare/bin", languages, ["--remove-bpe"]).text("test", target)


def describe_training(steps: Sequence[str]) -> dict[str, str]:
    """The rows of Table 5. They are read from the checkpoints, so that defaults show too."""
    from fairseq_wumbr.posterior.checkpoint import read_checkpoint
    from fairseq_wumbr.posterior.learned import is_own_state

    names = [step for step in steps if step.startswith(("train/", "extend/long"))]
    runs_with: dict[str, dict[str, list[str]]] = {row: {} for row in SHOWN_FLAGS}
    checkpoints = []
    for step in names:
        name, run = step.partition("/")[2], Run.read(INPUTS / step)
        state = read_checkpoint(INPUTS / step / "best.pt")
        flags = trained_with(state)
        if is_own_state(state.get("last_optimizer_state")):  # it has the values that IVON derived
            flags |= state["last_optimizer_state"]["settings"]
        for row, shown in SHOWN_FLAGS.items():
            size = f"{_size(state['model'])}; " if row == "Model" else ""
            runs_with[row].setdefault(size + _spelled(flags, shown.split()), []).append(name)
        epoch = f"epoch {run.best} of {max(run.scores)}, " if run.best else ""
        updates = state["optimizer_history"][-1]["num_updates"]
        checkpoints.append(f"{name}: seed {flags.get('seed')}, {epoch}{updates:,} updates")

    rows = {}
    for row, texts in runs_with.items():
        for text, runs in texts.items():
            rows[row if len(runs) == len(names) else f"{row} of {', '.join(runs)}"] = text
    rows["Checkpoints"] = "; ".join(checkpoints)
    for step in steps:
        if step.startswith("tune/"):
            weights = json.loads((INPUTS / step / RULE).read_bytes())["weights"]
            name = step.removeprefix("tune/").removesuffix("-rule")
            rows[f"Rule for {name}"] = ", ".join(f"{k} {weight:g}" for k, weight in weights.items())
    return rows


def _size(weights: Mapping[str, Any]) -> str:
    """A tied tensor counts once. fairseq's buffers, which have one element each, do not count."""
    from fairseq_wumbr.posterior.shadow_weights import drop_shadows

    tensors = {tensor.data_ptr(): tensor.numel() for tensor in drop_shadows(weights).values()}
    text = f"{sum(size for size in tensors.values() if size > 1):,} parameters"
    if (table := weights.get("decoder.embed_tokens.weight")) is not None:
        text += f", {len(table):,} target symbols"
    return text


def _spelled(flags: Mapping[str, Any], names: Sequence[str]) -> str:
    """Flags that are switched off are left out, except for a dropout of 0."""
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


@exit_on_error()
def main(path: str, target: str) -> None:
    draft = json.loads(Path(path).read_bytes())
    experiment, steps = msgspec.convert(draft["experiment"], Experiment), draft["steps"]
    leave_out_skipped(experiment)
    FILES.mkdir()
    for name in ("source.txt", "reference.txt"):
        keep(INPUTS / "prepare" / name, name)
    for name, system in experiment.systems.items():
        complete(system, name, draft["sources"][name])
    for name, step in experiment.greedy.items():
        experiment.greedy[name] = str(keep(INPUTS / step / POOL, f"greedy-{name}.jsonl.gz"))
    if any(system.tokenised for system in experiment.systems.values()):
        experiment.tokenised_reference = str(FILES / "reference.tokenised.txt")
        write_lines(experiment.tokenised_reference, reference_tokens(target))

    chosen = (INPUTS / step / "chosen.txt" for step in steps)
    experiment.notes = [each.read_text("utf-8").strip() for each in chosen if each.exists()]
    if "choose/adam" in steps:
        experiment.notes.append("The rows named Adam are of the best of the Adam runs.")
    if any(experiment.systems[name].seconds is None for name in experiment.tabled):
        experiment.notes.append("Rows whose decoding was stopped and resumed have no times.")
    experiment.warnings = summarise({step: read_warnings(INPUTS / step / LOG) for step in steps})
    if "table5" in experiment.parts:
        experiment.hyperparameters = describe_training(steps) | experiment.hyperparameters
    Path(MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(experiment), indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
