"""`hanet deploy`: export, calibrate, build, tune and verify, or whatever of those is left."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..calibration.int8 import DEFAULT_FRAMES, calibrate, check_frames
from ..calibration.sampling import all_used
from ..calibration.threshold import DEFAULT_SENSITIVITY, check_sensitivity, tune
from ..edge import Bundle, CheckFailedError, Crop, HanetError, Source
from ..edge.bundle.manifest import Part, Preprocessing
from ..edge.core.files import refuse_occupied, staged_folder
from ..edge.inference.engines import candidates, usable_backends
from ..evaluation.gate import Limits
from ..evaluation.label_rows import LabelOptions
from ..evaluation.labels import LabelledSet, read_labels
from ..evaluation.record import record_folder, write_record
from ..evaluation.scoring import Frames as CheckedFrames
from ..evaluation.scoring import reference_margins
from ..evaluation.splits import SHARES, recorded_cases, split_by_case, trained_cases
from ..evaluation.verification import refuse_fitted, refuse_overlap, verify_engine
from ..export.exporter import ExportOptions, export_bundle
from ..export.recorded import read_recorded, read_trained
from .bundles import calibration_data, show_calibration, show_export
from .command import command
from .gate import show_tuning, show_verification
from .options import Frames, Records, Target, crop_option, export_options, label_options, limit_options, target_options
from .terminal import Terminal

app = typer.Typer()


@dataclass(frozen=True)
class Job:
    model: Path
    out: Path
    data: Path | None
    sets: Mapping[Part, Path] = field(default_factory=dict)
    target: Target = field(default_factory=lambda: Target("auto", "auto"))
    export: ExportOptions = field(default_factory=ExportOptions)
    labels: LabelOptions = field(default_factory=LabelOptions)
    limits: Limits = field(default_factory=Limits)
    sensitivity: float | None = None
    frames: int = DEFAULT_FRAMES
    records: Path | None = None
    crop: Crop | None = None


@dataclass(frozen=True)
class _Data:
    """The frames for each step that is left."""

    calibration: LabelledSet | Source | None
    tune: LabelledSet | None
    gate: CheckedFrames
    split: dict[Part, tuple[str, ...]]


def _gather(terminal: Terminal, job: Job, given: Bundle | None, preprocessing: Preprocessing) -> _Data:
    manifest = given.manifest if given else None
    tuned = manifest.threshold if manifest else None
    trained = manifest.trained if manifest else read_trained(job.model)
    left: dict[Part, bool] = {
        "calibration": job.target.precision in ("auto", "int8") and not (manifest and manifest.calibration),
        "tune": tuned is None or job.sensitivity not in (None, tuned.wanted_sensitivity),
        "verify": True,
    }
    for part in job.sets:
        if not left[part]:
            terminal.note(f"--{part} is not used: that step is done already, or not needed")
    from_data = [part for part in SHARES if left[part] and part not in job.sets]
    if from_data and job.data is None:
        raise HanetError(f"give DATA to split by case, or {' and '.join(f'--{part}' for part in from_data)}")
    sets: dict[Part, LabelledSet] = {}
    if from_data and job.data:
        recorded = recorded_cases(manifest) if manifest else trained_cases(trained)
        sets = split_by_case(read_labels(job.data, job.labels), from_data, recorded)
    split = {part: tuple(sorted({s.case_hash for s in subset.samples if s.case_hash})) for part, subset in sets.items()}
    for part, subset in sets.items():
        terminal.note(
            f"{part}: {len(split[part])} cases, " + "{ulcer} ulcer and {normal} normal frames".format(**subset.counts())
        )
    sets |= {
        part: read_labels(path, job.labels) for part, path in job.sets.items() if left[part] and part != "calibration"
    }
    calibration: LabelledSet | Source | None = sets.get("calibration")
    if left["calibration"] and calibration is None:
        calibration = calibration_data(job.sets["calibration"], job.labels)
    gate = CheckedFrames.check(sets["verify"], preprocessing, terminal, job.crop)
    refuse_overlap(gate, trained, "train", "The gate")
    if calibration:
        refuse_overlap(gate, all_used(calibration), "calibrate", "The gate")
    if "tune" in sets:
        refuse_overlap(
            gate, CheckedFrames.check(sets["tune"], preprocessing, terminal, job.crop).used, "tune", "The gate"
        )
    if given:
        refuse_fitted(given, gate)
    return _Data(calibration, sets.get("tune"), gate, split)


def _fit(terminal: Terminal, job: Job, bundle: Bundle, data: _Data) -> list[str]:
    if data.calibration:
        show_calibration(
            terminal, calibrate(bundle, data.calibration, frames=job.frames, crop=job.crop, progress=terminal)
        )
    tuning = data.tune and tune(
        bundle, data.tune, sensitivity=job.sensitivity or DEFAULT_SENSITIVITY, crop=job.crop, progress=terminal
    )
    if tuning:
        show_tuning(terminal, tuning)
    bundle.store_split({**data.split, **bundle.manifest.split})
    return tuning.warnings if tuning else []


def _release(
    terminal: Terminal, job: Job, bundle: Bundle, frames: CheckedFrames, warnings: list[str]
) -> dict[str, Any]:
    """Verify the best backend's precisions, fastest first, up to the one that `auto` will run."""
    backend = next(usable_backends(job.target.backend, job.target.precision))
    specs = list(candidates(bundle, backend.name, job.target.precision))
    reference, gates = reference_margins(bundle, frames, terminal), []
    for spec, following in zip(specs, [*specs[1:], None], strict=True):
        try:
            gates.append(gate := verify_engine(spec, frames, reference, bundle.threshold, job.limits, terminal))
        except CheckFailedError as error:
            if following is None:
                raise
            setback = str(error)
        else:
            show_verification(terminal, gate)
            slower = gate.verdict == "pass" and gate.record.speedup is not None and gate.record.speedup <= 1
            if following is None or not (gate.verdict == "fail" or slower) or gate.record.weak_reference:
                break
            setback = f"{spec} passed, but is no faster" if slower else f"{spec} failed the gate"
        warnings.append(f"{setback}; {following} was verified instead")
        terminal.note(f"{setback}: verifying {following}")
    return write_record(bundle, gates, record_folder(job.out, job.records), warnings)


def deploy(terminal: Terminal, job: Job) -> dict[str, Any]:
    """Returns the release record. Input is checked first; a new bundle appears only once it is ready for the gate."""
    check_frames(job.frames)
    check_sensitivity(DEFAULT_SENSITIVITY if job.sensitivity is None else job.sensitivity)
    next(usable_backends(job.target.backend, job.target.precision))
    record_folder(job.out, job.records)
    given = Bundle(job.model) if job.model.is_dir() else None
    in_place = job.out.resolve() == job.model.resolve()
    if given and job.export != ExportOptions():
        raise HanetError(f"{job.model} is exported already, so the export options cannot apply: give the checkpoint")
    if not (given and in_place):
        refuse_occupied(job.out)
    if given:
        given.require_trained()
    preprocessing = given.manifest.preprocessing if given else job.export.preprocessing(read_recorded(job.model))
    data = _gather(terminal, job, given, preprocessing)
    if given and in_place:
        warnings = _fit(terminal, job, given, data)
    else:
        with staged_folder(job.out) as folder:
            if given:
                shutil.copytree(
                    job.model,
                    folder,
                    dirs_exist_ok=True,
                    copy_function=shutil.copyfile,
                    ignore=shutil.ignore_patterns(".*"),
                )
            else:
                show_export(terminal, export_bundle(job.model, folder, job.export, progress=terminal))
            warnings = _fit(terminal, job, Bundle(folder), data)
    record = _release(terminal, job, Bundle(job.out), data.gate, warnings)
    terminal.warn(record["warnings"])
    terminal.say(f"Release record: {record['record_html']}")
    return record


@command(
    app,
    "deploy",
    "hanet deploy model.pt labels.csv --out bundle",
    target=target_options,
    export=export_options,
    labels=label_options,
    limits=limit_options,
    crop=crop_option,
)
def deploy_command(
    terminal: Terminal,
    model: Annotated[Path, Argument(metavar="CHECKPOINT|BUNDLE", help="Given a bundle, it does what is left.")],
    target: Target,
    export: ExportOptions,
    labels: LabelOptions,
    limits: Limits,
    crop: Crop | None,
    data: Annotated[Path | None, Argument(help="One labelled set, which is split by case.")] = None,
    out: Annotated[
        Path | None, Option(help="The new bundle's folder; a given bundle is otherwise changed in place.")
    ] = None,
    calibration: Annotated[Path | None, Option(metavar="DATA", help="Frames to calibrate on.")] = None,
    tune_data: Annotated[Path | None, Option("--tune", metavar="DATA", help="Labelled frames to tune on.")] = None,
    verify_data: Annotated[
        Path | None, Option("--verify", metavar="DATA", help="Labelled frames for the gate.")
    ] = None,
    sensitivity: Annotated[float | None, Option(help="To tune for: 0.9, unless the bundle is tuned already.")] = None,
    frames: Frames = DEFAULT_FRAMES,
    records: Records = None,
) -> int:
    """From a checkpoint to a verified engine and its release record, in one go."""
    if not model.exists():
        raise HanetError(f"{model} does not exist: give a checkpoint or a bundle")
    if out is None and not model.is_dir():
        raise HanetError("give --out, the folder for the new bundle")
    named: dict[Part, Path | None] = {"calibration": calibration, "tune": tune_data, "verify": verify_data}
    job = Job(
        model, out or model, data, {part: path for part, path in named.items() if path}, target, export, labels, limits
    )
    record = deploy(terminal, replace(job, sensitivity=sensitivity, frames=frames, records=records, crop=crop))
    terminal.result({"bundle": str(job.out), **record})
    return 0 if record["verdict"] == "pass" else 1
