"""`contractions evaluate`: the AUC table, the ROC envelope, and reading time against sensitivity."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..edge import Progress
from ..edge.core.files import staged_folder
from ..edge.rendering.pages import new_plot, plot_png, render
from ..edge.rendering.spreadsheets import csv_bytes
from ..edge.study.reading_time import duration, manual_seconds
from .classifiers import BAGGING, ENSEMBLES, SINGLES
from .examples import Examples, LabelledVideo
from .protocol import TARGETS, Validation, cross_validate, held_out_points, paper_protocol

_NAMES = {"paper": "the paper's protocol", "by_video": "split by video"}


def _roc_plot(trials: dict[str, Validation], mark: str) -> bytes:
    axes = new_plot(f"ROC after the threshold stage{mark}", "false positive rate", "true positive rate")
    for (name, trial), colour in zip(trials.items(), ("C0", "C1"), strict=True):
        envelope, bagging = trial.envelope, trial.curve(BAGGING)
        label = f"envelope of 256 classifiers, {_NAMES[name]}"
        axes.step([*envelope.fpr, 1], [*envelope.tpr, 1], color=colour, where="post", label=label)
        axes.plot(bagging.fpr, bagging.tpr, ":", color=colour, label=f"bagging, {_NAMES[name]}")
    stage = trials["paper"].curve("stage")
    axes.plot(stage.fpr, stage.tpr, "--", color="grey", label="the stage's feature alone")
    return plot_png(axes)


def _mark(axes: Any, points: Sequence[dict[str, Any]], style: str, **more: Any) -> None:
    axes.plot([p["reading_s"] / 60 for p in points], [p["sensitivity"] for p in points], style, **more)


def _time_plot(trials: dict[str, Validation], result: dict[str, Any], mark: str) -> bytes:
    axes = new_plot(
        f"Reading time against sensitivity{mark}", "minutes to read all the recordings", "sensitivity, end to end"
    )
    for name, trial in trials.items():
        seconds, sensitivity = trial.tradeoff()
        (line,) = axes.step(
            seconds / 60, sensitivity, where="post", label=f"envelope, {_NAMES[name]}; dots: 98% and 80%"
        )
        _mark(axes, result[name]["operating_points"], "o", color=line.get_color())
    _mark(axes, result["by_video"]["held_out_points"], "kx", label="98% and 80%, chosen on other videos")
    _mark(axes, [result["stage"]], "s", color="grey", label="the threshold stage alone")
    axes.axvline(result["manual_s"] / 60, color="grey", linestyle="--", label="reading every frame")
    axes.set_xlim(left=0)
    return plot_png(axes)


def evaluate(examples: Examples, out: Path, runs: int, progress: Progress) -> dict[str, Any]:
    """Write `auc.csv`, `roc.png`, `reading-time.png`, `evaluation.json` and `index.html` to a new folder."""
    with staged_folder(out) as folder:
        whole = LabelledVideo.join(examples.videos)
        stage, paper, paper_aucs = paper_protocol(whole, runs, progress)
        trials = {"paper": paper, "by_video": cross_validate(examples.videos, 10)}
        aucs = {"paper": paper_aucs, "by_video": trials["by_video"].aucs()}
        result: dict[str, Any] = {
            "synthetic": examples.synthetic,
            "warnings": examples.warnings,
            "videos": len(examples.videos),
            "frames": whole.frames,
            "contractions": whole.contractions,
            "runs": runs,
            "manual_s": manual_seconds(whole.frames),
            "stage": stage,
        }
        for name, trial in trials.items():
            points = [trial.point(wanted).model_dump() for wanted in TARGETS]
            result[name] = {"auc": aucs[name], "operating_points": points}
        result["by_video"]["held_out_points"] = held_out_points(examples.videos, progress)

        mark = " (synthetic)" if examples.synthetic else ""
        plots = {"roc.png": _roc_plot(trials, mark), "reading-time.png": _time_plot(trials, result, mark)}
        header = ["classifier", "auc_paper_protocol", "auc_by_video", "synthetic"]
        rows = [[model, *(f"{aucs[name][model]:.4f}" for name in aucs), examples.synthetic] for model in paper_aucs]
        values = {"result": result, "shown": headline_models(result), "plots": plots, "names": _NAMES}
        files = plots | {
            "auc.csv": csv_bytes(header, (dict(zip(header, row, strict=True)) for row in rows)),
            "evaluation.json": json.dumps(result, indent=1, allow_nan=False).encode(),
            "index.html": render("hanet.contractions", "evaluation.html", duration=duration, **values),
        }
        for name, content in files.items():
            (folder / name).write_bytes(content)
    return result


def headline_models(result: dict[str, Any]) -> list[str]:
    """Bagging, the three best ensembles, the single classifiers, and the stage."""
    best = sorted(ENSEMBLES, key=lambda model: -result["paper"]["auc"][model])[:3]
    return [BAGGING, *best, *SINGLES, "stage"]
