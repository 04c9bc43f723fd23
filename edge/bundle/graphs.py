"""What every ONNX graph of a bundle has in common, and a small builder for writing one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..core.lazy import onnx

OPSET = 17
FLOAT_SUFFIX, LINEAR_SUFFIX = ".float", ".linear"
"""In a node's name: a Conv that is not to be quantised, and a Gemm that is."""


class GraphIndex:
    """Who makes and who reads each tensor of a graph."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.opset = model, next(entry.version for entry in model.opset_import if not entry.domain)
        self.nodes = list(model.graph.node)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def array(self, name: str) -> NDArray[Any]:
        return onnx.numpy_helper.to_array(self.constants[name])

    def of_type(self, op_type: str) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if node.op_type == op_type]

    def made_by(self, tensor: str) -> str | None:
        return self.producer[tensor].op_type if tensor in self.producer else None

    def gathers_in_order(self, node: onnx.NodeProto, given: Sequence[int]) -> bool:
        """PyTorch also writes a change of memory layout as a Gather of every element. `given` is its input's shape."""
        places = (
            self.array(node.input[1]).ravel() if node.op_type == "Gather" and node.input[1] in self.constants else None
        )
        return places is not None and np.array_equal(places, range(np.prod(given, dtype=int)))

    def layers(self) -> list[onnx.NodeProto]:
        """The nodes that INT8 is for. Each reads an activation, weights with the outputs on axis 0, and a bias."""
        return [node for node in self.nodes if is_layer(node)]

    def residual_adds(self) -> list[onnx.NodeProto]:
        """Those that a runtime can fuse into the convolution that makes their first input."""
        return [
            add
            for add in self.of_type("Add")
            if self.made_by(add.input[0]) == "Conv"
            and is_layer(self.producer[add.input[0]])
            and len(self.consumers[add.input[0]]) == 1
            and add.input[1] not in self.constants
        ]


def is_layer(node: onnx.NodeProto) -> bool:
    if node.op_type == "Conv":
        return not node.name.endswith(FLOAT_SUFFIX)
    return node.op_type == "Gemm" and node.name.endswith(LINEAR_SUFFIX)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


class GraphBuilder:
    """Collects nodes in order. A node is named after its one output."""

    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}

    def constant(self, name: str, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        self.constants[name] = onnx.numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def node(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [output], name=output, **attributes))
        return output

    def copy(self, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
        """Add another graph's node, reading other inputs."""
        self.nodes.append(onnx.helper.make_node(node.op_type, inputs, node.output, name=node.name))
        self.nodes[-1].attribute.extend(node.attribute)

    def quantise(self, tensor: str, scale: float, name: str, zero_point: np.integer | None = None) -> str:
        """A Q/DQ pair, symmetric int8 unless another zero point is given."""
        zero = np.int8(0) if zero_point is None else zero_point
        grid = [self.constant(f"{name}.scale", scale), self.constant(f"{name}.zero", zero, zero.dtype)]
        integers = self.node("QuantizeLinear", [tensor, *grid], f"{name}.q")
        return self.node("DequantizeLinear", [integers, *grid], f"{name}.dq")

    def model(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The finished graph, without the nodes and constants that no output depends on."""
        needed = {output.name for output in outputs}
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = [tensor for name, tensor in self.constants.items() if name in needed]
        graph = onnx.helper.make_graph(nodes[::-1], "hanet", inputs, outputs, constants)
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        ir_version = onnx.helper.find_min_ir_version_for(opsets)
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="hanet-edge")

    def derived_from(self, source: GraphIndex) -> onnx.ModelProto:
        """The finished graph, with the inputs, outputs, metadata and remaining constants of `source`."""
        self.constants, self.opset = {**source.constants, **self.constants}, source.opset
        model = self.model(source.model.graph.input, source.model.graph.output)
        model.metadata_props.extend(source.model.metadata_props)
        return model
