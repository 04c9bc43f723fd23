"""`hanet deploy`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..calibration import Deployment, deploy
from ..calibration.int8 import DEFAULT_FRAMES
from ..calibration.sampling import DARKNESS_FLOOR
from .bundles import show_calibration, show_export
from .command import command
from .export_options import Export
from .gate import show_tuning, show_verification
from .options import CropOption, DarknessFloor, Frames, GateLimits, Labels, Minimums, Records, TargetOption
from .terminal import Terminal


def show_deployment(terminal: Terminal, done: Deployment) -> None:
    show_export(terminal, done.bundle.manifest)
    if done.calibration:
        show_calibration(terminal, done.calibration)
    if done.tuning:
        show_tuning(terminal, done.tuning, done.bundle.manifest.classes)
    for gate in done.verifications:
        show_verification(terminal, gate)
    terminal.warn(done.record["warnings"])
    terminal.say(f"Release record: {done.record['record_html']}")


@command("hanet deploy model.pt labels.csv --out bundle")
def deploy_command(
    terminal: Terminal,
    model: Annotated[Path, Argument(metavar="MODEL|BUNDLE", help="Given a bundle, it does what is left.")],
    target: TargetOption,
    export: Export,
    labels: Labels,
    limits: GateLimits,
    minimums: Minimums,
    crop: CropOption,
    data: Annotated[Path | None, Argument(help="One labelled set, which is split by case.")] = None,
    out: Annotated[Path | None, Option(help="The new bundle's folder. Without it, a bundle changes in place.")] = None,
    calibration: Annotated[Path | None, Option(metavar="DATA", help="Frames to calibrate on.")] = None,
    tune: Annotated[Path | None, Option(metavar="DATA", help="Labelled frames to tune on.")] = None,
    verify: Annotated[Path | None, Option(metavar="DATA", help="Labelled frames for the gate.")] = None,
    sensitivity: Annotated[float | None, Option(help="To tune for: 0.9, unless the bundle is tuned already.")] = None,
    frames: Frames = DEFAULT_FRAMES,
    darkness_floor: DarknessFloor = DARKNESS_FLOOR,
    records: Records = None,
) -> int:
    """From a checkpoint to a verified engine and its release record, in one go."""
    done = deploy(
        model,
        data,
        out=out,
        calibration=calibration,
        tune=tune,
        verify=verify,
        **target,
        sensitivity=sensitivity,
        frames=frames,
        crop=crop,
        export=export,
        labels=labels,
        limits=replace(limits, **minimums),
        darkness_floor=darkness_floor,
        records=records,
        progress=terminal,
    )
    show_deployment(terminal, done)
    terminal.result({"bundle": str(done.bundle.path), **done.record})
    return 0 if done.verdict == "pass" else 1
