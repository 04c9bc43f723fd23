"""`contractions evaluate`: the AUC table, the ROC envelope, and reading time against sensitivity."""

import csv
import json
from pathlib import Path
from typing import Any

from ..edge import HanetError, Progress
from ..edge.core.files import staged_folder
from ..edge.core.progress import SILENT
from ..edge.rendering.pages import new_plot, plot_png, render
from ..edge.study.reading_time import SECONDS_PER_FLAG, duration, manual_seconds
from ..evaluation.roc import Envelope, reading_seconds
from .classifiers import BAGGING, ENSEMBLES, SINGLES
from .examples import Examples, LabelledVideo
from .protocol import PAPER_RUNS, TARGETS, Validation, auc, cross_validate, held_out_points, paper_protocol

_NAMES = {"paper": "the paper's protocol", "by_video": "split by video"}


def check_runs(runs: int) -> None:
    if not 1 <= runs <= 1000:
        raise HanetError(f"--runs is {runs}; expected 1 to 1000")


def _roc_plot(trials: dict[str, Validation], envelopes: dict[str, Envelope], mark: str) -> bytes:
    axes = new_plot(f"ROC after the threshold stage{mark}", "false positive rate", "true positive rate")
    for (name, trial), colour in zip(trials.items(), ("C0", "C1"), strict=True):
        envelope, bagging = envelopes[name], trial.curve(BAGGING)
        axes.step(
            [*envelope.fpr, 1],
            [*envelope.tpr, 1],
            color=colour,
            where="post",
            label=f"envelope of 256 classifiers, {_NAMES[name]}",
        )
        axes.plot(bagging.fpr, bagging.tpr, ":", color=colour, label=f"bagging, {_NAMES[name]}")
    stage = trials["paper"].curve("stage")
    axes.plot(stage.fpr, stage.tpr, "--", color="grey", label="the stage's feature alone")
    return plot_png(axes)


def _time_plot(
    trials: dict[str, Validation], envelopes: dict[str, Envelope], result: dict[str, Any], mark: str
) -> bytes:
    axes = new_plot(
        f"Reading time against sensitivity{mark}", "minutes to read all the recordings", "sensitivity, end to end"
    )
    for name, trial in trials.items():
        seconds, sensitivity = trial.tradeoff(envelopes[name])
        (line,) = axes.step(
            seconds / 60, sensitivity, where="post", label=f"envelope, {_NAMES[name]}; dots: 98% and 80%"
        )
        for point in result[name]["operating_points"]:
            axes.plot(point["reading_s"] / 60, point["sensitivity"], "o", color=line.get_color())
    held_out = result["by_video"]["held_out_points"]
    axes.plot(
        [p["reading_s"] / 60 for p in held_out],
        [p["sensitivity"] for p in held_out],
        "kx",
        label="98% and 80%, chosen on other videos",
    )
    axes.plot(
        result["stage"]["reading_s"] / 60,
        result["stage"]["sensitivity"],
        "s",
        color="grey",
        label="the threshold stage alone",
    )
    axes.axvline(result["manual_s"] / 60, color="grey", linestyle="--", label="reading every frame")
    axes.set_xlim(left=0)
    return plot_png(axes)


def evaluate(
    examples: Examples, out: str | Path, *, runs: int = PAPER_RUNS, progress: Progress = SILENT
) -> dict[str, Any]:
    """Write `auc.csv`, `roc.png`, `reading-time.png`, `evaluation.json` and `index.html` to a new folder."""
    check_runs(runs)
    with staged_folder(Path(out)) as folder:
        whole = LabelledVideo.join(examples.videos)
        stage, paper, paper_aucs = paper_protocol(whole, runs, progress)
        trials = {"paper": paper, "by_video": cross_validate(examples.videos, 10, 0)}
        aucs = {"paper": paper_aucs, "by_video": trials["by_video"].aucs()}
        envelopes = {name: trial.envelope() for name, trial in trials.items()}
        features = whole.windows.features(whole.windows[whole.truth].template())
        result: dict[str, Any] = {
            "synthetic": examples.synthetic,
            "warnings": examples.warnings,
            "videos": len(examples.videos),
            "frames": whole.frames,
            "contractions": whole.contractions,
            "runs": runs,
            "manual_s": manual_seconds(whole.frames),
            "stage": {
                "rule": str(stage),
                "passed_share": (paper.positives + paper.negatives) / len(whole.truth),
                "sensitivity": paper.positives / whole.contractions,
                "reading_s": reading_seconds(paper.negatives, paper.positives, 1, 1),
                "auc_on_all_windows": auc(whole.truth, stage.strength(features)),
            },
        }
        for name, trial in trials.items():
            points = [trial.point(envelopes[name], wanted).model_dump() for wanted in TARGETS]
            result[name] = {"auc": aucs[name], "operating_points": points}
        result["by_video"]["held_out_points"] = [
            {
                **vars(point),
                "sensitivity": point.found / whole.contractions,
                "reading_s": point.flagged * SECONDS_PER_FLAG,
            }
            for point in held_out_points(examples.videos, progress)
        ]

        mark = " (synthetic)" if examples.synthetic else ""
        plots = {
            "roc.png": _roc_plot(trials, envelopes, mark),
            "reading-time.png": _time_plot(trials, envelopes, result, mark),
        }
        for name, picture in plots.items():
            (folder / name).write_bytes(picture)
        with (folder / "auc.csv").open("w", newline="") as file:
            rows = [[model, *(f"{aucs[name][model]:.4f}" for name in aucs), examples.synthetic] for model in paper_aucs]
            csv.writer(file).writerows([["classifier", "auc_paper_protocol", "auc_by_video", "synthetic"], *rows])
        (folder / "evaluation.json").write_text(json.dumps(result, indent=1, allow_nan=False))
        page = render(
            "hanet.contractions",
            "evaluation.html",
            result=result,
            shown=headline_models(result),
            plots=plots,
            duration=duration,
            names=_NAMES,
        )
        (folder / "index.html").write_bytes(page)
    return result


def headline_models(result: dict[str, Any]) -> list[str]:
    """Bagging, the three best ensembles, the single classifiers, and the stage."""
    best = sorted(ENSEMBLES, key=lambda model: -result["paper"]["auc"][model])[:3]
    return [BAGGING, *best, *SINGLES, "stage"]
