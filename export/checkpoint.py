"""Reading a checkpoint as training scripts save it, without running any of its code."""

import argparse
import pickle
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..edge.bundle.model import Baseline, BaselineArch, Network
from ..edge.core.errors import HanetError, first_line, listing
from ..edge.core.progress import SILENT, Progress
from .architectures import FUSED
from .network import BLOCKS, Net, new_network
from .recorded import is_safetensors

_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "net")
AnyNet = TypeVar("AnyNet", bound=torch.nn.Module)
_DEEPEST = 4
_OUTSIDE = "."
"""Begins the name of a tensor that lies beside the network, and not under its prefix."""
_LAYER_WORDS = re.compile("attention|attn|block|bn|classifier|conv|fc|head|layer|linear|norm|proj")
_CONV = re.compile(r"(conv1|layer([1-4])\.\d+\.(conv[123]|downsample\.0))\.weight")
_WRAPPERS = ("module", "_orig_mod")
# A weight that each family alone has, and the name of its linear layer.
_RESNET_SIGN = "layer1.0.conv1.weight"
_BASELINE_SIGNS: dict[str, tuple[BaselineArch, str]] = {
    "pre_logits.fc1.weight": ("vgg16", "head.fc"),
    "features.denseblock1.denselayer1.conv1.weight": ("densenet121", "classifier"),
    "conv2d_1a.conv.weight": ("inception_resnet_v2", "classif"),
}
_SAVE_ADVICE = "Where it was trained, save the weights alone: torch.save(model.state_dict(), 'weights.pt')"


def _harmless_classes() -> list[Any]:
    """Plain data that sits beside weights: the parsed arguments, and metrics as NumPy 1 or 2 pickles them."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    return [
        argparse.Namespace,
        np.dtype,
        np.ndarray,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
        *((type(Path()), f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    ]


def _load(path: Path) -> tuple[Any, dict[str, str]]:
    if not path.is_file():
        raise HanetError(f"{path} is not a checkpoint: {'it is a folder' if path.is_dir() else 'it does not exist'}")
    plain_tensors = is_safetensors(path)
    try:
        if plain_tensors:
            with safe_open(path, "pt") as tensors:
                names = tensors.keys()
                return {name: tensors.get_tensor(name) for name in names}, tensors.metadata() or {}
        with torch.serialization.safe_globals(_harmless_classes()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True), {}
    except Exception as error:  # The loaders raise nearly every kind of error on a damaged file.
        blocked = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if blocked:
            raise HanetError(
                f"{path} pickles {blocked[1]}, and loading that would run its code. {_SAVE_ADVICE}"
            ) from error
        if "TorchScript" in str(error):
            raise HanetError(f"{path} is a TorchScript program, which is code. {_SAVE_ADVICE}") from error
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).split('. ')[0]})"
        raise HanetError(f"{path} is truncated, or is not a PyTorch or safetensors checkpoint{cause}") from error


def _state_dicts(
    content: Any, signs: Collection[str], place: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Every network in a checkpoint, by the keys that lead to it and without any wrapper's prefix. Usual keys lead."""
    if not isinstance(content, Mapping) or len(place) > _DEEPEST:
        return
    for key in dict.fromkeys([*(key for key in _NESTS if key in content), *content]):
        yield from _state_dicts(content[key], signs, (*place, str(key)))
    weights = {
        ".".join(part for part in str(name).split(".") if part not in _WRAPPERS): tensor
        for name, tensor in content.items()
        if isinstance(tensor, Tensor) and not str(name).endswith("num_batches_tracked")
    }
    prefixes = dict.fromkeys(name.removesuffix(sign) for name in weights for sign in signs if name.endswith(sign))

    def owner(name: str) -> str | None:
        return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)

    for prefix in prefixes:
        own = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if owner(name) == prefix}
        own |= {_OUTSIDE + name: tensor for name, tensor in weights.items() if owner(name) is None}
        yield ".".join((*place, prefix)).strip(".") or "top", own


def read_weights(
    path: Path,
    choice: str | None = None,
    progress: Progress = SILENT,
    signs: Mapping[str, str] | None = None,
    *,
    any_one: bool = False,
) -> tuple[dict[str, Tensor], dict[str, str], str | None]:
    """A network's tensors in FP32, the file's metadata and, if the file holds several networks, this one's key.

    `signs` gives a weight by which the network is known, with the network's name. By default it is one of our own.
    `any_one` takes the first of several networks, as will do for a start of training.
    """
    content, metadata = _load(path)
    networks = dict(_state_dicts(content, signs or (_RESNET_SIGN, *_BASELINE_SIGNS)))
    if not networks:
        found = f"it holds {listing(list(content), 4)}" if isinstance(content, Mapping) else "it holds no state dict"
        for sign, name in (signs or {}).items():
            raise HanetError(f"{path} is not a {name}: there is no {sign}; {found}")
        raise HanetError(f"{path} is not a HAnet or a ResNet: {found}. Name a timm or torchvision network with --arch")
    named = [key for key in networks if choice is None or f"{key}.".startswith(f"{choice}.")]
    if not named:
        raise HanetError(f"{path} has no state dict called {choice!r}; it holds {listing(list(map(repr, networks)))}")
    key = choice if choice in networks else named[0]
    if len(named) > 1 and choice != key:
        if not any_one:
            raise HanetError(
                f"{path.name} holds several networks ({listing(named)}): add the one that you evaluated, "
                f"most likely --state-dict {key}"
            )
        progress.note(f"{path.name} holds {listing(named)}. {key} is taken")
    weights = {name: tensor.float() for name, tensor in networks[key].items()}
    if broken := [name for name, tensor in weights.items() if name[0] != _OUTSIDE and not tensor.isfinite().all()]:
        raise HanetError(f"{path} has NaN or infinite weights in {listing(broken)}. Did training diverge?")
    if broken := [name for name, tensor in weights.items() if name.endswith("running_var") and (tensor < 0).any()]:
        raise HanetError(f"{path} has negative variances in {listing(broken)}")
    return weights, metadata, key if len(networks) > 1 else None


def backbone_of(weights: Mapping[str, Tensor]) -> tuple[Network | Baseline, str]:
    """The network as if it fused nothing, and the name of its linear layer."""
    for sign, (arch, linear) in _BASELINE_SIGNS.items():
        if sign in weights:
            return Baseline(arch=arch), linear
    firsts = [weights.get(f"layer{stage}.0.conv1.weight") for stage in range(1, 5)]
    blocks = tuple(
        len({name.split(".")[1] for name in weights if name.startswith(f"layer{stage}.")}) for stage in range(1, 5)
    )
    bottleneck = "layer1.0.conv3.weight" in weights
    depth = next((d for d, counts in BLOCKS.items() if counts == blocks and bottleneck == (d == 50)), None)
    widths = tuple(first.shape[0] for first in firsts if first is not None and first.ndim == 4)
    if depth is None or len(widths) != 4:
        raise HanetError(f"the checkpoint's stages have {listing(blocks)} blocks; a HAnet is a ResNet-18, 34 or 50")
    shape = {"depth": depth, "widths": widths, "pruned": _pruned(weights, widths, 4 if bottleneck else 1)}
    return Network.model_validate(shape | {"variant": "resnet", "order": ["l4"]}), "fc"


def _pruned(weights: Mapping[str, Tensor], widths: Sequence[int], expansion: int) -> dict[str, int]:
    """Every convolution's width, if they do not follow from each stage's first and none is wider than ImageNet's."""
    convs = {found[1]: (found, len(weights[name])) for name in sorted(weights) if (found := _CONV.fullmatch(name))}

    def usual(found: re.Match[str], stages: Sequence[int]) -> int:
        return stages[int(found[2]) - 1] * (1 if found[3] in ("conv1", "conv2") else expansion) if found[2] else 64

    follow = all(width == usual(found, widths) for found, width in convs.values())
    follow &= ("layer1.0.downsample.0" in convs) == (widths[0] * expansion != 64)
    narrow = all(0 < width <= usual(found, (64, 128, 256, 512)) for found, width in convs.values())
    whole = len(convs) - sum("downsample" in name for name in convs) == 1 + (2 + (expansion > 1)) * sum(
        name.endswith(".conv1") for name in convs
    )
    return {name: width for name, (_, width) in convs.items()} if narrow and whole and not follow else {}


def recognise(weights: Mapping[str, Tensor], order: Sequence[str] | None, ulcer_index: int) -> Network | Baseline:
    """The network is in the weights. The order of the fused layers and the ulcer's index are not."""
    backbone, linear = backbone_of(weights)
    fc = weights.get(f"{linear}.weight")
    if fc is None or fc.ndim != 2:
        raise HanetError(f"the checkpoint has no {linear}.weight; it must end in one linear layer called {linear}")
    if isinstance(backbone, Baseline):
        if order not in (None, ["l4"], ("l4",)):
            raise HanetError(f"--order does not apply: {backbone.name} fuses no layers")
        return Baseline.model_validate({"arch": backbone.arch, "ulcer_index": ulcer_index})
    inputs = {variant: sum(map(backbone.width_of, fused)) for variant, fused in FUSED.items()}
    variants = [variant for variant, width in inputs.items() if width == fc.shape[1]]
    variants = [variant for variant in variants if list(FUSED[variant]) == sorted(order or ())] or variants
    if len(variants) != 1:
        known = ", ".join(f"{width} ({variant})" for variant, width in inputs.items())
        raise HanetError(f"fc.weight has {fc.shape[1]} columns, which names no one variant of this ResNet: {known}")
    fused = FUSED[variants[0]]
    if order is not None and sorted(order) != list(fused):
        raise HanetError(f"--order is {','.join(order)}, but this checkpoint fuses {','.join(fused)}: list each once")
    return Network.model_validate(
        dict(backbone) | {"variant": variants[0], "order": order or fused, "ulcer_index": ulcer_index}
    )


def load_into(net: AnyNet, weights: Mapping[str, Tensor], name: str, progress: Progress = SILENT) -> AnyNet:
    """What belongs to a loss or a metric is left out. What looks like a layer is not: the scores would be wrong."""
    wanted = {key: tensor for key, tensor in net.state_dict().items() if not key.endswith("num_batches_tracked")}
    if missing := [key for key in wanted if key not in weights]:
        raise HanetError(f"the checkpoint is not a whole {name}: it lacks {listing(missing)}")
    modules, extra = {key.partition(".")[0] for key in wanted}, [key for key in weights if key not in wanted]

    def is_layer(key: str) -> bool:
        module = key.lstrip(_OUTSIDE).partition(".")[0]
        matrix = key.endswith(".weight") and weights[key].ndim > 1
        return matrix or key.partition(".")[0] in modules or bool(_LAYER_WORDS.search(module.lower()))

    if layers := [key.lstrip(_OUTSIDE) for key in extra if is_layer(key)]:
        raise HanetError(f"the checkpoint has weights that no {name} has: {listing(layers)}")
    if extra:
        progress.note(f"Left out, as no part of the network: {listing([key.lstrip(_OUTSIDE) for key in extra], 20)}")
    for key, tensor in wanted.items():
        if weights[key].shape != tensor.shape:
            found, expected = (" x ".join(map(str, t.shape)) for t in (weights[key], tensor))
            raise HanetError(f"{key} is {found}; in a {name} it is {expected}")
    net.load_state_dict(weights, strict=False)
    return net.eval().requires_grad_(False)


def load_network(weights: Mapping[str, Tensor], network: Network | Baseline, progress: Progress = SILENT) -> Net:
    return load_into(
        new_network(network, len(weights[f"{backbone_of(weights)[1]}.weight"])), weights, network.name, progress
    )
