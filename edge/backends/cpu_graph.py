"""Adapting the INT8 graph, which is laid out for TensorRT, to the CPU runtimes' kernels. Every scale is kept."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..bundle.graphs import GraphBuilder, GraphIndex
from ..core import machine
from ..core.lazy import onnx

PIXELS = "pixels"
"""The adapted graph's input: the frame, masked and padded with the mean pixel."""


class _Grid(NamedTuple):
    scale: float
    zero: int


def _is_rectified(index: GraphIndex, tensor: str) -> bool:
    kind = index.made_by(tensor)
    if kind in ("MaxPool", "AveragePool", "Concat", "QuantizeLinear", "DequantizeLinear"):
        return all(_is_rectified(index, name) for name in index.producer[tensor].input if name not in index.constants)
    return kind == "Relu"


def _grids(index: GraphIndex, integer_adds: bool) -> dict[str, _Grid]:
    """The uint8 grid of each tensor that is quantised."""
    scales = {node.input[0]: float(index.array(node.input[1])) for node in index.of_type("QuantizeLinear")}
    grids = {name: _Grid(scale, 0 if _is_rectified(index, name) else 128) for name, scale in scales.items()}
    for node in reversed(index.nodes):
        if node.op_type in ("MaxPool", "Concat") and node.name in grids:  # Rounding commutes with both.
            grids |= {name: grids[node.name] for name in node.input if len(index.consumers[name]) == 1}
    for add in index.residual_adds() if integer_adds else []:
        skip, result = add.input[1].removesuffix(".dq"), index.consumers[add.name][0].name
        if skip in scales and result in scales and index.producer[add.input[0]].input[1] not in index.constants:
            # The sum is cut to 0..127 steps of its own scale, so no output beyond these bounds can matter.
            low = -127 * scales[skip]
            high = 127 * scales[result] - (0 if _is_rectified(index, skip) else low)
            grids[add.input[0]] = _Grid((high - low) / 255, round(-255 * low / (high - low)))
    return grids


def _take_pixels(builder: GraphBuilder, index: GraphIndex, integer_outputs: bool) -> onnx.ModelProto:
    """The graph from its stem on. Masking and padding in float took 2 ms a frame, and one copy of bytes does both.

    The stem then reads the bytes themselves, not less 128, and its bias makes up for that.
    """
    stem = next(node for node in builder.nodes if node.op_type == "Conv")
    integers, scales = map(index.array, index.producer[index.producer[stem.name].input[1]].input[:2])
    builder.constant(stem.input[2], index.array(stem.input[2]) - 128.0 * integers.sum((1, 2, 3)) * scales.astype(float))
    rest, builder.nodes, to_planar = builder.nodes, [], {"perm": [0, 3, 1, 2]}
    # Each runtime reduces only its own one of these two spellings to nothing.
    if integer_outputs:
        grid = builder.constant("pixels.scale", 1), builder.constant("pixels.zero", 0, np.uint8)
        planar = builder.node("Transpose", [PIXELS], "pixels.planar", **to_planar)
        stem.input[0] = builder.node("DequantizeLinear", [planar, *grid], "pixels.dq")
    else:
        floats = builder.node("Cast", [PIXELS], "pixels.float", to=onnx.TensorProto.FLOAT)
        stem.input[0] = builder.node(
            "Transpose", [builder.quantise(floats, 1, PIXELS, np.uint8(0))], "pixels.planar", **to_planar
        )
    builder.nodes += rest
    side = index.array("input.mask").shape[-1] + 2 * int(index.array("input.pads")[-1])
    pixels = onnx.helper.make_tensor_value_info(PIXELS, onnx.TensorProto.UINT8, ["N", side, side, 3])
    model = builder.derived_from(index)
    model.graph.input[0].CopyFrom(pixels)
    return model


def _narrow_weights(index: GraphIndex) -> None:
    """Take the 7-bit weights and their biases, which the graph carries beside its own."""
    for node in index.layers():
        if f"{node.name}.levels7" in index.constants:
            scales = index.array(f"{node.name}.weight_scales") * 2
            narrow = {name: index.array(f"{node.name}.{name}7") for name in ("levels", "bias")}
            for name, value in (narrow | {"weight_scales": scales}).items():
                index.constants[f"{node.name}.{name}"] = onnx.numpy_helper.from_array(value, f"{node.name}.{name}")


def for_cpu(model: onnx.ModelProto, *, integer_outputs: bool) -> onnx.ModelProto:
    """Activations become uint8, which x86 multiplies natively, and the MaxPool runs on integers.

    `integer_outputs` is for onnxruntime, whose integer convolutions can only write integers. Their outputs are then
    quantised before each residual Add too, or half of them would run in float. One that has no grid to write to, such
    as the network's last, computes in float from its quantised weights.
    """
    index, builder = GraphIndex(model), GraphBuilder()
    if machine.saturates_int8():
        _narrow_weights(index)
    grids = _grids(index, integer_outputs)
    quantised: dict[str, str] = {}
    for node in index.nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[0] not in index.constants:
            quantised[node.name] = quantised[node.input[0]]
            continue
        inputs = [quantised.get(name, name) for name in node.input]
        if integer_outputs and node.op_type == "Conv" and (weights := index.producer.get(node.input[1])):
            reader = index.consumers[node.name][0]
            if node.name not in grids and not (reader.op_type == "Relu" and reader.name in grids):
                integers, scales = map(index.array, weights.input[:2])
                inputs[1] = builder.constant(f"{node.name}.weight", integers * scales[:, None, None, None])
        builder.copy(node, inputs)
        for name in node.output:
            if grid := grids.get(name):
                quantised[name] = builder.quantise(name, grid.scale, f"{name}.unsigned", np.uint8(grid.zero))
    return _take_pixels(builder, index, integer_outputs) if "input.pixels" in grids else builder.derived_from(index)
