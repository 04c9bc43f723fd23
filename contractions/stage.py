"""The threshold stage: one cut on one feature, which keeps nearly every contraction and few other frames."""

import math
from typing import Literal

import numpy as np
from pydantic import Field

from ..edge.bundle.manifest import Record
from ..edge.imaging.frames import Floats
from ..evaluation.metrics import Flags
from .features import FEATURES

KEEP = 0.99


class ThresholdStage(Record):
    feature: int = Field(ge=1, le=FEATURES)
    """Counted from 1, as the paper does."""
    direction: Literal["<=", ">="]
    cut: float

    def __str__(self) -> str:
        return f"x{self.feature} {self.direction} {self.cut:.3f}"

    def strength(self, features: Floats) -> Floats:
        """How far each window lies on the passing side of the cut."""
        beyond = features[:, self.feature - 1] - self.cut
        return beyond if self.direction == ">=" else -beyond

    def passes(self, features: Floats) -> Flags:
        return self.strength(features) >= 0


def fit_stage(features: Floats, truth: Flags) -> ThresholdStage:
    """The direction is fitted too: as the lumen closes, some capsules' frames get brighter and others' darker."""
    positives = np.sort(features[truth], axis=0)
    spare = len(positives) - math.ceil(KEEP * len(positives) - 1e-9)
    ends: dict[Literal["<=", ">="], Floats] = {"<=": positives[-1 - spare], ">=": positives[spare]}
    stages = []
    for direction, cuts in ends.items():
        stages += [ThresholdStage(feature=i, direction=direction, cut=cut) for i, cut in enumerate(cuts.tolist(), 1)]
    return min(stages, key=lambda stage: int(stage.passes(features).sum()))
