"""The plot of quality against coverage."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.coverage import PERCENTS, Curve

# Okabe and Ito's colours, which colour-blind readers can tell apart. Baselines are broken lines.
STYLES = {
    "best": ("#0072B2", "-"),
    "mean": ("#D55E00", "-"),
    "disagreement": ("#009E73", "-"),
    "predicted": ("#000000", "-"),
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


def draw_curves(axes: Any, curves: Mapping[str, Curve], metric: str) -> None:
    for name, curve in curves.items():
        colour, dashes = STYLES[name]
        axes.plot(PERCENTS, curve.quality, dashes, color=colour, label=f"{name} ({curve.area:.1f})")
    axes.set(xlabel="Coverage (% of inputs answered)", ylabel=f"{metric} of the answers")
    axes.set_xlim(0, 100)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Ranked by (area)", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
