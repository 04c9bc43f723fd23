"""The rules for an INT8 graph. TensorRT accepts several kinds of wrong graph, and runs them wrongly or in float."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ..core.errors import CheckFailedError, listing
from ..core.lazy import onnx
from .graphs import GraphIndex, attribute, is_layer
from .manifest import Precision


def convolution_precisions(index: GraphIndex, *, products: bool = False) -> dict[str, Precision]:
    """What the graph asks of each convolution and, with `products`, of each linear layer but the head."""

    def precision(weight: str) -> Precision:
        if weight not in index.constants:
            return "int8"
        return "fp16" if index.constants[weight].data_type == onnx.TensorProto.FLOAT16 else "fp32"

    nodes = (node for node in index.nodes if node.op_type == "Conv" or (products and is_layer(node)))
    return {node.name: precision(node.input[1]) for node in nodes}


def _grid_problems(index: GraphIndex, node: onnx.NodeProto) -> Iterator[str]:
    if len(node.input) < 3 or not all(name in index.constants for name in node.input[1:]):
        yield "needs a constant scale and an explicit zero point"
        return
    scale, zero = index.array(node.input[1]), index.array(node.input[2])
    if zero.dtype != np.int8 or zero.any():
        yield f"is not symmetric int8 (its zero point is {zero.dtype}, and must be an int8 0)"
    if scale.dtype != np.float32 or not (np.isfinite(scale) & (scale > 0)).all():
        yield "has scales that are not positive, finite FP32 numbers"
    if node.input[0] not in index.constants:
        if scale.size != 1:
            yield "must have one scale for the whole activation"
    elif attribute(node, "axis", 1) != 0 or scale.shape != tuple(index.constants[node.input[0]].dims[:1]):
        yield "must have one weight scale for each output channel, on axis 0"


def _conv_problems(index: GraphIndex, conv: onnx.NodeProto) -> Iterator[str]:
    if any(index.made_by(name) != "DequantizeLinear" for name in conv.input[:2]):
        yield "needs Q/DQ on both of its inputs"
    for bias in conv.input[2:]:
        if bias not in index.constants or index.constants[bias].data_type != onnx.TensorProto.FLOAT:
            yield "needs its bias in float"


def _residual_problems(
    index: GraphIndex, node: onnx.NodeProto, residual: Collection[str], float_inputs: Collection[str]
) -> Iterator[str]:
    """A convolution's result must reach its ReLU or Add unquantised, and an Add's skip input must be quantised."""

    def quantises_a_conv(tensor: str) -> bool:
        if index.made_by(tensor) != "DequantizeLinear" or len(index.consumers[tensor]) > 1:
            return False
        quantise = index.producer.get(index.producer[tensor].input[0])
        return quantise is not None and index.made_by(quantise.input[0]) == "Conv"

    direct = [name for name in node.input if index.made_by(name) == "Conv"]
    if not direct and any(map(quantises_a_conv, node.input)):
        yield "has Q/DQ between it and its convolution"
    elif node.name in residual and "DequantizeLinear" not in map(index.made_by, node.input):
        # A block's input, and any downsampling of it, is in float when its first convolution is.
        skip = node.input[1]
        if (index.producer[skip].input[0] if skip in direct else skip) not in float_inputs:
            yield "needs Q/DQ on its skip input"


def problems(model: onnx.ModelProto, float_layers: Collection[str] = ()) -> list[str]:
    """Every breach of the rules. `float_layers` names the convolutions that are meant to stay in float."""
    index = GraphIndex(model)
    residual = {add.name for add in index.residual_adds()}
    float_inputs = {conv.input[0] for conv in index.layers() if conv.name in float_layers}
    found = [
        f"{reader.name} reads the uint8 frame, which must go straight into a Cast"
        for reader in index.consumers["frame"]
        if reader.op_type != "Cast"
    ]
    for node in index.nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            found += [f"{node.name} {problem}" for problem in _grid_problems(index, node)]
        elif is_layer(node) and node.input[0] not in float_inputs:
            found += [f"{node.name} {problem}" for problem in _conv_problems(index, node)]
        elif node.op_type in ("Relu", "Add"):
            found += [f"{node.name} {problem}" for problem in _residual_problems(index, node, residual, float_inputs)]
    return found


def check_int8(model: onnx.ModelProto, float_layers: Collection[str] = ()) -> None:
    if found := problems(model, float_layers):
        raise CheckFailedError(f"the INT8 graph would not run as INT8 in TensorRT: {listing(found, 3)}")
