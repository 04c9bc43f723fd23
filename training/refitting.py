"""A narrower ResNet that computes what a wider one did, with no labels and no training.

Each convolution is refitted in order, by least squares, from the inputs that the narrow network really has to the
outputs that the wide one had. Activations wait on disk between blocks, so memory holds one batch's at a time.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.fitting import PATCHES
from ..calibration.rounding import ConvFit
from ..edge import Progress
from ..export.checkpoint import load_network, recognise
from ..export.network import HAnet
from .channels import links


def _norm_name(conv: str) -> str:
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def _fused_channels(net: HAnet, kept: Mapping[str, Tensor]) -> list[Tensor]:
    stages = {f"l{link.name[5]}": kept[link.result] for link in links(net)[1:]}
    return [stages[layer] for layer in net.network.order]


def _heads(net: HAnet) -> tuple[Tensor, ...]:
    """The linear layer's weights for each fused map."""
    return torch.split(net.linear.weight, [net.network.width_of(layer) for layer in net.network.order], 1)


def narrowed(net: HAnet, kept: Mapping[str, Tensor]) -> HAnet:
    """With those channels alone, and their weights as they were."""
    weights = {name: tensor for name, tensor in net.state_dict().items() if tensor.ndim}
    for name, source, result in links(net):
        weights[f"{name}.weight"] = weights[f"{name}.weight"][kept[result]][:, kept.get(source, slice(None))]
        for part in (f"{_norm_name(name)}.{part}" for part in ("weight", "bias", "running_mean", "running_var")):
            weights[part] = weights[part][kept[result]]
    weights["fc.weight"] = torch.cat(
        [head[:, own] for head, own in zip(_heads(net), _fused_channels(net, kept), strict=True)], 1
    )
    small = load_network(weights, recognise(weights, net.network.order, net.network.ulcer_index))
    assert isinstance(small, HAnet)
    return small


def _through(block: Any, x: Tensor, conv: str) -> tuple[Tensor, Tensor | int]:
    """In a block: the input of one of its convolutions, and what is added to that one's output."""
    if conv == "downsample.0":
        return x, 0
    last, inner = f"conv{2 + hasattr(block, 'conv3')}", x
    for number in range(1, int(conv[-1])):
        inner = block.get_submodule(f"bn{number}")(block.get_submodule(f"conv{number}")(inner)).relu_()
    return inner, 0 if conv != last else x if block.downsample is None else block.downsample(x)


def _rows(patches: Tensor, targets: Tensor) -> tuple[Any, Any]:
    """Of some of each frame's places. Both are frames x channels x places."""
    places = torch.randperm(patches.shape[2])[:PATCHES]
    first, second = (each[:, :, places].mT.flatten(0, 1).numpy() for each in (patches, targets))
    return first, second


def _refit(wide: Any, narrow: Any, name: str, kept: Tensor, inputs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """One convolution of a block. Its BatchNorm keeps true statistics, so the network can be trained on."""
    conv, norm = narrow.get_submodule(name), narrow.get_submodule(_norm_name(name))
    gain = (norm.weight / (norm.running_var + norm.eps).sqrt()).view(-1, 1, 1, 1)
    fit, moments = ConvFit((gain * conv.weight).numpy()), []
    for exact, own in inputs:
        (x, skip), (own_x, own_skip) = _through(wide, exact, name), _through(narrow, own, name)
        targets = (wide.get_submodule(_norm_name(name))(wide.get_submodule(name)(x)) + skip)[:, kept] - own_skip
        patches = nn.functional.unfold(own_x, conv.kernel_size, padding=conv.padding, stride=conv.stride)
        fit.add(*_rows(patches, targets.flatten(2)))
        moments.append(torch.stack([targets.mean((0, 2, 3)), targets.square().mean((0, 2, 3))]))
    (weight, bias), (mean, square) = map(torch.from_numpy, fit.refitted()), torch.stack(moments).mean(0)
    gain = (weight.flatten(1).norm(dim=1) + 1e-12) / (conv.weight.flatten(1).norm(dim=1) + 1e-12)
    conv.weight.copy_(weight / gain.view(-1, 1, 1, 1))
    norm.running_mean.copy_((mean - bias) / gain)
    norm.running_var.copy_((square - mean**2).clamp(min=0) / gain**2)
    norm.weight.copy_(gain * (norm.running_var + norm.eps).sqrt())
    norm.bias.copy_(mean)


@torch.no_grad()
def refit(
    wide: HAnet, narrow: HAnet, kept: Mapping[str, Tensor], batches: Iterable[Tensor], scratch: Path, progress: Progress
) -> None:
    files = []
    for number, batch in enumerate(batches):
        files.append(scratch / f"batch-{number}.pt")
        torch.save((x := wide.stem(batch), x[:, kept["conv1"]]), files[-1])

    def inputs() -> Iterator[tuple[Tensor, Tensor]]:
        return (torch.load(file, weights_only=True) for file in files)

    blocks = wide.blocks()
    heads = dict(zip(wide.network.order, zip(_heads(wide), _heads(narrow), strict=True), strict=True))
    ends = {f"l{name[5]}": name for name, _ in blocks}
    for name, block in progress.track(blocks, "Refitting layers", len(blocks)):
        twin = narrow.get_submodule(name)
        for link in (link for link in links(wide) if link.name.startswith(f"{name}.")):
            _refit(block, twin, link.name.removeprefix(f"{name}."), kept[link.result], inputs())
        for file, (exact, own) in zip(files, inputs(), strict=True):
            torch.save((block(exact), twin(own)), file)
        if (layer := f"l{name[5]}") in heads and ends[layer] == name:
            head, own_head = heads[layer]
            fit = ConvFit(own_head.numpy())
            for exact, own in inputs():
                fit.add(*_rows(own.flatten(2), head @ exact.flatten(2)))
            weight, bias = map(torch.from_numpy, fit.refitted())
            own_head.copy_(weight)
            narrow.linear.bias.add_(bias)
