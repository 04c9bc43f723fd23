"""The colour-word histogram (Yuan, Li and Meng, 2015): words are colours in YCbCr."""

import numpy as np
from numpy.typing import NDArray

from ...edge.core.lazy import cv2
from ...edge.imaging.frames import Floats, Image, disc
from .bag_of_words import BagOfWords


class ColourWords(BagOfWords):
    name = "colour-word histogram"
    word_count = 80

    def descriptors(self, frame: Image) -> Floats:
        step = max(1, self.size // 96)
        field = disc(self.size, self.size, self.mask_diameter)[::step, ::step]
        return np.asarray(cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb)[::step, ::step][field], np.float32)

    def histogram(self, words: NDArray[np.intp]) -> Floats:
        return np.bincount(words, minlength=self.word_count) / len(words)

    def kernel(self, some: Floats, others: Floats) -> Floats:
        from sklearn.metrics.pairwise import chi2_kernel

        return np.asarray(chi2_kernel(some, others))
