"""Which channels of a ResNet to keep: those whose loss the others can least make up for, by what they cost."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..edge import HanetError
from ..export.network import HAnet

_RIDGE = 1e-4


class Link(NamedTuple):
    """A convolution, between two groups of channels. All that a residual Add joins is one group."""

    name: str
    source: str
    result: str


def links(net: HAnet) -> list[Link]:
    found, stream = [Link("conv1", "", "conv1")], "conv1"
    for name, block in net.blocks():
        *inner, last = (f"{name}.{child}" for child, _ in block.named_children() if child.startswith("conv"))
        joined = stream if block.downsample is None else name
        found += [] if block.downsample is None else [Link(f"{name}.downsample.0", stream, joined)]
        found += map(Link, [*inner, last], [stream, *inner], [*inner, joined])
        stream = joined
    return found


@contextmanager
def _watching(net: HAnet) -> Iterator[dict[str, tuple[Tensor, int]]]:
    """Each convolution's input, and how many places it computes."""
    seen: dict[str, tuple[Tensor, int]] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen[name] = inputs[0], output.shape[2] * output.shape[3]

    with ExitStack() as hooks:
        for link in links(net):
            hooks.enter_context(net.get_submodule(link.name).register_forward_hook(partial(note, link.name)))
        yield seen


@dataclass
class _Moments:
    """Of one tensor's channels: sums over frames and places."""

    count: int = 0
    total: Any = 0
    products: Any = 0
    gradients: Any = 0

    def add(self, values: Tensor, gradients: Tensor) -> None:
        rows, slopes = (each.detach().permute(0, 2, 3, 1).flatten(0, 2) for each in (values, gradients))
        self.count += len(rows)
        self.total += rows.sum(0).double()
        self.products += (rows.T @ rows).double()
        self.gradients += (slopes.T @ slopes).double()

    @property
    def mean(self) -> Tensor:
        return torch.div(self.total, self.count)

    @property
    def covariance(self) -> Tensor:
        """With a small ridge, since some channels are never active."""
        plain: Tensor = torch.addr(self.products / self.count, self.mean, -self.mean)
        return plain + (_RIDGE * float(self.products.diagonal().mean()) / self.count + 1e-12) * torch.eye(len(plain))


def _tensors(net: HAnet, batches: Iterable[Tensor]) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """Each tensor between convolutions, with its group, and the gradient of the scores with respect to it."""
    read = {link.name: link.source for link in links(net)[1:] if "downsample" not in link.name}
    groups = read | {"l4": links(net)[-1].result}
    for batch in batches:
        with _watching(net) as seen:
            maps = net.fused_maps(batch.requires_grad_())
        tensors, logits = [*(seen[name][0] for name in read), maps[net.network.order.index("l4")]], net.classify(maps)
        seen.clear()
        # On average, a random mix of the logits has the moments of them all. For two it is their difference.
        mix = torch.randn_like(logits)
        mix = nn.functional.normalize(mix - mix.mean(1, keepdim=True))
        yield from zip(groups, groups.values(), tensors, torch.autograd.grad(logits, tensors, mix), strict=True)


def _ordered(tensors: Iterable[_Moments]) -> Tensor:
    """A group's channels, from the most needed on, by a pivoted Cholesky factorisation.

    Each pivot lowers most the trace of the gradients' second moment times the covariance that is still unexplained.
    """
    left, weights = (
        torch.stack(each).float() for each in zip(*((t.covariance, t.gradients) for t in tensors), strict=True)
    )
    variances = left.diagonal(dim1=1, dim2=2)
    floor = _RIDGE * variances.mean(1, keepdim=True)
    explained, order, free = ((left @ weights) * left).sum(2), [], torch.ones(left.shape[1], dtype=torch.bool)
    for _ in range(len(free)):
        order.append(
            pivot := int((explained / (left_over := variances.maximum(floor))).sum(0).where(free, -torch.inf).argmax())
        )
        row = left[:, pivot, None] / left_over[:, pivot, None, None].sqrt()
        gain = ((weighted := row @ weights) * row).sum(2)
        explained += row[:, 0] * (gain * row[:, 0] - 2 * (weighted @ left)[:, 0])
        left.baddbmm_(row.mT, row, alpha=-1)
        free[pivot] = False
    return torch.tensor(order)


class _Errors:
    """What it costs the scores to replace a tensor's later channels by their best linear fit from the earlier ones.

    It is measured to first order on whole frames. Neighbouring places err alike, and most of all in the last layers,
    which a sum over single places would not show.
    """

    def __init__(self, moments: _Moments, order: Tensor) -> None:
        self._order, self._mean = order, moments.mean[order].float()
        self._factor = torch.linalg.cholesky(moments.covariance[order][:, order]).float()
        self.squared = torch.zeros(len(order) + 1)
        """With the first 0, 1, 2 and so on of the channels."""

    def add(self, values: Tensor, gradients: Tensor) -> None:
        rows, slopes = (each.detach().flatten(2).mT[..., self._order] for each in (values, gradients))
        new = torch.linalg.solve_triangular(self._factor.T, (rows - self._mean).flatten(0, 1), upper=True, left=False)
        by_channel = (new.reshape(rows.shape) * (slopes @ self._factor)).sum(1)
        self.squared[:-1] += by_channel.flip(1).cumsum(1).flip(1).square().sum(0)


class Costs:
    """A network's multiplications for a frame, at any widths. Narrower ones are multiples of `multiple`."""

    def __init__(self, net: HAnet, size: int, multiple: int = 16) -> None:
        self._multiple = multiple
        weights = {link: net.get_parameter(f"{link.name}.weight") for link in links(net)}
        with _watching(net) as seen:
            net.fused_shapes(size)
        self._each = {link: seen[link.name][1] * weight[0, 0].numel() for link, weight in weights.items()}
        self.widths = {link.result: len(weight) for link, weight in weights.items()}

    def at(self, widths: dict[str, int]) -> int:
        return sum(each * widths.get(link.source, 3) * widths[link.result] for link, each in self._each.items())

    def choices(self, group: str) -> list[int]:
        return [*range(self._multiple, self.widths[group], self._multiple), self.widths[group]]

    def check(self, keep: float) -> None:
        least = self.at({group: self.choices(group)[0] for group in self.widths}) / self.at(self.widths)
        if not least <= keep < 1:
            raise HanetError(
                f"--keep is {keep:g}; expected a share under 1, such as 0.5, and at least the {least:.3f} "
                f"that this network takes with {self._multiple} channels a layer"
            )


def choose_channels(
    net: HAnet, batches: Callable[[], Iterable[Tensor]], costs: Costs, keep: float
) -> dict[str, Tensor]:
    """For each group, the channels that stay. Those go first whose error is least for the multiplications saved."""
    moments: defaultdict[str, defaultdict[str, _Moments]] = defaultdict(lambda: defaultdict(_Moments))
    for name, group, values, gradients in _tensors(net, batches()):
        moments[group][name].add(values, gradients)
    orders = {group: _ordered(tensors.values()) for group, tensors in moments.items()}
    measured = {name: _Errors(each, orders[group]) for group in orders for name, each in moments[group].items()}
    for name, _, values, gradients in _tensors(net, batches()):
        measured[name].add(values, gradients)
    errors = {
        group: torch.stack([measured[name].squared for name in moments[group]]).sum(0).tolist() for group in orders
    }
    widths, budget = dict(costs.widths), keep * costs.at(costs.widths)

    def price(step: tuple[str, int]) -> float:
        """What is saved beyond the budget counts for nothing."""
        group, width = step
        saved = costs.at(widths) - max(costs.at(widths | {group: width}), budget)
        return float(errors[group][width] - errors[group][widths[group]]) / saved

    steps = [(group, width) for group in widths for width in costs.choices(group)]
    while costs.at(widths) > budget:
        widths.update([min(((group, width) for group, width in steps if width < widths[group]), key=price)])
    # A large last cut can make earlier ones needless.
    while wider := [step for step in steps if costs.at(widths) < costs.at(widths | dict([step])) <= budget]:
        widths.update([max(wider, key=lambda step: errors[step[0]][widths[step[0]]] - errors[step[0]][step[1]])])
    return {group: orders[group][:width].sort().values for group, width in widths.items()}
