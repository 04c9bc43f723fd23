"""Writing a HAnet as an ONNX graph, node by node.

A traced graph changes with every PyTorch release. This one is the same bytes for the same weights, and its
convolutions carry the network's own layer names, which calibration and repair report to the user.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper
from torch import nn

from ..edge.errors import CheckFailedError
from ..edge.frames import disc
from ..edge.graphs import GraphBuilder
from ..edge.manifest import Preprocessing
from .heatmap import resampling
from .network import HAnet, layer_side, layer_width

FP16_MAX = 65504.0


def fp16_overflow(what: str, value: float) -> CheckFailedError:
    return CheckFailedError(
        f"FP16 would overflow: {what} {value:.3g}, and FP16 ends at {FP16_MAX:.0f}. "
        "Check --mean and --std, or export with --no-fp16"
    )


class _Writer(GraphBuilder):
    def __init__(self, net: HAnet, preprocessing: Preprocessing, half: bool) -> None:
        super().__init__()
        self.net, self.preprocessing, self.half = net, preprocessing, half

    def normalised_input(self) -> str:
        """Always RGB: a BGR network's first weights and statistics are reversed instead of every frame."""
        pre = self.preprocessing
        step = -1 if pre.channels == "bgr" else 1
        mean, std = (np.reshape(values[::step], (1, 3, 1, 1)) * 255 for values in (pre.mean, pre.std))
        x = self.node("Cast", ["frame"], "input.float", to=TensorProto.FLOAT)
        x = self.node("Transpose", [x], "input.planar", perm=[0, 3, 1, 2])
        mask = self.constant("input.mask", disc(pre.size, pre.size, pre.mask_diameter)[None, None])
        x = self.node("Mul", [x, mask], "input.masked")
        x = self.node("Sub", [x, self.constant("input.mean", mean)], "input.centred")
        x = self.node("Mul", [x, self.constant("input.gain", 1 / std)], "input")
        return self.node("Cast", [x], "input.half", to=TensorProto.FLOAT16) if self.half else x

    def conv(self, x: str, name: str, conv_path: str, norm_path: str) -> str:
        """A convolution with its batch normalisation folded in."""
        conv, norm = self.net.get_submodule(conv_path), self.net.get_submodule(norm_path)
        assert isinstance(conv, nn.Conv2d)
        assert isinstance(norm, nn.BatchNorm2d)
        stats = {key: value.double().numpy() for key, value in norm.state_dict().items()}
        gain = stats["weight"] / np.sqrt(stats["running_var"] + norm.eps)
        weight = conv.weight.detach().numpy() * gain[:, None, None, None]
        bias = stats["bias"] - stats["running_mean"] * gain
        if name == "conv1" and self.preprocessing.channels == "bgr":
            weight = weight[:, ::-1]
        if self.half and (peak := max(np.abs(weight).max(), np.abs(bias).max())) > FP16_MAX:
            raise fp16_overflow(f"the weights of {name} reach", peak)
        dtype = np.float16 if self.half else np.float32
        inputs = [x, self.constant(f"{name}.weight", weight, dtype), self.constant(f"{name}.bias", bias, dtype)]
        return self.node(
            "Conv", inputs, name, kernel_shape=conv.kernel_size, strides=conv.stride, pads=conv.padding * 2
        )

    def block(self, x: str, name: str) -> str:
        skip, count = x, 3 if self.net.network.depth == 50 else 2
        if self.net.get_submodule(name).downsample is not None:
            skip = self.conv(x, f"{name}.downsample", f"{name}.downsample.0", f"{name}.downsample.1")
        for i in range(1, count + 1):
            x = self.conv(x, f"{name}.conv{i}", f"{name}.conv{i}", f"{name}.bn{i}")
            if i < count:
                x = self.node("Relu", [x], f"{name}.relu{i}")
        return self.node("Relu", [self.node("Add", [x, skip], f"{name}.add")], f"{name}.out")

    def backbone(self) -> dict[str, str]:
        x = self.node("Relu", [self.conv(self.normalised_input(), "conv1", "conv1", "bn1")], "relu")
        x = self.node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        stages = {}
        for stage in range(1, 5):
            for number, _ in self.net.get_submodule(f"layer{stage}").named_children():
                x = stages[f"l{stage}"] = self.block(x, f"layer{stage}.{number}")
        return stages

    def head(self, stages: dict[str, str]) -> int:
        """Logits and heat map, in FP32 whatever the backbone is in. Returns the heat map's side."""
        network = self.net.network
        rows = [1 - network.ulcer_index, network.ulcer_index]
        weight, bias = (self.net.get_parameter(f"fc.{key}").detach().numpy()[rows] for key in ("weight", "bias"))
        sides = {layer: layer_side(self.preprocessing.size, layer) for layer in network.order}
        grid = max(sides.values())
        channels = self.constant("cam.channel_axis", [1], np.int64)
        pooled, cam, start = [], "", 0
        for layer in network.order:
            x = (
                self.node("Cast", [stages[layer]], f"{layer}.float", to=TensorProto.FLOAT)
                if self.half
                else stages[layer]
            )
            pooled.append(self.node("GlobalAveragePool", [x], f"{layer}.pooled"))
            end = start + layer_width(network.depth, network.widths, layer)
            evidence = self.constant(f"{layer}.evidence", (weight[1] - weight[0])[None, start:end, None, None])
            start = end
            part = self.node("Mul", [x, evidence], f"{layer}.weighted")
            part = self.node("ReduceSum", [part, channels], f"{layer}.cam", keepdims=0)
            if sides[layer] != grid:
                spread = resampling(sides[layer], grid)
                part = self.node("MatMul", [part, self.constant(f"{layer}.across", spread.T)], f"{layer}.cam.wide")
                part = self.node("MatMul", [self.constant(f"{layer}.down", spread), part], f"{layer}.cam.full")
            cam = self.node("Add", [cam, part], f"{layer}.cam.sum") if cam else part
        self.node("Identity", [cam], "cam")
        features = self.node("Flatten", [self.node("Concat", pooled, "fused", axis=1)], "features")
        self.node(
            "Gemm", [features, self.constant("fc.weight", weight), self.constant("fc.bias", bias)], "logits", transB=1
        )
        return grid


def build_graph(net: HAnet, preprocessing: Preprocessing, *, half: bool = False) -> onnx.ModelProto:
    writer = _Writer(net, preprocessing, half)
    grid = writer.head(writer.backbone())
    size = preprocessing.size
    return writer.model(
        [helper.make_tensor_value_info("frame", TensorProto.UINT8, ["N", size, size, 3])],
        [
            helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 2]),
            helper.make_tensor_value_info("cam", TensorProto.FLOAT, ["N", grid, grid]),
        ],
    )
