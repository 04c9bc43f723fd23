"""Writing a network as an ONNX graph, node by node.

A traced graph changes with every PyTorch release. This one is the same bytes for the same weights, and its
convolutions carry the network's own layer names, which calibration and repair report to the user.
"""

import onnx

from ..edge.bundle.manifest import Preprocessing
from .architectures import timm_name
from .backbones import BACKBONES
from .layers import LayerWriter
from .network import Net


def build_graph(net: Net, preprocessing: Preprocessing, *, half: bool = False) -> onnx.ModelProto:
    writer, network = LayerWriter(net, preprocessing, half), net.network
    stages = BACKBONES[timm_name(network)](writer, writer.normalised_input(), net)
    fused = {str(layer): (stages[layer], *shape) for layer, shape in net.fused_shapes(preprocessing.size).items()}
    rows = [1 - network.ulcer_index, network.ulcer_index]
    return writer.finish(fused, *(value.detach().numpy()[rows] for value in (net.linear.weight, net.linear.bias)))
