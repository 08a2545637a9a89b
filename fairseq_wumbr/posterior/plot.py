"""The figures of `wumbr inspect --plot`."""

import importlib.util
import os
from typing import Any

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.draw_check import DrawCheck
from fairseq_wumbr.posterior.inspection import Report

FORMATS = ("png", "svg", "pdf")


def check_plot(path: str) -> None:
    """Refuses what would otherwise fail only after the scoring."""
    if _extension(path) not in FORMATS:
        raise WumbrError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise WumbrError(f"--plot {path}: its folder does not exist")
    if importlib.util.find_spec("matplotlib") is None:
        raise WumbrError("--plot needs matplotlib: pip install 'fairseq_wumbr[plot]'")


def plot_draws(check: DrawCheck, path: str) -> None:
    """The loss and the calibration error against the temperature, with the mean's as a line."""
    figure = _figure(path, 8, 3.2)
    loss, calibration = figure.subplots(1, 2)
    mean, *rows = check.rows
    temperatures, label = [row.temperature for row in rows], f"average of {check.draws} draws"
    losses, margins = [row.loss for row in rows], [row.margin for row in rows]
    loss.errorbar(temperatures, losses, margins, marker="o", capsize=3, label=label)
    loss.axhline(mean.loss, color="grey", ls=":", label="the mean")
    loss.set_ylabel("loss, bits a token")
    loss.legend()
    calibration.plot(temperatures, [100 * row.calibration_error for row in rows], marker="o")
    calibration.axhline(100 * mean.calibration_error, color="grey", ls=":")
    calibration.set_ylabel("calibration error, %")
    for panel in (loss, calibration):
        panel.set(xscale="log", xlabel="--posterior-temperature")
        panel.set_xticks(temperatures, [f"{each:g}" for each in temperatures])
        panel.set_xticks([], minor=True)
    _save(figure, path)


def plot_report(report: Report, path: str) -> None:
    """One line for each row: the ranges of the Hessian and of σ, and the noise ratio."""
    summaries = [row.summary for row in report.rows]
    ranges = {"σ": [summary.sigma for summary in summaries]}
    if hessians := [summary.hess for summary in summaries if summary.hess]:
        ranges = {"Hessian": hessians, **ranges}
    places = range(len(summaries))
    figure = _figure(path, 5 + 2.5 * len(ranges), 1.2 + 0.25 * len(places))
    *panels, noise = figure.subplots(1, len(ranges) + 1, sharey=True, squeeze=False)[0]
    for panel, (label, quantiles) in zip(panels, ranges.items(), strict=True):
        low, median, high = zip(*quantiles, strict=True)
        panel.hlines(places, low, high)
        panel.plot(median, places, "o")
        panel.set_xlabel(f"{label}: median, 1% to 99%")
        # The Hessian may be negative, down to minus the weight decay.
        if min(low) > 0:
            panel.set_xscale("log")
        else:
            panel.set_xscale("symlog", linthresh=report.settings["weight_decay"] or 1e-8)
    if hessians and "hess_init" in report.settings:
        panels[0].axvline(report.settings["hess_init"], color="grey", ls=":")
        panels[0].set_title("dotted: --hess-init", fontsize="medium")
    noise.plot([summary.noise for summary in summaries], places, "o")
    noise.set(xlabel="noise ratio ‖σ‖ / ‖mean‖", xscale="log")
    panels[0].set_yticks(places, [row.name for row in report.rows], parse_math=False)
    panels[0].invert_yaxis()
    _save(figure, path)


def _figure(path: str, width: float, height: float) -> Any:
    check_plot(path)
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, path: str) -> None:
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format=_extension(path))


def _extension(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()
