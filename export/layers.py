"""PyTorch's layers as ONNX nodes, each named after its module."""

from typing import Any

import numpy as np
from onnx import TensorProto
from torch import nn

from ..edge.errors import CheckFailedError
from ..edge.frames import Floats, disc
from ..edge.graphs import GraphBuilder
from ..edge.manifest import Preprocessing

FP16_MAX = 65504.0


def fp16_overflow(what: str, value: float) -> CheckFailedError:
    return CheckFailedError(
        f"FP16 would overflow: {what} {value:.3g}, and FP16 ends at {FP16_MAX:.0f}. "
        "Check --mean and --std, or export with --no-fp16"
    )


def _affine(norm: nn.BatchNorm2d) -> tuple[Floats, Floats]:
    stats = {key: value.double().numpy() for key, value in norm.state_dict().items()}
    gain = stats["weight"] / np.sqrt(stats["running_var"] + norm.eps)
    return gain, stats["bias"] - stats["running_mean"] * gain


class LayerWriter(GraphBuilder):
    def __init__(self, net: nn.Module, preprocessing: Preprocessing, half: bool) -> None:
        super().__init__()
        self.net, self.preprocessing, self.half = net, preprocessing, half
        self.names = {module: name for name, module in net.named_modules()}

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

    def _parameters(self, name: str, weight: Floats, bias: Floats) -> list[str]:
        if self.half and (peak := max(np.abs(weight).max(), np.abs(bias).max())) > FP16_MAX:
            raise fp16_overflow(f"the weights of {name} reach", peak)
        dtype = np.float16 if self.half else np.float32
        return [self.constant(f"{name}.weight", weight, dtype), self.constant(f"{name}.bias", bias, dtype)]

    def conv(self, x: str, conv: Any, norm: Any = None, *, name: str = "", scale: float = 1.0) -> str:
        """A convolution, with the batch normalisation or the scale that follows it folded in."""
        name, weight = name or self.names[conv], conv.weight.detach().numpy()
        bias = np.zeros(len(weight)) if conv.bias is None else conv.bias.detach().numpy()
        if norm is not None or scale != 1:
            gain, shift = _affine(norm) if norm is not None else (np.full(len(weight), scale), np.zeros(len(weight)))
            weight, bias = weight * gain[:, None, None, None], bias * gain + shift
        if x in ("input", "input.half") and self.preprocessing.channels == "bgr":
            weight = weight[:, ::-1]
        inputs = [x, *self._parameters(name, weight, bias)]
        return self.node(
            "Conv", inputs, name, kernel_shape=conv.kernel_size, strides=conv.stride, pads=conv.padding * 2
        )

    def relu(self, x: str) -> str:
        return self.node("Relu", [x], f"{x}.relu")

    def norm_relu(self, x: str, norm: Any) -> str:
        """A batch normalisation that no convolution comes before."""
        name = self.names[norm]
        gain, shift = self._parameters(name, *(values[None, :, None, None] for values in _affine(norm)))
        return self.relu(self.node("Add", [self.node("Mul", [x, gain], f"{name}.scaled"), shift], name))

    def pool(self, x: str, pool: Any) -> str:
        shape = {"kernel_shape": [pool.kernel_size] * 2, "strides": [pool.stride] * 2, "pads": [pool.padding] * 4}
        if isinstance(pool, nn.MaxPool2d):
            return self.node("MaxPool", [x], self.names[pool], **shape)
        return self.node("AveragePool", [x], self.names[pool], count_include_pad=int(pool.count_include_pad), **shape)
