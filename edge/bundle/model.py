"""What a manifest says of its model: the network, its classes and its preprocessing."""

import operator
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, model_validator

from ..core.errors import listing
from ..core.files import sha256_text
from ..imaging.frames import SMALL, Image, Scaling, prepare, resize, small_copy
from .record import Record

Variant: TypeAlias = Literal["resnet", "l2", "l3", "l23"]
Layer: TypeAlias = Literal["l2", "l3", "l4"]
BaselineArch: TypeAlias = Literal["vgg16", "densenet121", "inception_resnet_v2"]
Output: TypeAlias = Literal["mask", "boxes"]
Positive: TypeAlias = Annotated[float, Field(gt=0)]


class Preprocessing(Record):
    """What the graph does to a frame. `mean` and `std` are for pixels in 0..1, in the order of `channels`."""

    size: int = Field(default=480, ge=64, le=2048)
    mask_diameter: int = Field(default=420, ge=0)
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    scaling: Scaling = Field(default="area", exclude_if=lambda scaling: scaling == "area")
    """Done before the graph. The default is not written, so that the hashes of earlier bundles stand."""

    @model_validator(mode="after")
    def _plausible(self) -> "Preprocessing":
        if self.mask_diameter and not self.size / 4 <= self.mask_diameter <= self.size * 1.5:
            raise ValueError(f"a mask diameter of {self.mask_diameter} does not suit frames of {self.size} pixels")
        if not all(0 <= mean <= 1 for mean in self.mean) or max(self.std) > 1:
            raise ValueError("mean and std are for pixels in 0..1: divide values for 0..255 by 255")
        return self

    def prepare(self, picture: Image) -> Image:
        return prepare(picture, self.size, self.scaling)

    def small_copy(self, frame: Image) -> Image:
        return resize(frame, SMALL, self.scaling) if self.scaling == "bilinear" else small_copy(frame)

    @property
    def mask_share(self) -> float:
        return self.mask_diameter / self.size

    @property
    def rgb_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation for RGB pixels in 0..255, whatever order the network was trained in."""
        step = -1 if self.channels == "bgr" else 1
        return [255 * value for value in self.mean[::step]], [255 * value for value in self.std[::step]]

    @property
    def sha256(self) -> str:
        return sha256_text(self.model_dump_json())


class Network(Record):
    depth: Literal[18, 34, 50]
    variant: Variant
    widths: tuple[int, int, int, int] = (64, 128, 256, 512)
    order: tuple[Layer, ...]
    """The fused layers, as the linear layer takes them."""
    ulcer_index: Literal[0, 1] = 1
    pruned: dict[str, Annotated[int, Field(gt=0, le=2048)]] = Field(default_factory=dict, exclude_if=operator.not_)
    """If it is pruned, every convolution's number of outputs."""

    def width_of(self, layer: Layer) -> int:
        bottleneck = self.depth == 50
        usual = self.widths[int(layer[1]) - 1] * (4 if bottleneck else 1)
        return self.pruned.get(f"layer{layer[1]}.0.conv{2 + bottleneck}", usual)

    @property
    def name(self) -> str:
        return f"ResNet-{self.depth}" if self.variant == "resnet" else f"HAnet-{self.depth} hyper({self.variant})"


BASELINES: dict[BaselineArch, str] = {
    "vgg16": "VGG-16",
    "densenet121": "DenseNet-121",
    "inception_resnet_v2": "Inception-ResNet-v2",
}


class Baseline(Record):
    """One of the other networks that the HAnet paper compares, as timm builds it."""

    arch: BaselineArch
    ulcer_index: Literal[0, 1] = 1

    @property
    def order(self) -> tuple[Layer, ...]:
        """Its linear layer reads its last stage alone."""
        return ("l4",)

    @property
    def name(self) -> str:
        return BASELINES[self.arch]


class Imported(Record):
    """Any other model. The bundle holds it as graphs alone, for one frame. TensorRT's builder widens them."""

    name: str
    heat_map: bool
    output: Output | None = Field(default=None, exclude_if=operator.not_)
    """Of a segmenter or a detector. Its heat map is then the probability that it gives each place."""


class Classes(Record):
    """A model's outputs. With `multi_label` each has a sigmoid of its own; otherwise they share a softmax."""

    names: tuple[str, ...] = ("normal", "ulcer")
    flagged: tuple[str, ...] = ("ulcer",)
    multi_label: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> "Classes":
        if len({name.casefold() for name in self.names}) < len(self.names):
            raise ValueError("--classes names a class twice")
        if not self.flagged or not set(self.flagged) <= set(self.names):
            raise ValueError(f"--flag must name some of the classes {listing(self.names, 20)}")
        if not self.multi_label and len(self.flagged) == len(self.names):
            raise ValueError("--flag names every class of a softmax, so every frame would be flagged")
        return self

    @property
    def lesion(self) -> str:
        """A word for whatever is flagged."""
        return self.flagged[0] if len(self.flagged) == 1 else "lesion"
