"""The HAnet paper's plot: time against accuracy."""

import io
from collections.abc import Sequence

from ..edge.bundle.manifest import SYNTHETIC_MODEL
from ..edge.rendering.pages import new_plot
from .choice import PUBLISHED, NumberedRow, pareto_front

_MARKERS = {"int8": "o", "fp16": "D", "fp32": "s"}


def plot(group: Sequence[NumberedRow]) -> bytes:
    """Of rows that share one basis. Each point has its row's number."""
    from matplotlib.ticker import LogFormatter

    first = group[0].row.accuracy
    synthetic = " (synthetic model)" if any(SYNTHETIC_MODEL in entry.row.warnings for entry in group) else ""
    title = "Time measured on untrained networks; accuracy as published"
    measure = "accuracy PUBLISHED by Wang et al., 2019 (%)"
    if group[0].basis != PUBLISHED and first:
        title, measure = f"Measured on {first.data}{synthetic}", "measured accuracy, with its 95% interval (%)"
    axes = new_plot("", "median time from frame to event, paced (ms)", measure)
    axes.set_title(title, parse_math=False, fontsize=10)
    front = pareto_front(group)
    handles = axes.step([e.ms for e in front], [100 * e.accuracy for e in front], "--", where="post", color="0.5")
    labels = ["Pareto front"]
    models = list(dict.fromkeys(entry.row.title for entry in group))
    for place, entry in enumerate(sorted(group, key=lambda entry: (entry.accuracy, entry.ms))):
        row, colour = entry.row, f"C{models.index(entry.row.title) % 10}"
        if row.accuracy and (found := row.accuracy.metrics["accuracy"]).low is not None and found.high is not None:
            axes.vlines(entry.ms, 100 * found.low, 100 * found.high, colour, alpha=0.3)
        point = entry.ms, 100 * entry.accuracy
        axes.plot(*point, _MARKERS.get(row.precision, "^"), color=colour, fillstyle="none" if row.rival else "full")
        lift = 6 if place % 2 else -12
        axes.annotate(str(entry.number), point, xytext=(0, lift), textcoords="offset points", ha="center", fontsize=7)
    for place, model in enumerate(models):
        handles, labels = handles + axes.plot([], [], "-", color=f"C{place % 10}", linewidth=5), [*labels, model]
    for precision in sorted({entry.row.precision for entry in group}):
        handles += axes.plot([], [], _MARKERS.get(precision, "^"), color="0.2")
        labels.append(precision.upper())
    if any(entry.row.rival for entry in group):
        handles, labels = handles + axes.plot([], [], "o", color="0.2", fillstyle="none"), [*labels, "a rival"]
    axes.set_xscale("log")
    axes.margins(y=0.1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    figure, picture = axes.figure.figure, io.BytesIO()
    for text in figure.legend(
        handles, labels, loc="outside lower center", ncols=3 if len(max(models, key=len)) < 30 else 2, fontsize=8
    ).get_texts():
        text.set_parse_math(False)
    figure.savefig(picture, format="png")
    return picture.getvalue()
