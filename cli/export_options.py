"""The options that say how a model was trained."""

from functools import partial
from typing import Annotated

from typer import Option

from ..edge import HanetError
from ..export import ExportOptions
from .command import Group
from .options import diameter, listed

_trained = partial(Option, rich_help_panel="How it was trained, unless `hanet train` recorded that")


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
    order: Annotated[str | None, _trained(help="Of the fused layers: l2,l3,l4 by default.")] = None,
    ulcer_index: Annotated[int | None, _trained(help="Which of the two outputs is ulcer: 1 by default.")] = None,
    channels: Annotated[str | None, _trained(help="rgb (the default) or bgr, as in training.")] = None,
    mean: Annotated[str | None, _trained(help="Of pixels in 0..1, in channel order; ImageNet's by default.")] = None,
    std: Annotated[str | None, _trained(help="As for --mean.")] = None,
    size: Annotated[int | None, _trained(help="The side of a frame: the model's own, or 480.")] = None,
    mask_diameter: Annotated[str | None, _trained(help="In pixels; auto for the lit field; 0 for no mask.")] = None,
    arch: Annotated[str | None, _trained(help="A timm or torchvision name, for a bare state dict.")] = None,
    classes: Annotated[list[str] | None, _trained(help="The outputs' names, in order, separated by commas.")] = None,
    multi_label: Annotated[bool, _trained("--multi-label", help="Each output has a sigmoid of its own.")] = False,
    flag: Annotated[list[str] | None, Option(help="The classes that raise a flag: ulcer by default.")] = None,
    fp16: Annotated[bool, Option(help="Also write the FP16 graph.")] = True,
    state_dict: Annotated[str | None, Option(help="Which one, of several: such as `state_dict_ema`.")] = None,
) -> ExportOptions:
    layers = None if order is None else _items(order.lower().replace("layer", "l"))
    colours = channels and channels.lower(), _numbers("--mean", mean), _numbers("--std", std)
    outputs = listed(classes) or None, listed(flag) or None, multi_label
    return ExportOptions(layers, ulcer_index, *colours, size, diameter(mask_diameter), fp16, state_dict, arch, *outputs)


Export = Annotated[ExportOptions, Group(export_options)]
