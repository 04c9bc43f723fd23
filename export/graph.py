"""Writing a network as an ONNX graph, node by node.

A traced graph changes with every PyTorch release. This one is the same bytes for the same weights, and its
convolutions carry the network's own layer names, which calibration and repair report to the user.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..edge.manifest import Preprocessing
from .architectures import timm_name
from .backbones import BACKBONES
from .heatmap import resampling
from .layers import LayerWriter
from .network import Net


def _head(writer: LayerWriter, net: Net, stages: dict[str, str]) -> int:
    """Logits and heat map, in FP32 whatever the backbone is in. Returns the heat map's side."""
    rows = [1 - net.network.ulcer_index, net.network.ulcer_index]
    weight, bias = (parameter.detach().numpy()[rows] for parameter in (net.linear.weight, net.linear.bias))
    shapes = net.fused_shapes(writer.preprocessing.size)
    grid = max(side for _, side in shapes.values())
    channels = writer.constant("cam.channel_axis", [1], np.int64)
    pooled, cam, start = [], "", 0
    for layer, (width, side) in shapes.items():
        x = (
            writer.node("Cast", [stages[layer]], f"{layer}.float", to=TensorProto.FLOAT)
            if writer.half
            else stages[layer]
        )
        pooled.append(writer.node("GlobalAveragePool", [x], f"{layer}.pooled"))
        evidence = writer.constant(
            f"{layer}.evidence", (weight[1] - weight[0])[None, start : start + width, None, None]
        )
        start += width
        part = writer.node("Mul", [x, evidence], f"{layer}.weighted")
        part = writer.node("ReduceSum", [part, channels], f"{layer}.cam", keepdims=0)
        if side != grid:
            spread = resampling(side, grid)
            part = writer.node("MatMul", [part, writer.constant(f"{layer}.across", spread.T)], f"{layer}.cam.wide")
            part = writer.node("MatMul", [writer.constant(f"{layer}.down", spread), part], f"{layer}.cam.full")
        cam = writer.node("Add", [cam, part], f"{layer}.cam.sum") if cam else part
    writer.node("Identity", [cam], "cam")
    features = writer.node("Flatten", [writer.node("Concat", pooled, "fused", axis=1)], "features")
    linear = writer.constant("fc.weight", weight), writer.constant("fc.bias", bias)
    writer.node("Gemm", [features, *linear], "logits", transB=1)
    return grid


def build_graph(net: Net, preprocessing: Preprocessing, *, half: bool = False) -> onnx.ModelProto:
    writer, size = LayerWriter(net, preprocessing, half), preprocessing.size
    grid = _head(writer, net, BACKBONES[timm_name(net.network)](writer, writer.normalised_input(), net))
    return writer.model(
        [helper.make_tensor_value_info("frame", TensorProto.UINT8, ["N", size, size, 3])],
        [
            helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 2]),
            helper.make_tensor_value_info("cam", TensorProto.FLOAT, ["N", grid, grid]),
        ],
    )
