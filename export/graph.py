"""Writing a HAnet as an ONNX graph, node by node.

A traced graph changes with every PyTorch release. This one is the same bytes for the same weights, takes a batch of any
size, and its convolutions carry the network's own layer names, which calibration and repair report to the user.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch

from ..edge import CheckFailedError
from ..edge.backends.base import Prediction
from ..edge.bundle.model import Preprocessing
from ..edge.imaging.frames import Image
from .network import HAnet
from .torch_engine import TorchEngine
from .writer import FP16_MAX, NetworkWriter, fp16_overflow


class _ResNetWriter(NetworkWriter):
    def __init__(self, net: HAnet, preprocessing: Preprocessing, half: bool) -> None:
        super().__init__(preprocessing, half)
        self.names = {module: name for name, module in net.named_modules()}

    def conv(self, x: str, conv: Any, norm: Any, name: str = "") -> str:
        """A convolution, with the batch normalisation that follows it folded in."""
        stats = {key: value.double().numpy() for key, value in norm.state_dict().items()}
        gain = stats["weight"] / np.sqrt(stats["running_var"] + norm.eps)
        weight = conv.weight.detach().numpy() * gain[:, None, None, None]
        bias = stats["bias"] - stats["running_mean"] * gain
        return self.convolution(x, name or self.names[conv], weight, bias, conv.stride, conv.padding)

    def block(self, x: str, block: Any) -> str:
        name, skip, count = self.names[block], x, 3 if hasattr(block, "conv3") else 2
        if block.downsample is not None:
            skip = self.conv(x, block.downsample[0], block.downsample[1], f"{name}.downsample")
        for i in range(1, count + 1):
            x = self.conv(x, block.get_submodule(f"conv{i}"), block.get_submodule(f"bn{i}"))
            if i < count:
                x = self.node("Relu", [x], f"{name}.relu{i}")
        return self.node("Relu", [self.node("Add", [x, skip], f"{name}.add")], f"{name}.out")


def _graph(net: HAnet, preprocessing: Preprocessing, half: bool) -> onnx.ModelProto:
    writer, network, stages = _ResNetWriter(net, preprocessing, half), net.network, {}
    x = writer.node("Relu", [writer.conv(writer.normalised_input(), net.conv1, net.bn1)], "relu")
    x = writer.node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for block in net.get_submodule(f"layer{stage}").children():
            x = stages[f"l{stage}"] = writer.block(x, block)
    fused = {str(layer): (stages[layer], *shape) for layer, shape in net.fused_shapes(preprocessing.size).items()}
    rows = [1 - network.ulcer_index, network.ulcer_index]
    return writer.finish(fused, *(value.detach().numpy()[rows] for value in (net.linear.weight, net.linear.bias)))


def written_out(net: HAnet, view: Preprocessing, frames: Image) -> tuple[Callable[[bool], onnx.ModelProto], Prediction]:
    """What makes its graph, in FP16 or not; and PyTorch's answers for `frames`."""
    engine, names = TorchEngine(net, view), {module: name for name, module in net.named_modules()}
    peaks: dict[str, float] = {}

    def watch(module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
        peaks[names[module]] = max(peaks.get(names[module], 0), output.abs().max().item())

    hooks = [m.register_forward_hook(watch) for m in names if isinstance(m, torch.nn.BatchNorm2d | torch.nn.ReLU)]
    expected = engine.infer(frames)
    for hook in hooks:
        hook.remove()
    if not np.isfinite(expected.logits).all():
        raise CheckFailedError("the network's outputs are not finite, even in PyTorch: its weights are out of range")

    def make_graph(half: bool) -> onnx.ModelProto:
        graph = _graph(net, view, half)
        # A CPU runs an FP16 graph with FP32 intermediates, so overflow has to be looked for in PyTorch's activations.
        if half and (layer := next((name for name, peak in peaks.items() if peak > FP16_MAX), None)):
            raise fp16_overflow(f"the activations of {layer} reach", peaks[layer])
        return graph

    return make_graph, expected
