"""The networks in PyTorch. HAnet is a ResNet whose linear layer reads the pooled outputs of up to three stages."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from ..edge.bundle.model import Baseline, Layer, Network, Preprocessing
from ..edge.core.machine import cpu_count
from ..edge.imaging.frames import disc
from ..edge.imaging.heat_maps import resampling

torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))  # It does not know a container's quota.
BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


class Net(nn.Module):
    """Takes normalised N x 3 x H x W input, as in training, and ends in one linear layer over pooled maps."""

    network: Network | Baseline
    linear_name = "fc"

    @property
    def linear(self) -> nn.Linear:
        linear = self.get_submodule(self.linear_name)
        assert isinstance(linear, nn.Linear)
        return linear

    def fused_maps(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def fused_shapes(self, size: int) -> dict[Layer, tuple[int, int]]:
        """The channels and the side of each fused map."""
        training = self.training
        maps = self.eval().fused_maps(torch.empty(0, 3, size, size))
        self.train(training)
        return {layer: (fused.shape[1], fused.shape[2]) for layer, fused in zip(self.network.order, maps, strict=True)}

    def classify(self, maps: list[Tensor]) -> Tensor:
        logits: Tensor = self.linear(torch.cat([fused.float().mean((2, 3)) for fused in maps], dim=1))
        return logits

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.fused_maps(x))


class HAnet(Net, ResNet):
    """Its weights have torchvision's names."""

    network: Network

    def __init__(self, network: Network, classes: int = 2) -> None:
        block = Bottleneck if network.depth == 50 else BasicBlock
        ResNet.__init__(self, block, BLOCKS[network.depth], channels=network.widths, num_classes=2)  # type: ignore[arg-type]
        self.network = network
        self.fc = nn.Linear(sum(map(network.width_of, network.order)), classes)
        if network.pruned:
            self._set_widths(network.pruned)

    def _set_widths(self, widths: Mapping[str, int]) -> None:
        def layers(name: str, inputs: int, like: Any) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
            conv = nn.Conv2d(inputs, widths[name], like.kernel_size, like.stride, like.padding, bias=False)
            return conv, nn.BatchNorm2d(widths[name])

        self.conv1, self.bn1 = layers("conv1", 3, self.conv1)  # type: ignore[assignment]
        inputs = widths["conv1"]
        for name, block in self.blocks():
            like = block.downsample[0] if block.downsample else nn.Conv2d(1, 1, 1)
            skip = f"{name}.downsample.0"
            block.downsample = nn.Sequential(*layers(skip, inputs, like)) if skip in widths else None
            for number in range(1, 3 + hasattr(block, "conv3")):
                conv, norm = layers(f"{name}.conv{number}", inputs, block.get_submodule(f"conv{number}"))
                block.add_module(f"conv{number}", conv)
                block.add_module(f"bn{number}", norm)
                inputs = conv.out_channels

    def blocks(self) -> list[tuple[str, Any]]:
        return [(name, module) for name, module in self.named_modules() if isinstance(module, BasicBlock | Bottleneck)]

    def stem(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        return pooled

    def fused_maps(self, x: Tensor) -> list[Tensor]:
        x, maps = self.stem(x), {}
        for stage in range(1, 5):
            x = maps[f"l{stage}"] = self.get_submodule(f"layer{stage}")(x)
        return [maps[layer] for layer in self.network.order]


class TimmNet(Net):
    """A baseline. It adopts the layers of timm's network, so its weights have timm's names."""

    def __init__(self, network: Baseline, classes: int = 2) -> None:
        super().__init__()
        model: Any = timm.create_model(network.arch, num_classes=classes)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.network, self.linear_name = network, model.pretrained_cfg["classifier"]
        self._features = model.forward_features

    def fused_maps(self, x: Tensor) -> list[Tensor]:
        return [getattr(self, "pre_logits", nn.Identity())(self._features(x))]


def new_network(network: Network | Baseline, classes: int = 2) -> Net:
    return TimmNet(network, classes) if isinstance(network, Baseline) else HAnet(network, classes)


class FrameModel(nn.Module):
    """The reference for every graph: uint8 RGB frames in; logits, with ulcer at index 1, and heat map out."""

    mask: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, net: Net, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.net = net
        self.bgr = preprocessing.channels == "bgr"
        size = preprocessing.size
        self.register_buffer("mask", torch.tensor(disc(size, size, preprocessing.mask_diameter), dtype=torch.float32))
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(3, 1, 1))
        sides = {layer: side for layer, (_, side) in net.fused_shapes(size).items()}
        for layer, side in sides.items():
            self.register_buffer(f"spread_{layer}", torch.from_numpy(resampling(side, max(sides.values()))))

    def normalise(self, frames: Tensor) -> Tensor:
        x = frames.permute(0, 3, 1, 2).float() * self.mask / 255
        return ((x.flip(1) if self.bgr else x) - self.mean) / self.std

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        network = self.net.network
        maps = self.net.fused_maps(self.normalise(frames).to(next(self.net.parameters()).dtype))
        logits = self.net.classify(maps)
        weight = self.net.linear.weight
        evidence = weight[network.ulcer_index] - weight[1 - network.ulcer_index]
        parts = []
        for layer, fused, weights in zip(
            network.order, maps, torch.split(evidence, [m.shape[1] for m in maps]), strict=True
        ):
            spread = self.get_buffer(f"spread_{layer}")
            parts.append(spread @ torch.einsum("nchw,c->nhw", fused.float(), weights) @ spread.T)
        return logits if network.ulcer_index == 1 else logits.flip(1), torch.stack(parts).sum(0)
