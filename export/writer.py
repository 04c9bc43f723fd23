"""What every network's graph is made of: its input, its convolutions and its head. None of it needs torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..edge import CheckFailedError
from ..edge.bundle.graphs import GraphBuilder
from ..edge.bundle.model import Preprocessing
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats, disc
from ..edge.imaging.heat_maps import resampling

FP16_MAX = 65504.0


def fp16_overflow(what: str, value: float) -> CheckFailedError:
    return CheckFailedError(
        f"FP16 would overflow: {what} {value:.3g}, and FP16 ends at {FP16_MAX:.0f}. "
        "Check --mean and --std, or export with --no-fp16"
    )


class NetworkWriter(GraphBuilder):
    def __init__(self, preprocessing: Preprocessing, half: bool) -> None:
        super().__init__()
        self.preprocessing, self.half = preprocessing, half

    def normalised_input(self) -> str:
        """Always RGB: a BGR network's first weights and statistics are reversed instead of every frame."""
        pre = self.preprocessing
        mean, std = (np.reshape(values, (1, 3, 1, 1)) for values in pre.rgb_statistics)
        x = self.node("Cast", ["frame"], "input.float", to=onnx.TensorProto.FLOAT)
        x = self.node("Transpose", [x], "input.planar", perm=[0, 3, 1, 2])
        mask = self.constant("input.mask", disc(pre.size, pre.size, pre.mask_diameter)[None, None])
        x = self.node("Mul", [x, mask], "input.masked")
        x = self.node("Sub", [x, self.constant("input.mean", mean)], "input.centred")
        x = self.node("Mul", [x, self.constant("input.gain", 1 / std)], "input")
        return self.node("Cast", [x], "input.half", to=onnx.TensorProto.FLOAT16) if self.half else x

    def convolution(
        self, x: str, name: str, weight: Floats, bias: Floats, strides: Sequence[int], padding: Sequence[int]
    ) -> str:
        if x in ("input", "input.half") and self.preprocessing.channels == "bgr":
            weight = weight[:, ::-1]
        if self.half and (peak := max(np.abs(weight).max(), np.abs(bias).max())) > FP16_MAX:
            raise fp16_overflow(f"the weights of {name} reach", peak)
        dtype = np.float16 if self.half else np.float32
        inputs = [x, self.constant(f"{name}.weight", weight, dtype), self.constant(f"{name}.bias", bias, dtype)]
        return self.node("Conv", inputs, name, kernel_shape=weight.shape[2:], strides=strides, pads=[*padding] * 2)

    def finish(self, fused: Mapping[str, tuple[str, int, int]], weight: Floats, bias: Floats) -> onnx.ModelProto:
        """Add logits and heat map, in FP32 whatever the backbone is in.

        `fused` gives each layer's tensor, channels and side, in the order of `weight`, whose second row is ulcer.
        """
        grid = max(side for _, _, side in fused.values())
        channels = self.constant("cam.channel_axis", [1], np.int64)
        pooled, cam, start = [], "", 0
        for layer, (tensor, width, side) in fused.items():
            x = self.node("Cast", [tensor], f"{layer}.float", to=onnx.TensorProto.FLOAT) if self.half else tensor
            pooled.append(self.node("GlobalAveragePool", [x], f"{layer}.pooled"))
            evidence = (weight[1] - weight[0])[None, start : start + width, None, None]
            start += width
            part = self.node("Mul", [x, self.constant(f"{layer}.evidence", evidence)], f"{layer}.weighted")
            part = self.node("ReduceSum", [part, channels], f"{layer}.cam", keepdims=0)
            if side != grid:
                spread = resampling(side, grid)
                part = self.node("MatMul", [part, self.constant(f"{layer}.across", spread.T)], f"{layer}.cam.wide")
                part = self.node("MatMul", [self.constant(f"{layer}.down", spread), part], f"{layer}.cam.full")
            cam = self.node("Add", [cam, part], f"{layer}.cam.sum") if cam else part
        self.node("Identity", [cam], "cam")
        features = self.node("Flatten", [self.node("Concat", pooled, "fused", axis=1)], "features")
        linear = self.constant("fc.weight", weight), self.constant("fc.bias", bias)
        self.node("Gemm", [features, *linear], "logits", transB=1)
        return self.bundle_graph("N", 2, grid)

    def bundle_graph(self, batch: int | str, logits: int, grid: int) -> onnx.ModelProto:
        """With the input and the outputs that every bundle's graphs have."""
        described, kinds, size = onnx.helper.make_tensor_value_info, onnx.TensorProto, self.preprocessing.size
        return self.model(
            [described("frame", kinds.UINT8, [batch, size, size, 3])],
            [described("logits", kinds.FLOAT, [batch, logits]), described("cam", kinds.FLOAT, [batch, grid, grid])],
        )
