"""The files of a training run: its saved epochs, `best.pt`, and the scores in `run.json`.

`checkpointN.pt` is epoch N as fairseq saved it. `weightsN.pt` lacks the optimizer's state.
"""

import json
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
from steps import link

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError


@dataclass(frozen=True)
class Run:
    metric: str
    maximize: bool
    best: int
    scores: dict[int, Any]  # each epoch's validation score, or None in a run trained elsewhere

    @classmethod
    def read(cls, folder: Path) -> "Run":
        return msgspec.json.decode((folder / "run.json").read_bytes(), type=cls)

    def write(self) -> None:
        """Write run.json and the link best.pt in the current folder."""
        link(Path("best.pt"), Path(f"checkpoint{self.best}.pt"))
        with atomic_path("run.json") as temporary:
            temporary.write_text(json.dumps(asdict(self), indent=1))


def saved_epochs(folder: Path) -> dict[int, Path]:
    """Each saved epoch's file, in order. The whole checkpoint is preferred to its weights."""
    paths = [*folder.glob("weights*.pt"), *folder.glob("checkpoint*.pt")]
    numbers = (re.fullmatch(r"(?:weights|checkpoint)(\d+)", path.stem) for path in paths)
    found = {int(number[1]): path for number, path in zip(numbers, paths, strict=True) if number}
    return dict(sorted(found.items()))


def shuffled(epochs: Iterable[int]) -> list[int]:
    """A random order that later epochs do not disturb, so snapshots can be chosen in training."""
    return sorted(epochs, key=lambda epoch: random.Random(epoch).random())


def write_average(paths: Sequence[Path], output: Path) -> None:
    """The mean of some checkpoints' weights, as a checkpoint without an optimizer's state."""
    import torch

    from fairseq_wumbr.posterior.checkpoint import read_checkpoint
    from fairseq_wumbr.posterior.slim import plain_checkpoint

    sums: dict[str, torch.Tensor] = {}
    for path in paths:
        state = read_checkpoint(path)
        for name, tensor in state["model"].items():
            if tensor.is_floating_point() and len(paths) > 1:
                sums[name] = sums.get(name, 0) + tensor.float()
    weights = {**state["model"], **{name: total / len(paths) for name, total in sums.items()}}
    with atomic_path(output, owner="average") as temporary:
        torch.save(plain_checkpoint(state, weights), temporary)


def given_checkpoints(given: str, setting: str) -> tuple[Path, dict[int, Path]]:
    """For a user's checkpoint or --save-dir: the file to decode with, and the saved epochs."""
    path = Path(given).expanduser().resolve()
    if path.is_file():
        return path, {}
    for choice in (path / "checkpoint_best.pt", path / "best.pt", path / "checkpoint_last.pt"):
        if choice.is_file():
            return choice, saved_epochs(path)
    raise WumbrError(
        f"{setting}: {given} is no checkpoint, and no folder with checkpoint_best.pt or "
        "checkpoint_last.pt; check the path"
    )


def trained_with(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's flags by their names, with such entries as `optimizer: adam` among them."""
    flags = dict(vars(state["args"])) if state.get("args") else {}
    for name, section in (state.get("cfg") or {}).items():
        values = section if hasattr(section, "items") else getattr(section, "__dict__", {})
        flags |= {key: value for key, value in values.items() if value is not None}
        flags[name] = flags.pop("_name", None) or flags.get(name)
    return flags
