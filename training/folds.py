"""`train --folds`: the paper's cross-validation by case."""

import itertools
import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..edge import HanetError
from ..edge.core.files import write_atomically
from ..evaluation.labels import LabelledSet
from ..evaluation.scoring import Frames
from .paired_tests import corrected_p, holm
from .splits import case_folds, has_both_classes, hold_out
from .start import started
from .trainer import Trainer, is_synthetic, open_work

RESULTS = "folds.json"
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


def cross_validate(
    trainers: Sequence[Trainer], data: LabelledSet, out: Path, *, folds: int, repeats: int, resume: bool
) -> dict[str, Any]:
    """Every model meets the same folds. A fold's test cases neither train it nor choose its epoch."""
    if any(trainer.start.fine_tuned for trainer in trainers):
        raise HanetError(
            "--weights tells ulcers already, and may have seen the folds' test cases: start from ImageNet's"
        )
    fitter = trainers[0].fitter
    frames, seed = Frames(data, fitter.preprocessing, fitter.progress, most_bytes=0), fitter.settings.seed
    splits = [
        (*hold_out(rest, seed + repeat, _ADVICE), test)
        for repeat in range(repeats)
        for rest, test in case_folds(frames.samples, folds, seed + repeat, _ADVICE)
    ]
    if not has_both_classes(*(test for _, _, test in splits)):
        raise HanetError(f"one of the {folds} folds of {data.name} has only ulcer or only normal frames: {_ADVICE}")
    work, results = out / "progress", []
    open_work(work, trainers, [frames], resume, folds=folds, repeats=repeats)
    for number, (train, val, test) in enumerate(splits):
        if not (done := work / f"{number}.json").exists():
            fitter.progress.note(f"Fold {number + 1} of {len(splits)}")
            metrics = {}
            for trainer in trainers:
                net = started(trainer.network, trainer.fit(train, val, work / str(number))[0])
                metrics[trainer.network.name] = {k: _defined(v) for k, v in trainer.fitter.measure(net, test).items()}
            parts = {"train": train, "validation": val, "test": test}
            fold = {
                "frames": {name: len(part) for name, part in parts.items()},
                "cases": {name: sorted({str(sample.case_hash) for sample in part}) for name, part in parts.items()},
                "metrics": metrics,
            }
            write_atomically(done, json.dumps(fold).encode())
            shutil.rmtree(work / str(number))
        results.append(json.loads(done.read_text()))
    result = {"synthetic": is_synthetic(frames.samples), **_compare(results), "folds": results}
    write_atomically(out / RESULTS, json.dumps(result, indent=1).encode())
    shutil.rmtree(work)
    return result
