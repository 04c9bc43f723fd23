"""The plot of a run's loss and AUC."""

from collections.abc import Sequence
from typing import Any

from ..edge.rendering.pages import new_plot, plot_png

_CURVES = {"loss": "training loss", "training_auc": "AUC on the augmented training frames", "auc": "validation AUC"}


def learning_curves(history: Sequence[dict[str, Any]], synthetic: bool) -> bytes:
    axes = new_plot(history[-1]["stage"] + (", on synthetic frames" if synthetic else ""), "epoch", "loss and AUC")
    epochs = range(1, len(history) + 1)
    for name, label in _CURVES.items():
        if history[0][name] is not None:
            axes.plot(epochs, [row[name] for row in history], ".-", label=label)
    axes.axvline(max(n for n, row in enumerate(history, 1) if row["kept"]), color="0.5", linestyle=":", label="kept")
    axes.set_ylim(bottom=0)
    axes.locator_params("x", integer=True)
    return plot_png(axes)
