"""`export`: from a trained model to a bundle whose graphs are known to score as it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..edge import Bundle, Source
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.core.errors import HanetError, require
from ..edge.core.files import refuse_occupied, sha256_file
from ..edge.core.progress import SILENT, Progress
from ..evaluation.labels import LabelledSet
from .architectures import architecture, check_size
from .configs import CONFIG
from .conventions import Trial
from .evidence import Evidence
from .expected import Expected
from .foreign import Described, ForeignModel, is_two_way
from .onnx_file import open_onnx
from .options import ExportOptions, name_classes
from .preprocessing import NAMED, checked_size, known_of
from .recorded import Recorded, read_recorded, read_trained, read_validated
from .settling import Origins, Settled, Settler
from .writing import write_bundle


@dataclass(frozen=True)
class Exported:
    bundle: Bundle
    trials: Sequence[Trial] = ()
    """With labelled frames: the given options, then the others, best first."""


def _open_foreign(path: Path, options: ExportOptions, progress: Progress) -> ForeignModel | None:
    if not path.exists():
        raise HanetError(f"{path} is not a model: it does not exist")
    if path.suffix.lower() == ".onnx":
        return open_onnx(path, options)
    if (path / "model.onnx").exists() and not any(path.glob("*.safetensors")):
        return open_onnx(path / "model.onnx", options)
    if options.output:
        raise HanetError(f"--output {options.output} takes an ONNX file: export {path.name} to ONNX first")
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
        self._recorded: Recorded | None = None
        self._facts: dict[str, Any] = {
            "trained": self.trained,
            "validated": read_validated(model),
            "name": options.name,
            "version": options.version,
        }
        if foreign := _open_foreign(model, options, progress):
            described = foreign.likeliest | foreign.described.preprocessing
            sizes = max(foreign.shape or [0]), options.size, described.get("size")
            size = next((size for size in sizes if isinstance(size, int) and size), foreign.likeliest.get("size", 224))
            sigmoids = foreign.activation == "Sigmoid" or foreign.described.multi_label or bool(foreign.regions)
            if foreign.regions and not (options.classes or foreign.described.classes):
                raise HanetError(f"{model.name} does not name what it finds: give --classes, as in --classes bleeding")
            if foreign.regions and foreign.regions.kind == "boxes":  # It has no class for a normal frame.
                self._options = replace(options, flag=options.flag or options.classes or foreign.described.classes)
            self._name_classes(foreign.count_outputs(checked_size(size)), foreign.described.classes, None, sigmoids)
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
        index = self.classes.names.index(self.classes.flagged[0]) if is_two_way(self.classes) else 1
        net = load_network(weights, recognise(weights, order, index), self._progress)
        # Other metadata is left behind: it may name patients or paths.
        self._facts |= {name: metadata.get(name) == "true" for name in ("synthetic", "untrained")}
        described, name = Described(known_of(recorded.preprocessing) if recorded else {}), net.network.name
        likeliest = NAMED["paper"] if name.startswith("HAnet-34") else {}
        facts = {"described": described, "state_dict": state_dict, "likeliest": likeliest, "network": net.network}
        return traced(net, name, sha256_file(self._path), **facts)

    def settle(self, evidence: Evidence) -> Settled:
        model, options, network = self._model, self._options, self._model.network
        expected = Expected(Path(options.expect), evidence.crop, model) if options.expect else None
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
        settler = Settler(model, self.classes, evidence, self._progress, reorder, reverse, expected, self._is_named)
        view, origins = settler.find(self._path.name, recorded | stated, origins)
        view = options.scaled(view, self._recorded.preprocessing if self._recorded else view)
        if self._recorded and (not is_trained or view != self._recorded.preprocessing):
            self._progress.note("warning: the options differ from those that the checkpoint records of its training")
        return settler.check(view, origins)

    def write(self, settled: Settled, out: Path) -> Exported:
        facts = self._facts | {"origins": settled.origins, "reproduced": settled.reproduced}
        bundle = write_bundle(self._model, settled.view, self.classes, out, self._options.fp16, self._progress, **facts)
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
    from .torch_models import traced
    from .untrained import untrained_network

    model = traced(untrained_network(network), network.name, "", network=network)
    facts = {"untrained": True, "name": options.name, "version": options.version}
    return Exported(write_bundle(model, preprocessing, Classes(), Path(out), options.fp16, progress, **facts))
