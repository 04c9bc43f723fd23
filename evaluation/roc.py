"""ROC curves, their upper envelope, and what a point on it costs a reader."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..edge.bundle.readout import score_of
from ..edge.imaging.frames import Floats
from ..edge.study.reading_time import SECONDS_PER_FLAG
from .metrics import Flags


@dataclass(frozen=True)
class Curve:
    fpr: Floats
    tpr: Floats
    thresholds: Floats
    """A score at or above its threshold is flagged."""


@dataclass(frozen=True)
class Envelope(Curve):
    """For each true positive rate that any curve reaches, the least false positive rate that does."""

    owners: NDArray[np.str_]


def roc_curve(truth: Flags, scores: Floats) -> Curve:
    from sklearn import metrics

    return Curve(*metrics.roc_curve(truth, scores, drop_intermediate=False))


def upper_envelope(curves: Iterable[tuple[str, Curve]]) -> Envelope:
    """Where curves tie, the earlier one owns the point."""
    named = [(curve.fpr, curve.tpr, curve.thresholds, np.full(len(curve.fpr), name)) for name, curve in curves]
    fpr, tpr, thresholds, owners = map(np.concatenate, zip(*named, strict=True))
    order = np.lexsort((fpr, -tpr))
    # Going down from the highest true positive rate, a point counts if it lowers the least false positive rate so far.
    kept = order[np.unique(np.minimum.accumulate(fpr[order]), return_index=True)[1]]
    return Envelope(fpr[kept], tpr[kept], thresholds[kept], owners[kept])


def reading_seconds(negatives: float, positives: float, fpr: Floats, tpr: Floats) -> Floats:
    """The time to read every flagged frame, of the frames that passed the threshold stage."""
    return (negatives * fpr + positives * tpr) * SECONDS_PER_FLAG


def threshold_for(truth: Flags, log_odds: Floats, sensitivity: float) -> float:
    """The threshold that flags the fewest frames while finding the wanted share of lesions.

    It lies halfway to the next lower frame, so that the last lesion does not hang on a rounding error.
    """
    lesions = np.sort(log_odds[truth])[::-1]
    last = lesions[math.ceil(sensitivity * len(lesions) - 1e-9) - 1]
    lower = log_odds[log_odds < last]
    below = lower.max() if len(lower) else last - 1
    return max(float(score_of((last + below) / 2)), np.finfo(float).tiny)
