"""A trained detector, as plain data: its training rows and seed are enough to train it again, in a moment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError, model_validator

from ..edge.bundle.manifest import Record
from ..edge.core.errors import HanetError, validation_message
from ..edge.imaging.descriptors import WINDOW
from ..edge.imaging.frames import Floats
from ..evaluation.metrics import Flags
from .classifiers import BAGGING, MODELS, SINGLES, balanced_rows, member_outputs, model_output
from .examples import LabelledVideo
from .features import FEATURES, Windows
from .stage import ThresholdStage, fit_stage

Sequence9 = Annotated[list[float], Field(min_length=WINDOW, max_length=WINDOW)]
Row = Annotated[list[float], Field(min_length=FEATURES, max_length=FEATURES)]


class Training(Record):
    """The threshold stage, and the rows from which any of the classifiers is trained."""

    template: tuple[Sequence9, Sequence9, Sequence9]
    stage: ThresholdStage
    seed: int = Field(ge=0, lt=2**32)
    labels: list[bool]
    rows: list[Row]

    @model_validator(mode="after")
    def _trainable(self) -> "Training":
        if len(self.labels) != len(self.rows) or not 5 <= sum(self.labels) <= len(self.rows) - 5:
            raise ValueError("there must be one label for each row, and 5 rows of each class")
        return self

    @classmethod
    def on(cls, videos: Sequence[LabelledVideo], seed: int = 0) -> "Training":
        video = LabelledVideo.join(videos)
        if not video.truth.any():
            raise HanetError("a training split holds no contraction: label several recordings")
        template = video.windows[video.truth].template()
        features = video.windows.features(template)
        stage = fit_stage(features, video.truth)
        passed = stage.passes(features)
        # A stage that passes contractions alone leaves the classifiers nothing to reject, so they learn from all.
        pool = np.flatnonzero(passed if (passed & ~video.truth).any() else np.ones_like(passed))
        rows = balanced_rows(video.truth, pool, np.random.default_rng(seed))
        return cls(
            template=template.tolist(),
            stage=stage,
            seed=seed,
            labels=video.truth[rows].tolist(),
            rows=features[rows].tolist(),
        )

    def outputs(self, windows: Windows, names: list[str] | None = None) -> tuple[Flags, dict[str, Floats]]:
        """Which windows pass the stage, and for those the output of each classifier and of the stage itself."""
        features = windows.features(np.array(self.template))
        passed = self.stage.passes(features)
        outputs = member_outputs(
            names or [BAGGING, *SINGLES], np.array(self.rows), np.array(self.labels), self.seed, features[passed]
        )
        return passed, outputs | {"stage": self.stage.strength(features[passed])}

    def flagged(self, windows: Windows, point: "OperatingPoint") -> tuple[NDArray[np.intp], Floats]:
        """The places of the windows that are flagged at this point, and their scores."""
        passed, outputs = self.outputs(windows, point.model.split("+"))
        scores = model_output(point.model, outputs)
        return np.flatnonzero(passed)[scores >= point.threshold], scores[scores >= point.threshold]


class OperatingPoint(Record):
    """A place on the envelope, and the classifier and threshold that own it. Sensitivity is from end to end."""

    wanted_sensitivity: float
    model: str
    threshold: float
    sensitivity: float
    reading_s: float

    @model_validator(mode="after")
    def _known(self) -> "OperatingPoint":
        if self.model not in MODELS:
            raise ValueError(f"there is no classifier called {self.model!r}")
        return self


class Detector(Record):
    format_version: Literal[1] = 1
    synthetic: bool
    fps: float = Field(gt=0)
    point: OperatingPoint
    training: Training

    @classmethod
    def load(cls, path: str | Path) -> "Detector":
        try:
            return cls.model_validate_json(Path(path).read_bytes())
        except ValidationError as error:
            if any(problem["loc"] == ("format_version",) for problem in error.errors()):
                raise HanetError(f"{path} comes from a newer release: upgrade hanet-edge") from error
            raise HanetError(f"{path} is not a contraction detector ({validation_message(error)})") from error
