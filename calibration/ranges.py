"""The scale of an activation: the one with the least squared error on a histogram of its values."""

import numpy as np

from ..edge.imaging.frames import Floats

_BINS = 1 << 15
_TOP = 127


class Histogram:
    """Counts magnitudes by their upper 16 bits: bins 0.8% wide at any size, so no first pass for the maximum."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Floats) -> None:
        bits = np.ascontiguousarray(values, np.float32).ravel().view(np.uint32)
        self._counts += np.bincount((bits >> 16).astype(np.uint16) & (_BINS - 1), minlength=_BINS)

    def scale(self) -> float:
        bins = np.flatnonzero(self._counts[1:]).astype(np.uint32) + 1
        if not len(bins):
            return 1.0  # The tensor is zero everywhere, which any scale keeps.
        values = ((bins << 16) | 0x8000).astype(np.uint32).view(np.float32).astype(np.float64)
        scales = values[-1] / _TOP * np.geomspace(0.05, 1, 120)[:, None]
        # Rounding is modelled as even noise: exact errors would favour scales that happen to suit the bins' centres.
        rounding = np.minimum(values**2, scales**2 / 12)
        clipping = np.maximum(values - _TOP * scales, 0) ** 2
        return float(np.float32(scales[np.argmin((rounding + clipping) @ self._counts[bins]), 0]))
