"""Segmenters and detectors. Each becomes a classifier of the frame, whose heat map is its region.

A class's score is the highest probability that any place has for it. So a frame reaches the framework's own level
exactly when the framework draws something.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..edge.bundle.graphs import GraphBuilder
from ..edge.bundle.model import Output
from ..edge.core.errors import HanetError
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats

LEAST = 1e-5
"""Nearer to 0 or 1, runtimes' sigmoids differ in their log odds."""
_LARGEST_MAP = 256
_CANDIDATES, _BOXES = 100, 10
_SAME_BOX = 0.7
"""Ultralytics' overlap for non-maximum suppression."""
_ROUNDS = 6
"""Of suppression, all boxes at once. Each round settles one more link in a chain of overlapping boxes."""
_TO_CORNERS = np.array([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])


@dataclass(frozen=True)
class RegionOutput:
    """How to read a model's one output."""

    kind: Output
    activation: str | None = None
    """The one that a mask still needs."""
    listed_classes: int = 0
    """Of a detector that lists its final boxes, each as its corners, its score and its class."""

    def channels_last(self, shape: Sequence[int]) -> bool:
        return len(shape) == 4 and shape[3] < shape[1]

    def _mask(self, given: Floats, picture: Sequence[int]) -> Floats:
        planes = (
            given[0].transpose(2, 0, 1) if self.channels_last(given.shape) else given.reshape(-1, *given.shape[-2:])
        )
        if given.ndim not in (3, 4) or abs(planes.shape[1] * picture[1] / (planes.shape[2] * picture[0]) - 1) > 0.1:
            raise ValueError("a mask has the picture's shape, with a plane for each class")
        planes = planes.reshape(len(planes), -1).astype(np.float64)
        if self.activation == "Softmax" and len(planes) > 1:
            return np.asarray(np.exp(planes - np.logaddexp.reduce(planes)))
        return np.asarray(np.exp(-np.logaddexp(0, -planes)) if self.activation else planes)

    def _boxes(self, given: Floats) -> Floats:
        if given.ndim == 3 and self.listed_classes and given.shape[2] == 6:
            return np.asarray(given[0, :, 4] * (given[0, :, 5] == np.arange(self.listed_classes)[:, None]))
        if given.ndim != 3 or not 4 < given.shape[1] < given.shape[2] or np.abs(given[0, 4:] - 0.5).max() > 0.501:
            raise ValueError("Ultralytics' boxes are 1 x (4 + classes) x boxes, with a probability for each class")
        return given[0, 4:]

    def logits(self, given: Floats, picture: Sequence[int]) -> Floats:
        """Of each class, for a picture of that height and width."""
        try:
            places = self._mask(given, picture) if self.kind == "mask" else self._boxes(given)
        except ValueError as error:
            raise HanetError(f"the model gives {' x '.join(map(str, given.shape))}, and {error}") from error
        peaks = places.max(1).astype(np.float64).clip(LEAST, 1 - LEAST)
        return np.asarray(np.log(peaks) - np.log1p(-peaks))


@dataclass
class RegionWriter:
    """Writes the same into a graph, in FP32 and with fixed shapes, and the heat map too."""

    graph: GraphBuilder
    output: RegionOutput
    flagged: list[int]

    def _op(self, kind: str, *inputs: object, **attributes: Any) -> str:
        """An input is a tensor's name, or a constant. A list of integers is one of axes or places."""
        name, graph = f"cam.{kind.lower()}{len(self.graph.nodes)}", self.graph
        tensors = [
            x if isinstance(x, str) else graph.constant(f"{name}.{n}", np.array(x), "i8" if type(x) is list else "f4")
            for n, x in enumerate(inputs)
        ]
        return graph.node(kind, tensors, name, **attributes)

    def _rows(self, x: str, first: int, end: int) -> str:
        return self._op("Slice", x, [first], [end], [1])

    def _number(self, truth: str) -> str:
        return self._op("Cast", truth, to=onnx.TensorProto.FLOAT)

    def _best(self, scores: str, boxes: str, count: int) -> tuple[str, str]:
        places = f"{(top := self._op('TopK', scores, [count], axis=2))}.places"
        self.graph.nodes[-1].output.append(places)
        return top, self._op("GatherElements", boxes, self._op("Concat", *[places] * 5, axis=1), axis=2)

    def _suppressed(self, scores: str, boxes: str, count: int) -> str:
        """The scores, best first, with 0 for each box that overlaps a better one of its class that is kept."""
        op, low, high, label = self._op, self._rows(boxes, 0, 2), self._rows(boxes, 2, 4), self._rows(boxes, 4, 5)

        def pairs(kind: str, x: str) -> str:
            return op(kind, op("Unsqueeze", x, [3]), op("Unsqueeze", x, [2]))

        def area(sides: str) -> str:
            return op("Mul", self._rows(sides, 0, 1), self._rows(sides, 1, 2))

        shared = area(op("Relu", op("Sub", pairs("Min", high), pairs("Max", low))))
        same = op("Greater", op("Mul", shared, 1 + 1 / _SAME_BOX), pairs("Add", area(op("Sub", high, low))))
        same = self._number(op("And", same, pairs("Equal", label)))
        worse = op("Squeeze", op("Mul", same, np.tri(count, k=-1).T), [1])
        kept = op("Relu", op("Sub", 1.0, op("ReduceSum", worse, [1])))
        for _ in range(_ROUNDS - 1):
            kept = op("Relu", op("Sub", 1.0, op("MatMul", kept, worse)))
        return op("Mul", scores, kept)

    def _boxes(self, x: str, shape: Sequence[int], picture: Sequence[int], grid: int) -> tuple[str, str]:
        op, listed = self._op, self.output.listed_classes
        if listed:
            x = op("Transpose", x, perm=[0, 2, 1])
            own = self._number(op("Equal", self._rows(x, 5, 6), np.arange(listed)[:, None]))
        classes = op("Mul", own, self._rows(x, 4, 5)) if listed else self._rows(x, 4, shape[1])
        scores = op("ReduceMax", flagged := op("Gather", classes, self.flagged, axis=1), [1])
        # A product picks the first four rows, since OpenVINO wrongly drops a Slice before GatherElements.
        corners = op("MatMul", np.eye(4, 6) if listed else _TO_CORNERS @ np.eye(4, shape[1]), x)
        boxes = op("Concat", corners, self._number(op("ArgMax", flagged, axis=1)), axis=1)
        count = min(shape[1 if listed else 2], _CANDIDATES)
        if not listed:
            scores, boxes = self._best(scores, boxes, count)
            scores = self._suppressed(scores, boxes, count)
        scores, boxes = (op("Unsqueeze", each, [3]) for each in self._best(scores, boxes, min(count, _BOXES)))
        centres = np.outer(picture[::-1], (np.arange(grid) + 0.5) / grid)[:, None]
        before, after = (op("Less", self._rows(boxes, at, at + 2), centres) for at in (0, 2))
        inside = op("Relu", op("Sub", self._number(before), self._number(after)))
        across, down = op("Mul", self._rows(inside, 0, 1), scores), self._rows(inside, 1, 2)
        painted = op("Mul", op("Transpose", across, perm=[0, 2, 1, 3]), op("Transpose", down, perm=[0, 2, 3, 1]))
        return op("ReduceMax", classes, [2], keepdims=0), painted

    def _mask(self, x: str, shape: Sequence[int], grid: int) -> tuple[str, str]:
        op, activation = self._op, self.output.activation
        if self.output.channels_last(shape):
            x, shape = op("Transpose", x, perm=[0, 3, 1, 2]), [shape[axis] for axis in (0, 3, 1, 2)]
        elif len(shape) == 3:
            x, shape = op("Unsqueeze", x, [1]), [1, *shape]
        if activation:
            x = op("Softmax", x, axis=1) if activation == "Softmax" and shape[1] > 1 else op("Sigmoid", x)
        planes = op("Gather", x, self.flagged, axis=1)
        if list(shape[2:]) != [grid, grid]:
            planes = op("Resize", planes, "", "", [1, len(self.flagged), grid, grid], mode="linear")
        return op("ReduceMax", x, [2, 3], keepdims=0), planes

    def write(self, x: str, shape: Sequence[int], picture: Sequence[int]) -> tuple[str, int]:
        """`cam`, from the model's output. Returns the classes' logits, and the map's side."""
        op, grid = self._op, min(max(picture), _LARGEST_MAP)
        peaks, planes = (
            self._mask(x, shape, grid) if self.output.kind == "mask" else self._boxes(x, shape, picture, grid)
        )
        self.graph.node("Identity", [op("ReduceMax", planes, [1], keepdims=0)], "cam")
        # A clip might turn an overflow's NaN into a quiet frame, so the peaks are added again, times nothing.
        peaks = op("Add", op("Clip", peaks, LEAST, 1 - LEAST), op("Sub", peaks, peaks))
        return op("Sub", op("Log", peaks), op("Log", op("Sub", 1.0, peaks))), grid
