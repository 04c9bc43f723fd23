"""Every candidate on one plot of time against accuracy."""

from collections.abc import Sequence

from ..edge.rendering.pages import new_plot, plot_png
from .candidates import Candidate


def plot(found: Sequence[Candidate], chosen: Candidate | None, data: str) -> bytes:
    """Each point has its candidate's number."""
    first = found[0]
    axes = new_plot("", "a scan's time for a frame (ms)", "change in AUC, with its 95% interval")
    synthetic = " (synthetic model)" if first.plan.bundle.manifest.synthetic else ""
    axes.set_title(f"Candidates on {data}{synthetic}, which chose among them", parse_math=False, fontsize=10)
    axes.axhline(
        -first.comparison.limits.auc_against, color="0.5", linestyle=":", label="the limit for another network"
    )
    kinds = {"chosen": "C2*", "meets the criteria": "C0o", "falls short": "C3x"}
    for number, each in enumerate(found, 1):
        kind = "chosen" if each is chosen else "falls short" if each.shortfalls else "meets the criteria"
        ms, change = 1000 / each.rate, each.auc_change
        if change.low is not None and change.high is not None:
            axes.vlines(ms, change.low, change.high, kinds[kind][:2], alpha=0.3)
        label = None if kind in axes.get_legend_handles_labels()[1] else kind
        axes.plot(ms, change.value or 0, kinds[kind], markersize=11 if each is chosen else 6, label=label)
        axes.annotate(str(number), (ms, change.value or 0), xytext=(6, 5), textcoords="offset points", fontsize=8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    return plot_png(axes)
