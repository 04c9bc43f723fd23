"""Augmenting a batch on its own device. Pixels are N x 3 x H x W in 0..1; the draws come from PyTorch's CPU seed."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

_LUMA = (0.299, 0.587, 0.114)


def _warped(pixels: Tensor, angles: Tensor, zooms: Tensor) -> Tensor:
    """Turned and zoomed about the centre, and flipped along each axis with probability 0.5."""
    count, side = len(pixels), pixels.shape[-1]
    turns = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], 1).view(count, 2, 2)
    flips = 2.0 * torch.randint(2, (count, 2, 1)) - 1
    maps = (flips * turns / zooms.view(count, 1, 1)).to(pixels.device)
    steps = (2 * torch.arange(side, device=pixels.device) + 1) / side - 1
    grid = steps.view(1, 1, side, 1) * maps[:, None, None, 0] + steps.view(1, side, 1, 1) * maps[:, None, None, 1]
    return grid_sample(pixels, grid, align_corners=False)


def mixed_up(pixels: Tensor) -> Tensor:
    """Mixup (Zhang et al., 2018): each frame takes in a share of its neighbour, which is mostly slight."""
    drawn = torch.distributions.Beta(0.2, 0.2).sample((len(pixels), 1, 1, 1)).to(pixels.device)
    return pixels.lerp(pixels.roll(1, 0), torch.minimum(drawn, 1 - drawn))


def paper_augmentation(pixels: Tensor) -> Tensor:
    return _warped(pixels, torch.rand(len(pixels)) * math.pi / 2, torch.ones(len(pixels)))


def quick_augmentation(pixels: Tensor) -> Tensor:
    """Any turn, a slight zoom, and the changes of colour that lie between one examination and the next."""
    count = len(pixels)

    def factors(deviation: float, channels: int = 1) -> Tensor:
        return (deviation * torch.randn(count, channels, 1)).exp()

    pixels = _warped(pixels, torch.rand(count) * 2 * math.pi, 0.95 + 0.2 * torch.rand(count))
    saturation = factors(0.15)
    mixing = factors(0.1) * factors(0.04, 3) * (saturation * torch.eye(3) + (1 - saturation) * torch.tensor(_LUMA))
    mixed = (mixing.to(pixels.device) @ pixels.flatten(2)).clamp_(1e-4, 1)
    return mixed.log_().mul_(factors(0.15).to(pixels.device)).exp_().view_as(pixels)
