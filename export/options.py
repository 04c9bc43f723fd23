"""What a user states about a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal, get_args

from pydantic import ValidationError

from ..edge.bundle.model import Classes, Output, Preprocessing
from ..edge.core.errors import HanetError, listing, validation_message
from ..edge.imaging.field import field_diameter
from ..edge.imaging.frames import Image, Scaling
from .preprocessing import NAMED, Known, checked_size, known_of, view_of

_LONGEST_NAME = 80


@dataclass(frozen=True)
class ExportOptions:
    """How a model was trained. A setting that is None comes from the model's files, or is measured on frames."""

    order: Sequence[str] | None = None
    ulcer_index: int | None = None
    channels: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: int | None = None
    mask_diameter: int | Literal["auto"] | None = None
    """`auto` measures the lit field of the frames that are at hand."""
    fp16: bool = True
    state_dict: str | None = None
    """Which one, if the checkpoint holds several."""
    arch: str | None = None
    """A timm or torchvision name, for a bare state dict."""
    classes: Sequence[str] | None = None
    flag: Sequence[str] | None = None
    multi_label: bool = False
    preprocessing: str | None = None
    """A usual one by name, such as `imagenet`. The single settings override it."""
    expect: str | Path | None = None
    """A table of files and the scores that the user's own pipeline gave them."""
    name: str | None = None
    version: str | None = None
    allow_code: bool = False
    """Consent to load a `torch.export` program, which can run code."""
    scaling: str | None = None
    """`area`, as by default, or `bilinear`, which is quicker."""
    output: str | None = None
    """`mask` for a segmenter, or `boxes` for a detector."""

    def __post_init__(self) -> None:
        if self.ulcer_index not in (None, 0, 1):
            raise HanetError(f"--ulcer-index is {self.ulcer_index}; it chooses between the classes 0 and 1")
        if self.size is not None:
            checked_size(self.size)
        if self.preprocessing not in (None, *NAMED):
            raise HanetError(f"--preprocessing is {self.preprocessing!r}: choose from {', '.join(NAMED)}")
        if self.scaling not in (None, *get_args(Scaling)):
            raise HanetError(f"--scaling is {self.scaling!r}: choose from {', '.join(get_args(Scaling))}")
        if self.output not in (None, *get_args(Output)):
            raise HanetError(f"--output is {self.output!r}: choose from {', '.join(get_args(Output))}")
        for option, text in (("--name", self.name), ("--model-version", self.version)):
            if text is not None and not (text.strip() and text.isprintable() and len(text) <= _LONGEST_NAME):
                raise HanetError(f"{option} must be one line of 1 to {_LONGEST_NAME} characters")

    def stated(self, recorded: Known, pictures: Iterable[Image] = ()) -> Known:
        """`recorded` gives the other half of a normalisation of which one is stated."""
        known = dict(NAMED.get(self.preprocessing or "", {}))
        if self.mean or self.std:
            usual = (recorded | known).get("normalisation")
            mean, std = usual if isinstance(usual, tuple) else (None, None)
            mean, std = self.mean or mean, self.std or std
            if not (mean and std):
                raise HanetError(f"--mean and --std go together: add {'--std' if mean else '--mean'}")
            known["normalisation"] = tuple(mean), tuple(std)
        mask: object = self.mask_diameter
        if mask == "auto":
            if not (pictures := list(pictures)):
                raise HanetError("--mask-diameter auto needs frames to measure: give --check DATA, or use `deploy`")
            mask = Fraction(field_diameter(pictures))
        single: Known = {"channels": self.channels, "size": self.size, "mask": mask}
        return known | {setting: value for setting, value in single.items() if value is not None}

    def applied_to(self, usual: Preprocessing, pictures: Iterable[Image] = ()) -> Preprocessing:
        """For a network that is yet to be trained, so that there is nothing to find out."""
        return self.scaled(view_of(known_of(usual) | self.stated(known_of(usual), pictures)), usual)

    def scaled(self, view: Preprocessing, usual: Preprocessing) -> Preprocessing:
        """With the scaling that is stated, or else that of `usual`."""
        return view.model_copy(update={"scaling": self.scaling or usual.scaling})


def name_classes(
    count: int, names: Sequence[str] | None, flag: Sequence[str] | None, multi_label: bool, ulcer_index: int | None
) -> Classes:
    if names is None and count > 2:
        hint = " Is this an ImageNet checkpoint?" if count == 1000 else ""
        raise HanetError(f"the model has {count} outputs: name them in order with --classes.{hint}")
    names = names or (["ulcer"] if count == 1 else ["ulcer", "normal"] if ulcer_index == 0 else ["normal", "ulcer"])
    if len(names) != count:
        raise HanetError(f"the model has {count} outputs, and {len(names)} classes are named: {listing(names, 20)}")
    spelt = {name.casefold(): name for name in names}
    if not flag and count > 1 and "ulcer" not in spelt:
        raise HanetError(f"say with --flag which of these classes raise a flag: {listing(names, 20)}")
    flagged = dict.fromkeys(spelt.get(name.casefold(), name) for name in flag or (names if count == 1 else ["ulcer"]))
    try:
        return Classes(names=tuple(names), flagged=tuple(flagged), multi_label=multi_label or count == 1)
    except ValidationError as error:
        raise HanetError(validation_message(error)) from error
