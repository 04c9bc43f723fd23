"""`bench --sizes`: one model's weights, exported for frames of several sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..calibration.int8 import calibrate
from ..calibration.threshold import tune
from ..edge import Bundle, Crop, HanetError, Progress, Source
from ..edge.bundle.folder import write_manifest
from ..edge.bundle.manifest import Manifest
from ..edge.bundle.model import Imported, Network
from ..evaluation.labels import LabelledSet
from ..export import ExportOptions, export_bundle
from ..export.evidence import Evidence
from ..export.exporter import Exporter

MAX_SIZES = 16


def read_sizes(given: Sequence[str]) -> list[int]:
    sizes = [word for text in given for word in text.split()]
    if len(sizes) > MAX_SIZES or not all(size.isdecimal() and 64 <= int(size) <= 2048 for size in sizes):
        raise HanetError(f"--sizes takes up to {MAX_SIZES} sides from 64 to 2048 pixels, such as 128,224,320,480")
    return sorted(set(map(int, sizes)))


def _as_exported(bundle: Bundle) -> ExportOptions:
    manifest, network = bundle.manifest, bundle.manifest.network
    options = ExportOptions(**dict(manifest.preprocessing), name=manifest.name, version=manifest.version)
    if isinstance(network, Imported):
        if not (bundle.path / "weights.safetensors").exists():
            raise HanetError(f"{bundle.path} holds its model as ONNX alone, for one size: give --sizes the checkpoint")
        return options
    lesion = manifest.classes.lesion
    other = next(name for name in manifest.classes.names if name != lesion)
    classes = (other, lesion) if network.ulcer_index else (lesion, other)
    return replace(
        options, order=network.order if isinstance(network, Network) else None, classes=classes, flag=[lesion]
    )


def _inherited(manifest: Manifest) -> dict[str, object]:
    criteria = manifest.criteria_in_force if manifest.criteria or manifest.verdicts else None
    return {"criteria": criteria} | {name: getattr(manifest, name) for name in ("trained", "validated", "loosened")}


@dataclass(frozen=True)
class Sweep:
    """`model` is a bundle, or a checkpoint that was trained as `options` say."""

    model: Path
    sizes: Sequence[int]
    options: ExportOptions
    out: Path
    tuning: LabelledSet | None
    sensitivity: float

    def bundles(
        self, calibration: LabelledSet | Source | None, progress: Progress, crop: Crop | None = None
    ) -> Iterator[Bundle]:
        given = Bundle(self.model) if (self.model / "manifest.json").exists() else None
        options = _as_exported(given) if given else self.options
        weights = given.weights_path() if given else self.model
        evidence = Evidence([] if given else [each for each in (self.tuning, calibration) if each])
        trained = Exporter(weights, options, progress).settle(evidence).view
        options = replace(options, **dict(trained), expect=None)
        for size in self.sizes:
            progress.note(f"Exporting {self.model.name} for {size} pixels")
            resized = replace(options, size=size, mask_diameter=round(trained.mask_share * size))
            folder = self.out / f"{self.model.resolve().stem}-{size}"
            manifest = export_bundle(weights, folder, resized).bundle.manifest
            write_manifest(folder, manifest.model_copy(update=_inherited(given.manifest) if given else {}))
            bundle = Bundle(folder)
            if calibration:
                calibrate(bundle, calibration, crop=crop, progress=progress)
            if self.tuning:
                tune(bundle, self.tuning, sensitivity=self.sensitivity, progress=progress)
            yield bundle
