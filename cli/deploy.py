"""`hanet deploy`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..calibration import Deployment, deploy
from ..calibration.int8 import DEFAULT_FRAMES
from ..calibration.sampling import DARKNESS_FLOOR
from ..evaluation.verification import Verification
from .bundles import show_calibration, show_export
from .command import command
from .export_options import Export
from .gate import show_comparison, show_tuning, show_verdict
from .options import Criteria, CropOption, DarknessFloor, Frames, Labels, Records, TargetOption
from .terminal import Terminal


def show_gates(terminal: Terminal, gates: Sequence[Verification], warnings: Sequence[str] = ()) -> None:
    """The figures of each precision that was tried, and the verdict of the last."""
    *passed_over, last = gates
    for gate in passed_over:
        show_comparison(terminal, gate)
        terminal.say(f"{gate.spec} is passed over: {'; '.join(gate.comparison.reasons) or 'it is no faster'}.")
    show_comparison(terminal, last)
    terminal.warn(warning for warning in warnings if warning not in last.warnings)
    terminal.say("")
    show_verdict(terminal, last)


def show_deployment(terminal: Terminal, done: Deployment) -> None:
    show_export(terminal, done.bundle.manifest)
    if done.calibration:
        show_calibration(terminal, done.calibration)
    if done.tuning:
        show_tuning(terminal, done.tuning, done.bundle.manifest.classes)
    show_gates(terminal, done.verifications, done.record["warnings"])
    terminal.say(f"Bundle: {done.bundle.path}\nRelease record: {done.record['record_html']}")


def next_step(gate: Verification, target: dict[str, str]) -> str:
    """What to do about a verdict. A run or another gate needs the engine and the crop that this one was given."""
    bundle, given = shlex.quote(str(gate.spec.bundle.path)), target | {"crop": gate.record.crop}
    same = "".join(f" --{name} {value}" for name, value in given.items() if value not in (None, "auto"))
    if gate.verdict == "pass":
        return f"flag a recording: hanet scan {bundle} RECORDING --out study{same}"
    if gate.verdict == "inconclusive":
        return f"repeat the gate on more frames, since this is no pass: hanet verify {bundle} MORE_DATA{same}"
    if gate.comparison.weak_reference:
        return "see how the labels were read: hanet data DATA"
    if gate.comparison.reference_falls_short:
        return f"try another threshold, or else another model: hanet tune {bundle} DATA --sensitivity SHARE"
    if gate.record.verdict == "pass":
        return f"fit the screen again: hanet prefilter fit {bundle} RECORDING... --screen SMALL"
    if gate.spec.precision == "int8":
        return f"repair INT8, on other frames than the gate's: hanet calibrate {bundle} --repair DATA"
    return "test this machine's engines: hanet doctor --self-test"


@command("hanet deploy model.pt labels.csv --out bundle")
def deploy_command(
    terminal: Terminal,
    model: Annotated[Path, Argument(metavar="MODEL|BUNDLE", help="Given a bundle, it does what is left.")],
    target: TargetOption,
    export: Export,
    labels: Labels,
    limits: Criteria,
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
    gate_data: Annotated[
        Path | None, Option(metavar="DIR", help="Copy the gate's frames and labels here, for `install --verify`.")
    ] = None,
) -> int:
    """Turn a model into a verified bundle. It exports, calibrates, tunes and verifies, and writes the record."""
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
        limits=limits,
        darkness_floor=darkness_floor,
        records=records,
        gate_data=gate_data,
        progress=terminal,
    )
    show_deployment(terminal, done)
    if gate_data:
        terminal.say(f"The gate's frames, for `hanet install --verify`: {gate_data}")
    terminal.say(f"Next, {next_step(done.verifications[-1], target)}")
    terminal.result({"bundle": str(done.bundle.path), "gate_data": gate_data and str(gate_data), **done.record})
    return 0 if done.verdict == "pass" else 1
