"""The weights that training starts from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import timm
import torch
from safetensors.torch import save
from torch import Tensor

from ..edge import Bundle, HanetError, Progress
from ..edge.bundle.folder import WEIGHTS
from ..edge.bundle.manifest import Used
from ..edge.bundle.model import Baseline, Classes, Imported, Network
from ..edge.core.errors import first_line, listing
from ..edge.core.files import sha256_file
from ..export.architectures import timm_name
from ..export.checkpoint import backbone_of, read_weights
from ..export.network import Net, new_network
from ..export.recorded import KEY, TRAINED_KEY, VALIDATED_KEY, Recorded, read_recorded, read_trained, read_validated


@dataclass(frozen=True)
class Start:
    weights: Mapping[str, Tensor]
    backbone: Network | Baseline | None = None
    classes: Classes | None = None
    """Those that it tells apart already; None for ImageNet's weights."""
    recorded: Recorded | None = None
    sha256: str | None = None
    synthetic: bool = False
    trained: Used = field(default_factory=Used)
    validated: Used = field(default_factory=Used)

    def fitted(self, network: Network | Baseline) -> Network | Baseline:
        """The network with these weights' widths."""
        if self.backbone and timm_name(self.backbone) != timm_name(network):
            raise HanetError(f"--weights holds a {self.backbone.name}, which a {network.name} cannot start from")
        if isinstance(self.backbone, Network):
            return network.model_copy(update={"widths": self.backbone.widths, "pruned": self.backbone.pruned})
        return network

    def weights_for(self, classes: Classes) -> dict[str, Tensor]:
        """With a linear layer in the usual order of layers, whose rows are these classes'; or with none."""
        if not self.weights:
            return {}
        weights, linear = dict(self.weights), backbone_of(self.weights)[1]
        weight, bias = (weights.pop(f"{linear}.{part}", None) for part in ("weight", "bias"))
        known = [name.casefold() for name in self.classes.names] if self.classes else []
        if weight is None or bias is None or sorted(known) != sorted(name.casefold() for name in classes.names):
            return weights
        if self.recorded and isinstance(network := self.recorded.network, Network):
            widths = [network.width_of(layer) for layer in network.order]
            parts = dict(zip(network.order, torch.split(weight, widths, 1), strict=True))
            weight = torch.cat([parts[layer] for layer in sorted(parts)], 1)
        rows = [known.index(name.casefold()) for name in classes.names]
        return weights | {f"{linear}.weight": weight[rows], f"{linear}.bias": bias[rows]}

    def checkpoint(
        self, recorded: Recorded, weights: dict[str, Tensor], learnt: Used, watched: Used, **marks: bool
    ) -> bytes:
        """Of what was made from these weights. It records how it is to be used, and the frames that shaped either."""
        learnt |= self.trained - self.validated
        trained = learnt | watched | self.trained
        records = {KEY: recorded, TRAINED_KEY: trained, VALIDATED_KEY: trained - learnt}
        metadata = {key: record.model_dump_json() for key, record in records.items()}
        return save(weights, metadata | {name: "true" for name, marked in marks.items() if marked})


def _from_the_hub(repository: str, download: bool, progress: Progress) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    if not download:
        raise HanetError(
            f"the ImageNet weights {repository} are not on this machine, and nothing is downloaded unasked: "
            "give --weights imagenet to fetch them from Hugging Face, or --weights FILE"
        )
    progress.note(f"Downloading {repository} from Hugging Face")
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client passes on whatever its HTTP library raises.
        raise HanetError(f"{repository} cannot be downloaded ({first_line(error)}): give --weights FILE") from error


def from_a_bundle(bundle: Bundle, progress: Progress) -> Start:
    manifest = bundle.manifest
    if isinstance(manifest.network, Imported) and not (bundle.path / WEIGHTS).exists():
        raise HanetError(f"{bundle.path} holds its {manifest.network.name} as ONNX alone, which cannot be trained")
    start = _from_a_file(bundle.weights_path(), progress)
    if not isinstance(network := manifest.network, Imported):
        lesion = manifest.classes.flagged[0]
        (other,) = set(manifest.classes.names) - {lesion}
        classes = Classes(names=(other, lesion) if network.ulcer_index else (lesion, other), flagged=(lesion,))
        recorded = Recorded(network=network, preprocessing=manifest.preprocessing, classes=classes)
        start = replace(start, classes=classes, recorded=recorded)
    return replace(start, synthetic=manifest.synthetic, trained=manifest.trained, validated=manifest.validated)


def _from_a_file(path: Path, progress: Progress) -> Start:
    weights, metadata = read_weights(path, progress=progress, any_one=True)[:2]
    (backbone, linear), recorded = backbone_of(weights), read_recorded(path)
    classes = recorded.classes if recorded else Classes() if len(weights.get(f"{linear}.weight", ())) == 2 else None
    synthetic = metadata.get("synthetic") == "true"
    return Start(
        weights, backbone, classes, recorded, sha256_file(path), synthetic, read_trained(path), read_validated(path)
    )


def read_start(given: str | None, network: Network | Baseline, progress: Progress) -> Start:
    """`given` is a file, a bundle, a name on Hugging Face, `imagenet` for timm's usual weights, or `none`."""
    if given == "none":
        return Start({})
    if given in (None, "imagenet"):
        usual = timm.models.get_pretrained_cfg(timm_name(network))
        path = _from_the_hub(str(usual and usual.hf_hub_id), given is not None, progress)
    elif not Path(str(given)).exists() and re.fullmatch(r"timm/[\w.-]+", str(given)):
        path = _from_the_hub(str(given), True, progress)
    else:
        path = Path(str(given))
    return from_a_bundle(Bundle(path), progress) if path.is_dir() else _from_a_file(path, progress)


def started(network: Network | Baseline, weights: Mapping[str, Tensor], classes: int = 2) -> Net:
    """A HAnet takes over its ResNet's linear layer and gives the newly fused layers no weight, so it starts as good."""
    net = new_network(network, classes)
    if not weights:
        return net
    linear, own = net.linear_name, net.state_dict()
    needed = [name for name in own if not name.startswith(f"{linear}.") and not name.endswith("num_batches_tracked")]
    if unfit := [name for name in needed if name not in weights or weights[name].shape != own[name].shape]:
        raise HanetError(f"--weights is not a whole {network.name}: {listing(unfit)} are missing or of another shape")
    net.load_state_dict({name: weights[name] for name in needed}, strict=False)
    old = weights.get(f"{linear}.weight")
    if old is not None and len(old) == classes:
        # Of a head that fuses other layers, only the last stage's part means the same here.
        shared = old.shape[1] if old.shape[1] == net.linear.in_features else net.fused_shapes(224)["l4"][0]
        with torch.no_grad():
            net.linear.weight.zero_()[:, -shared:] = old[:, -shared:]
            net.linear.bias.copy_(weights[f"{linear}.bias"])
    return net
