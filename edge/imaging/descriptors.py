"""Cheap measures of a frame, taken on its small copy and inside the field of view.

The prefilter and the contraction detector both use them, live and in fitting.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.lazy import cv2
from .frames import SMALL, Floats, Image, disc, resize

WINDOW = 9
_VALUES = np.arange(256.0)
_EDGES = np.arange(257.0) - 0.5
_CENTRE = slice(23, SMALL - 23)
"""The largest square inside the narrowest field, which is the HAnet paper's."""


class Descriptors(NamedTuple):
    intensity: float
    """The mean grey level."""
    hole: float
    """The lumen's share of the field: what is less than half as bright as the 90th percentile."""
    contrast: float
    """Michelson's, between the 5th and 95th percentiles."""
    variance: float
    """Of the grey level."""
    exposure: float
    """The median grey level."""
    sharpness: float
    """The deviation of the Laplacian, over the intensity."""


class Change(NamedTuple):
    """Between two frames, in values of the colour that differs most, over cells a sixtieth of the frame wide."""

    largest: float
    mean: float


@functools.lru_cache(maxsize=16)
def _field(side: int, mask_share: float, inset: int) -> Image:
    """Drawn `inset` pixels in, so that no pixel or filter reaches what the mask hides."""
    return disc(side, side, side * mask_share - 2 * inset if mask_share else 0).astype(np.uint8)


def describe(small: Image, mask_share: float) -> Descriptors:
    grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
    shares = cv2.calcHist([grey], [0], _field(SMALL, mask_share, 1), [256], [0, 256]).ravel().astype(np.float64)
    below = np.concatenate([[0], shares.cumsum()]) / shares.sum()
    shares /= shares.sum()
    intensity = float(shares @ _VALUES)
    p5, p50, p90, p95 = np.interp([0.05, 0.5, 0.9, 0.95], below, _EDGES).clip(min=0).tolist()
    edges = cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S), mask=_field(SMALL, mask_share, 2))[1]
    return Descriptors(
        intensity=intensity,
        hole=float(np.interp(p90 / 2, _EDGES, below)),
        contrast=(p95 - p5) / max(p95 + p5, 1),
        variance=float(shares @ (_VALUES - intensity) ** 2),
        exposure=p50,
        sharpness=float(edges[0, 0]) / max(intensity, 1),
    )


def appearance(small: Image) -> Floats:
    """Nine numbers of the frame's centre, in Lab: the means, the log deviations, and the log median fine detail."""
    lab = cv2.cvtColor(small[_CENTRE, _CENTRE], cv2.COLOR_RGB2Lab)
    means, deviations = (column.ravel().tolist() for column in cv2.meanStdDev(lab))
    # Nine times a pixel's difference from the 3 x 3 mean, which keeps its fractions.
    sums = cv2.boxFilter(lab, cv2.CV_16S, (3, 3), normalize=False)
    detail = cv2.convertScaleAbs(cv2.scaleAdd(lab.astype(np.int16), -9, sums))
    medians = [_median(cv2.calcHist([detail], [channel], None, [256], [0, 256]), lab.size // 3) for channel in range(3)]
    return np.array([*means, *(math.log(value + 0.5) for value in (*deviations, *medians))], np.float32)


def _median(histogram: NDArray[Any], total: int) -> float:
    """Between the whole numbers. It lies in the first few bins, so a plain loop is the quickest."""
    counts, left, value = histogram.ravel().data, total / 2, 0
    while counts[value] < left:
        left, value = left - counts[value], value + 1
    return value + (float(left / counts[value]) - 0.5 if value else 0.5)


def cells(small: Image) -> Image:
    """What `change` compares. Averaging over cells takes out sensor noise, and leaves an ulcer of 0.1% of the frame."""
    return resize(small, SMALL // 2)


def change(before: Image, after: Image, mask_share: float) -> Change:
    red, green, blue = cv2.split(cv2.absdiff(before, after))
    difference, field = cv2.max(cv2.max(red, green), blue), _field(SMALL // 2, mask_share, 1)
    return Change(cv2.minMaxLoc(difference, field)[1], cv2.mean(difference, field)[0])


def view(small: Image) -> Floats:
    """The coarse pattern of light and dark in a frame's centre, whatever its exposure."""
    centre = cv2.cvtColor(small[SMALL // 5 : -SMALL // 5, SMALL // 5 : -SMALL // 5], cv2.COLOR_RGB2GRAY)
    return standardise(resize(np.asarray(centre, np.uint8), 6).ravel().astype(np.float32))


def view_changed(before: Floats, after: Floats) -> NDArray[np.bool_]:
    """Whether two views correlate by less than a half, as 8 in 10 pairs of unrelated ulcer frames do."""
    return np.asarray(np.mean((before - after) ** 2, axis=-1) > 1)


def standardise(sequences: Floats) -> Floats:
    """Zero mean and unit deviation along the last axis. A flat sequence gives zeros."""
    centred = sequences - sequences.mean(-1, keepdims=True)
    deviation = np.sqrt((centred**2).mean(-1, keepdims=True))
    return np.asarray(np.divide(centred, deviation, out=np.zeros_like(centred), where=deviation > 1e-9))
