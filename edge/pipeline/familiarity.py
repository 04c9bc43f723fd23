"""Whether a frame is of the kind that the bundle was calibrated and tuned on, and if not, why not."""

import math
from collections.abc import Iterable

import numpy as np

from ..bundle.profile import Profile
from ..imaging.descriptors import appearance
from ..imaging.frames import Floats, Image

UNLIKE = "unlike the verified frames"
DETAIL = 6
"""The place of the lightness's fine detail in an appearance."""
_COLOURS, _LITTLE_COLOUR, _NOISY = ("unusual colours",) * 2, ("little colour", "unusual colours"), ("blurred", "noisy")
_REASONS = (
    *(("too dark", "too bright"), _COLOURS, _COLOURS),
    *(("low contrast", UNLIKE), _LITTLE_COLOUR, _LITTLE_COLOUR),
    *(_NOISY, _NOISY, _NOISY),
)
"""For each number of an appearance: when it is too low, and when too high."""
_GREY = 128


class Distance:
    """Of one vector from the known ones. On so few numbers NumPy's calls are the cost, so there are few of them."""

    def __init__(self, rows: Floats) -> None:
        self.mean, self.scale, self._axes = rows[0], rows[1], rows[2:]

    def whitened(self, vector: Floats) -> float:
        return math.hypot(*self._axes.dot((vector - self.mean) / self.scale).tolist())

    def residual(self, vector: Floats) -> float:
        along = self._axes.dot(standard := (vector - self.mean) / self.scale)
        return math.sqrt(max(standard.dot(standard) - along.dot(along), 0))


class Familiarity:
    """With no profile, nothing is called unfamiliar."""

    def __init__(self, profiles: Iterable[Profile] = ()) -> None:
        profiles = list(profiles)
        self._appearances = [(Distance(p.appearance.array()), p.appearance.limit) for p in profiles]
        self._embeddings = [(Distance(p.embedding.array()), p.embedding.limit) for p in profiles if p.embedding]
        self._least_detail = min((profile.least_detail for profile in profiles), default=0)

    def of_picture(self, small: Image | None) -> str | None:
        if small is None or not self._appearances:
            return None
        numbers = appearance(small)
        if any(known.whitened(numbers) <= limit for known, limit in self._appearances):
            return "blurred" if numbers[DETAIL] < self._least_detail else None
        if np.abs(numbers[1:3] - _GREY).max() < 2:
            return "no colour"
        first = self._appearances[0][0]
        furthest = int(np.abs((numbers - first.mean) / first.scale).argmax())
        return _REASONS[furthest][bool(numbers[furthest] > first.mean[furthest])]

    def of_embedding(self, embedding: Floats | None) -> str | None:
        if embedding is None or not self._embeddings:
            return None
        return None if any(known.residual(embedding) <= limit for known, limit in self._embeddings) else UNLIKE
