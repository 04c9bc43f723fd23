"""`export`: from a checkpoint to a bundle whose graphs are known to match PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from ..edge.bundle.folder import WEIGHTS, Bundle, write_manifest
from ..edge.bundle.manifest import Baseline, Classes, Graph, Imported, Manifest, Network, Precision, Preprocessing, Used
from ..edge.core.errors import CheckFailedError, HanetError, require, validation_message
from ..edge.core.files import refuse_occupied, sha256_file, staged_folder
from ..edge.core.progress import SILENT, Progress
from ..edge.imaging.field import field_diameter
from ..edge.imaging.frames import Image
from .architectures import architecture, check_size
from .foreign import ForeignModel
from .imported import count_outputs, name_classes, write_graphs
from .onnx_file import is_onnx, open_onnx
from .recorded import KEY, Recorded, read_recorded, read_trained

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
    mask_diameter: int | Literal["auto"] | None = None
    """`auto` measures the lit field of the frames that are at hand."""
    fp16: bool = True
    state_dict: str | None = None
    """Which one, if the checkpoint holds several."""
    arch: str | None = None
    """A timm or torchvision name, for a bare state dict."""
    classes: Sequence[str] | None = None
    flag: Sequence[str] | None = None
    multi_label: bool = False

    def preprocessing(
        self, recorded: Recorded | Preprocessing | None = None, pictures: Iterable[Image] | None = None
    ) -> Preprocessing:
        if self.ulcer_index not in (None, 0, 1):
            raise HanetError(f"--ulcer-index is {self.ulcer_index}; a HAnet has the classes 0 and 1")
        usual = recorded.preprocessing if isinstance(recorded, Recorded) else recorded or Preprocessing()
        size = usual.size if self.size is None else self.size
        given = {name: value for name in Preprocessing.model_fields if (value := getattr(self, name)) is not None}
        if self.mask_diameter == "auto":
            if pictures is None:
                raise HanetError("--mask-diameter auto needs frames to measure: give --check DATA, or use `deploy`")
            given["mask_diameter"] = round(size * field_diameter(pictures))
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


class Exporter:
    """Reads a model, and settles its preprocessing and classes. `pictures` are for a mask that is to be measured."""

    def __init__(
        self, model: Path, options: ExportOptions, pictures: Iterable[Image] | None, progress: Progress
    ) -> None:
        self._options, self._progress, self._path = options, progress, model
        self._model: Net | ForeignModel
        self._facts: dict[str, Any] = {"trained": read_trained(model)}
        if foreign := self._open_foreign():
            self._model, statistics = foreign, {"mean": foreign.mean, "std": foreign.std}
            own = replace(ExportOptions(size=foreign.size, mask_diameter=0), **statistics)  # type: ignore[arg-type]
            self.preprocessing = options.preprocessing(own.preprocessing(), pictures)
            sigmoids = options.multi_label or foreign.multi_label or foreign.activation == "Sigmoid"
            names = options.classes or foreign.classes
            self.classes = name_classes(count_outputs(foreign), names, options.flag, sigmoids, options.ulcer_index)
            self._facts |= {"checkpoint_sha256": foreign.sha256, "state_dict": foreign.state_dict}
        else:
            self._open_checkpoint(pictures)

    @property
    def trained(self) -> Used:
        trained: Used = self._facts["trained"]
        return trained

    def _open_foreign(self) -> ForeignModel | None:
        path, options = self._path, self._options
        if not path.exists():
            raise HanetError(f"{path} is not a model: it does not exist")
        if is_onnx(path):
            return open_onnx(path, options.size)
        require("export")
        is_ours = options.arch is None or options.arch.lower().startswith("hanet")
        if is_ours and path.suffix.lower() != ".pt2" and not (path / "config.json").exists():
            return None
        from .torch_models import by_architecture, from_folder, from_program

        if path.is_dir():
            return from_folder(path, options.size, options.state_dict, self._progress)
        if options.arch and not is_ours:
            return by_architecture(path, options.arch, options.size, options.state_dict, self._progress)
        return from_program(path, options.size)

    def _open_checkpoint(self, pictures: Iterable[Image] | None) -> None:
        from .checkpoint import backbone_of, load_network, read_weights, recognise

        options, recorded = self._options, read_recorded(self._path)
        self.preprocessing = options.preprocessing(recorded, pictures)
        weights, metadata, state_dict = read_weights(self._path, options.state_dict, self._progress)
        index = recorded.network.ulcer_index if recorded and options.ulcer_index is None else options.ulcer_index
        count = len(weights.get(f"{backbone_of(weights)[1]}.weight", "ab"))
        names, flag = options.classes, options.flag
        if recorded and not names and options.ulcer_index is None and len(recorded.classes.names) == count:
            names, flag = recorded.classes.names, flag or recorded.classes.flagged
        self.classes = name_classes(count, names, flag, options.multi_label, index)
        two_way = count == 2 and not self.classes.multi_label
        order = options.order or (recorded.network.order if recorded else None)
        network = recognise(weights, order, self.classes.names.index(self.classes.flagged[0]) if two_way else 1)
        check_size(network, self.preprocessing.size)
        if recorded and (network, self.preprocessing) != (recorded.network, recorded.preprocessing):
            self._progress.note("warning: the options differ from those that the checkpoint records of its training")
        self._model = load_network(weights, network, self._progress)
        # Other metadata is left behind: it may name patients or paths.
        self._facts |= {name: metadata.get(name) == "true" for name in ("synthetic", "untrained")}
        self._facts |= {"checkpoint_sha256": sha256_file(self._path), "state_dict": state_dict}
        if not two_way:
            from .torch_models import traced

            known = Recorded(network=network, preprocessing=self.preprocessing, classes=self.classes)
            kept = _checkpoint(self._model, {KEY: known.model_dump_json()})
            self._model = traced(self._model, network.name, self.preprocessing.size, "", weights=kept)

    def write(self, out: Path, check: "LabelledSet | None" = None) -> Exported:
        model, view, trials = self._model, self.preprocessing, []
        if check and isinstance(model, ForeignModel):
            self._progress.note(
                "Other options are tried for a two-class HAnet or ResNet alone. `verify` tests this one"
            )
        elif check and not isinstance(model, ForeignModel):
            from .conventions import try_conventions

            trials = try_conventions(model, view, check.for_classes(self.classes), self._progress)
        if trials and trials[1].clearly_better:
            raise CheckFailedError(
                f"{trials[1].options} scores clearly better: AUC {trials[1].auc:.3f}, against {trials[0].auc:.3f} "
                "with the given options. Export again with it"
            )
        return Exported(_write(model, view, self.classes, out, self._options.fp16, self._facts, self._progress), trials)


def export_bundle(
    checkpoint: str | Path,
    out: str | Path,
    options: ExportOptions | None = None,
    *,
    check: "LabelledSet | None" = None,
    progress: Progress = SILENT,
) -> Exported:
    """Write a bundle from a checkpoint, an ONNX file, a `torch.export` program, or a timm or transformers folder.

    It appears whole, and only if every check passes. `check` also tests the options on labelled frames.
    """
    refuse_occupied(Path(out))
    pictures = check.some_pictures() if check else None
    return Exporter(Path(checkpoint), options or ExportOptions(), pictures, progress).write(Path(out), check)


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
    return Exported(_write(net, preprocessing, Classes(), Path(out), options.fp16, {"untrained": True}, progress))


def _write(
    model: "Net | ForeignModel",
    view: Preprocessing,
    classes: Classes,
    out: Path,
    fp16: bool,
    facts: dict[str, Any],
    progress: Progress,
) -> Bundle:
    precisions: list[Precision] = ["fp32", "fp16"] if fp16 else ["fp32"]
    network: Network | Baseline | Imported
    with staged_folder(out) as folder:
        if isinstance(model, ForeignModel):
            network, graphs = write_graphs(model, view, classes, precisions, folder, progress)
            if model.weights:
                (folder / WEIGHTS).write_bytes(model.weights)
        else:
            marks = {name: "true" for name in ("synthetic", "untrained") if facts.get(name)}
            network, graphs = model.network, _write_own(model, view, classes, precisions, folder, marks, progress)
        weights_sha256 = sha256_file(folder / WEIGHTS) if (folder / WEIGHTS).exists() else graphs["fp32"].sha256
        facts = {"checkpoint_sha256": weights_sha256, "weights_sha256": weights_sha256} | facts
        write_manifest(folder, Manifest(network=network, classes=classes, preprocessing=view, graphs=graphs, **facts))
    return Bundle(out)


def _checkpoint(net: "Net", metadata: dict[str, str]) -> bytes:
    from safetensors.torch import save

    return save({name: tensor.contiguous() for name, tensor in net.state_dict().items()}, metadata or None)


def _write_own(
    net: "Net",
    view: Preprocessing,
    classes: Classes,
    precisions: list[Precision],
    folder: Path,
    marks: dict[str, str],
    progress: Progress,
) -> dict[Precision, Graph]:
    from .graph import build_graph
    from .network import HAnet
    from .parity import Parity

    (folder / WEIGHTS).write_bytes(_checkpoint(net, marks))
    if not isinstance(net, HAnet):
        from .torch_models import traced

        foreign = traced(net, net.network.name, view.size, "")
        return write_graphs(foreign, view, classes, precisions, folder, progress)[1]
    parity, graphs = Parity(net, view), {}
    for precision in progress.track(precisions, "Writing and checking graphs", len(precisions)):
        path = folder / f"{precision}.onnx"
        path.write_bytes(build_graph(net, view, half=precision == "fp16").SerializeToString())
        graphs[precision] = Graph(max_score_error=parity.check(path, precision), sha256=sha256_file(path))
    return graphs
