"""A model as it was saved, in any form: how to run it, and what its files say of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..edge.bundle.model import Baseline, Classes, Network, Preprocessing
from ..edge.core.errors import HanetError
from ..edge.core.lazy import cv2, onnx
from ..edge.imaging.frames import Floats, Image, disc
from .preprocessing import Known
from .regions import RegionOutput


@dataclass(frozen=True)
class Described:
    """What a model's files record."""

    preprocessing: Known = field(default_factory=dict)
    classes: Sequence[str] | None = None
    multi_label: bool = False
    detects: bool = False


@dataclass(frozen=True)
class ForeignModel:
    name: str
    run: Callable[[Floats], Floats]
    """In its own framework: from one normalised picture, 1 x 3 x height x width, to its outputs."""
    to_onnx: Callable[[int, int], onnx.ModelProto]
    """For a height and a width."""
    sha256: str
    described: Described = field(default_factory=Described)
    shape: tuple[int, int] | None = None
    """The only height and width that it takes. Frames, which are square, are stretched to it."""
    likeliest: Known = field(default_factory=dict)
    """What its form suggests. That is only ever offered to the user."""
    activation: str | None = None
    """The ONNX operator that it ends in, if its outputs are not logits."""
    state_dict: str | None = None
    module: Any = None
    """In PyTorch, where its BatchNorm statistics can be read."""
    network: Network | Baseline | None = None
    """If the module is one of ours. The bundle then keeps its weights, so that `hanet train` can go on from them."""
    regions: RegionOutput | None = None
    """Of a segmenter or a detector, whose `run` gives each class's highest logit."""

    def count_outputs(self, size: int) -> int:
        shape = self.run(np.zeros((1, 3, *(self.shape or (size, size))), np.float32)).shape
        if sum(side > 1 for side in shape) > 1:
            shown = " x ".join(map(str, shape))
            raise HanetError(
                f"the model gives {shown}, and a classifier gives one row. For a segmenter or a detector in ONNX, "
                "add --output mask or --output boxes"
            )
        return int(np.prod(shape))

    def logits(self, view: Preprocessing, pictures: Iterable[Image]) -> Floats:
        """A row for each picture."""
        rows = []
        for planar in (normalised(picture, view) for picture in pictures):
            if self.shape and self.shape != planar.shape[2:]:
                planar = np.stack([cv2.resize(plane, self.shape[::-1]) for plane in planar[0]])[None]
            rows.append(self.run(planar).ravel())
        outputs = np.array(rows, np.float64)
        if self.activation not in ("Softmax", "Sigmoid"):
            return outputs
        log, log_of_rest = np.log(np.clip([outputs, 1 - outputs], 1e-45, None))
        return np.asarray(log if self.activation == "Softmax" else log - log_of_rest)


def normalised(picture: Image, view: Preprocessing) -> Floats:
    """As the model's own framework takes it, by arithmetic that shares nothing with the graph's."""
    pixels = view.prepare(picture) * disc(view.size, view.size, view.mask_diameter)[..., None]
    planar = pixels.transpose(2, 0, 1)[None, :: -1 if view.channels == "bgr" else 1].astype(np.float32, order="C") / 255
    mean, std = np.array([view.mean, view.std], np.float32)[..., None, None]
    return np.asarray((planar - mean) / std)


def is_two_way(classes: Classes) -> bool:
    return len(classes.names) == 2 and not classes.multi_label


def log_odds_of(logits: Floats, classes: Classes) -> Floats:
    """The logit of each row's score."""
    flagged = np.isin(classes.names, classes.flagged)
    if classes.multi_label:
        return np.asarray(logits[:, flagged].max(1))
    return np.asarray(np.logaddexp.reduce(logits[:, flagged], 1) - np.logaddexp.reduce(logits[:, ~flagged], 1))
