"""Adapting the INT8 graph, which is laid out for TensorRT, to the CPU runtimes' kernels. Every scale is kept."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..bundle.graphs import GraphBuilder, GraphIndex
from ..bundle.int8_weights import with_weights
from ..core import machine
from ..core.lazy import onnx

PIXELS = "pixels"
"""The frame, masked and padded with the mean pixel. It is the input of the INT8 engines of earlier formats."""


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


def _mask_and_pad(builder: GraphBuilder, index: GraphIndex) -> None:
    """Each row is one run of bytes here, since both runtimes are slow over an axis of three."""
    mask, pad = index.array("input.mask")[0, 0] > 0, int(index.array("input.pads")[-1])
    side = len(mask) + 2 * pad
    kept = np.pad(mask, pad).repeat(3, 1)
    fill = np.tile(index.array("input.level").ravel(), (side, side)) * ~np.pad(np.ones_like(mask), pad).repeat(3, 1)

    def integers(name: str, *values: int) -> str:
        return builder.constant(f"{PIXELS}.{name}", values, np.int64)

    x = builder.node("Reshape", ["frame", integers("rows", -1, len(mask), 3 * len(mask))], f"{PIXELS}.flat")
    x = builder.node("Pad", [x, integers("pads", *[0, pad, 3 * pad] * 2)], f"{PIXELS}.padded")
    choice = (
        builder.constant(f"{PIXELS}.kept", kept[None], bool),
        x,
        builder.constant(f"{PIXELS}.fill", fill[None], np.uint8),
    )
    builder.node(
        "Reshape", [builder.node("Where", choice, f"{PIXELS}.masked"), integers("shape", -1, side, side, 3)], PIXELS
    )


def _take_pixels(builder: GraphBuilder, index: GraphIndex, integer_outputs: bool) -> onnx.ModelProto:
    """The graph from its stem on. Masking and padding in float took 2 ms a frame, so they are done on bytes.

    The stem then reads the bytes themselves, not less 128, and its bias makes up for that.
    """
    stem = next(node for node in builder.nodes if node.op_type == "Conv")
    integers, scales = map(index.array, index.producer[index.producer[stem.name].input[1]].input[:2])
    builder.constant(stem.input[2], index.array(stem.input[2]) - 128.0 * integers.sum((1, 2, 3)) * scales.astype(float))
    rest, builder.nodes, to_planar = builder.nodes, [], {"perm": [0, 3, 1, 2]}
    _mask_and_pad(builder, index)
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
    return builder.derived_from(index)


def for_cpu(model: onnx.ModelProto, *, integer_outputs: bool) -> onnx.ModelProto:
    """Activations become uint8, which x86 multiplies natively, and the MaxPool runs on integers.

    `integer_outputs` is for onnxruntime, whose integer convolutions can only write integers. Their outputs are then
    quantised before each residual Add too, or half of them would run in float. One that has no grid to write to, such
    as the network's last, computes in float from its quantised weights.
    """
    index, builder = GraphIndex(with_weights(model, 7 if machine.saturates_int8() else 8)), GraphBuilder()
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
