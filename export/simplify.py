"""Bringing any ONNX model into the one form that wrapping and calibration work on.

It takes one frame, so every shape is known, and all that does not depend on the frame is folded into constants.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np

from ..edge.backends import runtimes
from ..edge.bundle.graphs import FLOAT_SUFFIX, LINEAR_SUFFIX, GraphBuilder, GraphIndex, attribute
from ..edge.core.errors import HanetError, explained, listing
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats
from .onnx_file import ACTIVATIONS, RESHAPING, last_operation

OPSET = 18
"""The first in which every reduction takes its axes as an input."""
Shapes = dict[str, tuple[int, ...]]


def shapes_of(model: onnx.ModelProto) -> Shapes:
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}


def _folded(model: onnx.ModelProto, side: int, bgr: bool, is_classifier: bool) -> onnx.ModelProto:
    """With the input `input`, square and planar RGB. A classifier loses a last softmax or sigmoid."""
    from onnx import compose, inliner, version_converter

    model = inliner.inline_local_functions(model) if model.functions else model
    if GraphIndex(model).opset < OPSET:
        with explained(f"the model cannot be brought up to opset {OPSET}", RuntimeError):
            model = version_converter.convert_version(model, OPSET)
    index = GraphIndex(compose.add_prefix(model, "their."))
    (given,), builder = index.model.graph.input, GraphBuilder(index.opset)
    shape, x = [dim.dim_value for dim in given.type.tensor_type.shape.dim], "input"
    if (sides := shape[2:] if shape[1] == 3 else shape[1:3]) != [side, side]:
        sizes = builder.constant("stretched.sizes", [1, 3, *sides], np.int64)
        x = builder.node("Resize", [x, "", "", sizes], "stretched", mode="linear")
    if bgr:
        x = builder.node("Gather", [x, builder.constant("bgr.order", [2, 1, 0], np.int64)], "bgr", axis=1)
    if shape[1] == 3:
        builder.node("Identity", [x], given.name)
    else:
        builder.node("Transpose", [x], given.name, perm=[0, 2, 3, 1])
    builder.nodes += index.nodes
    builder.constants |= index.constants
    if is_classifier:
        last = last_operation(index, index.model.graph.output[0].name)
        last = index.producer[last].input[0] if index.made_by(last) in ACTIVATIONS else last
        builder.node("Reshape", [last, builder.constant("row", [1, -1], np.int64)], "output")
    else:
        builder.node("Identity", [index.model.graph.output[0].name], "output")
    described = onnx.helper.make_tensor_value_info
    whole = builder.model(
        [described("input", onnx.TensorProto.FLOAT, [1, 3, side, side])],
        [described("output", onnx.TensorProto.FLOAT, None)],
    )
    with tempfile.TemporaryDirectory() as scratch:
        options = runtimes.session_options()
        # At this level it folds constants and batch normalisations, and writes standard operators alone.
        options.graph_optimization_level = runtimes.onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(scratch) / "folded.onnx")
        runtimes.session(whole.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


class _Rewriter(GraphBuilder):
    """Gives each node a plain name, and each layer weights and a bias of its own."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.source, self.shapes = GraphIndex(model), shapes_of(model)
        super().__init__(self.source.opset)
        self.names = {"input": "input", "": ""}
        self._rows: dict[str, str] = {}

    def tensor(self, name: str) -> str:
        if name not in self.names:
            value = self.source.array(name)
            self.names[name] = self.constant(f"constant{len(self.names)}", value, value.dtype)
        return self.names[name]

    def add(self, node: onnx.NodeProto) -> None:
        if node.output[0] in self.names:
            return  # A bias that its matrix product has taken in.
        name, constants = f"{node.op_type.lower()}{len(self.nodes)}", self.source.constants
        weight = self.source.array(node.input[1]) if len(node.input) > 1 and node.input[1] in constants else None
        shape = self.shapes.get(node.input[0], ()) if node.input else ()
        if node.op_type in ("AveragePool", "MaxPool") and shape and all(shape):
            self._fit_kernel(node, shape)
        known = weight is not None and len(shape) > 0 and all(shape)
        if known and weight is not None and node.op_type == "Conv" and self._is_plain(node, shape):
            self._convolution(node, name, weight, shape)
        elif known and weight is not None and node.op_type in ("MatMul", "Gemm") and self._is_linear(node, weight):
            self._linear(node, name, weight if attribute(node, "transB", 0) else weight.T, shape)
        else:
            inputs = [self.tensor(each) for each in (self._skip_last(node) if node.op_type == "Add" else node.input)]
            name += FLOAT_SUFFIX if node.op_type == "Conv" else ""
            outputs = [own and (f"{name}.{place}" if place else name) for place, own in enumerate(node.output)]
            self.nodes.append(onnx.helper.make_node(node.op_type, inputs, outputs, name=name))
            self.nodes[-1].attribute.extend(node.attribute)
            self.names |= zip(node.output, outputs, strict=True)

    @staticmethod
    def _fit_kernel(pool: onnx.NodeProto, shape: tuple[int, ...]) -> None:
        """A kernel may reach past its map, as transformers' EfficientNet's does. Only onnxruntime runs that."""
        padded = np.add(shape[2:], np.reshape(attribute(pool, "pads", [0, 0] * len(shape[2:])), (2, -1)).sum(0))
        if not attribute(pool, "auto_pad", b"").startswith(b"SAME"):
            kernel = next(entry.ints for entry in pool.attribute if entry.name == "kernel_shape")
            kernel[:] = np.minimum(kernel, padded).tolist()

    def _is_plain(self, conv: onnx.NodeProto, shape: tuple[int, ...]) -> bool:
        """One that follows global pooling, as in squeeze-and-excitation, costs little and has few samples to fit on.

        One that reads a softmax decodes boxes.
        """
        if self.source.made_by(last_operation(self.source, conv.input[0], (*RESHAPING, "Transpose"))) == "Softmax":
            return False
        dense = set(attribute(conv, "dilations", [1])) == {1}
        fixed_bias = all(name in self.source.constants for name in conv.input[2:] if name)
        return len(shape) == 4 and shape[0] == 1 and shape[2:] != (1, 1) and dense and fixed_bias

    def _is_linear(self, node: onnx.NodeProto, weight: Floats) -> bool:
        plain = [attribute(node, name, usual) == usual for name, usual in (("alpha", 1), ("beta", 1), ("transA", 0))]
        return weight.ndim == 2 and all(plain) and all(self._is_bias(name) for name in node.input[2:] if name)

    def _is_bias(self, name: str) -> bool:
        return name in self.source.constants and max(self.source.constants[name].dims[:-1], default=1) == 1

    def _parameters(self, name: str, weight: Floats, bias: str) -> list[str]:
        values = np.zeros(len(weight)) + (self.source.array(bias).ravel() if bias else 0)
        return [self.constant(f"{name}.weight", weight), self.constant(f"{name}.bias", values)]

    def _convolution(self, conv: onnx.NodeProto, name: str, weight: Floats, shape: tuple[int, ...]) -> None:
        kernel, strides = np.array(weight.shape[2:]), np.array(attribute(conv, "strides", [1, 1]))
        pads, mode = attribute(conv, "pads", [0] * 4), attribute(conv, "auto_pad", b"").decode()
        if mode.startswith("SAME"):
            total = ((-(-np.array(shape[2:]) // strides) - 1) * strides + kernel - shape[2:]).clip(min=0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            pads = [*before.tolist(), *(total - before).tolist()]
        inputs = [self.tensor(conv.input[0]), *self._parameters(name, weight, [*conv.input, ""][2])]
        geometry = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "pads": pads}
        self.names[conv.output[0]] = self.node("Conv", inputs, name, group=attribute(conv, "group", 1), **geometry)

    def _linear(self, node: onnx.NodeProto, name: str, weight: Floats, shape: tuple[int, ...]) -> None:
        """As a Gemm on rows, whose weights lie as a convolution's do."""
        x, result, bias = self.tensor(node.input[0]), node.output[0], [*node.input, ""][2]
        readers = self.source.consumers[result]
        if not bias and [reader.op_type for reader in readers] == ["Add"]:
            bias = next(filter(self._is_bias, readers[0].input), "")
            result = readers[0].output[0] if bias else result
        if len(shape) != 2:
            if x not in self._rows:
                self._rows[x] = self._reshaped(x, f"{x}.rows", (-1, shape[-1]))
            x = self._rows[x]
        name += LINEAR_SUFFIX if np.prod(shape[:-1]) > 1 else ""
        x = self.node("Gemm", [x, *self._parameters(name, weight, bias)], name, transB=1)
        self.names[result] = x if len(shape) == 2 else self._reshaped(x, f"{x}.shaped", (*shape[:-1], -1))

    def _reshaped(self, x: str, name: str, shape: tuple[int, ...]) -> str:
        return self.node("Reshape", [x, self.constant(f"{name}.shape", shape, np.int64)], name)

    def _skip_last(self, add: onnx.NodeProto) -> list[str]:
        """The convolution that can take the Add into its kernel comes first; of two, the later one."""

        def rank(name: str) -> tuple[bool, int]:
            fusable = self.source.made_by(name) == "Conv" and len(self.source.consumers[name]) == 1
            return fusable, list(self.names).index(name) if fusable else 0

        return sorted(add.input, key=rank, reverse=True)


def simplified(model: onnx.ModelProto, side: int, bgr: bool, is_classifier: bool = True) -> GraphIndex:
    """From `input`, a normalised RGB frame, to `classes`, its logits, or else to `regions`."""
    folded, name = _folded(model, side, bgr, is_classifier), "classes" if is_classifier else "regions"
    if branching := {node.op_type for node in folded.graph.node} & {"If", "Loop", "Scan"}:
        raise HanetError(f"the model uses {listing(sorted(branching))} on its picture, which cannot be calibrated")
    rewriter = _Rewriter(folded)
    for node in folded.graph.node:
        rewriter.add(node)
    rewriter.node("Identity", [rewriter.tensor("output")], name)
    output = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return GraphIndex(rewriter.model(folded.graph.input, [output]))
