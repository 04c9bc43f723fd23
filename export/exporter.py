"""`export`: from a checkpoint to a bundle whose graphs are known to match PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from ..edge.bundle import WEIGHTS, Bundle, validation_message, write_manifest
from ..edge.errors import CheckFailedError, HanetError, require
from ..edge.files import refuse_occupied, sha256_file, staged_folder
from ..edge.manifest import Graph, Manifest, Precision, Preprocessing
from ..edge.progress import SILENT, Progress
from .torch_backend import MODULES

if TYPE_CHECKING:
    from ..evaluation.labels import LabelledSet
    from .conventions import Trial


@dataclass(frozen=True)
class ExportOptions:
    """What a checkpoint does not record. None takes the HAnet paper's value, or ImageNet's statistics."""

    order: Sequence[str] | None = None
    ulcer_index: int = 1
    channels: str = "rgb"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: int = 480
    mask_diameter: int | None = None
    fp16: bool = True

    def preprocessing(self) -> Preprocessing:
        if self.ulcer_index not in (0, 1):
            raise HanetError(f"--ulcer-index is {self.ulcer_index}; a HAnet has the classes 0 and 1")
        diameter = self.size * 7 // 8 if self.mask_diameter is None else self.mask_diameter
        given = {
            "size": self.size,
            "mask_diameter": diameter,
            "channels": self.channels,
            "mean": self.mean,
            "std": self.std,
        }
        try:
            return Preprocessing.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            raise HanetError(f"bad export option: {validation_message(error)}") from error


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    trials: Sequence["Trial"] = ()
    """With `check`: the given options, then the others, best first."""


def export_bundle(
    checkpoint: str | Path,
    out: str | Path,
    options: ExportOptions | None = None,
    *,
    check: "LabelledSet | None" = None,
    progress: Progress = SILENT,
) -> Exported:
    """Write a bundle. It appears whole, and only if every check passes; `check` also tests the options on labels."""
    checkpoint, out, options = Path(checkpoint), Path(out), options or ExportOptions()
    preprocessing = options.preprocessing()
    refuse_occupied(out)
    if not checkpoint.is_file():
        raise HanetError(
            f"{checkpoint} is not a checkpoint: {'it is a folder' if checkpoint.is_dir() else 'it does not exist'}"
        )
    require("export", *MODULES)
    from safetensors.torch import save

    from .checkpoint import load_network, read_weights, recognise
    from .conventions import try_conventions
    from .graph import build_graph
    from .parity import Parity

    weights, metadata = read_weights(checkpoint)
    net = load_network(weights, recognise(weights, options.order, options.ulcer_index))
    trials = try_conventions(net, preprocessing, check, progress) if check else []
    if trials and trials[1].clearly_better:
        raise CheckFailedError(
            f"{trials[1].options} scores clearly better: AUC {trials[1].auc:.3f}, against {trials[0].auc:.3f} "
            "with the given options. Export again with it"
        )
    parity = Parity(net, preprocessing)
    # Other metadata is left behind: it may name patients or paths.
    mark = {"synthetic": "true"} if metadata.get("synthetic") == "true" else None
    precisions: list[Precision] = ["fp32", "fp16"] if options.fp16 else ["fp32"]
    with staged_folder(out) as folder:
        graphs = {}
        for precision in progress.track(precisions, "Writing and checking graphs", len(precisions)):
            path = folder / f"{precision}.onnx"
            path.write_bytes(build_graph(net, preprocessing, half=precision == "fp16").SerializeToString())
            graphs[precision] = Graph(max_score_error=parity.check(path, precision), sha256=sha256_file(path))
        (folder / WEIGHTS).write_bytes(
            save({name: tensor.contiguous() for name, tensor in net.state_dict().items()}, mark)
        )
        manifest = Manifest(
            checkpoint_sha256=sha256_file(checkpoint),
            weights_sha256=sha256_file(folder / WEIGHTS),
            synthetic=mark is not None,
            network=net.network,
            preprocessing=preprocessing,
            graphs=graphs,
        )
        write_manifest(folder, manifest)
    return Exported(Bundle(out), trials)
