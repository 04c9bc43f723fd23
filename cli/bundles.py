"""`hanet export`, `calibrate` and `build`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..calibration.int8 import DEFAULT_FRAMES, calibrate
from ..calibration.layer_repair import repair
from ..calibration.sampling import DARKNESS_FLOOR, calibration_data
from ..edge import Bundle, HanetError
from ..edge.bundle.manifest import Calibration, Manifest
from ..edge.bundle.model import Imported
from ..edge.core.errors import counted
from ..edge.inference.engines import candidates, time_backends
from ..evaluation.labels import read_labels
from ..export.architectures import NAMES
from ..export.exporter import export_bundle, export_untrained
from ..export.preprocessing import in_words
from .command import command
from .export_options import Export
from .models import as_result, each_model
from .options import BundlePath, CropOption, DarknessFloor, Frames, GateLimits, Labels, TargetOption
from .terminal import Terminal


def show_export(terminal: Terminal, manifest: Manifest) -> None:
    graphs = manifest.graphs.items()
    errors = [f"{g.max_score_error:.1e} in {name.upper()}" for name, g in graphs if g.max_score_error is not None]
    weights = f", from the checkpoint's {manifest.state_dict}" if manifest.state_dict else ""
    terminal.say(f"Model: {manifest.model_name}{weights}. It flags {' and '.join(manifest.classes.flagged)}.")
    for setting, (value, origin) in in_words(manifest).items():
        terminal.say(f"  {setting}: {value}{f' ({origin})' if origin else ''}")
    if manifest.reproduced:
        terminal.say(f"It reproduces {counted(manifest.reproduced, 'score')} from your own pipeline.")
    if output := manifest.readout.output:
        terminal.say(f"A frame's score is the highest in its {output}, and that region is its heat map.")
    if isinstance(manifest.network, Imported) and not manifest.network.heat_map:
        terminal.say("It has no heat map, since it does not end in average pooling and a linear layer.")
    terminal.say(f"Its scores differ from the original's by at most {' and '.join(errors)}.")
    terminal.warn(manifest.warnings)


@command("hanet export model.pt --out bundle --check val.csv")
def export(
    terminal: Terminal,
    out: Annotated[Path, Option(help="The new bundle's folder.")],
    options: Export,
    labels: Labels,
    checkpoint: Annotated[Path | None, Argument(metavar="MODEL", help="A checkpoint, ONNX file or folder.")] = None,
    untrained: Annotated[bool, Option("--untrained", help=f"To time an --arch: {NAMES}.")] = False,
    check: Annotated[Path | None, Option(metavar="DATA", help="Frames to measure and try settings on.")] = None,
) -> None:
    """Write a model as a bundle. Its FP32 and FP16 graphs are checked against the model."""
    if checkpoint and not untrained:
        data = calibration_data(check, labels) if check else None
        exported = export_bundle(checkpoint, out, options, check=data, progress=terminal)
    elif options.arch and untrained and not (checkpoint or check):
        exported = export_untrained(options.arch, out, options, progress=terminal)
    else:
        raise HanetError("give either a model, or --arch NAME --untrained")
    show_export(terminal, exported.bundle.manifest)
    if exported.trials:
        terminal.say("No other option scores clearly better. That rules out gross errors; --expect proves the rest.")
        terminal.table(["options", "AUC"], [[t.options or "as given", f"{t.auc:.3f}"] for t in exported.trials[:4]])
    fields = {
        "name",
        "version",
        "origins",
        "reproduced",
        "network",
        "classes",
        "preprocessing",
        "graphs",
        "checkpoint_sha256",
        "state_dict",
        "synthetic",
        "untrained",
    }
    described = exported.bundle.manifest.model_dump(include=fields)
    terminal.result({"bundle": str(out), **described, "check": [asdict(trial) for trial in exported.trials]})


def show_calibration(terminal: Terminal, calibration: Calibration) -> None:
    error = calibration.log_odds_error
    terminal.say(
        f"Calibrated INT8 on {calibration.fitted_frames} frames, and checked it on {error.frames} others in "
        f"{error.backend}.\nIts logits are off by {error.shift:+.3f} on average, with a deviation of "
        f"{error.deviation:.3f} and at most {error.largest:.3f}."
    )
    if kept := calibration.unquantised:
        terminal.say(f"It keeps {counted(len(kept), 'layer')} in float, where INT8 would gain little or lose much.")


@command("hanet calibrate bundle frames/")
def calibrate_command(
    terminal: Terminal,
    bundle: BundlePath,
    labels: Labels,
    limits: GateLimits,
    crop: CropOption,
    data: Annotated[Path | None, Argument(help="A folder, video or label file of capsule frames.")] = None,
    frames: Frames = DEFAULT_FRAMES,
    darkness_floor: DarknessFloor = DARKNESS_FLOOR,
    repair_data: Annotated[Path | None, Option("--repair", help="Labelled frames for mixed precision.")] = None,
) -> None:
    """Make the INT8 graph from capsule frames, or repair it. Making it needs no labels."""
    opened = Bundle(bundle)
    if data is None and repair_data is None:
        raise HanetError("give DATA to calibrate on, or --repair DATA to mend the present INT8 graph")
    tuning = read_labels(repair_data, labels) if repair_data else None
    if tuning:
        tuning.for_classes(opened.manifest.classes).judged()
    terminal.warn(opened.manifest.warnings)
    result: dict[str, Any] = {"warnings": opened.manifest.warnings}
    if data:
        offered = calibration_data(data, labels)
        made = calibrate(opened, offered, frames=frames, crop=crop, darkness_floor=darkness_floor, progress=terminal)
        show_calibration(terminal, made)
    if tuning:
        mended = repair(opened, tuning, limits=limits, crop=crop, progress=terminal)
        result["repair"] = asdict(mended)
        if mended.float_layers:
            terminal.table(
                ["layer", "fall in logit error"], [[n, f"{c:.3f}"] for n, c in list(mended.costs.items())[:5]]
            )
            terminal.say(
                f"Kept in float: {', '.join(mended.float_layers)}. Lesion frames lost on these frames: "
                f"{mended.after.ulcers_lost}, down from {mended.before.ulcers_lost}. Now run `hanet verify`."
            )
        else:
            terminal.say("INT8 is already within the limits on these frames: nothing was changed.")
    calibration = opened.manifest.calibration
    described = calibration.model_dump(exclude={"used"}) if calibration else {}
    described["margin_error"] = described.pop("log_odds_error", None)
    terminal.result({"graph_sha256": opened.graph("int8").sha256, **described, **result})


@command("hanet build bundle --backend tensorrt --precision int8")
def build(terminal: Terminal, bundle: BundlePath, target: TargetOption) -> None:
    """Build an engine for this machine. `auto` builds the fastest precision, and times it in each backend."""

    def built(model: Bundle) -> dict[str, Any]:
        record = (spec := next(candidates(model, **target, to_run=False))).build(terminal)
        counts = ", ".join(f"{count} in {name.upper()}" for name, count in record.convolutions.items())
        terminal.say(f"Built {spec} for {record.processor}: {model.path / record.file}. Convolutions: {counts}.")
        times = time_backends(model, target["precision"], terminal) if target["backend"] == "auto" else {}
        terminal.warn(model.warnings)
        return record.model_dump() | {"times_ms": times, "warnings": model.warnings}

    terminal.result(as_result(each_model(terminal, Bundle(bundle), built)))
