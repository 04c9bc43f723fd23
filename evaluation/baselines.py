"""The two hand-crafted methods that the HAnet paper compares. They are measured, and never deployed.

Both have words by k-means, a histogram of nearest words, and an SVM.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..edge.backends.base import Engine
from ..edge.bundle.model import Preprocessing
from ..edge.core.lazy import cv2
from ..edge.imaging.frames import Floats, Image, disc, masked
from .scoring import Frames
from .tables import key

MAX_FRAMES = 3000
"""An SVM's kernel grows as the square of its frames, so it is fitted on a draw of at most so many."""
_WORD_FRAMES, _DESCRIPTORS_EACH = 300, 100
_PENALTIES = (0.3, 3.0, 30.0)
_GRID = 20
_LEVELS = {1: 0.25, 2: 0.25, 4: 0.5}
"""The cells along a side, and the weight of a match at that level."""


class BagOfWords(Engine, ABC):
    """Its log odds is the SVM's decision value. Once fitted it is also a worker's job, which opens as itself."""

    name: ClassVar[str]
    word_count: ClassVar[int]

    def __init__(self, view: Preprocessing) -> None:
        super().__init__(view.size)
        self.mask_diameter = view.mask_diameter

    @abstractmethod
    def descriptors(self, frame: Image) -> Floats:
        """One row for each sampled place of the field."""

    def histogram(self, words: NDArray[np.intp]) -> Floats:
        return np.bincount(words, minlength=self.word_count) / len(words)

    @abstractmethod
    def kernel(self, some: Floats, others: Floats) -> Floats: ...

    def _features(self, frame: Image) -> Floats:
        distances = (self._words**2).sum(1) - 2 * self.descriptors(frame) @ self._words.T
        return self.histogram(distances.argmin(1))

    def fit(self, frames: Frames, places: NDArray[np.intp], seed: int = 0) -> "BagOfWords":
        """The words and the SVM's penalty come from these frames alone; the penalty by folds of their cases."""
        from sklearn.cluster import KMeans
        from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
        from sklearn.svm import SVC

        random, truth = np.random.default_rng(seed), frames.truth
        share = min(1, MAX_FRAMES / len(places))
        sides = (random.permutation(places[truth[places] == side]) for side in (True, False))
        places = random.permutation(np.concatenate([side[: int(np.ceil(share * len(side)))] for side in sides]))
        drawn = np.vstack(
            [random.choice(self.descriptors(frames[place]), _DESCRIPTORS_EACH) for place in places[:_WORD_FRAMES]]
        )
        count = min(self.word_count, len(np.unique(drawn, axis=0)))
        self._words: Floats = KMeans(count, n_init=1, max_iter=30, random_state=seed).fit(drawn).cluster_centers_
        features, labels = np.array([self._features(frames[place]) for place in places]), truth[places]
        gram, svm = self.kernel(features, features), SVC(C=3.0, kernel="precomputed", class_weight="balanced")
        cases = [frames.samples[place].case or "" for place in places]
        enough = min(len(set(cases)), labels.sum(), (~labels).sum()) >= 3
        splits = StratifiedGroupKFold(3).split(labels, labels, cases) if enough else ()
        if usable := [split for split in splits if all(len(set(labels[part])) == 2 for part in split)]:
            svm = GridSearchCV(svm, {"C": _PENALTIES}, scoring="roc_auc", cv=usable).fit(gram, labels).best_estimator_
        else:
            svm.fit(gram, labels)
        self._support, self._weights, self._bias = features[svm.support_], svm.dual_coef_[0], svm.intercept_[0]
        return self

    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        log_odds = self.kernel(np.array([self._features(frame) for frame in batch]), self._support) @ self._weights
        return np.outer(log_odds + self._bias, [0, 1]), np.zeros((len(batch), 1, 1), np.float32)

    def open(self) -> Engine:
        return self


class ColourWords(BagOfWords):
    """The colour-word histogram (Yuan, Li and Meng, 2015): words are colours in YCbCr."""

    name = "colour-word histogram"
    word_count = 80

    def descriptors(self, frame: Image) -> Floats:
        step = max(1, self.size // 96)
        field = disc(self.size, self.size, self.mask_diameter)[::step, ::step]
        return np.asarray(cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb)[::step, ::step][field], np.float32)

    def kernel(self, some: Floats, others: Floats) -> Floats:
        from sklearn.metrics.pairwise import chi2_kernel

        return np.asarray(chi2_kernel(some, others))


class SpatialPyramid(BagOfWords):
    """SPM-BoW-SVM (Lazebnik, Schmid and Ponce, 2006): dense SIFT words, counted in 1 x 1, 2 x 2 and 4 x 4 cells."""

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


HAND_CRAFTED: dict[str, type[BagOfWords]] = {"spm-bow-svm": SpatialPyramid, "colour-words": ColourWords}


def hand_crafted(name: str) -> type[BagOfWords] | None:
    spelt = key(name).replace("color", "colour")
    return next((method for own, method in HAND_CRAFTED.items() if spelt in (key(own), key(method.name))), None)
