"""The shape of each family of networks. Each function writes one, and names the outputs that the head reads."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .layers import LayerWriter


def _resnet_block(writer: LayerWriter, x: str, block: Any) -> str:
    name, skip, count = writer.names[block], x, 3 if hasattr(block, "conv3") else 2
    if block.downsample is not None:
        skip = writer.conv(x, *block.downsample, name=f"{name}.downsample")
    for i in range(1, count + 1):
        x = writer.conv(x, block.get_submodule(f"conv{i}"), block.get_submodule(f"bn{i}"))
        if i < count:
            x = writer.node("Relu", [x], f"{name}.relu{i}")
    return writer.node("Relu", [writer.node("Add", [x, skip], f"{name}.add")], f"{name}.out")


def _resnet(writer: LayerWriter, x: str, net: Any) -> dict[str, str]:
    x = writer.pool(writer.node("Relu", [writer.conv(x, net.conv1, net.bn1)], "relu"), net.maxpool)
    stages = {}
    for stage in range(1, 5):
        for block in net.get_submodule(f"layer{stage}"):
            x = stages[f"l{stage}"] = _resnet_block(writer, x, block)
    return stages


def _vgg(writer: LayerWriter, x: str, net: Any) -> dict[str, str]:
    """timm's first two linear layers are convolutions, so they slide over a frame that is larger than 224 pixels."""
    for layer in (*net.features, net.pre_logits.fc1, net.pre_logits.fc2):
        if isinstance(layer, nn.Conv2d):
            x = writer.relu(writer.conv(x, layer))
        elif isinstance(layer, nn.MaxPool2d):
            x = writer.pool(x, layer)
    return {"l4": x}


def _densenet(writer: LayerWriter, x: str, net: Any) -> dict[str, str]:
    parts = net.features
    x = writer.pool(writer.relu(writer.conv(x, parts.conv0, parts.norm0)), parts.pool0)
    for name, part in parts.named_children():
        if name.startswith("denseblock"):
            for layer in part.values():
                narrow = writer.relu(writer.conv(writer.norm_relu(x, layer.norm1), layer.conv1, layer.norm2))
                x = writer.node("Concat", [x, writer.conv(narrow, layer.conv2)], writer.names[layer], axis=1)
        elif name.startswith("transition"):
            x = writer.pool(writer.conv(writer.norm_relu(x, part.norm), part.conv), part.pool)
    return {"l4": writer.norm_relu(x, parts.norm5)}


def _inception_part(writer: LayerWriter, x: str, part: Any) -> str:
    name = writer.names[part]
    if isinstance(part, nn.Sequential):
        for child in part:
            x = _inception_part(writer, x, child)
        return x
    if isinstance(part, nn.MaxPool2d | nn.AvgPool2d):
        return writer.pool(x, part)
    if hasattr(part, "bn"):
        return writer.relu(writer.conv(x, part.conv, part.bn, name=name))
    branches = [_inception_part(writer, x, child) for key, child in part.named_children() if key.startswith("branch")]
    joined = writer.node("Concat", branches, f"{name}.joined", axis=1)
    if not hasattr(part, "conv2d"):
        return joined
    x = writer.node("Add", [writer.conv(joined, part.conv2d, scale=part.scale), x], f"{name}.add")
    return writer.relu(x) if any(isinstance(child, nn.ReLU) for child in part.children()) else x


def _inception_resnet(writer: LayerWriter, x: str, net: Any) -> dict[str, str]:
    for name, part in net.named_children():
        if name == "global_pool":
            break
        x = _inception_part(writer, x, part)
    return {"l4": x}


BACKBONES: dict[str, Callable[[LayerWriter, str, Any], dict[str, str]]] = {
    **dict.fromkeys(("resnet18", "resnet34", "resnet50"), _resnet),
    "vgg16": _vgg,
    "densenet121": _densenet,
    "inception_resnet_v2": _inception_resnet,
}
