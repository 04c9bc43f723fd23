"""Skipping frames that show nothing new. It looks only backwards, and when in doubt it scores the frame."""

import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from ..bundle.prefilter_records import PrefilterLimits
from ..bundle.readout import logit
from ..imaging.descriptors import WINDOW, Change, cells, change, describe, standardise
from ..imaging.frames import Image
from .findings import TIME_TOLERANCE_S

MAX_GAP_S = 2.0
# Whatever was fitted, a cell that changes by more than this is something new, and the view is not still.
MAX_LOCAL_CHANGE = 16.0
# The outlier bounds hold only when the whole view has changed, so they cannot hide what appears in a still one.
_NEW_VIEW = 8.0


class TrailingFeatures:
    """A frame's descriptors, and where they stand in the window that ends with it."""

    def __init__(self, mask_share: float) -> None:
        self._mask_share = mask_share
        self._window: deque[tuple[float, ...]] = deque(maxlen=WINDOW)
        self._count, self._mean, self._squares = 0, 0.0, 0.0

    def update(self, small: Image) -> dict[str, float]:
        now = describe(small, self._mask_share)
        self._window.append(now[:4])
        features = {
            "hole": now.hole,
            "contrast": now.contrast,
            "log_exposure": math.log(now.exposure + 1),
            "log_sharpness": math.log(now.sharpness + 1e-4),
        }
        if len(self._window) == WINDOW:
            sequences = np.array(self._window).T
            latest = standardise(sequences[:3])[:, -1].tolist()
            features |= zip(("window_intensity", "window_hole", "window_contrast"), latest, strict=True)
            features["window_variance"] = self._standardised_so_far(float(sequences[3].mean()))
        return features

    def gap(self) -> None:
        self._window.clear()

    def _standardised_so_far(self, value: float) -> float:
        self._count += 1
        step = value - self._mean
        self._mean += step / self._count
        self._squares += step * (value - self._mean)
        deviation = math.sqrt(self._squares / self._count)
        return (value - self._mean) / deviation if deviation > 1e-9 else 0.0


class SkipRule:
    """The guards and the limits. Fitting replays recordings through this same object."""

    def __init__(self, limits: PrefilterLimits, threshold: float, period: float) -> None:
        self._limits, self._period = limits, period
        self._clear_below = logit(threshold) - limits.guard_band
        self._time_s: float | None = None
        self._cleared_at: float | None = None

    def skip(
        self, time_s: float, features: Mapping[str, float], moved: Change | None, finding_open: bool
    ) -> str | None:
        """Why this frame needs no score, or None. `moved` is its change since the last scored frame."""
        step = self._period if self._time_s is None else max(self._period, time_s - self._time_s)
        self._time_s = time_s
        if finding_open or moved is None or self._cleared_at is None:
            return None
        if time_s + step - self._cleared_at > MAX_GAP_S + TIME_TOLERANCE_S:
            return None  # The next frame would be too late.
        if (
            moved.largest <= min(self._limits.local_change, MAX_LOCAL_CHANGE)
            and moved.mean <= self._limits.global_change
        ):
            earlier = time_s - self._cleared_at
            return f"still: within {moved.largest:.0f} grey values of the frame scored {earlier:.1f} s earlier"
        for bound in self._limits.outliers if moved.mean > _NEW_VIEW else ():
            value = features.get(bound.feature, math.nan)
            if (bound.low is not None and value < bound.low) or (bound.high is not None and value > bound.high):
                return f"outlier: {bound.feature} is {value:.2f}, far from every flagged frame of the fit"
        return None

    def observe(self, score: float | None) -> None:
        """Take the result of a frame that was not skipped. Only a score well below the threshold allows skipping."""
        self._cleared_at = self._time_s if score is not None and logit(score) < self._clear_below else None


class Prefilter:
    """The skip rule on live frames. Call `observe` after every frame that `skip` did not skip, or never saw."""

    def __init__(self, limits: PrefilterLimits, threshold: float, period: float, mask_share: float) -> None:
        self._rule, self._mask_share = SkipRule(limits, threshold, period), mask_share
        self._limits, self._features = limits, TrailingFeatures(mask_share)
        self._latest: Image | None = None
        self._scored: Image | None = None

    def skip(self, small: Image, time_s: float, finding_open: bool) -> str | None:
        self._latest = cells(small)
        moved = None if self._scored is None else change(self._scored, self._latest, self._mask_share)
        return self._rule.skip(time_s, self._features.update(small), moved, finding_open)

    def surely_moved(self, before: Image | None, after: Image | None) -> bool:
        """Whether the second of two frames in a row cannot be still, whatever is decided about the first."""
        if before is None or after is None:
            return False
        moved = change(cells(before), cells(after), self._mask_share)
        return moved.largest > 2 * self._limits.local_change or moved.mean > 2 * self._limits.global_change

    def observe(self, score: float | None, trusted: bool = True) -> None:
        """A score that is not trusted lets no later frame be skipped."""
        self._rule.observe(score if trusted else None)
        self._scored = None if score is None else self._latest
        if score is None:
            self._features.gap()
