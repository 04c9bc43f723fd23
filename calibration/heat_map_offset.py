"""Measuring how far a model's heat maps lie from what they show.

Padding moves a map right and down, and training makes up for a part of that, so the strides do not give the distance.
But a map's centres on a frame and on that frame after a half turn should average to the frame's centre.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from ..edge import Bundle, Progress
from ..edge.backends import cpu_backend
from ..edge.bundle.manifest import Offset
from ..edge.bundle.profile import ProfileSource
from ..edge.core.lazy import cv2, onnx
from ..edge.imaging.frames import SMALL, Floats, Image
from ..edge.imaging.heat_maps import moved_back

Place = TypeVar("Place")
_FEWEST, _MOST = 8, 48
_ROUNDS = 3
"""Evidence at a frame's edge moves less than the rest, so one correction leaves some of the offset."""
_FARTHEST = 0.25
"""Half a cell of the coarsest map, which is 2 x 2. Padding cannot move one further."""


def to_measure(flagged: Sequence[Place]) -> list[Place]:
    """Spread over the flagged frames. The highest scores are often of one lesion, and other frames' maps show none."""
    return [flagged[place] for place in np.linspace(0, len(flagged) - 1, min(len(flagged), _MOST)).astype(int)]


def _centre(cam: Floats) -> Floats:
    """Of the evidence above the map's mean, squared: x and y from the frame's centre, as shares of the side."""
    weights = cv2.resize(cam - cam.mean(), (SMALL, SMALL)).clip(min=0).astype(np.float64) ** 2
    places = (np.arange(SMALL) + 0.5) / SMALL - 0.5
    return np.asarray([weights.sum(0) @ places, weights.sum(1) @ places] / weights.sum())


def offset_of(turned: Iterable[Floats]) -> Offset | None:
    """From each frame's four maps, after 0 to 3 quarter turns. None if too few show a place."""
    usable = [maps for maps in turned if np.isfinite(maps).all() and np.ptp(maps, axis=(1, 2)).all()]
    if len(usable) < _FEWEST:
        return None
    x = y = 0.0
    for _ in range(_ROUNDS):
        centres = np.array([[_centre(cam) for cam in moved_back(maps, (x, y))] for maps in usable])
        excess = np.median((centres[:, :2] + centres[:, 2:]) / 2, axis=(0, 1))
        x, y = np.clip(excess + np.array([x, y]), -_FARTHEST, _FARTHEST).round(4).tolist()
    return Offset(x=x, y=y, frames=len(usable))


def fit_heat_map_offset(
    bundle: Bundle, part: ProfileSource, flagged: Iterable[Image], count: int, progress: Progress
) -> None:
    """Measure and store it. With too few frames, the bundle keeps what it has."""
    if not bundle.manifest.has_activation_map:
        return
    with cpu_backend().from_graph(onnx.load(bundle.graph_path("fp32")), bundle.manifest.preprocessing) as engine:
        frames = progress.track(flagged, "Measuring the heat map's offset", count)
        offset = offset_of(engine.infer(np.stack([np.rot90(frame, n) for n in range(4)])).cam for frame in frames)
    if offset:
        bundle.store_heat_map_offset(part, offset)
    elif not bundle.manifest.heat_map_offset:
        progress.note(f"The heat map's offset is not measured yet: that takes {_FEWEST} frames that are flagged")
