"""`hanet train`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..edge.bundle.manifest import Network
from ..edge.core.errors import HanetError, require
from ..edge.core.files import refuse_existing, refuse_occupied
from ..edge.core.machine import keep_freed_memory
from ..evaluation.labels import read_labels
from ..export.architectures import NAMES, architecture, plain
from ..export.exporter import ExportOptions
from ..training.settings import Settings
from .command import Group, command
from .options import DataPath, Labels, diameter, listed
from .terminal import Terminal

_option = partial(Option, rich_help_panel="The recipe; the defaults are the paper's")


def settings_options(
    recipe: Annotated[str, _option(help="fc-only, all-update or imagenet.")] = "fc-only",
    weights: Annotated[
        str | None,
        _option(
            help="A file; imagenet or timm/NAME, which are downloaded; or none. By default, cached ImageNet weights."
        ),
    ] = None,
    size: Annotated[int, _option(help="The side of a frame, in pixels.")] = 480,
    mask_diameter: Annotated[str, _option(help="In pixels; auto for the lit field; 0 for no mask.")] = "auto",
    epochs: Annotated[int, _option(help="From ImageNet weights.", min=1, max=10_000)] = 40,
    head_epochs: Annotated[
        int | None, _option(help="Then as a HAnet: 10 for fc-only, 40 for all-update.", min=1, max=10_000)
    ] = None,
    optimiser: Annotated[str, _option(help="sgd or adamw.")] = "sgd",
    learning_rate: Annotated[float, _option(help="A tenth of it halfway, and as a HAnet.")] = 1e-3,
    freeze: Annotated[int, _option(help="Keep the weights of the stem and this many ResNet stages.", min=0, max=3)] = 0,
    batch: Annotated[int, _option(help="Frames a step.", min=2, max=4096)] = 16,
    seed: Annotated[int, _option(help="Of the splits, the order and the augmentation.", min=0, max=1 << 30)] = 0,
) -> Settings:
    view = ExportOptions(size=size, mask_diameter=diameter(mask_diameter))
    return Settings(
        recipe.lower(), weights, view, epochs, head_epochs, optimiser.lower(), learning_rate, freeze, batch, seed
    )


def _figure(value: float | None, sign: str = "") -> str:
    return "undefined" if value is None else f"{value:{sign}.4f}"


def _show_folds(terminal: Terminal, result: dict[str, Any]) -> None:
    models = result["models"]
    rows = [
        [metric, *(f"{_figure(m[metric]['mean'])} ± {_figure(m[metric]['deviation'])}" for m in models.values())]
        for metric in next(iter(models.values()))
    ]
    terminal.table([f"over {len(result['folds'])} folds", *models], rows)
    rows = [
        [" less ".join(test["models"]), test["metric"], _figure(test["difference"], "+"), _figure(test["p_holm"])]
        for test in result["tests"]
    ]
    if rows:
        terminal.table(["", "metric", "difference", "corrected p"], rows)


@command("hanet train labels.csv --weights imagenet --out model.safetensors")
def train_command(
    terminal: Terminal,
    data: DataPath,
    out: Annotated[Path, Option(help="The new checkpoint, a safetensors file; with --folds, a folder.")],
    settings: Annotated[Settings, Group(settings_options)],
    labels: Labels,
    arch: Annotated[
        list[str] | None,
        Option(help=f"{NAMES}. By default the HAnet that fits --weights, or hanet34. Several, with --folds."),
    ] = None,
    val: Annotated[Path | None, Option(help="Frames that choose the epoch; by default an eighth of the cases.")] = None,
    folds: Annotated[int | None, Option(min=2, max=100, help="Cross-validate by case. The paper has 5.")] = None,
    repeats: Annotated[int, Option(min=1, max=100, help="Of the cross-validation.")] = 2,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
    resume: Annotated[bool, Option("--resume", help="Go on from the last finished epoch.")] = False,
) -> None:
    """Train a checkpoint on labelled frames, or compare networks by cross-validation."""
    names = listed(arch)
    if len(set(map(architecture, names))) < len(names):
        raise HanetError("--arch names one network twice")
    if folds and val:
        raise HanetError("--val does not go with --folds: each fold holds out cases of its own")
    if not folds and len(names) > 1:
        raise HanetError("one checkpoint holds one network: several --arch go with --folds")
    if not folds:
        refuse_existing(out)
    elif not (out / "progress").exists():
        refuse_occupied(out)
    frames, chooser = read_labels(data, labels), read_labels(val, labels) if val else None
    frames.judged()
    mask_diameter = settings.view.preprocessing(None, frames.some_pictures()).mask_diameter
    settings = replace(settings, view=replace(settings.view, mask_diameter=mask_diameter))
    require("export")
    from ..training.folds import RESULTS, cross_validate
    from ..training.trainer import Trainer, train

    keep_freed_memory(2000)
    trainers = [Trainer(name, settings, device.lower(), terminal) for name in [*names] or [None]]  # type: ignore[list-item]
    if folds:
        if not names and isinstance(network := trainers[0].network, Network):
            trainers.append(Trainer(plain(network).name, settings, device.lower(), terminal))
        result = cross_validate(trainers, frames, out, folds=folds, repeats=repeats, resume=resume)
        _show_folds(terminal, result)
        terminal.say(f"Every fold's figures: {out / RESULTS}")
    else:
        result = train(trainers[0], frames, chooser, out, resume=resume)
        kept = [row for row in result["epochs"] if row["kept"]][-1]
        terminal.say(
            f"Wrote {out}, a {result['model']}: accuracy {kept['accuracy']:.4f} and AUC {kept['auc']:.4f} on the "
            "frames that chose its epoch. `hanet deploy` takes it with no options."
        )
    terminal.warn(["the frames are synthetic"] if result["synthetic"] else [])
    terminal.result(result)
