"""The 34 features of Vilariño, Kuncheva and Radeva, for the window of 9 frames centred on a frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..edge import Progress, Reading, Source
from ..edge.bundle.model import Preprocessing
from ..edge.imaging.descriptors import WINDOW, describe, standardise
from ..edge.imaging.frames import Floats
from ..edge.pipeline.feed import arrivals

FEATURES = 34
REACH = WINDOW // 2
VIEW = Preprocessing(size=240, mask_diameter=210)


@dataclass(frozen=True)
class Windows:
    """Windows without a gap in them."""

    centres: NDArray[np.intp]
    sequences: Floats
    """N x 3 x 9: intensity, hole and contrast, each standardised within its window."""
    variance: Floats
    """x34: the intensity variance averaged over the window, standardised over the recording."""

    @classmethod
    def over(cls, descriptors: Floats) -> "Windows":
        """From frames x (intensity, hole, contrast, variance), with NaN for a frame that is missing."""
        if len(descriptors) < WINDOW:
            descriptors = np.full((WINDOW, 4), np.nan)
        windows = np.lib.stride_tricks.sliding_window_view(descriptors, WINDOW, axis=0)
        whole = np.flatnonzero(np.isfinite(windows).all((1, 2)))
        variance = windows[whole, 3].mean(-1)
        return cls(whole + REACH, standardise(windows[whole, :3]), standardise(variance) if len(whole) else variance)

    def __getitem__(self, chosen: NDArray[np.intp] | NDArray[np.bool_]) -> "Windows":
        return Windows(self.centres[chosen], self.sequences[chosen], self.variance[chosen])

    def __len__(self) -> int:
        return len(self.centres)

    def template(self) -> Floats:
        """The mean of each sequence: over the training contractions, this is what x31 to x33 compare with."""
        return np.asarray(self.sequences.mean(0))

    def features(self, template: Floats) -> Floats:
        """N x 34. The sequences are standardised, so a correlation is a mean product, and 0 for a flat one."""
        z = self.sequences
        pairs = (z[:, [0, 0, 1]] * z[:, [1, 2, 2]]).mean(-1)
        likeness = (z * standardise(template)).mean(-1)
        return np.hstack([z.reshape(len(z), 3 * WINDOW), pairs, likeness, self.variance[:, None]])


def read_descriptors(source: Source, reading: Reading, progress: Progress) -> Floats:
    """One row for each frame; NaN where it is unreadable or blank."""
    reading.check(source)
    frames = progress.track(arrivals(source, reading, VIEW), f"Reading {source.labels[0]}", source.count)
    rows = [(np.nan,) * 4 if frame.small is None else describe(frame.small, VIEW.mask_share)[:4] for frame in frames]
    return np.array(rows, float).reshape(-1, 4)
