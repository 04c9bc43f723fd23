"""SPM-BoW-SVM (Lazebnik, Schmid and Ponce, 2006): dense SIFT words, counted in 1 x 1, 2 x 2 and 4 x 4 cells."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...edge.core.lazy import cv2
from ...edge.imaging.frames import Floats, Image, disc, masked
from .bag_of_words import BagOfWords

_GRID = 20
_LEVELS = {1: 0.25, 2: 0.25, 4: 0.5}
"""The cells along a side, and the weight of a match at that level."""


class SpatialPyramid(BagOfWords):
    name = "SPM-BoW-SVM"
    word_count = 200

    @cached_property
    def _points(self) -> NDArray[np.intp]:
        """The rows and columns of a grid's points inside the field."""
        return np.argwhere(disc(_GRID, _GRID, _GRID * self.mask_diameter / self.size))

    def descriptors(self, frame: Image) -> Floats:
        step = self.size / _GRID
        # OpenCV's descriptor spans six times a key point's size, so each covers two steps, and they overlap by half.
        points = [cv2.KeyPoint((x + 0.5) * step, (y + 0.5) * step, step / 3, 0) for y, x in self._points.tolist()]
        grey = cv2.cvtColor(masked(frame, self.mask_diameter), cv2.COLOR_RGB2GRAY)
        return np.asarray(cv2.SIFT.create().compute(grey, points)[1], np.float32)

    def histogram(self, words: NDArray[np.intp]) -> Floats:
        levels = []
        for cells, weight in _LEVELS.items():
            cell = (self._points * cells // _GRID) @ [cells, 1]
            levels.append(weight * np.bincount(cell * self.word_count + words, minlength=cells**2 * self.word_count))
        return np.concatenate(levels) / len(words)

    def kernel(self, some: Floats, others: Floats) -> Floats:
        """The intersection of histograms that each sum to 1."""
        from scipy.spatial.distance import cdist

        return np.asarray(1 - cdist(some, others, "cityblock") / 2)
