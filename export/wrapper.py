"""Giving a simplified model the input and the outputs that every bundle's graphs have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..edge.bundle.graphs import GraphIndex, attribute, is_layer
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats
from ..edge.imaging.heat_maps import resampling
from .onnx_file import last_operation
from .regions import RegionOutput, RegionWriter
from .simplify import shapes_of
from .writer import FP16_MAX, NetworkWriter, fp16_overflow


class _Wrapper(NetworkWriter):
    def __init__(self, core: GraphIndex, preprocessing: Preprocessing, classes: Classes, half: bool) -> None:
        super().__init__(preprocessing, half)
        self.opset, self.core, self.classes, self.shapes = core.opset, core, classes, shapes_of(core.model)
        self.flagged = [classes.names.index(name) for name in classes.flagged]
        self.others = [place for place in range(len(classes.names)) if place not in self.flagged]

    def _after_the_layers(self) -> list[onnx.NodeProto]:
        feeding, found = set[str](), []
        for node in reversed(self.core.nodes):
            if is_layer(node) or feeding.intersection(node.output):
                feeding.update(node.input)
            else:
                found.append(node)
        return found

    def backbone(self, decodes: bool) -> None:
        """If it `decodes` regions, that stays in FP32."""
        x, exact = self.normalised_input(), self._after_the_layers() if decodes else []
        self.constants |= self.core.constants
        as_they_are = {"", *self.core.constants, *(name for node in exact for name in node.output)}
        for node in self.core.nodes:
            inputs = [x if name == "input" else name for name in node.input]
            if node.output[0] in as_they_are:
                self.copy(node, [name if name in as_they_are else self.in_float(name) for name in inputs])
                continue
            for place, name in enumerate(inputs if self.half else ()):
                if name in self.core.constants and not (place and node.op_type == "Resize"):  # Its scales are FP32.
                    inputs[place] = self._halved(name)
            self.copy(node, inputs)
            if self.half and node.op_type == "Cast" and attribute(node, "to") == onnx.TensorProto.FLOAT:
                next(entry for entry in self.nodes[-1].attribute if entry.name == "to").i = onnx.TensorProto.FLOAT16

    def _halved(self, name: str) -> str:
        if (value := self.core.array(name)).dtype != np.float32:
            return name
        if name.endswith((".weight", ".bias")) and (peak := np.abs(value).max()) > FP16_MAX:
            raise fp16_overflow(f"the values of {name} reach", peak)
        # Any other such number stands for infinity, as in an attention mask.
        return self.constant(f"{name}.half", value.clip(-FP16_MAX, FP16_MAX), np.float16)

    def in_float(self, x: str) -> str:
        if self.half and all(node.name != f"{x}.fp32" for node in self.nodes):
            self.node("Cast", [x], f"{x}.fp32", to=onnx.TensorProto.FLOAT)
        return f"{x}.fp32" if self.half else x

    def _integers(self, name: str, *values: int) -> str:
        return self.constant(name, values, np.int64)

    def _pooled_logit(self, own: str, places: list[int], name: str) -> str:
        x = self.node("Gather", [own, self._integers(f"{name}.places", *places)], name, axis=1)
        if len(places) == 1:
            return x
        axis = self._integers(f"{name}.axis", 1)
        top = self.node("ReduceMax", [x, axis], f"{name}.top")
        if self.classes.multi_label:
            return top
        rest = self.node("ReduceLogSumExp", [self.node("Sub", [x, top], f"{name}.below"), axis], f"{name}.rest")
        return self.node("Add", [top, rest], f"{name}.sum")

    def logits(self, own: str) -> int:
        """Two logits whose softmax is the score, so that all that reads a score serves any model. Returns the width."""
        if self.classes.multi_label:
            rest = self.constant("unflagged", [[0]])
        else:
            rest = self._pooled_logit(own, self.others, "unflagged")
        parts = [rest, self._pooled_logit(own, self.flagged, "flagged")]
        several = len(self.flagged) > 1
        self.node("Concat", [*parts, own] if several else parts, "logits", axis=1)
        return 2 + len(self.classes.names) if several else 2

    def _pooled_maps(self, tensor: str) -> Iterator[tuple[str, bool] | None]:
        """The maps whose means make up a vector, each with whether its channels come last. None for any other part."""
        node = self.core.producer.get(self._before_transposes(tensor))
        if node and node.op_type == "Concat":
            for part in node.input:
                yield from self._pooled_maps(part)
            return
        shape, result = (self.shapes.get(name, ()) for name in (node.input[0], node.output[0])) if node else ((), ())
        pools = node and node.op_type in ("GlobalAveragePool", "AveragePool", "ReduceMean") and len(shape) == 4
        axes = node.input[1] if node and node.op_type == "ReduceMean" and len(node.input) > 1 else ""
        last = axes in self.core.constants and 1 in self.core.array(axes) % 4
        whole = pools and min(shape[1:3] if last else shape[2:]) > 1 and np.prod(result) == shape[3 if last else 1]
        yield (node.input[0], last) if node and whole else None

    def heat_map(self) -> int:
        """If the model ends in average pooling and a linear layer. Returns its side, which is 1 if it does not."""
        head = self.core.producer[last_operation(self.core, "classes")]
        if head.op_type not in ("Gemm", "Conv") or head.input[1] not in self.core.constants:
            return self._no_heat_map()
        weight = self.core.array(head.input[1]).reshape(len(self.classes.names), -1)
        evidence = weight[self.flagged] - (0 if self.classes.multi_label else weight[self.others].mean(0))
        features = self._before_transposes(head.input[0])
        if self.core.made_by(features) == "LayerNormalization":  # But for a positive factor, it is linear too.
            evidence = evidence * self.core.array(self.core.producer[features].input[1]).ravel()
            evidence, features = evidence - evidence.mean(1, keepdims=True), self.core.producer[features].input[0]
        maps = list(self._pooled_maps(features))
        return self._sum_of_maps([each for each in maps if each], evidence) if all(maps) else self._no_heat_map()

    def _before_transposes(self, vector: str) -> str:
        while node := self.core.producer.get(vector := last_operation(self.core, vector)):
            if node.op_type != "Transpose" and not self.core.gathers_in_order(node, self.shapes.get(node.input[0], ())):
                break
            vector = node.input[0]
        return vector

    def _sum_of_maps(self, maps: list[tuple[str, bool]], evidence: Floats) -> int:
        shapes = [np.roll(self.shapes[tensor][1:], int(last)).tolist() for tensor, last in maps]
        grid, total, start = int(np.max(shapes, 0)[1:].max()), "", 0
        for number, ((tensor, last), (width, rows, columns)) in enumerate(zip(maps, shapes, strict=True)):
            x, name = self.in_float(tensor), f"cam.{number}"
            x = self.node("Transpose", [x], f"{name}.planar", perm=[0, 3, 1, 2]) if last else x
            x = self.node("Reshape", [x, self._integers(f"{name}.flat", 1, width, -1)], f"{name}.places")
            x = self.node("MatMul", [self.constant(f"{name}.evidence", evidence[:, start : start + width]), x], name)
            x = self.node("Reshape", [x, self._integers(f"{name}.cells", 1, -1, rows, columns)], f"{name}.map")
            if (rows, columns) != (grid, grid):
                x = self.node(
                    "MatMul", [x, self.constant(f"{name}.across", resampling(columns, grid).T)], f"{name}.wide"
                )
                x = self.node("MatMul", [self.constant(f"{name}.down", resampling(rows, grid)), x], f"{name}.full")
            total, start = self.node("Add", [total, x], f"{name}.sum") if total else x, start + width
        self.node("ReduceMax", [total, self._integers("cam.axis", 1)], "cam", keepdims=0)
        return grid

    def _no_heat_map(self) -> int:
        """A runtime may not write an output that is constant, so it is the first logit times zero."""
        first = self.node("Gather", ["logits", self.constant("cam.place", [[0]], np.int64)], "cam.first", axis=1)
        self.node("Mul", [first, self.constant("cam.zero", 0)], "cam")
        return 1


def wrapped(
    core: GraphIndex,
    view: Preprocessing,
    classes: Classes,
    regions: RegionOutput | None,
    picture: Sequence[int],
    half: bool,
) -> onnx.ModelProto:
    """`picture` is the height and the width that the model takes."""
    wrapper = _Wrapper(core, view, classes, half)
    wrapper.backbone(decodes=bool(regions))
    if not regions:
        return wrapper.bundle_graph(1, wrapper.logits(wrapper.in_float("classes")), wrapper.heat_map())
    own, grid = RegionWriter(wrapper, regions, wrapper.flagged).write("regions", wrapper.shapes["regions"], picture)
    return wrapper.bundle_graph(1, wrapper.logits(own), grid)
