"""The numbers that turn the FP32 graph into an INT8 one, and where the Q/DQ pairs go."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..edge.bundle.graphs import GraphBuilder, GraphIndex, is_layer
from ..edge.bundle.int8_weights import with_weights
from ..edge.core.lazy import onnx
from .rounding import IntegerConv


def layers(fp32: GraphIndex) -> dict[str, list[str]]:
    """The parts that can be kept in float, each with the tensors and convolutions whose scales it owns.

    A layer is a convolution and its input. Convolutions that share an input, as a ResNet block's first does with
    the downsampling one beside it, are one layer.
    """
    found: dict[str, list[str]] = {}
    skips = {add.input[1] for add in fp32.residual_adds()}
    for conv in fp32.layers():
        if conv.name not in skips and not any(conv.name in owned for owned in found.values()):
            readers = [node.name for node in fp32.consumers[conv.input[0]] if is_layer(node)]
            found[conv.name] = [conv.input[0], *readers]
    return found


def quantised_tensors(fp32: GraphIndex) -> set[str]:
    """The input of every convolution, and the skip input of every residual Add."""
    return {conv.input[0] for conv in fp32.layers()} | {add.input[1] for add in fp32.residual_adds()}


@dataclass
class Scheme:
    scales: dict[str, float] = field(default_factory=dict)
    convs: dict[str, IntegerConv] = field(default_factory=dict)

    @classmethod
    def read(cls, int8: GraphIndex) -> Scheme:
        int8 = GraphIndex(with_weights(int8.model, 8))
        scales = {node.input[0]: float(int8.array(node.input[1])) for node in int8.of_type("QuantizeLinear")}
        convs = {}
        for conv in int8.layers():
            if weights := int8.producer.get(conv.input[1]):
                integers, steps, bias = map(int8.array, (*weights.input[:2], conv.input[2]))
                narrow = None
                if f"{conv.name}.levels7" in int8.constants:  # Otherwise it has only one set of weights.
                    narrow = IntegerConv(
                        int8.array(f"{conv.name}.levels7"), 2 * steps, int8.array(f"{conv.name}.bias7")
                    )
                convs[conv.name] = IntegerConv(integers, steps, bias, narrow)
        return cls(scales, convs)

    def without(self, fp32: GraphIndex, float_layers: Collection[str]) -> Scheme:
        owned = layers(fp32)
        names = {name for layer in float_layers for name in owned[layer]}
        return Scheme(
            {tensor: scale for tensor, scale in self.scales.items() if tensor not in names},
            {name: conv for name, conv in self.convs.items() if name not in names},
        )

    def write(self, fp32: GraphIndex, nodes: Sequence[onnx.NodeProto] = ()) -> GraphBuilder:
        """These nodes, or all of the graph's, with this scheme applied. What it does not name stays in float."""
        builder, nodes = GraphBuilder(fp32.opset), nodes or fp32.nodes
        given = {name for node in nodes for name in node.input} - {name for node in nodes for name in node.output}
        quantised = {
            name: builder.quantise(name, self.scales[name], name) for name in sorted(given & self.scales.keys())
        }
        for node in nodes:
            inputs = [quantised.get(name, name) for name in node.input]
            if conv := self.convs.get(node.name):
                weights = [
                    builder.constant(f"{node.name}.levels", conv.integers, np.int8),
                    builder.constant(f"{node.name}.weight_scales", conv.scales),
                    builder.constant(f"{node.name}.weight_zeros", np.zeros(len(conv.scales)), np.int8),
                ]
                inputs[1] = builder.node("DequantizeLinear", weights, f"{node.name}.weight.dq", axis=0)
                inputs[2] = builder.constant(f"{node.name}.bias", conv.bias)
            builder.copy(node, inputs)
            for name in (name for name in node.output if name in self.scales):
                quantised[name] = builder.quantise(name, self.scales[name], name)
        return builder

    def graph(self, fp32: GraphIndex) -> onnx.ModelProto:
        model = self.write(fp32).derived_from(fp32)
        for name, conv in self.convs.items():
            for part, value in (
                {"levels7": conv.narrow.integers, "bias7": conv.narrow.bias}.items() if conv.narrow else ()
            ):
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, f"{name}.{part}"))
        return with_weights(model, 7)

    def narrowed(self) -> Scheme:
        return Scheme(self.scales, {name: conv.narrow or conv for name, conv in self.convs.items()})
