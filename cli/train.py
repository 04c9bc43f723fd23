"""`hanet train`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..edge.bundle.model import Network
from ..edge.core.errors import HanetError, require
from ..edge.core.files import refuse_existing, refuse_occupied
from ..edge.core.machine import keep_freed_memory
from ..evaluation.baselines import HAND_CRAFTED, hand_crafted
from ..evaluation.labels import read_labels, read_together
from ..export import ExportOptions
from ..export.architectures import NAMES, architecture, plain
from ..training.settings import Settings
from .command import Group, command
from .options import Labels, diameter, listed
from .terminal import Terminal


def settings_options(
    recipe: Annotated[str, Option(help="quick, or the paper's fc-only, all-update or imagenet.")] = "quick",
    weights: Annotated[
        str | None,
        Option(help="A file or a bundle; imagenet or timm/NAME, to download; or none. By default, cached ImageNet's."),
    ] = None,
    classes: Annotated[list[str] | None, Option(help="The labels to tell apart; by default normal,ulcer.")] = None,
    flag: Annotated[list[str] | None, Option(help="The classes that raise a flag: ulcer by default.")] = None,
    size: Annotated[int | None, Option(help="The side of a frame: 224 for quick, and otherwise 480.")] = None,
    mask_diameter: Annotated[str | None, Option(help="In pixels; 0 for none; by default auto, the lit field.")] = None,
    epochs: Annotated[int | None, Option(help="12 for quick, and otherwise 40.", min=1, max=10_000)] = None,
    head_epochs: Annotated[
        int | None, Option(help="Then as a HAnet: 10 for fc-only, 40 for all-update.", min=1, max=10_000)
    ] = None,
    optimiser: Annotated[str | None, Option(help="adamw, as for quick, or sgd, as for the others.")] = None,
    learning_rate: Annotated[float, Option(help="The highest that the recipe reaches.")] = 1e-3,
    freeze: Annotated[int, Option(help="Leave the stem and this many ResNet stages as they are.", min=0, max=3)] = 0,
    batch: Annotated[int, Option(help="Frames a step.", min=2, max=4096)] = 16,
    seed: Annotated[int, Option(help="Of the splits, the order and the augmentation.", min=0, max=1 << 30)] = 0,
    mixed_precision: Annotated[bool, Option(help="Compute in 16 bits where that is faster.")] = True,
) -> Settings:
    mask = diameter(mask_diameter)
    view = ExportOptions(size=size, mask_diameter=mask, classes=listed(classes) or None, flag=listed(flag) or None)
    steps = epochs, head_epochs, optimiser and optimiser.lower(), learning_rate, freeze, batch
    return Settings(recipe.lower(), weights, view, *steps, seed, mixed_precision)


@command("hanet train labels.csv --weights imagenet --out model.safetensors")
def train_command(
    terminal: Terminal,
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Label files, or trees of class folders.")],
    out: Annotated[Path, Option(help="The new checkpoint, a safetensors file; with --folds, a folder.")],
    settings: Annotated[Settings, Group(settings_options)],
    labels: Labels,
    arch: Annotated[
        list[str] | None,
        Option(
            help=f"{NAMES}; by default what fits --weights. With --folds, several, and {' or '.join(HAND_CRAFTED)}."
        ),
    ] = None,
    val: Annotated[
        Path | None, Option(help="Frames to measure each epoch on. The paper's recipes keep the best.")
    ] = None,
    folds: Annotated[int | None, Option(min=2, max=100, help="Cross-validate by case. The paper has 5.")] = None,
    repeats: Annotated[int, Option(min=1, max=100, help="Of the cross-validation.")] = 2,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    resume: Annotated[bool, Option("--resume", help="Go on from the last finished epoch.")] = False,
) -> None:
    """Train a checkpoint on labelled frames. With --folds, compare networks by cross-validation."""
    names = listed(arch)
    baselines = [method for name in names if (method := hand_crafted(name))]
    networks: list[str | None] = [name for name in names if not hand_crafted(name)]
    if len({hand_crafted(name) or architecture(name).name for name in names}) < len(names):
        raise HanetError("--arch names one network twice")
    if folds and val:
        raise HanetError("--val does not go with --folds: each fold holds out cases of its own")
    if not folds and (baselines or len(names) > 1):
        raise HanetError("one checkpoint holds one network: several --arch, and hand-crafted ones, go with --folds")
    if not folds:
        refuse_existing(out)
    elif not (out / "progress").exists():
        refuse_occupied(out)
    frames, watched = read_together(data, labels), read_labels(val, labels) if val else None
    require("export")
    from ..training.folds import RESULTS, TABLE, cross_validate, tables
    from ..training.trainer import choose_fitter, train

    keep_freed_memory(2000)
    fitter = partial(choose_fitter, settings=settings, data=frames, device=device.lower(), progress=terminal)
    fitters = [fitter(name) for name in (networks if names else [None])]
    if folds:
        if not names and isinstance(network := fitters[0].network, Network):
            fitters.append(fitter(plain(network).name))
        result = cross_validate(
            fitters, baselines, settings, frames, out, terminal, folds=folds, repeats=repeats, resume=resume
        )
        for header, *rows in tables(result):
            terminal.table(header, rows)
        terminal.say(f"These tables: {out / TABLE}. Every fold's figures: {out / RESULTS}")
    else:
        result = train(fitters[0], frames, watched, out, resume=resume)
        kept = [row for row in result["epochs"] if row["kept"]][-1]
        terminal.say(f"Wrote {out}, a {result['model']}. `hanet deploy` takes it with no options.")
        if kept["auc"] is not None:
            terminal.say(
                f"On the validation frames, its accuracy is {kept['accuracy']:.4f} and its AUC {kept['auc']:.4f}."
            )
        terminal.say(f"The learning curves: {result['plot']}")
    terminal.warn(["the frames are synthetic"] if result["synthetic"] else [])
    terminal.result(result)
