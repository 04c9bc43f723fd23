"""Reading a checkpoint as training scripts save it, without running any of its code."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..edge.bundle.manifest import Baseline, BaselineArch, Network
from ..edge.core.errors import HanetError, first_line, listing
from ..edge.core.progress import SILENT, Progress
from .architectures import FUSED
from .network import BLOCKS, Net, layer_width, new_network
from .recorded import is_safetensors

_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "net")
_DEEPEST = 4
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


def _state_dicts(content: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Every network in a checkpoint, by the keys that lead to it and without any wrapper's prefix. Usual keys lead."""
    if not isinstance(content, Mapping) or len(place) > _DEEPEST:
        return
    for key in dict.fromkeys([*(key for key in _NESTS if key in content), *content]):
        yield from _state_dicts(content[key], (*place, str(key)))
    weights = {
        ".".join(part for part in str(name).split(".") if part not in _WRAPPERS): tensor
        for name, tensor in content.items()
        if isinstance(tensor, Tensor) and not str(name).endswith("num_batches_tracked")
    }
    signs = (_RESNET_SIGN, *_BASELINE_SIGNS)
    prefixes = dict.fromkeys(name.removesuffix(sign) for name in weights for sign in signs if name.endswith(sign))

    def owner(name: str) -> str | None:
        return max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default=None)

    for prefix in prefixes:
        own = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if owner(name) in (prefix, None)}
        yield ".".join((*place, prefix)).strip(".") or "top", own


def read_weights(
    path: Path, choice: str | None = None, progress: Progress = SILENT
) -> tuple[dict[str, Tensor], dict[str, str], str | None]:
    """A network's tensors in FP32, the file's metadata and, if the file holds several networks, this one's key."""
    content, metadata = _load(path)
    networks = dict(_state_dicts(content))
    if not networks:
        found = f"it holds {listing(list(content), 4)}" if isinstance(content, Mapping) else "it holds no state dict"
        raise HanetError(
            f"{path} is not a HAnet, a ResNet or one of timm's baselines: there is no {_RESNET_SIGN}; {found}"
        )
    named = [key for key in networks if choice is None or f"{key}.".startswith(f"{choice}.")]
    if not named:
        raise HanetError(f"{path} has no state dict called {choice!r}; it holds {listing(list(map(repr, networks)))}")
    key = choice if choice in networks else named[0]
    if len(named) > 1 and choice != key:
        progress.note(f"warning: {path.name} holds {listing(named)}. {key} is taken; export's --state-dict chooses")
    weights = {name: tensor.float() for name, tensor in networks[key].items()}
    if broken := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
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
    return Network.model_validate({"depth": depth, "variant": "resnet", "widths": widths, "order": ["l4"]}), "fc"


def recognise(weights: Mapping[str, Tensor], order: Sequence[str] | None, ulcer_index: int) -> Network | Baseline:
    """The network is in the weights. The order of the fused layers and the ulcer's index are not."""
    backbone, linear = backbone_of(weights)
    fc = weights.get(f"{linear}.weight")
    if fc is None or fc.ndim != 2:
        raise HanetError(f"the checkpoint has no {linear}.weight; it must end in one linear layer called {linear}")
    if len(fc) != 2:
        hint = " Is this an ImageNet checkpoint?" if len(fc) == 1000 else ""
        raise HanetError(f"{linear}.weight is {len(fc)} x {fc.shape[1]}; a HAnet has 2 rows, one for each class.{hint}")
    if isinstance(backbone, Baseline):
        if order not in (None, ["l4"], ("l4",)):
            raise HanetError(f"--order does not apply: {backbone.name} fuses no layers")
        return Baseline.model_validate({"arch": backbone.arch, "ulcer_index": ulcer_index})
    depth, widths = backbone.depth, backbone.widths
    inputs = {variant: sum(layer_width(depth, widths, layer) for layer in fused) for variant, fused in FUSED.items()}
    variants = [variant for variant, width in inputs.items() if width == fc.shape[1]]
    if len(variants) != 1:
        known = ", ".join(f"{width} ({variant})" for variant, width in inputs.items())
        raise HanetError(f"fc.weight has {fc.shape[1]} columns, which names no one variant of this ResNet: {known}")
    fused = FUSED[variants[0]]
    if order is not None and sorted(order) != list(fused):
        raise HanetError(f"--order is {','.join(order)}, but this checkpoint fuses {','.join(fused)}: list each once")
    return Network.model_validate(
        {"depth": depth, "variant": variants[0], "widths": widths, "order": order or fused, "ulcer_index": ulcer_index}
    )


def load_network(weights: Mapping[str, Tensor], network: Network | Baseline) -> Net:
    net = new_network(network)
    wanted = {name: tensor for name, tensor in net.state_dict().items() if not name.endswith("num_batches_tracked")}
    if missing := [name for name in wanted if name not in weights]:
        raise HanetError(f"the checkpoint is not a whole {network.name}: it lacks {listing(missing)}")
    if extra := [name for name in weights if name not in wanted]:
        raise HanetError(f"the checkpoint has weights that no {network.name} has: {listing(extra)}")
    for name, tensor in wanted.items():
        if weights[name].shape != tensor.shape:
            found, expected = (" x ".join(map(str, t.shape)) for t in (weights[name], tensor))
            raise HanetError(f"{name} is {found}; in a {network.name} it is {expected}")
    net.load_state_dict(weights, strict=False)
    return net.eval().requires_grad_(False)
