"""Making a graph for one frame take batches. An imported network has its batch of 1 written into its shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..bundle.graphs import GraphBuilder, GraphIndex
from ..core.lazy import onnx
from . import runtimes

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_TOLERANCE = 0.01
"""Of an output's range. Sums run in another order, and INT8 may then round another way."""


class _Place(NamedTuple):
    axis: int
    outer: int = 1
    """Where the batch shares its axis, the length of what varies more slowly along it."""


def _reshaped(place: _Place, before: Sequence[int], after: Sequence[int]) -> _Place:
    """The elements keep their order, so as many stay outside the batch."""
    outside, spans = math.prod(before[: place.axis]) * place.outer, np.cumprod([1, *after]).tolist()
    begins = [axis for axis in range(len(after)) if spans[axis] == outside]
    own = [axis for axis in begins if after[axis] == 1]
    if own or (begins and len(after) != 2):  # In a matrix it belongs among the rows, which a linear layer keeps apart.
        return _Place((own or begins)[0])
    axis = next(axis for axis in range(len(after)) if spans[axis + 1] >= outside)
    return _Place(axis, outside // spans[axis])


class _Widener(GraphBuilder):
    """Follows the batch through the graph, by each tensor's shape for one frame and for two."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.index, graph = GraphIndex(model), onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        super().__init__(self.index.opset)
        self.types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
        for name, tensor in self.index.constants.items():
            self.types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.places, self.frames = {"frame": _Place(0)}, self.node("Shape", ["frame"], "batch.frames", end=1)

    def _shape(self, tensor: str) -> list[int]:
        return [dim.dim_value for dim in self.types[tensor].tensor_type.shape.dim]

    def _for_two(self, tensor: str) -> onnx.TypeProto:
        shape = self._shape(tensor)
        if place := self.places.get(tensor):
            shape[place.axis] *= 2
        return onnx.helper.make_tensor_type_proto(self.types[tensor].tensor_type.elem_type, shape)

    def _sizes(self, name: str, shape: Sequence[int], axis: int) -> str:
        """That shape, for as many frames as there are."""
        growing = np.eye(len(shape), dtype=np.int64)[axis] * shape
        grown = self.node("Mul", [self.frames, self.constant(f"{name}.growing", growing, np.int64)], f"{name}.grown")
        return self.node("Add", [grown, self.constant(f"{name}.fixed", shape - growing, np.int64)], f"{name}.sizes")

    def add(self, node: onnx.NodeProto) -> None:
        inputs, result = list(node.input), node.output[0]
        if not (place := next((self.places[name] for name in inputs if name in self.places), None)):
            self.copy(node, inputs)
        elif node.op_type in _RESHAPING or self.index.gathers_in_order(node, self._shape(inputs[0])):
            self.places[result] = place = _reshaped(place, self._shape(inputs[0]), shape := self._shape(result))
            shape[place.axis] = -1
            self.node("Reshape", [inputs[0], self.constant(f"{result}.batched", shape, np.int64)], result)
        elif node.op_type == "Concat":
            for number, name in enumerate(inputs):
                if name not in self.places:  # Such as a transformer's class token.
                    sizes = self._sizes(f"{result}.{number}", self._shape(name), place.axis)
                    inputs[number] = self.node("Expand", [name, sizes], f"{result}.{number}.repeated")
            self.places[result] = place
            self.copy(node, inputs)
        elif node.op_type == "Resize" and len(inputs) == 4:
            self.places[result] = place
            self.copy(node, [*inputs[:3], self._sizes(result, self._shape(result), place.axis)])
        else:
            types, schema = {n: self._for_two(n) for n in inputs if n}, onnx.defs.get_schema(node.op_type, self.opset)
            known = {name: tensor for name in inputs if (tensor := self.index.constants.get(name))}
            for name, kind in onnx.shape_inference.infer_node_outputs(schema, node, types, known).items():
                (axis,) = np.flatnonzero(
                    np.not_equal([d.dim_value for d in kind.tensor_type.shape.dim], self._shape(name))
                )
                self.places[name] = _Place(int(axis), place.outer)
            self.copy(node, inputs)


def with_batch_axis(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph for any number of frames, if that gives each what it gets alone. Otherwise, the graph as it is."""
    batch, *sides = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)
    if batch != 1 or runtimes.onnxruntime_problem():
        return model
    frames = np.random.default_rng(0).integers(0, np.reshape([64, 256, 160], (3, 1, 1, 1)), (3, *sides), np.uint8)
    try:
        widener = _Widener(model)
        for node in model.graph.node:
            widener.add(node)
        wide = widener.derived_from(widener.index)
        for value in (*wide.graph.input, *wide.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "frames"
        alone, together = (runtimes.plain_session(each.SerializeToString()) for each in (model, wide))
        wanted = map(np.concatenate, zip(*(alone.run(None, {"frame": frame[None]}) for frame in frames), strict=True))
        for got, expected in zip(together.run(None, {"frame": frames}), wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=_TOLERANCE * np.abs(expected).max(), strict=True)
    except Exception:  # Shape inference and onnxruntime have errors of their own.
        return model
    return wide
