"""A model's preprocessing as four settings, of which any may be unknown, and the options that state them."""

from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import Any, TypeAlias

from pydantic import ValidationError

from ..edge.bundle.manifest import Manifest, Origin, Setting
from ..edge.bundle.model import Preprocessing
from ..edge.core.errors import explained
from ..edge.imaging.frames import disc

Known: TypeAlias = dict[Setting, Any]
"""`normalisation` is a mean and a deviation. `mask` is in pixels or, as a Fraction, a share of the size.

A setting that a file records, and that no graph of ours can reproduce, holds the error that says so.
"""
SETTINGS: tuple[Setting, ...] = ("normalisation", "channels", "size", "mask")
PAPER_MASK, WHOLE_FIELD = Fraction(7, 8), Fraction(11, 10)
_ORIGINS: dict[Origin, str] = {
    "stated": "stated",
    "recorded": "recorded in its files",
    "trained": "recorded in training",
    "measured": "measured",
    "default": "by default",
}

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CAFFE = (103.939 / 255, 116.779 / 255, 123.68 / 255), (1 / 255,) * 3
CLIP = (0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)
NAMED: dict[str, Known] = {
    "imagenet": {"normalisation": _IMAGENET},
    "0-1": {"normalisation": ((0.0,) * 3, (1.0,) * 3)},
    "symmetric": {"normalisation": ((0.5,) * 3, (0.5,) * 3)},
    "0-255": {"normalisation": ((0.0,) * 3, (1 / 255,) * 3)},
    "caffe": {"normalisation": _CAFFE, "channels": "bgr"},
    "paper": {"normalisation": _IMAGENET, "size": 480, "mask": PAPER_MASK},
}
_ORDERS: list[Known] = [{"channels": "rgb"}, {"channels": "bgr"}]
USUAL_COLOURS: list[Known] = [
    *(NAMED[name] | order for order in _ORDERS for name in ("imagenet", "0-1", "symmetric", "0-255")),
    NAMED["caffe"],
    {"normalisation": (_CAFFE[0][::-1], _CAFFE[1]), "channels": "rgb"},
    {"normalisation": (_IMAGENET[0][::-1], _IMAGENET[1][::-1]), "channels": "bgr"},
    {"normalisation": CLIP, "channels": "rgb"},
]


def known_of(view: Preprocessing) -> Known:
    mask = Fraction(view.mask_diameter, view.size)
    return {"normalisation": (view.mean, view.std), "channels": view.channels, "size": view.size, "mask": mask}


def view_of(known: Known) -> Preprocessing:
    """From all four settings."""
    (mean, std), size, mask = known["normalisation"], known["size"], known["mask"]
    diameter = int(mask * size) if isinstance(mask, Fraction) else mask
    with explained("bad option", ValidationError):
        return Preprocessing(size=size, mask_diameter=diameter, channels=known["channels"], mean=mean, std=std)


def checked_size(size: int) -> int:
    return view_of(NAMED["paper"] | {"channels": "rgb", "size": size}).size


def differences(one: Preprocessing, other: Preprocessing) -> list[Setting]:
    first, second = known_of(one), known_of(other)
    return [setting for setting in SETTINGS if first[setting] != second[setting]]


def _numbers(values: Iterable[float]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def name_of(view: Preprocessing) -> str | None:
    """That of its normalisation."""
    own = _numbers((*view.mean, *view.std))
    return next((name for name, known in NAMED.items() if _numbers(sum(known["normalisation"], ())) == own), None)


def in_words(manifest: Manifest) -> dict[Setting, tuple[str, str | None]]:
    """Each setting, and where it came from if that is known."""
    view = manifest.preprocessing
    mean, std = (", ".join(f"{value:g}" for value in each) for each in (view.mean, view.std))
    hidden = 1 - disc(view.size, view.size, view.mask_diameter).mean()
    settings: dict[Setting, str] = {
        "normalisation": name_of(view) or f"mean {mean}; deviation {std}",
        "channels": view.channels.upper(),
        "size": f"{view.size} pixels",
        "mask": f"{view.mask_diameter} pixels, which hides {hidden:.0%} of a square frame" if hidden else "none",
    }
    origins = {setting: _ORIGINS[origin] for setting, origin in manifest.origins.items()}
    return {setting: (value, origins.get(setting)) for setting, value in settings.items()}


def as_options(view: Preprocessing, settings: Collection[Setting]) -> str:
    """What a user types to state these of its settings."""
    name, by_value = name_of(view), f"--mean {_numbers(view.mean)} --std {_numbers(view.std)}"
    options: dict[Setting, str] = {
        "normalisation": f"--preprocessing {name}" if name else by_value,
        "channels": f"--channels {view.channels}",
        "size": f"--size {view.size}",
        "mask": f"--mask-diameter {view.mask_diameter}",
    }
    return " ".join(option for setting, option in options.items() if setting in settings)
