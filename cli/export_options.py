"""The options that say how a model was trained."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..edge import HanetError
from ..export import ExportOptions
from ..export.preprocessing import NAMED
from .command import Group
from .options import diameter, listed


def _items(text: str) -> list[str]:
    return text.strip("()[] ").replace(",", " ").split()


def _numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        red, green, blue = map(float, _items(text) * (3 if len(_items(text)) == 1 else 1))
    except ValueError:
        raise HanetError(f"{option} is {text!r}; expected three numbers, such as 0.5,0.5,0.5") from None
    return [red, green, blue]


def export_options(
    preprocessing: Annotated[str | None, Option(help=f"How it was trained: {', '.join(NAMED)}.")] = None,
    mean: Annotated[str | None, Option(help="Of pixels in 0..1, in channel order.")] = None,
    std: Annotated[str | None, Option(help="As for --mean.")] = None,
    channels: Annotated[str | None, Option(help="rgb or bgr.")] = None,
    size: Annotated[int | None, Option(help="The side of a frame, in pixels.")] = None,
    mask_diameter: Annotated[str | None, Option(help="In pixels; auto for the lit field; 0 for no mask.")] = None,
    scaling: Annotated[str | None, Option(help="Of pictures to that size: area by default, or bilinear.")] = None,
    order: Annotated[str | None, Option(help="Of the fused layers: l2,l3,l4 by default.")] = None,
    ulcer_index: Annotated[int | None, Option(help="Which of the two outputs is ulcer: 1 by default.")] = None,
    arch: Annotated[str | None, Option(help="A timm or torchvision name, for a bare state dict.")] = None,
    classes: Annotated[list[str] | None, Option(help="The outputs' names, in order, separated by commas.")] = None,
    multi_label: Annotated[bool, Option("--multi-label", help="Each output has a sigmoid of its own.")] = False,
    output: Annotated[str | None, Option(help="mask for a segmenter, or boxes for a detector.")] = None,
    expect: Annotated[Path | None, Option(metavar="SCORES", help="Your own pipeline's, to reproduce.")] = None,
    flag: Annotated[list[str] | None, Option(help="The classes that raise a flag: ulcer by default.")] = None,
    name: Annotated[str | None, Option(help="What pages and records call the model.")] = None,
    model_version: Annotated[str | None, Option(help="Shown after its name.")] = None,
    fp16: Annotated[bool, Option(help="Also write the FP16 graph.")] = True,
    state_dict: Annotated[str | None, Option(help="Which one, of several: such as `state_dict_ema`.")] = None,
    allow_code: Annotated[bool, Option("--allow-code", help="Load a .pt2 file, which can run code.")] = False,
) -> ExportOptions:
    return ExportOptions(
        preprocessing=preprocessing and preprocessing.strip().lower(),
        mean=_numbers("--mean", mean),
        std=_numbers("--std", std),
        channels=channels and channels.lower(),
        size=size,
        mask_diameter=diameter(mask_diameter),
        scaling=scaling and scaling.strip().lower(),
        order=None if order is None else _items(order.lower().replace("layer", "l")),
        ulcer_index=ulcer_index,
        arch=arch,
        classes=listed(classes) or None,
        multi_label=multi_label,
        output=output and output.strip().lower(),
        expect=expect,
        flag=listed(flag) or None,
        name=name,
        version=model_version,
        fp16=fp16,
        state_dict=state_dict,
        allow_code=allow_code,
    )


Export = Annotated[ExportOptions, Group(export_options)]
