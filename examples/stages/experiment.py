"""Gathers outputs and costs into a folder that `wumbr report` reads, on this machine or another."""

import json
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hyperparameters import describe_runs
from log_warnings import read_warnings, summarise
from plan import POOL, RULE
from plan_training import LONG_RUN
from tasks import DONE, LOG, STDOUT

from fairseq_wumbr.core.errors import exit_on_error
from fairseq_wumbr.formats.fitted_files import load_rule
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.report.experiment import MANIFEST, VERSION

INPUTS, FILES = Path("in"), Path("files")


def keep(path: Path, name: str) -> str | None:
    return str(shutil.copyfile(path, FILES / name)) if path.exists() else None


def tokens_of(outputs: Sequence[str], logs: Sequence[Path]) -> list[str]:
    """The H- text of each output, which is the D- text on the line after it."""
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


def describe(name: str, recipe: dict[str, Any]) -> dict[str, Any]:
    reranked = INPUTS / "rerank" / name
    shards = [INPUTS / task for task in recipe["decoded_by"]]
    own, *decoding = (json.loads((folder / DONE).read_text()) for folder in (reranked, *shards))
    log = (reranked / LOG).read_text(encoding="utf-8")
    system = {
        "output": keep(reranked / STDOUT, f"{name}.txt"),
        "pool": keep(reranked / POOL, f"{name}.jsonl.gz"),
        "signature": re.findall(r"^signature: (.*)$", log, re.M)[-1],
        "comparisons": int(re.findall(r"([\d,]+) comparisons", log)[-1].replace(",", "")),
        "effective_beam": recipe["effective_beam"],
        "prorated": recipe["share"] < 1,
        "paper": recipe["paper"],
    }
    if not any(each.get("resumed") for each in decoding):
        for key in ("seconds", "cpu_seconds"):
            system[key] = round(own[key] + recipe["share"] * sum(each[key] for each in decoding), 2)
    if recipe["tokenised"]:
        lines = tokens_of(list(read_lines(reranked / STDOUT)), [each / STDOUT for each in shards])
        system["tokenised"] = str(path := FILES / f"{name}.tokenised.txt")
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return system


def describe_training(tasks: Sequence[str]) -> dict[str, str]:
    """The hyperparameters of the runs, and the weights of the rules."""
    runs = [task for task in tasks if task.startswith("train/") or task == LONG_RUN]
    rows = describe_runs({task.partition("/")[2]: INPUTS / task for task in runs})
    for task in tasks:
        if task.startswith("tune/"):
            weights = load_rule(INPUTS / task / RULE).weights.items()
            name = task.removeprefix("tune/").removesuffix("-rule")
            rows[f"Rule for {name}"] = ", ".join(f"{key} {value:g}" for key, value in weights)
    return rows


@exit_on_error()
def main(path: str) -> None:
    recipe = json.loads(Path(path).read_text(encoding="utf-8"))
    FILES.mkdir()
    chosen = [INPUTS / task / "chosen.txt" for task in recipe["tasks"]]
    notes = [path.read_text("utf-8").strip() for path in chosen if path.exists()]
    if "choose/adam" in recipe["tasks"]:
        notes.append("The rows named Adam are of the best of the Adam runs.")
    warnings = summarise({task: read_warnings(INPUTS / task / LOG) for task in recipe["tasks"]})
    data, tokenised = INPUTS / "prepare", "reference.tokenised.txt"
    systems = {name: describe(name, each) for name, each in recipe["systems"].items()}
    if any("seconds" not in system for system in systems.values()):
        notes.append("Rows whose decoding was stopped and resumed have no times.")
    manifest = {
        "version": VERSION,
        "title": recipe["title"],
        "notes": notes,
        "lowercase": recipe["lowercase"],
        "intervals": True,
        "tokenize": recipe["tokenize"],
        "warnings": warnings,
        "hyperparameters": describe_training(recipe["tasks"]) | recipe["hyperparameters"],
        "captions": recipe["captions"],
        "source": keep(data / "source.txt", "source.txt"),
        "reference": keep(data / "reference.txt", "reference.txt"),
        "tokenised_reference": keep(data / tokenised, tokenised),
        "systems": systems,
        "greedy": {
            name: keep(INPUTS / task / POOL, f"greedy-{name}.jsonl.gz")
            for name, task in recipe["greedy"].items()
        },
        **recipe["layout"],
    }
    Path(MANIFEST).write_text(json.dumps(manifest, indent=1, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
