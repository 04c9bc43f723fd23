"""Measuring the classifiers: by the paper's protocol, and by video, which does not leak."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..edge import HanetError, Progress
from ..edge.imaging.frames import Floats
from ..edge.study.reading_time import SECONDS_PER_FLAG
from ..evaluation.metrics import Flags, Judged
from ..evaluation.roc import Curve, Envelope, reading_seconds, roc_curve, upper_envelope
from .classifiers import BAGGING, MODELS, SINGLES, balanced_rows, member_outputs, model_output
from .detector import Detector, OperatingPoint, Training
from .examples import Examples, LabelledVideo

TARGETS = (0.98, 0.80)
PAPER_RUNS = 100
_NEGATIVES_PER_POSITIVE = 10
_TRAINING_SHARE = 0.8


def auc(truth: Flags, scores: Floats) -> float:
    return Judged(truth, scores, 0).auc(np.ones(len(truth)))


@dataclass(frozen=True)
class Validation:
    """Outputs for windows that passed the threshold stage and were not trained on, and what they stand for."""

    truth: Flags
    outputs: Mapping[str, Floats]
    contractions: int
    positives: int
    negatives: int
    """Of the recordings as a whole: their contractions, and the windows of each kind that pass the stage."""

    @classmethod
    def pool(
        cls, parts: Sequence[tuple[Flags, Mapping[str, Floats]]], contractions: int, passed: Flags | None = None
    ) -> "Validation":
        truth = np.concatenate([part for part, _ in parts])
        if truth.all() or not truth.any():
            raise HanetError(
                "the windows that pass the threshold stage are all of one kind, so no classifier can be measured: "
                "label more recordings"
            )
        outputs = {name: np.concatenate([part[name] for _, part in parts]) for name in parts[0][1]}
        passed = truth if passed is None else passed
        return cls(truth, outputs, contractions, int(passed.sum()), int((~passed).sum()))

    def aucs(self) -> dict[str, float]:
        return {model: auc(self.truth, model_output(model, self.outputs)) for model in (*MODELS, "stage")}

    def curve(self, model: str) -> Curve:
        return roc_curve(self.truth, model_output(model, self.outputs))

    @cached_property
    def envelope(self) -> Envelope:
        return upper_envelope((model, self.curve(model)) for model in MODELS)

    def tradeoff(self) -> tuple[Floats, Floats]:
        """Along the envelope: the seconds of reading, and the sensitivity from end to end."""
        fpr, tpr = self.envelope.fpr, self.envelope.tpr
        return reading_seconds(self.negatives, self.positives, fpr, tpr), tpr * self.positives / self.contractions

    def point(self, wanted: float) -> OperatingPoint:
        """The least reading that reaches the wanted sensitivity or, if the stage has lost too many, comes closest."""
        seconds, sensitivity = self.tradeoff()
        place = int(np.argmax(sensitivity >= min(wanted - 1e-9, sensitivity.max())))
        return OperatingPoint(
            wanted_sensitivity=wanted,
            model=str(self.envelope.owners[place]),
            threshold=float(self.envelope.thresholds[place]),
            sensitivity=float(sensitivity[place]),
            reading_s=float(seconds[place]),
        )


def paper_protocol(
    whole: LabelledVideo, runs: int, progress: Progress
) -> tuple[dict[str, Any], Validation, dict[str, float]]:
    """Windows are split at random, so neighbours from one video fall on both sides.

    Returns the threshold stage's figures, the pooled runs, and the means of their AUCs.
    """
    training = Training.on([whole])
    features = whole.windows.features(np.array(training.template))
    passed, strength = training.stage.passes(features), training.stage.strength(features)
    random = np.random.default_rng(0)
    positives = np.flatnonzero(passed & whole.truth)
    negatives = random.permutation(np.flatnonzero(passed & ~whole.truth))[: _NEGATIVES_PER_POSITIVE * len(positives)]
    parts, aucs = [], []
    for run in progress.track(range(runs), "The paper's protocol", runs):
        # Split first: a bootstrap sample that is split afterwards has copies of one row on both sides.
        halves = [
            np.split(random.permutation(kind), [int(_TRAINING_SHARE * len(kind))]) for kind in (positives, negatives)
        ]
        pool, test = (np.concatenate(side) for side in zip(*halves, strict=True))
        rows = balanced_rows(whole.truth, pool, random)
        template = whole.windows[halves[0][0]].template()
        train_features, test_features = (whole.windows[chosen].features(template) for chosen in (rows, test))
        outputs = member_outputs([BAGGING, *SINGLES], train_features, whole.truth[rows], run, test_features)
        parts.append((whole.truth[test], outputs | {"stage": strength[test]}))
        aucs.append(Validation.pool(parts[-1:], whole.contractions).aucs())
    means = {model: float(np.mean([run[model] for run in aucs])) for model in aucs[0]}
    stage = {
        "rule": str(training.stage),
        "passed_share": float(passed.mean()),
        "sensitivity": len(positives) / whole.contractions,
        "reading_s": int(passed.sum()) * SECONDS_PER_FLAG,
        "auc_on_all_windows": auc(whole.truth, strength),
    }
    return stage, Validation.pool(parts, whole.contractions, whole.truth[passed]), means


def _folds(videos: Sequence[LabelledVideo], most: int) -> Iterator[tuple[list[LabelledVideo], LabelledVideo]]:
    """Whole videos to train on, and the rest joined. Dealing them out by their contractions keeps the folds even."""
    dealt = sorted(videos, key=lambda video: -video.contractions)
    count = min(most, len(dealt))
    for fold in range(count):
        others = [video for place, video in enumerate(dealt) if place % count != fold]
        yield others, LabelledVideo.join(dealt[fold::count])


def cross_validate(videos: Sequence[LabelledVideo], folds: int) -> Validation:
    parts = []
    for others, test in _folds(videos, folds):
        passed, outputs = Training.on(others).outputs(test.windows)
        parts.append((test.truth[passed], outputs))
    return Validation.pool(parts, sum(video.contractions for video in videos))


def held_out_points(videos: Sequence[LabelledVideo], progress: Progress) -> list[dict[str, Any]]:
    """Operating points that are chosen on some videos and tried on the others, summed over the folds."""
    totals: list[dict[str, Any]] = [{"wanted_sensitivity": s, "found": 0, "flagged": 0, "models": []} for s in TARGETS]
    folds = list(_folds(videos, 10))
    for others, test in progress.track(folds, "Choosing on some videos, trying on others", len(folds)):
        validation, training = cross_validate(others, 3), Training.on(others)
        for total in totals:
            point = validation.point(total["wanted_sensitivity"])
            places, _ = training.flagged(test.windows, point)
            total["found"] += int(test.truth[places].sum())
            total["flagged"] += len(places)
            total["models"].append(point.model)
    for total in totals:
        total["sensitivity"] = total["found"] / sum(video.contractions for video in videos)
        total["reading_s"] = total["flagged"] * SECONDS_PER_FLAG
    return totals


def fit_detector(examples: Examples, sensitivity: float, fps: float) -> Detector:
    """Choose the operating point on videos that each classifier was not trained on, then train on all of them."""
    point = cross_validate(examples.videos, 10).point(sensitivity)
    return Detector(synthetic=examples.synthetic, fps=fps, point=point, training=Training.on(examples.videos))
