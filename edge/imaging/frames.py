"""From a picture to the square frame that a graph takes. Every command goes through `prepare`."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..core.errors import HanetError
from ..core.lazy import cv2

Image: TypeAlias = NDArray[np.uint8]
"""Height x width x 3, RGB; with one more axis in front, a batch."""
Floats: TypeAlias = NDArray[np.floating]
Scaling: TypeAlias = Literal["area", "bilinear"]
"""How a picture is scaled down. `bilinear` first halves it, by area, while it is at least twice too large."""

MAX_PIXELS = 8192 * 8192
LARGEST_SHOWN = 1080
SMALL = 120
"""The side of the small copy, on which everything but the network looks at a frame."""
_LIT_LEVEL = 20
_BLANK_SPREAD = 6
BLANK = "blank frame"
_BLANK_DARK = 12


HeatMap: TypeAlias = NDArray[Any]
"""Each place's evidence for a flag or, as booleans, the region that a segmenter or a detector gives."""


@dataclass(frozen=True)
class Crop:
    """The part of a source's picture that holds the capsule's view, in pixels."""

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> "Crop":
        parts = text.replace(",", " ").split()
        if len(parts) != 4 or not all(part.isdecimal() for part in parts) or min(map(int, parts[2:])) == 0:
            raise HanetError(f"--crop is {text!r}; expected X,Y,WIDTH,HEIGHT in pixels, such as 32,32,512,512")
        return cls(*map(int, parts))

    def __str__(self) -> str:
        return f"{self.x},{self.y},{self.width},{self.height}"

    def apply(self, image: Image) -> Image:
        height, width = image.shape[:2]
        if self.x + self.width > width or self.y + self.height > height:
            raise HanetError(f"--crop {self} reaches outside the picture, which is {width} x {height}")
        return image[self.y : self.y + self.height, self.x : self.x + self.width]


def cropped(image: Image, crop: Crop | None) -> Image:
    return crop.apply(image) if crop else image


def crop_text(crop: Crop | None) -> str | None:
    """As records store it."""
    return str(crop) if crop else None


def crop_words(crop: str | None) -> str:
    return f"--crop {crop}" if crop else "no --crop"


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise HanetError(f"{name} is {width} x {height}, past the limit of 8192 x 8192 pixels")


def checked_picture(given: object) -> Image:
    picture = np.asarray(given)
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3 or not picture.size:
        raise HanetError(f"a picture is uint8 RGB, height x width x 3; got {picture.dtype}, {picture.shape}")
    return picture


def eight_bits(pixels: NDArray[np.integer], bits: int) -> Image:
    """By their top 8 bits, which undoes both usual ways of widening them: a shift, and a stretch to the full range."""
    return np.asarray(pixels.clip(0, (1 << bits) - 1) >> max(bits - 8, 0), np.uint8)


def square_pixels(image: Image, aspect: float) -> Image:
    """`aspect` is a pixel's width over its height. The short side of the pixel is kept, so no detail is lost."""
    if abs(aspect - 1) < 0.005 or not 0.25 <= aspect <= 4:
        return image
    height, width = image.shape[:2]
    size = round(width * max(aspect, 1)), round(height / min(aspect, 1))
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_CUBIC), np.uint8)


def resize(image: Image, side: int, scaling: Scaling = "area") -> Image:
    """Up is always bilinear. OpenCV has vectorised paths for halving and for bilinear steps, and none for others."""
    while scaling == "bilinear" and len(image) >= 2 * side:
        image = resize(image[: len(image) & ~1, : len(image) & ~1], len(image) // 2)
    if image.shape[:2] == (side, side):
        return np.ascontiguousarray(image)
    method = cv2.INTER_AREA if scaling == "area" and len(image) >= side else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, (side, side), interpolation=method), np.uint8)


def _centre_square(image: Image) -> Image:
    height, width = image.shape[:2]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    return image[top : top + side, left : left + side]


def prepare(image: Image, size: int, scaling: Scaling = "area") -> Image:
    """The centre square of an RGB picture, resized to `size` by a bundle's `preprocessing.scaling`."""
    return resize(_centre_square(image), size, scaling)


def full_size(image: Image) -> Image:
    """The same square, for a reader."""
    square = _centre_square(image)
    return square if len(square) <= LARGEST_SHOWN else resize(square, LARGEST_SHOWN)


@functools.lru_cache(maxsize=32)
def disc(height: int, width: int, diameter: float) -> NDArray[np.bool_]:
    """The pixels whose centres lie in a centred circle; all of them for a diameter of 0."""
    y, x = np.ogrid[:height, :width]
    distance = (x - (width - 1) / 2) ** 2 + (y - (height - 1) / 2) ** 2
    inside: NDArray[np.bool_] = distance <= ((diameter / 2) ** 2 if diameter else np.inf)
    inside.flags.writeable = False
    return inside


@functools.lru_cache(maxsize=4)
def stencil(height: int, width: int, diameter: int) -> Image:
    return np.repeat(disc(height, width, diameter)[..., None] * np.uint8(255), 3, axis=2)


def masked(frame: Image, mask_diameter: int) -> Image:
    """What the network sees. Names are often burnt into a frame's edge, so only this is stored or shown."""
    return np.asarray(cv2.bitwise_and(frame, stencil(*frame.shape[:2], mask_diameter)), np.uint8)


def small_copy(frame: Image) -> Image:
    """Halving and bilinear steps have vectorised paths in OpenCV, several times faster than any other ratio by area."""
    while len(frame) >= 2 * SMALL and len(frame) % 2 == 0:
        frame = resize(frame, len(frame) // 2)
    if SMALL < len(frame) < 2 * SMALL:
        side = SMALL if len(frame) < 1.25 * SMALL else 2 * SMALL
        frame = np.asarray(cv2.resize(frame, (side, side), interpolation=cv2.INTER_LINEAR), np.uint8)
    return resize(frame, SMALL)


@functools.lru_cache(maxsize=4)
def _sampled_field(mask_share: float) -> Image:
    field = np.zeros((SMALL, SMALL), np.uint8)
    field[::2, ::2] = disc(SMALL, SMALL, SMALL * min(mask_share or 1.0, 7 / 8))[::2, ::2]
    return field


def blank_reason(small: Image, mask_share: float) -> str | None:
    """Why a frame shows nothing, if it does not. The network scores black, white and grey as normal.

    Percentiles inside the field ignore black corners, and a few words such as "no signal".
    """
    brightest = spread = 0
    for channel in range(3):
        below = cv2.calcHist([small], [channel], _sampled_field(mask_share), [256], [0, 256]).cumsum()
        low, high = below.searchsorted([below[-1] // 20, below[-1] + -below[-1] // 20], "right").tolist()
        brightest, spread = max(brightest, high), max(spread, high - low)
        if brightest >= _BLANK_DARK and spread >= _BLANK_SPREAD:
            return None
    return f"{BLANK}: black" if brightest < _BLANK_DARK else f"{BLANK}: one flat colour"


@functools.lru_cache(maxsize=4)
def _unseen(height: int, width: int, step: int, mask_share: float) -> NDArray[np.bool_]:
    side = min(height, width)
    y = np.abs(np.arange(step // 2, height, step)[:, None] - (height - 1) / 2)
    x = np.abs(np.arange(step // 2, width, step) - (width - 1) / 2)
    seen = np.maximum(x, y) <= side / 2
    if mask_share:
        seen &= x**2 + y**2 <= (side * mask_share / 2) ** 2
    return np.asarray(~seen)


def lit_pixels(image: Image, mask_share: float) -> tuple[int, int]:
    """On a coarse grid over a source's picture: the lit pixels, and those of them that the network never sees."""
    height, width = image.shape[:2]
    step = max(1, min(height, width) // 64)
    coarse = image[step // 2 :: step, step // 2 :: step]
    lit = (coarse[..., 0] > _LIT_LEVEL) | (coarse[..., 1] > _LIT_LEVEL) | (coarse[..., 2] > _LIT_LEVEL)
    return int(np.count_nonzero(lit)), int(np.count_nonzero(lit & _unseen(height, width, step, mask_share)))


def frame_hash(image: Image) -> str:
    """Identifies a picture by its pixels, whatever its file is called and however it is packed."""
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:20]


def encode_jpeg(image: Image, quality: int = 90) -> bytes:
    import simplejpeg

    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, colorsubsampling="420"))
