"""Which pictures a study keeps: every flagged frame, and a few seconds on each side. All are masked."""

import math
from collections import deque

from ..imaging.field import shown
from ..imaging.frames import Image
from .events import FindingEvent
from .pictures import KeyFrame, Picture

THUMBNAIL = 160
CONTEXT_S = 3.0
_MOST_CONTEXT = 18


def context_frames(period: float) -> int:
    """On each side of a flag."""
    return min(max(math.ceil(CONTEXT_S / period), 2), _MOST_CONTEXT)


def visible(picture: Picture, mask_diameter: int) -> Image:
    """At full size. `mask_diameter` is in the model's pixels."""
    full = picture.frame if picture.full is None else picture.full
    return shown(full, round(mask_diameter * len(full) / len(picture.frame)))


class KeyFrameSelector:
    def __init__(self, mask_diameter: int, period: float = 0.5) -> None:
        self._mask_diameter, self._reach = mask_diameter, context_frames(period)
        self._unkept: deque[Picture] = deque(maxlen=self._reach)
        self._keep_until = -1

    def choose(self, picture: Picture | None, *findings: FindingEvent | None) -> tuple[list[KeyFrame], list[Picture]]:
        """Take the next frame, and each model's finding that is open after it."""
        if picture is None:
            return [], []
        index, cam, cams = picture.index, picture.cam, picture.cams
        if not (flagging := [each for each in findings if each and each.last_index == index]) or cam is None:
            if index <= self._keep_until:
                return [], [self._context(picture)]
            self._unkept.append(picture)
            return [], []
        before = [self._context(each) for each in self._unkept if picture.index - each.index <= self._reach]
        self._unkept.clear()
        self._keep_until, frame = picture.index + self._reach, visible(picture, self._mask_diameter)
        keys = [KeyFrame(f.id, index, frame, cams.get(f.label, cam), cams) for f in flagging if f.peak_index == index]
        return keys, before if keys else [*before, Picture(index, frame, cam, cams=cams)]

    def _context(self, picture: Picture) -> Picture:
        return Picture(picture.index, visible(picture, self._mask_diameter))
