"""What the frames that calibrated or tuned a bundle were like. It holds statistics, and no frame."""

import base64
from typing import Literal, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from ..imaging.frames import Floats
from .record import Record

ProfileSource: TypeAlias = Literal["calibration", "tune", "recordings"]


class Spread(Record):
    """Where known vectors lie, and how far from there they reach."""

    width: int = Field(gt=0)
    rows: str
    """Little-endian FP32 in base64: the mean, the scale, and then the axes."""
    limit: float = Field(gt=0)

    @classmethod
    def of(cls, rows: Floats, limit: float) -> "Spread":
        return cls(width=rows.shape[1], rows=base64.b64encode(rows.astype("<f4").tobytes()).decode(), limit=limit)

    def array(self) -> Floats:
        return np.frombuffer(base64.b64decode(self.rows), "<f4").reshape(-1, self.width)

    @model_validator(mode="after")
    def _whole(self) -> "Spread":
        if len(rows := self.array()) < 3 or not np.isfinite(rows).all() or (rows[1] <= 0).any():
            raise ValueError("its numbers are not a mean, a scale and axes")
        return self


class Profile(Record):
    frames: int
    appearance: Spread
    """Its axes whiten, so the length along them is the Mahalanobis distance."""
    least_detail: float
    """A frame with less is blurred."""
    embedding: Spread | None = None
    """Of the network's pooled features. Its axes are principal ones, and the distance is what they leave over."""
