"""The figure of `wumbr inspect --plot`."""

import os

from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.inspection import Report

FORMATS = ("png", "svg", "pdf")


def plot_report(report: Report, path: str) -> None:
    """One line for each row: the ranges of the Hessian and of σ, and the noise ratio."""
    extension = os.path.splitext(path)[1][1:].lower()
    if extension not in FORMATS:
        raise WumbrError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise WumbrError("--plot needs matplotlib: pip install 'fairseq_wumbr[plot]'") from None

    summaries = [row.summary for row in report.rows]
    ranges = {"σ": [summary.sigma for summary in summaries]}
    if hessians := [summary.hess for summary in summaries if summary.hess]:
        ranges = {"Hessian": hessians, **ranges}
    places = range(len(summaries))
    figure = Figure(figsize=(5 + 2.5 * len(ranges), 1.2 + 0.25 * len(places)), layout="constrained")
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
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format=extension)
