"""Random weights, for timing alone."""

import numpy as np
import torch

from ..edge.bundle.model import Baseline, Network, Preprocessing
from ..evaluation.synthetic import labelled_frames
from .network import FrameModel, Net, new_network

_SIZE = 224


def untrained_network(network: Network | Baseline) -> Net:
    """With the statistics of real activations. Left as they are made, they would be zeros, or overflow FP16."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        net = new_network(network).requires_grad_(False).train()
        for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = None
            norm.weight.clamp_(min=0.2)  # timm starts each ResNet block's last one at zero.
            norm.bias.fill_(0.5)  # Fewer units switch, so that rounding errors do not grow from layer to layer.
        frames = torch.from_numpy(np.stack([image for image, _, _ in labelled_frames(0, 2, 1, _SIZE)]))
        maps = net.fused_maps(
            FrameModel(net, Preprocessing(size=_SIZE, mask_diameter=_SIZE * 7 // 8)).normalise(frames)
        )
        net.linear.weight.normal_(std=0.1 / (net.linear.in_features**0.5 * max(float(fused.std()) for fused in maps)))
        net.linear.bias.zero_()
    return net.eval()
