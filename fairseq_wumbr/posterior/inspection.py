"""A posterior's diagnostics by layer, as a table or JSON."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from fairseq_wumbr.core.atomic import StrPath
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.table import format_table
from fairseq_wumbr.posterior.checkpoint import (
    blaming,
    learned_state,
    posterior_in,
    read_checkpoint,
)
from fairseq_wumbr.posterior.diagnostics import (
    QUANTILES,
    Summary,
    summarise,
    summarise_training,
    thin,
    warn_of_doubts,
)
from fairseq_wumbr.posterior.draw_check import DrawCheck
from fairseq_wumbr.posterior.gaussian import Posterior
from fairseq_wumbr.posterior.learned import LearnedState

REPORT_VERSION = 1
SAMPLE_SIZE = 1 << 18  # a larger row is judged from so many evenly spaced weights
SETTINGS = ("ess", "hess_init", "beta1", "beta2", "weight_decay", "clip_radius")


@dataclass(frozen=True)
class TensorStats:
    name: str
    weights: int
    summary: Summary


@dataclass(frozen=True)
class Report:
    """The last row covers the whole model. A slim posterior has no updates and no settings."""

    rows: Sequence[TensorStats]
    updates: int | None
    settings: dict[str, float]
    initial_share: float | None

    def to_json(self, check: DrawCheck | None = None) -> str:
        rows = [{"name": r.name, "weights": r.weights, **asdict(r.summary)} for r in self.rows]
        record = {
            "version": REPORT_VERSION,
            "updates": self.updates,
            "settings": _finite(self.settings),
            "initial_share": self.initial_share,
            "quantiles": QUANTILES,
            "rows": [_finite(row) for row in rows],
        }
        if check:
            record["validation"] = check.to_record()
        return json.dumps(record, indent=2)

    def to_table(self, check: DrawCheck | None = None) -> str:
        lines = []
        if self.updates is not None:
            flags = " ".join(f"{spelled(name)} {value:g}" for name, value in self.settings.items())
            lines.append(f"{self.updates:,} updates with {flags}")
        if self.initial_share is not None:
            lines.append(
                f"share of the Hessian that is its initial value: {self.initial_share:.1%}"
            )
        cells = [_cells(row) for row in self.rows]
        table = [list(cells[0]), *(list(row.values()) for row in cells)]
        lines += ["", format_table(table)]
        if check:
            lines += ["", check.to_table()]
        return "\n".join(lines).lstrip("\n")


def inspect_checkpoint(path: StrPath, by_tensor: bool = False) -> Report:
    state = read_checkpoint(path)
    posterior = posterior_in(state, path)
    warn_of_doubts(posterior, path)
    with blaming(path):
        learned = learned_state(state)
        trained = [name for name, log_sigma in posterior.log_sigma.items() if log_sigma.numel()]
        if not trained:
            raise WumbrError("none of its model's weights were trained")
        groups: dict[str, list[str]] = {}
        for name in trained:
            groups.setdefault(name if by_tensor else _layer(name), []).append(name)
        rows = [
            _row(label, names, posterior, learned)
            for label, names in [*groups.items(), ("all", trained)]
        ]
        group = learned.group if learned else {}
        settings = {name: float(group[name]) for name in SETTINGS if name in group}
    return Report(rows, learned.steps if learned else None, settings, posterior.initial_share)


def _layer(name: str) -> str:
    """encoder.layers.0.fc1.weight → encoder.layers.0, and encoder.norm.bias → encoder.norm."""
    numbered = re.match(r".*?\.\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _row(
    label: str, names: list[str], posterior: Posterior, learned: LearnedState | None
) -> TensorStats:
    def sample(tensors: Any) -> Any:
        return thin([tensors[name] for name in names], SAMPLE_SIZE) if tensors else None

    mean = sample(posterior.mean)
    if learned is None:
        summary = summarise(mean, sample(posterior.log_sigma).exp())
    else:
        hess, momentum = sample(learned.hess), sample(learned.momentum)
        summary = summarise_training(mean, hess, momentum, learned.group, learned.steps)
    return TensorStats(label, sum(posterior.mean[name].numel() for name in names), summary)


def _cells(row: TensorStats) -> dict[str, str]:
    summary = row.summary
    # The names come from the file, and must not reach the terminal as control codes.
    cells = {"layer": repr(row.name)[1:-1], "weights": f"{row.weights:,}"}
    for quantile, value in zip(QUANTILES, summary.hess or (), strict=False):
        cells[f"hess {quantile:.0%}"] = f"{value:.1e}"
    cells |= {"median σ": f"{summary.sigma[1]:.2e}", "noise ratio": f"{summary.noise:.3f}"}
    if summary.clipped is not None:
        cells["clipped"] = f"{summary.clipped:.1%}"
    return cells


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity: a clip radius that is off, or the noise on weights that are all 0."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }
