"""The networks by name."""

import re

from ..edge import HanetError
from ..edge.bundle.model import BASELINES, Baseline, Layer, Network, Variant

FUSED: dict[Variant, tuple[Layer, ...]] = {
    "resnet": ("l4",),
    "l2": ("l2", "l4"),
    "l3": ("l3", "l4"),
    "l23": ("l2", "l3", "l4"),
}
NAMES = "hanet18, hanet34 or hanet50, with -l2, -l3 or -l23; resnet18, resnet34 or resnet50; " + ", ".join(BASELINES)
_SMALLEST = {"vgg16": 224, "inception_resnet_v2": 75}


def _folded(name: str) -> str:
    return re.sub(r"[\W_]|hyper", "", name.lower())


def architecture(name: str) -> Network | Baseline:
    """From `hanet34`, or as the paper writes it: `HAnet-34 hyper(l2)`, `Inception-ResNet-v2`."""
    for arch in BASELINES:
        if _folded(arch) == _folded(name):
            return Baseline(arch=arch)
    found = re.fullmatch(r"resnet(18|34|50)|hanet(18|34|50)(l2|l3|l23)?", _folded(name))
    if not found:
        raise HanetError(f"there is no network called {name!r}: choose from {NAMES}")
    variant = next(known for known in FUSED if known == ("resnet" if found[1] else found[3] or "l23"))
    return Network.model_validate({"depth": int(found[1] or found[2]), "variant": variant, "order": FUSED[variant]})


def plain(network: Network) -> Network:
    """The ResNet that a HAnet is built on."""
    return network.model_copy(update={"variant": "resnet", "order": FUSED["resnet"]})


def timm_name(network: Network | Baseline) -> str:
    return network.arch if isinstance(network, Baseline) else f"resnet{network.depth}"


def check_size(network: Network | Baseline, size: int) -> None:
    if size < (least := _SMALLEST.get(timm_name(network), 0)):
        raise HanetError(f"--size is {size}, and {network.name} takes frames of at least {least} pixels")
