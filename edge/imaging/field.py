"""The camera's field of view: the lit part of a frame, without the text that may be burnt in beside it."""

from collections.abc import Iterable

import numpy as np

from ..core.errors import HanetError
from ..core.lazy import cv2
from .frames import SMALL, Image, masked, prepare, stencil

_LIT, _BLACK = 20, 8
_WIDEST_SHOWN = 1.15
"""Of a frame's side. Capsules' fields reach about this far, and beyond it are only the corners."""


def _field(lit: Image, shape: tuple[int, ...]) -> Image:
    """The convex hull of the largest lit region, once thin strokes are taken away. It is drawn at any size."""
    solid = cv2.morphologyEx(lit, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    outlines, _ = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    field = np.zeros(shape, np.uint8)
    if outlines:
        hull = cv2.convexHull(max(outlines, key=cv2.contourArea)) * ((shape[0] - 1) / (len(lit) - 1))
        cv2.fillConvexPoly(field, hull.round().astype(np.int32), (255, 255, 255))
    return field


def field_diameter(pictures: Iterable[Image]) -> float:
    """Of the smallest centred circle around the lit field, as a share of a frame's side. 0 if the corners are lit."""
    lit = [prepare(picture, 2 * SMALL).max(axis=2) > _LIT for picture in pictures]
    places = np.argwhere(_field(np.asarray(np.mean(lit, axis=0) > 0.1, np.uint8), lit[0].shape)) if lit else np.empty(0)
    if not len(places):
        raise HanetError("the frames are too dark to show where the field of view lies: give --mask-diameter")
    share = float(np.percentile(np.hypot(*(places - (SMALL - 0.5)).T), 99.9)) / SMALL
    return 0.0 if share > 1.35 else share


def shown(frame: Image, mask_diameter: int) -> Image:
    """What may be stored or shown. Names are often burnt into the corners, which a wide mask, or none, leaves in."""
    if 0 < mask_diameter <= len(frame):
        return masked(frame, mask_diameter)
    red, green, blue = cv2.split(cv2.resize(frame, (SMALL, SMALL), interpolation=cv2.INTER_LINEAR))
    level = cv2.max(cv2.max(red, green), blue)
    # Blood or the lumen can darken a whole side. The field is centred, so its other sides show how far it reaches.
    lit = np.asarray((level > _BLACK) & np.any([np.rot90(level, turns) > _LIT for turns in range(4)], 0), np.uint8)
    field, widest = _field(lit, frame.shape), round(_WIDEST_SHOWN * len(frame))
    outer = stencil(len(frame), len(frame), min(mask_diameter or widest, widest))
    return np.asarray(cv2.bitwise_and(frame, cv2.bitwise_and(field, outer, field), field), np.uint8)
