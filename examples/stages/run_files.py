"""A training run's files: checkpoints named by their epoch, `best.pt`, and `run.json`."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fairseq_wumbr.core.errors import WumbrError


@dataclass(frozen=True)
class Run:
    """`scores` has each epoch's validation score; a run trained elsewhere may have none."""

    metric: str
    maximize: bool
    best: int
    scores: dict[int, float | None]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        content = json.loads((folder / "run.json").read_text())
        scores = {int(epoch): score for epoch, score in content["scores"].items()}
        return cls(**{**content, "scores": scores})

    def write(self) -> None:
        """In the current folder."""
        Path("best.pt").unlink(missing_ok=True)
        Path("best.pt").symlink_to(f"checkpoint{self.best}.pt")
        Path("run.json").write_text(json.dumps(asdict(self), indent=1))


def saved_epochs(folder: Path) -> dict[int, Path]:
    """In order."""
    matches = (re.fullmatch(r"checkpoint(\d+)\.pt", path.name) for path in folder.glob("*.pt"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def given_checkpoints(given: str, setting: str) -> tuple[Path, dict[int, Path]]:
    """The checkpoint to decode with, and the saved epochs, of a file or a --save-dir."""
    path = Path(given).expanduser().resolve()
    if path.is_file():
        return path, {}
    epochs = saved_epochs(path)
    for choice in (path / "checkpoint_best.pt", path / "best.pt", path / "checkpoint_last.pt"):
        if choice.is_file():
            return choice, epochs
    raise WumbrError(
        f"{setting}: {given} is no checkpoint, and no folder with checkpoint_best.pt or "
        "checkpoint_last.pt; check the path"
    )


def trained_with(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's flags by their names. A section's `_name` gets the section's."""
    flags = dict(vars(state["args"])) if state.get("args") else {}
    for name, section in (state.get("cfg") or {}).items():
        values = section if hasattr(section, "items") else getattr(section, "__dict__", {})
        flags |= {key: value for key, value in values.items() if value is not None}
        flags[name] = flags.pop("_name", None) or flags.get(name)
    return flags
