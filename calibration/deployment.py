"""`deploy`: export, calibrate, build, tune and verify, or whatever of those is left."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..edge import Bundle, Crop, HanetError, Progress, Reading
from ..edge.bundle.manifest import Calibration, Part
from ..edge.core.files import refuse_occupied, staged_folder
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import lit_pixels
from ..edge.inference.engines import EngineSpec, usable_backends
from ..evaluation import LabelOptions, Limits
from ..evaluation.criteria import criteria_for
from ..evaluation.profile import PROFILE_FRAMES
from ..evaluation.record_folder import record_folder
from ..evaluation.scoring import Frames, reference_scores
from ..evaluation.splits import SHARES, recorded_cases, trained_cases
from ..evaluation.verification import Verification, fitted_on, refuse_overlap, trial_plan, verify_engine
from ..export import ExportOptions
from ..export.evidence import Evidence
from ..export.exporter import Exporter
from ..export.settling import check_bundle
from ..release.gate_data import check_destination, write_gate_data
from ..release.precisions import gate_precisions
from ..release.record import write_record
from .int8 import DEFAULT_FRAMES, check_frames, quantise, scratch_folder
from .parts import Given
from .sampling import DARKNESS_FLOOR, StoredFrame, sample_frames, used
from .threshold import DEFAULT_SENSITIVITY, Tuning, check_sensitivity, tune_on


@dataclass
class Deployment:
    """What `deploy` did. A step that was done already, or was not needed, is None."""

    bundle: Bundle
    calibration: Calibration | None
    tuning: Tuning | None
    verifications: list[Verification] = field(default_factory=list)
    """The last one gives the verdict."""
    record: dict[str, Any] = field(default_factory=dict)
    """The release record, with the paths of its files."""

    @property
    def verdict(self) -> str:
        return self.verifications[-1].verdict


def deploy(
    model: str | Path,
    data: str | Path | None = None,
    *,
    out: str | Path | None = None,
    calibration: str | Path | None = None,
    tune: str | Path | None = None,
    verify: str | Path | None = None,
    backend: str = "auto",
    precision: str = "auto",
    sensitivity: float | None = None,
    frames: int = DEFAULT_FRAMES,
    crop: Crop | None = None,
    export: ExportOptions | None = None,
    labels: LabelOptions | None = None,
    limits: Limits | None = None,
    records: Path | None = None,
    gate_data: Path | None = None,
    darkness_floor: float = DARKNESS_FLOOR,
    progress: Progress = SILENT,
) -> Deployment:
    """From a checkpoint or a bundle to a verified engine. `data` is split by case for each step with no set of its own.

    Input is checked first, and a new bundle appears only once it is ready for the gate. Without `out`, a bundle is
    changed in place. `gate_data` is a new folder for a copy of the gate's frames, which `install` can be given.
    """
    check_frames(frames)
    check_sensitivity(DEFAULT_SENSITIVITY if sensitivity is None else sensitivity)
    next(usable_backends(backend, precision))
    model, export = Path(model), export or ExportOptions()
    given, out = _given_bundle(model, export), Path(out or model)
    in_place, records = out.resolve() == model.resolve(), record_folder(out, records)
    if in_place and not given:
        raise HanetError("give --out, the folder for the new bundle")
    if not in_place:
        refuse_occupied(out)
    if gate_data:
        check_destination(gate_data, out, records)
    if given:
        criteria_for(given, limits)
    if given and in_place:
        given.require_changeable()
    own: dict[Part, str | Path | None] = {"calibration": calibration, "tune": tune, "verify": verify}
    left = _steps_left(given, precision, sensitivity)
    for part in (part for part in SHARES if own[part] and part not in left):
        progress.note(f"--{part} is not used: that step is done already, or not needed")
    (sources := Given(data, own, labels)).shared(left)
    origin = given.manifest if given else Exporter(model, export, progress)
    classes = origin.classes
    seen = fitted_on(given.manifest) if given else {"train": origin.trained}
    recorded = recorded_cases(given.manifest) if given else trained_cases(origin.trained)
    parts = sources.read(left, classes, recorded, progress)
    sets, offer = parts.sets, parts.unlabelled
    evidence = Evidence([each for each in (sets.get("tune"), offer) if each], crop)
    if isinstance(origin, Exporter):
        view = (settled := origin.settle(evidence)).view
    else:
        check_bundle(Bundle(model), evidence, progress)
        view = origin.preprocessing
    gate = Frames(sets["verify"], view, progress, crop, classes=classes)
    tuning = Frames(sets["tune"], view, progress, crop, classes=classes) if "tune" in left else None

    with scratch_folder() as scratch:
        chosen: list[StoredFrame] = []
        offered: list[StoredFrame] = []
        if offer:
            chosen = sample_frames(
                offer, max(frames, PROFILE_FRAMES), view, scratch, progress, crop, offered, darkness_floor
            )
        for step, hashes in (
            ("calibrate", used(offered)),
            ("tune", tuning.used if tuning else used([])),
            *seen.items(),
        ):
            refuse_overlap(gate, hashes, step, "The gate")
        with nullcontext(out) if in_place else staged_folder(out, public=True) as folder:
            if isinstance(origin, Exporter):
                origin.write(settled, folder)
            elif given and not in_place:
                given.copy_into(folder)
            bundle, wanted = Bundle(folder), sensitivity or DEFAULT_SENSITIVITY
            calibrated = quantise(bundle, chosen, frames, scratch, crop, progress) if chosen else None
            tuned = tune_on(bundle, tuning, wanted, Reading().period, progress) if tuning else None
            bundle.store_split({**parts.split, **bundle.manifest.split})
    if gate_data:
        write_gate_data(gate, gate_data)
    done = Deployment(Bundle(out), calibrated, tuned)
    warnings = [*_hidden_field(gate), *(tuned.warnings if tuned else [])]
    warnings += _verify(done, gate, backend, precision, limits, progress)
    done.record = write_record(done.bundle, done.verifications, records, warnings, parts.cases)
    return done


def _given_bundle(model: Path, export: ExportOptions) -> Bundle | None:
    if not model.exists():
        raise HanetError(f"{model} does not exist: give a model or a bundle")
    if not model.is_dir() or any((model / name).exists() for name in ("config.json", "model.onnx")):
        return None
    (bundle := Bundle(model)).require_trained()
    if export != ExportOptions():
        raise HanetError(f"{model} is exported already, so the export options cannot apply: give the checkpoint")
    return bundle


def _steps_left(given: Bundle | None, precision: str, sensitivity: float | None) -> list[Part]:
    tuned, left = given.manifest.threshold if given else None, list(SHARES)
    if precision not in ("auto", "int8") or (given and given.manifest.calibration):
        left.remove("calibration")
    if tuned and sensitivity in (None, tuned.wanted_sensitivity):
        left.remove("tune")
    return left


def _hidden_field(frames: Frames) -> list[str]:
    places = range(0, len(frames.samples), max(1, len(frames.samples) // 64))
    counts = [lit_pixels(frames[place], frames.preprocessing.mask_share) for place in places]
    lit, hidden = map(sum, zip(*counts, strict=True))
    cure = "A lesion there is never seen, unless the model is trained again on the whole field"
    return [f"the mask hides {hidden / lit:.0%} of the lit field. {cure}"] if hidden > lit / 10 else []


def _verify(
    done: Deployment, frames: Frames, backend: str, precision: str, limits: Limits | None, progress: Progress
) -> list[str]:
    """Returns why any precision was passed over."""
    reference, criteria = reference_scores(done.bundle, frames, progress), criteria_for(done.bundle, limits)

    def gate(spec: EngineSpec) -> Verification:
        reading = Reading(crop=frames.crop)
        plan = trial_plan(done.bundle, spec.backend.name, spec.precision, None, reading, True, progress)
        return verify_engine(plan, frames, reference, criteria, progress)

    done.verifications, setbacks = gate_precisions(done.bundle, backend, precision, gate, progress)
    return setbacks
