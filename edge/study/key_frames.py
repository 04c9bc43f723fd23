"""Which pictures a study keeps: each finding's key frame, and thumbnails of the frames around it. All are masked."""

from collections import deque

from ..imaging.field import shown
from ..imaging.frames import resize
from .database import NEIGHBOURS, KeyFrame, Picture
from .events import FindingEvent

THUMBNAIL = 160


class KeyFrameSelector:
    def __init__(self, mask_diameter: int) -> None:
        self._mask_diameter = mask_diameter
        self._unkept: deque[Picture] = deque(maxlen=NEIGHBOURS)
        self._peak: int | None = None

    def choose(self, picture: Picture | None, finding: FindingEvent | None) -> tuple[KeyFrame | None, list[Picture]]:
        """Take the next frame, and the finding that is open after it."""
        if picture is None:
            return None, []
        key, around = None, []
        if finding and finding.peak_index == picture.index and picture.cam is not None:
            key = KeyFrame(finding.id, picture.index, shown(picture.frame, self._mask_diameter), picture.cam)
            around, self._peak = [p for p in self._unkept if picture.index - p.index <= NEIGHBOURS], picture.index
            self._unkept.clear()
        if key is None and self._peak is not None and picture.index - self._peak <= NEIGHBOURS:
            around.append(picture)
        else:
            self._unkept.append(picture)
        return key, [self._thumbnail(neighbour) for neighbour in around]

    def _thumbnail(self, picture: Picture) -> Picture:
        frame = shown(picture.frame, self._mask_diameter)
        return Picture(picture.index, resize(frame, min(THUMBNAIL, len(frame))))
