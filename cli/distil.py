"""`hanet distil` and `hanet prune`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..calibration.sampling import DARKNESS_FLOOR, MIN_FRAMES, calibration_data
from ..edge import Bundle, choose_engine
from ..edge.core.errors import require
from ..edge.core.files import refuse_occupied
from ..edge.core.machine import keep_freed_memory
from ..export import ExportOptions
from ..export.architectures import NAMES
from ..training.settings import Settings
from .command import command
from .options import BundlePath, CropOption, DarknessFloor, Labels
from .terminal import Terminal

FramesToFit = Annotated[list[Path], Argument(metavar="DATA...", help="Folders, recordings or lists of frames.")]
NewBundle = Annotated[Path, Option(help="The new bundle's folder.")]


@command("hanet distil bundle frames a.mp4 --out small")
def distil_command(
    terminal: Terminal,
    bundle: BundlePath,
    data: FramesToFit,
    out: NewBundle,
    labels: Labels,
    crop: CropOption,
    size: Annotated[int, Option(help="The side of the small model's frames.")] = 128,
    arch: Annotated[str | None, Option(help=f"{NAMES}. By default the bundle's own, or else hanet18.")] = None,
    weights: Annotated[str | None, Option(help="What it starts from: a pruned bundle, or as for `train`.")] = None,
    frames: Annotated[int, Option(help="The most to learn from.", min=MIN_FRAMES, max=100_000)] = 4000,
    epochs: Annotated[int, Option(help="Passes over the frames.", min=1, max=10_000)] = 12,
    learning_rate: Annotated[float, Option(help="The highest that the schedule reaches.")] = 1e-3,
    seed: Annotated[int, Option(help="Of the order and the augmentation.", min=0, max=1 << 30)] = 0,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    darkness_floor: DarknessFloor = DARKNESS_FLOOR,
    resume: Annotated[bool, Option("--resume", help="Go on from the last finished epoch.")] = False,
) -> None:
    """Train a smaller model to give a bundle's scores. It needs no labels."""
    teacher = Bundle(bundle)
    settings = Settings("quick", weights, ExportOptions(size=size), epochs, learning_rate=learning_rate, seed=seed)
    sources = [calibration_data(path, labels) for path in data]
    keep_freed_memory(2000)
    teacher.require_trained()
    refuse_occupied(out)
    require("export")
    from ..training.distillation import choose_student, distil
    from ..training.students import Unlabelled

    student = choose_student(teacher, arch, settings, device.lower(), terminal)
    engine, given = choose_engine(teacher, progress=terminal), Unlabelled(sources, crop, darkness_floor)
    _show_student(terminal, out, bundle, distil(engine, student, given, out, most=frames, resume=resume))


@command("hanet prune bundle frames a.mp4 --keep 0.5 --out pruned")
def prune_command(
    terminal: Terminal,
    bundle: BundlePath,
    data: FramesToFit,
    out: NewBundle,
    labels: Labels,
    crop: CropOption,
    keep: Annotated[float, Option(help="The share of the multiplications that stays.")] = 0.5,
    multiple: Annotated[int, Option(min=8, max=256, help="Of each new width. A processor with AMX prefers 64.")] = 16,
    darkness_floor: DarknessFloor = DARKNESS_FLOOR,
) -> None:
    """Remove the channels that a HAnet or a ResNet can spare. It needs no labels and no training."""
    original, sources = Bundle(bundle), [calibration_data(path, labels) for path in data]
    refuse_occupied(out)
    require("export")
    from ..training.pruning import prune
    from ..training.students import Unlabelled

    pruned = prune(original, Unlabelled(sources, crop, darkness_floor), keep, out, terminal, multiple)
    before, after = (f"{pruned[name] / 1e6:,.0f}" for name in ("multiplications_before", "multiplications"))
    terminal.say(f"A frame takes {after} million multiplications, of {before}: {pruned['kept']:.0%}.")
    _show_student(terminal, out, bundle, pruned)


def _show_student(terminal: Terminal, out: Path, teacher: Path, figures: dict[str, Any]) -> None:
    manifest, (own, other) = (made := Bundle(out)).manifest, (shlex.quote(str(path)) for path in (out, teacher))
    terminal.warn(manifest.warnings)
    terminal.say(
        f"Wrote {out}, a calibrated {manifest.title}. It has its teacher's threshold, {made.threshold:.4g}.\n"
        f"To use it alone, see what it loses: `hanet verify {own} DATA --against {other}`.\n"
        f"To put it in front of its teacher: `hanet prefilter fit {other} RECORDING... --screen {own}`."
    )
    facts = manifest.model_dump(include={"teacher", "preprocessing", "synthetic"})
    terminal.result({"bundle": str(out), "model": manifest.model_name} | figures | facts)
