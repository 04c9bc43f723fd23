"""`export`: from a checkpoint to a bundle whose graphs are known to match PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from ..edge.bundle.folder import WEIGHTS, Bundle, write_manifest
from ..edge.bundle.manifest import Graph, Manifest, Precision, Preprocessing, Used
from ..edge.core.errors import CheckFailedError, HanetError, require, validation_message
from ..edge.core.files import refuse_occupied, sha256_file, staged_folder
from ..edge.core.progress import SILENT, Progress
from .architectures import architecture, check_size
from .recorded import Recorded, read_recorded, read_trained

if TYPE_CHECKING:
    from ..evaluation.labels import LabelledSet
    from .conventions import Trial
    from .network import Net


@dataclass(frozen=True)
class ExportOptions:
    """How a checkpoint was trained. None takes what `hanet train` recorded, or else the paper's or ImageNet's value."""

    order: Sequence[str] | None = None
    ulcer_index: int | None = None
    channels: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: int | None = None
    mask_diameter: int | None = None
    fp16: bool = True
    state_dict: str | None = None
    """Which one, if the checkpoint holds several."""

    def preprocessing(self, recorded: Recorded | None = None) -> Preprocessing:
        if self.ulcer_index not in (None, 0, 1):
            raise HanetError(f"--ulcer-index is {self.ulcer_index}; a HAnet has the classes 0 and 1")
        usual = recorded.preprocessing if recorded else Preprocessing()
        size = usual.size if self.size is None else self.size
        given = {name: value for name in Preprocessing.model_fields if (value := getattr(self, name)) is not None}
        try:
            return Preprocessing.model_validate(
                dict(usual) | {"mask_diameter": usual.mask_diameter * size // usual.size} | given
            )
        except ValidationError as error:
            raise HanetError(f"bad option: {validation_message(error)}") from error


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
    recorded = read_recorded(checkpoint)
    preprocessing = options.preprocessing(recorded)
    refuse_occupied(out)
    require("export")
    from .checkpoint import load_network, read_weights, recognise
    from .conventions import try_conventions

    weights, metadata, state_dict = read_weights(checkpoint, options.state_dict, progress)
    order = options.order or (recorded.network.order if recorded else None)
    ulcer_index = recorded.network.ulcer_index if recorded else 1
    network = recognise(weights, order, ulcer_index if options.ulcer_index is None else options.ulcer_index)
    check_size(network, preprocessing.size)
    if recorded and (network, preprocessing) != (recorded.network, recorded.preprocessing):
        progress.note("warning: the options differ from those that the checkpoint records of its training")
    net = load_network(weights, network)
    trials = try_conventions(net, preprocessing, check, progress) if check else []
    if trials and trials[1].clearly_better:
        raise CheckFailedError(
            f"{trials[1].options} scores clearly better: AUC {trials[1].auc:.3f}, against {trials[0].auc:.3f} "
            "with the given options. Export again with it"
        )
    # Other metadata is left behind: it may name patients or paths.
    marks = {name: "true" for name in ("synthetic", "untrained") if metadata.get(name) == "true"}
    origin = sha256_file(checkpoint), state_dict, read_trained(checkpoint)
    return Exported(_write(net, preprocessing, out, options.fp16, marks, progress, *origin), trials)


def export_untrained(
    arch: str, out: str | Path, options: ExportOptions | None = None, *, progress: Progress = SILENT
) -> Exported:
    """Write a bundle with random weights. It is for timing alone, and says so wherever it shows."""
    network, options = architecture(arch), options or ExportOptions()
    preprocessing = options.preprocessing()
    check_size(network, preprocessing.size)
    refuse_occupied(Path(out))
    require("export")
    from .untrained import untrained_network

    net = untrained_network(network)
    return Exported(_write(net, preprocessing, Path(out), options.fp16, {"untrained": "true"}, progress))


def _write(
    net: "Net",
    preprocessing: Preprocessing,
    out: Path,
    fp16: bool,
    marks: dict[str, str],
    progress: Progress,
    checkpoint_sha256: str | None = None,
    state_dict: str | None = None,
    trained: Used | None = None,
) -> Bundle:
    from safetensors.torch import save

    from .graph import build_graph
    from .parity import Parity

    parity = Parity(net, preprocessing)
    precisions: list[Precision] = ["fp32", "fp16"] if fp16 else ["fp32"]
    with staged_folder(out) as folder:
        graphs = {}
        for precision in progress.track(precisions, "Writing and checking graphs", len(precisions)):
            path = folder / f"{precision}.onnx"
            path.write_bytes(build_graph(net, preprocessing, half=precision == "fp16").SerializeToString())
            graphs[precision] = Graph(max_score_error=parity.check(path, precision), sha256=sha256_file(path))
        weights = {name: tensor.contiguous() for name, tensor in net.state_dict().items()}
        (folder / WEIGHTS).write_bytes(save(weights, marks or None))
        weights_sha256 = sha256_file(folder / WEIGHTS)
        manifest = Manifest(
            checkpoint_sha256=checkpoint_sha256 or weights_sha256,
            state_dict=state_dict,
            trained=trained or Used(),
            weights_sha256=weights_sha256,
            synthetic="synthetic" in marks,
            untrained="untrained" in marks,
            network=net.network,
            preprocessing=preprocessing,
            graphs=graphs,
        )
        write_manifest(folder, manifest)
    return Bundle(out)
