"""`export`: from a trained model to a bundle whose graphs are known to score as it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..edge import Source
from ..edge.bundle.folder import WEIGHTS, Bundle, write_manifest
from ..edge.bundle.manifest import Baseline, Classes, Graph, Imported, Manifest, Network, Precision, Preprocessing
from ..edge.core.errors import HanetError, require
from ..edge.core.files import refuse_occupied, sha256_file, staged_folder
from ..edge.core.progress import SILENT, Progress
from ..evaluation.labels import LabelledSet
from .architectures import architecture, check_size
from .configs import CONFIG
from .conventions import Trial
from .evidence import Evidence
from .expected import Expected
from .foreign import Described, ForeignModel
from .imported import count_outputs, name_classes, write_graphs
from .onnx_file import is_onnx, open_onnx
from .options import ExportOptions
from .preprocessing import NAMED, checked_size, known_of
from .recorded import KEY, Recorded, read_recorded, read_trained
from .settling import Origins, Settled, Settler

if TYPE_CHECKING:
    from .network import Net


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    trials: Sequence[Trial] = ()
    """With labelled frames: the given options, then the others, best first."""


def _open_foreign(path: Path, options: ExportOptions, progress: Progress) -> ForeignModel | None:
    if not path.exists():
        raise HanetError(f"{path} is not a model: it does not exist")
    if is_onnx(path):
        return open_onnx(path)
    if (path / "model.onnx").exists() and not any(path.glob("*.safetensors")):
        return open_onnx(path / "model.onnx")
    is_ours, is_program = (options.arch or "hanet").lower().startswith("hanet"), path.suffix.lower() == ".pt2"
    if is_program and not options.allow_code:
        raise HanetError(f"loading {path.name} can run any code that it holds: add --allow-code if you trust its maker")
    require("export")
    if is_ours and not is_program and not (path / CONFIG).exists():
        return None
    from .torch_models import by_architecture, from_folder, from_program

    size = options.size or NAMED.get(options.preprocessing or "", {}).get("size")
    if path.is_dir():
        return from_folder(path, size, options.state_dict, progress)
    if options.arch and not is_program:
        return by_architecture(path, options.arch, size, options.state_dict, progress)
    return from_program(path)


class Exporter:
    """Reads a model and names its classes. Then `settle` finds its preprocessing, and `write` makes the bundle."""

    def __init__(self, model: Path, options: ExportOptions, progress: Progress) -> None:
        self._options, self._progress, self._path = options, progress, model
        self.trained = read_trained(model)
        self._net: Net | None = None
        self._recorded: Recorded | None = None
        self._facts: dict[str, Any] = {"trained": self.trained, "name": options.name, "version": options.version}
        if foreign := _open_foreign(model, options, progress):
            described = foreign.likeliest | foreign.described.preprocessing
            sizes = max(foreign.shape or [0]), options.size, described.get("size")
            size = next((size for size in sizes if isinstance(size, int) and size), foreign.likeliest.get("size", 224))
            sigmoids = foreign.activation == "Sigmoid" or foreign.described.multi_label
            self._name_classes(count_outputs(foreign, checked_size(size)), foreign.described.classes, None, sigmoids)
        self._model = foreign or self._open_checkpoint()
        self._facts |= {"checkpoint_sha256": self._model.sha256, "state_dict": self._model.state_dict}

    def _name_classes(
        self, count: int, names: Sequence[str] | None, flag: Sequence[str] | None, sigmoids: bool
    ) -> None:
        """From the options or, failing those, from what the files record."""
        options = self._options
        if options.classes or (options.ulcer_index is not None and count == 2 and not options.flag):
            names, flag = options.classes, None
        self._is_named = bool(names) or options.ulcer_index is not None
        self.classes = name_classes(
            count, names, options.flag or flag, options.multi_label or sigmoids, options.ulcer_index
        )
        self._reverse = None
        if count == 2 and len(self.classes.flagged) == 1:
            by_index = f"--ulcer-index {1 - self.classes.names.index(self.classes.flagged[0])}"
            self._reverse = f"--classes {','.join(names[::-1])}" if names else by_index

    def _open_checkpoint(self) -> ForeignModel:
        from .checkpoint import backbone_of, load_network, read_weights, recognise
        from .torch_models import traced

        options = self._options
        recorded = self._recorded = read_recorded(self._path)
        weights, metadata, state_dict = read_weights(self._path, options.state_dict, self._progress)
        count = len(weights.get(f"{backbone_of(weights)[1]}.weight", "ab"))
        if recorded and len(names := recorded.classes.names) == count:
            self._name_classes(count, names, recorded.classes.flagged, False)
        else:
            self._name_classes(count, None, None, False)
        order = options.order or (recorded.network.order if recorded else None)
        index = self.classes.names.index(self.classes.flagged[0]) if self._is_two_way else 1
        self._net = load_network(weights, recognise(weights, order, index), self._progress)
        # Other metadata is left behind: it may name patients or paths.
        self._facts |= {name: metadata.get(name) == "true" for name in ("synthetic", "untrained")}
        described, network = Described(known_of(recorded.preprocessing) if recorded else {}), self._net.network
        likeliest = NAMED["paper"] if network.name.startswith("HAnet-34") else {}
        sha256 = sha256_file(self._path)
        return traced(self._net, network.name, sha256, described=described, state_dict=state_dict, likeliest=likeliest)

    @property
    def _is_two_way(self) -> bool:
        return len(self.classes.names) == 2 and not self.classes.multi_label

    def settle(self, evidence: Evidence) -> Settled:
        model, options, network = self._model, self._options, self._net.network if self._net else None
        expected = Expected(Path(options.expect), evidence.crop) if options.expect else None
        recorded = dict(model.described.preprocessing)
        stated = options.stated(recorded, evidence.pictures if options.mask_diameter == "auto" else ())
        if model.shape:
            if (size := stated.get("size", max(model.shape))) != max(model.shape):
                raise HanetError(
                    f"{self._path.name} takes {model.shape[0]} x {model.shape[1]} pixels, but --size is {size}"
                )
            if not isinstance(recorded.get("size"), HanetError):
                recorded["size"] = size
        if network and "size" in stated:
            check_size(network, stated["size"])
        origins: Origins = dict.fromkeys(recorded, "trained" if self._recorded else "recorded")
        origins |= {each: "stated" for each in stated if not self._recorded or stated[each] != recorded[each]}
        is_trained = self._recorded is not None and self._recorded.network == network
        reorder, reverse = bool(network and network.order[1:]) and not is_trained, None if is_trained else self._reverse
        settler = Settler(model, self.classes, evidence, self._progress, expected, reorder, reverse, self._is_named)
        view, origins = settler.find(self._path.name, recorded | stated, origins)
        if self._recorded and (not is_trained or view != self._recorded.preprocessing):
            self._progress.note("warning: the options differ from those that the checkpoint records of its training")
        return settler.check(view, origins)

    def write(self, settled: Settled, out: Path) -> Exported:
        model: Net | ForeignModel = self._net or self._model
        if self._net and not self._is_two_way:
            known = Recorded(network=self._net.network, preprocessing=settled.view, classes=self.classes)
            model = replace(self._model, weights=_checkpoint(self._net, {KEY: known.model_dump_json()}))
        facts = self._facts | {"origins": settled.origins, "reproduced": settled.reproduced}
        bundle = _write(model, settled.view, self.classes, out, self._options.fp16, facts, self._progress)
        return Exported(bundle, settled.trials)


def export_bundle(
    checkpoint: str | Path,
    out: str | Path,
    options: ExportOptions | None = None,
    *,
    check: LabelledSet | Source | None = None,
    progress: Progress = SILENT,
) -> Exported:
    """Write a bundle from a checkpoint, an ONNX file, a `torch.export` program, or a timm or transformers folder.

    It appears whole, and only if every check passes. Preprocessing that is neither stated nor recorded is measured on
    the frames of `check`. If they have labels, other settings are tried on them too.
    """
    refuse_occupied(Path(out))
    exporter = Exporter(Path(checkpoint), options or ExportOptions(), progress)
    return exporter.write(exporter.settle(Evidence([check] if check else [])), Path(out))


def export_untrained(
    arch: str, out: str | Path, options: ExportOptions | None = None, *, progress: Progress = SILENT
) -> Exported:
    """Write a bundle with random weights. It is for timing alone, and says so wherever it shows."""
    network, options = architecture(arch), options or ExportOptions()
    preprocessing = options.applied_to(Preprocessing())
    check_size(network, preprocessing.size)
    refuse_occupied(Path(out))
    require("export")
    from .untrained import untrained_network

    net = untrained_network(network)
    facts = {"untrained": True, "name": options.name, "version": options.version}
    return Exported(_write(net, preprocessing, Classes(), Path(out), options.fp16, facts, progress))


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
    with staged_folder(out, public=True) as folder:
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

        foreign = traced(net, net.network.name, "")
        return write_graphs(foreign, view, classes, precisions, folder, progress)[1]
    parity, graphs = Parity(net, view), {}
    for precision in progress.track(precisions, "Writing and checking graphs", len(precisions)):
        path = folder / f"{precision}.onnx"
        path.write_bytes(build_graph(net, view, half=precision == "fp16").SerializeToString())
        graphs[precision] = Graph(max_score_error=parity.check(path, precision), sha256=sha256_file(path))
    return graphs
