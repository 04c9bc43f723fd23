"""Whether a frame is of the kind that the bundle was calibrated and tuned on, and if not, why not."""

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


def whitened_length(rows: Floats, vectors: Floats) -> Floats:
    return np.asarray(np.sqrt(np.square((vectors - rows[0]) / rows[1] @ rows[2:].T).sum(-1)))


def residual_length(rows: Floats, vectors: Floats) -> Floats:
    standard = (vectors - rows[0]) / rows[1]
    return np.asarray(np.sqrt(np.square(standard - standard @ rows[2:].T @ rows[2:]).sum(-1)))


class Familiarity:
    """With no profile, nothing is called unfamiliar."""

    def __init__(self, profiles: Iterable[Profile] = ()) -> None:
        profiles = list(profiles)
        self._appearances = [(p.appearance.array(), p.appearance.limit) for p in profiles]
        self._embeddings = [(p.embedding.array(), p.embedding.limit) for p in profiles if p.embedding]
        self._least_detail = min((profile.least_detail for profile in profiles), default=0)

    def of_picture(self, small: Image | None) -> str | None:
        if small is None or not self._appearances:
            return None
        numbers = appearance(small)
        if any(whitened_length(rows, numbers) <= limit for rows, limit in self._appearances):
            return "blurred" if numbers[DETAIL] < self._least_detail else None
        if np.abs(numbers[1:3] - _GREY).max() < 2:
            return "no colour"
        mean, scale = self._appearances[0][0][:2]
        furthest = int(np.abs((numbers - mean) / scale).argmax())
        return _REASONS[furthest][bool(numbers[furthest] > mean[furthest])]

    def of_embedding(self, embedding: Floats | None) -> str | None:
        if embedding is None or not self._embeddings:
            return None
        return None if any(residual_length(rows, embedding) <= limit for rows, limit in self._embeddings) else UNLIKE
