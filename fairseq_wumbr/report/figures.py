"""Figures 1 to 3, as SVG and PDF."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fairseq_wumbr.evaluation.coverage import PERCENTS
from fairseq_wumbr.report.blocks import Block, Heading, Picture, one_line
from fairseq_wumbr.report.experiment import Experiment, Point
from fairseq_wumbr.report.results import CONFIDENCES, Results

# By its key in experiment.json: the figure's part, its title, and what it shows.
FIGURES = {
    "diversity": (
        "figure1",
        "Figure 1: quality against diversity",
        "BLEU against the diversity of the members' greedy outputs.",
    ),
    "coverage": (
        "figure2",
        "Figure 2: quality against coverage",
        "BLEU when only the most confident inputs are answered. Solid lines rank by the mean "
        "utility, and broken lines by the winner's expected utility.",
    ),
    "scaling": (
        "figure3",
        "Figure 3: quality against M and N",
        "BLEU against the size of the pool.",
    ),
}
# Colours that colour-blind readers can tell apart: Okabe and Ito's, and two more.
COLOURS: tuple[str, ...] = (
    "#555555",
    "#0072B2",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
)
COLOURS += ("#882255", "#999933")
MARKERS = "so^DvPX"
# Figure 2 starts at this coverage. Below it, BLEU is computed on too few sentences to be stable.
LEAST_PERCENT = 10
SOLID, BROKEN = "-", "--"
# Its legend also explains its two kinds of line, since a figure is often shown without its caption.
KINDS_OF_LINE = {"by mean utility": SOLID, "by the winner's": BROKEN}
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a dollar sign in a label is text
    "svg.fonttype": "none",
    "svg.hashsalt": "wumbr",  # the same experiment gives the same bytes
}

# Draws one series, given the panel's axes, the series' points, and its label, colour and marker.
Draw = Callable[[Any, list[Point], dict[str, str]], None]


def figures(experiment: Experiment, results: Results) -> Iterator[Block]:
    """Each figure that the experiment has points for, under its heading."""
    bleu = results.scores.get("bleu", {})

    def diversity(axes: Any, points: list[Point], style: dict[str, str]) -> None:
        xs = [results.diversity[point.greedy] if point.greedy else 0 for point in points]
        axes.plot(xs, [bleu[point.system] for point in points], **style)
        for x, point in zip(xs, points, strict=True):
            if point.note:
                at = (x, bleu[point.system])
                offset = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                axes.annotate(one_line(point.note), at, fontsize=8, color=style["color"], **offset)
        axes.margins(0.12)
        axes.set(xlabel="Diversity (100 − self-BLEU)", ylabel="BLEU")

    def coverage(axes: Any, points: list[Point], style: dict[str, str]) -> None:
        shown = slice(LEAST_PERCENT - 1, None)
        solid, broken = (results.coverage[points[0].system][name][shown] for name in CONFIDENCES)
        axes.plot(PERCENTS[shown], solid, SOLID, color=style["color"], label=style["label"])
        axes.plot(PERCENTS[shown], broken, BROKEN, color=style["color"], linewidth=0.7)
        axes.set(xlabel="Coverage (%)", ylabel="BLEU of the answers")

    def scaling(axes: Any, points: list[Point], style: dict[str, str]) -> None:
        axes.plot([point.x for point in points], [bleu[point.system] for point in points], **style)
        ticks = sorted({each.x for each in experiment.scaling if each.panel == points[0].panel})
        axes.set(xscale="log", xlabel=one_line(points[0].axis), ylabel="BLEU")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()

    drawings = {"diversity": diversity, "coverage": coverage, "scaling": scaling}
    for name, (part, title, shows) in FIGURES.items():
        points = getattr(experiment, name)
        if points and part in experiment.parts:
            how = experiment.captions.get(name)
            caption = " ".join(
                filter(None, [f"{experiment.title}:", shows, how, experiment.recipe])
            )
            yield Heading(title)
            kinds = KINDS_OF_LINE if name == "coverage" else {}
            yield Picture(name, title, caption, *_draw_panels(points, drawings[name], kinds))


def _draw_panels(points: Sequence[Point], draw: Draw, kinds: dict[str, str]) -> tuple[bytes, bytes]:
    """The figure as SVG and as PDF."""
    panels: dict[str, dict[str, list[Point]]] = {}
    for point in points:
        panels.setdefault(point.panel, {}).setdefault(point.series, []).append(point)
    fullest_first = sorted(panels.values(), key=len, reverse=True)
    labels = list(dict.fromkeys(label for series in fullest_first for label in series))
    columns = len(panels) if len(panels) <= 3 else 2
    rows, handles = math.ceil(len(panels) / columns), {}

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(max(5, 3.9 * columns), 3.4 * rows), layout="constrained")
        for place, (panel, series) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=one_line(panel))
            for label, own in series.items():
                index = labels.index(label)  # a series looks the same in every panel
                colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
                drawn = len(axes.lines)
                draw(axes, own, {"label": one_line(label), "color": colour, "marker": marker})
                handles[label] = axes.lines[drawn]
        # One legend below the panels, where it hides no line.
        keys = [Line2D([], [], color="black", linewidth=1, ls=kind) for kind in kinds.values()]
        entries = [*(handles[label] for label in labels), *keys], [*map(one_line, labels), *kinds]
        figure.legend(*entries, loc="outside lower center", ncols=max(4, 2 * columns))
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return svg.getvalue(), pdf.getvalue()
