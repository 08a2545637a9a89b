"""Selective prediction: how good the outputs are when only the most confident ones are kept.

The paper (Eq. 13 to 16) ranks the inputs by a confidence score, and at a coverage α answers the
top ⌈α·|D|⌉ of the data set D. `best` is the winner's expected utility (Eq. 13 and 14). `mean` is
the mean utility of all pairs (Eq. 15), or of the pairs within each member (Eq. 16). The `mbr`
package computes these scores. This file ranks by them, as the paper's Figure 2 does, and plots it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.signature import SIZES, differences
from fairseq_wumbr.core.threshold import SIGNS, has_mismatch
from fairseq_wumbr.evaluation.metrics import Floats, Scores
from fairseq_wumbr.evaluation.systems import RecordSummary, SystemOutput

PERCENTS = range(1, 101)
# The curve `random` is the mean of this many random orders.
SHUFFLES = 100


def scored_records(system: SystemOutput) -> list[RecordSummary]:
    """The records of the sources that were translated, which must all have confidence scores."""
    advice = "write one with `wumbr rerank --output` or `fairseq-generate --mbr-output`"
    if system.records is None:
        raise WumbrError(f"{system.name} is not a pool file; {advice}")
    records = [each for each in system.records if not each.skipped]
    for each in records:
        if each.confidence is None:
            raise WumbrError(f'{each.where}: a pool with "confidence" is needed; {advice}')
    return records


def mixed_settings(records: Sequence[RecordSummary], ragged: bool = False) -> str | None:
    """A message that names the first record with other settings, or None if all agree.

    If `ragged`, the pools may differ in size.
    """
    first = records[0]
    for each in records:
        changed = list(differences(first.signature or "", each.signature or ""))
        if ragged:
            changed = [key for key in changed if key not in SIZES]
        if each.checkpoints != first.checkpoints:
            changed.append("checkpoints")
        if changed:
            return (
                f"{each.where}: the settings ({', '.join(changed)}) differ from those in "
                f"{first.where}, so confidence scores are not comparable"
            )
    return None


def signals(records: Sequence[RecordSummary]) -> dict[str, Floats]:
    """The confidence scores and baselines that every record has, signed so that higher is safer."""
    found: dict[str, Floats] = {}
    for name, sign in SIGNS.items():
        if name == "logprob":
            values = [each.logprob for each in records]
        elif name == "mismatch":
            values = [_mismatch(each) for each in records]
        else:
            values = [getattr(each.confidence, name) for each in records]
        if None not in values:
            found[name] = sign * np.array(values, dtype=float)
    # Characters, since a pool file has no tokens and some scripts have no spaces.
    lengths = np.array([len(each.output) for each in records], dtype=float)
    if "logprob" in found:
        found["logprob/char"] = found["logprob"] / (lengths + 1)
    found["length"] = -lengths
    return found


def _mismatch(record: RecordSummary) -> float | None:
    if record.confidence is None or not has_mismatch(record.signature or ""):
        return None
    return record.confidence.mismatch(record.output)


@dataclass(frozen=True)
class Curve:
    quality: Floats  # [100]: the corpus score of what is kept, at a coverage of 1%, 2%, ... 100%

    def at(self, percent: int) -> float:
        return float(self.quality[percent - 1])

    @property
    def area(self) -> float:
        return float(self.quality.mean())


def curves(signals: Mapping[str, Floats], scores: Scores) -> dict[str, Curve]:
    """One curve for each signal (higher is more confident), then `random` and `oracle`."""
    rng = np.random.default_rng(0)
    size = len(scores.sentences)
    # Test sets are often sorted, by document or by length, so position must not break ties.
    tie_break = rng.random(size)
    kept = np.array([math.ceil(percent * size / 100) for percent in PERCENTS])  # ⌈α·|D|⌉

    def quality(signal: Floats) -> Floats:
        totals = scores.statistics[np.lexsort((tie_break, -signal))].cumsum(axis=0)
        return np.array([scores.from_sum(total) for total in totals[kept - 1]])

    result = {name: Curve(quality(signal)) for name, signal in signals.items()}
    result["random"] = Curve(np.mean([quality(rng.random(size)) for _ in range(SHUFFLES)], axis=0))
    result["oracle"] = Curve(quality(scores.sentences))
    return result


def auroc(inside: Floats, outside: Floats) -> float:
    """The chance that a value of `inside` is above one of `outside`; a tie counts half."""
    ordered = np.sort(outside)
    below = np.searchsorted(ordered, inside, "left") + np.searchsorted(ordered, inside, "right")
    return float(below.mean() / (2 * len(outside)))


# Okabe and Ito's colours, which colour-blind readers can tell apart. Baselines are broken lines.
STYLES = {
    "best": ("#0072B2", "-"),
    "mean": ("#D55E00", "-"),
    "disagreement": ("#009E73", "-"),
    "predicted": ("#000000", "-"),
    "mismatch": ("#8C510A", "-"),
    "logprob": ("#CC79A7", "--"),
    "logprob/char": ("#56B4E9", "--"),
    "length": ("#E69F00", "--"),
    "random": ("#808080", ":"),
    "oracle": ("#000000", ":"),
}


@contextmanager
def saved_axes(path: str) -> Iterator[Any]:
    """Axes that are saved on exit. A path or format that cannot work is refused on entry."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise WumbrError("--plot needs an extra: pip install 'fairseq_wumbr[plot]'") from None
    kind = Path(path).suffix[1:].lower()
    if kind not in ("png", "pdf", "svg"):
        raise WumbrError(f"--plot {path}: the name must end in .png, .pdf or .svg")
    with atomic_path(path) as temporary:
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        yield figure.add_subplot()
        figure.savefig(temporary, format=kind, dpi=150)


def draw_curves(axes: Any, curves: Mapping[str, Curve], metric: str, decimals: int = 1) -> None:
    for name, curve in curves.items():
        colour, dashes = STYLES[name]
        label = f"{name} ({curve.area:.{decimals}f})"
        axes.plot(PERCENTS, curve.quality, dashes, color=colour, label=label)
    axes.set(xlabel="Coverage (% of inputs answered)", ylabel=f"{metric} of the answers")
    axes.set_xlim(0, 100)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Ranked by (area)", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
