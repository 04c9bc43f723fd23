"""`train --folds`: the paper's cross-validation by case."""

import itertools
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..edge import HanetError, Progress
from ..edge.core.files import write_atomically
from ..edge.imaging.frames import Floats
from ..edge.rendering.markdown import markdown_table
from ..evaluation.baselines import BagOfWords
from ..evaluation.labels import LabelledSet
from .fitting import Fitter, measure
from .frames import TrainingSet
from .paired_tests import corrected_p, holm
from .settings import Settings
from .splits import case_folds, has_both_classes, hold_out
from .start import Start
from .trainer import choose_classes, choose_view, is_synthetic, labels_of, open_work

RESULTS, TABLE = "folds.json", "folds.md"
_SHOWN = {name: name for name in ("accuracy", "sensitivity", "specificity")} | {"f1": "F1", "f2": "F2", "auc": "AUC"}
_ADVICE = "add cases, or give fewer --folds"


def _defined(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _compare(folds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    names = list(folds[0]["metrics"])
    table = {
        name: {metric: np.array([fold["metrics"][name][metric] for fold in folds], float) for metric in found}
        for name, found in folds[0]["metrics"].items()
    }
    overlap = float(np.mean([fold["frames"]["test"] / fold["frames"]["train"] for fold in folds]))
    pairs, tests = list(itertools.combinations(names, 2)), []
    for metric in table[names[0]]:
        differences = [table[a][metric] - table[b][metric] for a, b in pairs]
        p_values = [corrected_p(each.tolist(), overlap) for each in differences]
        for pair, each, p, adjusted in zip(pairs, differences, p_values, holm(p_values), strict=True):
            tests.append(
                {"models": pair, "metric": metric, "difference": _defined(each.mean()), "p": p, "p_holm": adjusted}
            )
    means = {
        name: {metric: {"mean": _defined(v.mean()), "deviation": _defined(v.std(ddof=1))} for metric, v in row.items()}
        for name, row in table.items()
    }
    return {"models": means, "tests": tests}


def _hand_crafted(method: type[BagOfWords], train: TrainingSet, test: TrainingSet, seed: int) -> Floats:
    model = method(train.frames.preprocessing).fit(train.frames, train.places, seed)
    return np.array([model.log_odds(test.frames[place]) for place in test.places])


def cross_validate(
    fitters: Sequence[Fitter],
    baselines: Sequence[type[BagOfWords]],
    settings: Settings,
    data: LabelledSet,
    out: Path,
    progress: Progress,
    *,
    folds: int,
    repeats: int,
    resume: bool,
) -> dict[str, Any]:
    """Every model meets the same folds. A fold's test cases neither train it nor choose its epoch."""
    if any(fitter.start.classes for fitter in fitters):
        raise HanetError(
            "--weights tells ulcers already, and may have seen the folds' test cases: start from ImageNet's"
        )
    view = choose_view(settings, None, data)
    examples, seed = TrainingSet.read(data, choose_classes(settings, Start({})), view, progress), settings.seed
    examples.require_every_class()
    splits = [
        (rest, [], test) if settings.quick or not fitters else (*hold_out(rest, seed + repeat, _ADVICE), test)
        for repeat in range(repeats)
        for rest, test in case_folds(examples.samples, folds, seed + repeat, _ADVICE)
    ]
    if not has_both_classes(*(part for train, _, test in splits for part in (train, test))):
        raise HanetError(f"one of the {folds} folds of {data.name} has only ulcer or only normal frames: {_ADVICE}")
    work, results = out / "progress", []
    names = [method.name for method in baselines] + [fitter.network.name for fitter in fitters]
    starts = [fitter.start.sha256 for fitter in fitters]
    open_work(work, settings, labels_of([examples]), resume, arch=names, weights=starts, folds=folds, repeats=repeats)
    for number, split in enumerate(splits):
        if not (done := work / f"{number}.json").exists():
            progress.note(f"Fold {number + 1} of {len(splits)}")
            train, val, test = map(examples.only, split)
            methods = progress.track(baselines, "Hand-crafted baselines", len(baselines)) if baselines else ()
            log_odds = [_hand_crafted(method, examples.only(split[0] + split[1]), test, seed) for method in methods]
            for fitter in fitters:
                weights, _ = fitter.fit(train, val, work / str(number))
                log_odds.append(fitter.log_odds(fitter.learner(fitter.stages[-1], weights), test))
            parts = dict(zip(("train", "validation", "test"), split, strict=True))
            fold = {
                "frames": {name: len(part) for name, part in parts.items()},
                "cases": {name: sorted({str(sample.case_hash) for sample in part}) for name, part in parts.items()},
                "metrics": {
                    name: {metric: _defined(value) for metric, value in measure(test.truth, scored).items()}
                    for name, scored in zip(names, log_odds, strict=True)
                },
            }
            write_atomically(done, json.dumps(fold).encode())
            shutil.rmtree(work / str(number), ignore_errors=True)
        results.append(json.loads(done.read_text()))
    facts = {"synthetic": is_synthetic(examples.samples), "recipe": settings.recipe, "size": view.size}
    result = {**facts, **_compare(results), "folds": results}
    write_atomically(out / RESULTS, json.dumps(result, indent=1).encode())
    write_atomically(out / TABLE, _markdown(result).encode())
    shutil.rmtree(work)
    return result


def _figure(value: float | None, sign: str = "") -> str:
    return "undefined" if value is None else f"{value:{sign}.3f}"


def tables(result: dict[str, Any]) -> list[list[list[str]]]:
    """The models' means and deviations and, if there are several, their differences. Each starts with its header."""
    means = [
        [name, *(f"{_figure(found[metric]['mean'])} ± {_figure(found[metric]['deviation'])}" for metric in _SHOWN)]
        for name, found in result["models"].items()
    ]
    tests = [
        [
            " less ".join(test["models"]),
            _SHOWN[test["metric"]],
            _figure(test["difference"], "+"),
            _figure(test["p_holm"]),
        ]
        for test in result["tests"]
        if test["metric"] in ("accuracy", "auc")
    ]
    headers = [f"over {len(result['folds'])} folds", *_SHOWN.values()], ["", "metric", "difference", "corrected p"]
    return [[header, *rows] for header, rows in zip(headers, (means, tests), strict=True) if rows]


def _markdown(result: dict[str, Any]) -> str:
    frames = "synthetic frames" if result["synthetic"] else "frames"
    lines = [f"Cross-validation by case, on {frames} of {result['size']} pixels, by the {result['recipe']} recipe."]
    for header, *rows in tables(result):
        lines += ["", *markdown_table(header, rows)]
    return "\n".join([*lines, ""])
