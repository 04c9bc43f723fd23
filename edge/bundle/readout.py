"""Reading a graph's outputs: each flagged class's score, a frame's label, and the region that a model points to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..imaging.frames import Floats
from .model import Classes, Output

REGION_AT: dict[Output, float] = {"mask": 0.5, "boxes": 0.25}
"""The probability from which segmenters, and Ultralytics' detectors, draw a region by default."""


def score_of(log_odds: Floats) -> Floats:
    """The probability with those log odds. NaN where they are not finite."""
    log_odds = np.where(np.isfinite(log_odds), log_odds, np.nan).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def logit(score: float) -> float:
    """Finite, even of 0 and 1."""
    score = min(max(score, 1e-15), 1 - 1e-15)
    return math.log(score / (1 - score))


@dataclass(frozen=True)
class Readout:
    """With a threshold for each class, their log odds are shifted until all reach theirs at the model's `threshold`.

    The frame's score is then the highest, so that one number still decides a flag.
    """

    classes: Classes = field(default_factory=Classes)
    threshold: float = 0.5
    by_class: Mapping[str, float] = field(default_factory=dict)
    output: Output | None = None

    @property
    def shifts(self) -> dict[str, float]:
        return {name: logit(self.threshold) - logit(own) for name, own in self.by_class.items()}

    def thresholds_at(self, threshold: float) -> dict[str, float]:
        """Of each flagged class. Another threshold for the model moves them all."""
        if not self.by_class or threshold == self.threshold:
            return dict(self.by_class) or dict.fromkeys(self.classes.flagged, threshold)
        return {name: float(score_of(np.array(logit(threshold) - shift))) for name, shift in self.shifts.items()}

    def log_odds(self, logits: Floats) -> Floats:
        """A row for each frame, and a column for each flagged class."""
        with np.errstate(invalid="ignore"):
            if len(self.classes.flagged) == 1:
                return logits[:, 1:2].astype(np.float64) - logits[:, :1]
            own, places = logits[:, 2:].astype(np.float64), list(map(self.classes.names.index, self.classes.flagged))
            if self.classes.multi_label:
                return own[:, places]
            return np.stack([own[:, at] - np.logaddexp.reduce(np.delete(own, at, 1), 1) for at in places], 1)

    def highest(self, log_odds: Floats) -> Floats:
        return np.asarray((log_odds + np.array(list(map(self.shifts.get, self.classes.flagged)))).max(1))

    def shifted(self, logits: Floats) -> Floats:
        """A graph's `logits`, with the first two giving the frame's score."""
        if not self.by_class or logits.shape[1] == 2:
            return logits
        return np.column_stack([np.zeros(len(logits)), self.highest(self.log_odds(logits)), logits[:, 2:]])

    def scores(self, logits: Floats) -> list[dict[str, float]]:
        return [dict(zip(self.classes.flagged, row, strict=True)) for row in score_of(self.log_odds(logits)).tolist()]

    def label(self, scores: Mapping[str, float]) -> str:
        """The likeliest class of those that reach their thresholds, or else of all."""
        return max(scores, key=lambda name: (scores[name] >= self.by_class.get(name, 0), scores[name]))

    def region(self, cam: Floats) -> NDArray[np.bool_] | None:
        """Of a segmenter or a detector. A frame may be flagged below the usual level, so that is then half its peak."""
        if not self.output:
            return None
        peak, level = cam.max(), REGION_AT[self.output]
        return np.asarray(cam > (level if peak > level else peak / 2))
