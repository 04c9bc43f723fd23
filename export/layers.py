"""PyTorch's layers as ONNX nodes, each named after its module."""

from typing import Any

import numpy as np
from torch import nn

from ..edge.bundle.manifest import Preprocessing
from ..edge.imaging.frames import Floats
from .writer import NetworkWriter


def _affine(norm: nn.BatchNorm2d) -> tuple[Floats, Floats]:
    stats = {key: value.double().numpy() for key, value in norm.state_dict().items()}
    gain = stats["weight"] / np.sqrt(stats["running_var"] + norm.eps)
    return gain, stats["bias"] - stats["running_mean"] * gain


class LayerWriter(NetworkWriter):
    def __init__(self, net: nn.Module, preprocessing: Preprocessing, half: bool) -> None:
        super().__init__(preprocessing, half)
        self.names = {module: name for name, module in net.named_modules()}

    def conv(self, x: str, conv: Any, norm: Any = None, *, name: str = "", scale: float = 1.0) -> str:
        """A convolution, with the batch normalisation or the scale that follows it folded in."""
        name, weight = name or self.names[conv], conv.weight.detach().numpy()
        bias = np.zeros(len(weight)) if conv.bias is None else conv.bias.detach().numpy()
        if norm is not None or scale != 1:
            gain, shift = _affine(norm) if norm is not None else (np.full(len(weight), scale), np.zeros(len(weight)))
            weight, bias = weight * gain[:, None, None, None], bias * gain + shift
        return self.convolution(x, name, weight, bias, conv.stride, conv.padding)

    def relu(self, x: str) -> str:
        return self.node("Relu", [x], f"{x}.relu")

    def norm_relu(self, x: str, norm: Any) -> str:
        """A batch normalisation that no convolution comes before."""
        name = self.names[norm]
        gain, shift = self.parameters(name, *(values[None, :, None, None] for values in _affine(norm)))
        return self.relu(self.node("Add", [self.node("Mul", [x, gain], f"{name}.scaled"), shift], name))

    def pool(self, x: str, pool: Any) -> str:
        shape = {"kernel_shape": [pool.kernel_size] * 2, "strides": [pool.stride] * 2, "pads": [pool.padding] * 4}
        if isinstance(pool, nn.MaxPool2d):
            return self.node("MaxPool", [x], self.names[pool], **shape)
        return self.node("AveragePool", [x], self.names[pool], count_include_pad=int(pool.count_include_pad), **shape)
