"""HAnet in PyTorch: a ResNet whose linear layer reads the pooled outputs of up to three stages."""

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from ..edge.frames import disc
from ..edge.manifest import Layer, Network, Preprocessing, Variant
from .heatmap import resampling

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
FUSED: dict[Variant, tuple[Layer, ...]] = {
    "resnet": ("l4",),
    "l2": ("l2", "l4"),
    "l3": ("l3", "l4"),
    "l23": ("l2", "l3", "l4"),
}


def layer_width(depth: int, widths: tuple[int, ...], layer: Layer) -> int:
    return widths[int(layer[1]) - 1] * (4 if depth == 50 else 1)


def layer_side(size: int, layer: Layer) -> int:
    return -(-size // (2 << int(layer[1])))


class HAnet(ResNet):
    """Takes normalised N x 3 x H x W input, as in training. Its weights have torchvision's names."""

    def __init__(self, network: Network) -> None:
        block = Bottleneck if network.depth == 50 else BasicBlock
        super().__init__(block, BLOCKS[network.depth], channels=network.widths, num_classes=2)  # type: ignore[arg-type]
        self.network = network
        self.fc = nn.Linear(sum(layer_width(network.depth, network.widths, layer) for layer in network.order), 2)

    def fused_maps(self, x: Tensor) -> list[Tensor]:
        x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        maps = {}
        for stage in range(1, 5):
            x = maps[f"l{stage}"] = self.get_submodule(f"layer{stage}")(x)
        return [maps[layer] for layer in self.network.order]

    def classify(self, maps: list[Tensor]) -> Tensor:
        logits: Tensor = self.fc(torch.cat([fused.float().mean((2, 3)) for fused in maps], dim=1))
        return logits

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.fused_maps(x))


class FrameModel(nn.Module):
    """The reference for every graph: uint8 RGB frames in; logits, with ulcer at index 1, and heat map out."""

    mask: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, net: HAnet, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.net = net
        self.bgr = preprocessing.channels == "bgr"
        size = preprocessing.size
        self.register_buffer("mask", torch.tensor(disc(size, size, preprocessing.mask_diameter), dtype=torch.float32))
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(3, 1, 1))
        sides = {layer: layer_side(size, layer) for layer in net.network.order}
        for layer, side in sides.items():
            self.register_buffer(f"spread_{layer}", torch.from_numpy(resampling(side, max(sides.values()))))

    def normalise(self, frames: Tensor) -> Tensor:
        x = frames.permute(0, 3, 1, 2).float() * self.mask / 255
        return ((x.flip(1) if self.bgr else x) - self.mean) / self.std

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        network = self.net.network
        maps = self.net.fused_maps(self.normalise(frames).to(next(self.net.conv1.parameters()).dtype))
        logits = self.net.classify(maps)
        weight = self.net.get_parameter("fc.weight")
        evidence = weight[network.ulcer_index] - weight[1 - network.ulcer_index]
        parts = []
        for layer, fused, weights in zip(
            network.order, maps, torch.split(evidence, [m.shape[1] for m in maps]), strict=True
        ):
            spread = self.get_buffer(f"spread_{layer}")
            parts.append(spread @ torch.einsum("nchw,c->nhw", fused.float(), weights) @ spread.T)
        return logits if network.ulcer_index == 1 else logits.flip(1), torch.stack(parts).sum(0)
