"""The pictures that a page can ask for: from the study, from its recording, or from memory if the disk has failed."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from ..core.errors import HanetError
from ..imaging.frames import Floats, HeatMap, encode_jpeg
from ..report.pictures import decode_jpeg, heat_overlay, likeness, near_duplicates
from ..study import pictures
from ..study.database import Study
from .recording import Playback

_KEPT_KEY_FRAMES = 16


class FrameGallery:
    def __init__(self, study: Study, playback: Playback | None) -> None:
        self._study, self.playback = study, playback
        self._keys: deque[pictures.KeyFrame] = deque(maxlen=_KEPT_KEY_FRAMES)
        self._patterns: dict[int, Floats] = {}

    def keep(self, key: pictures.KeyFrame) -> None:
        others = (each for each in self._keys if each.finding != key.finding)
        self._keys = deque(others, _KEPT_KEY_FRAMES)
        self._keys.append(key)

    def _stored(self, index: int) -> tuple[bytes, HeatMap | None] | None:
        with suppress(HanetError):  # The disk has failed, and the page says so already.
            if found := self._study.picture(index):
                return found
        return next(((encode_jpeg(key.frame), key.cam) for key in list(self._keys) if key.index == index), None)

    def jpeg(self, index: int) -> bytes | None:
        """A picture with no heat map may be a thumbnail, so it gives way to the recording's own frame."""
        stored = self._stored(index)
        played = self.playback.jpeg(index) if self.playback and (not stored or stored[1] is None) else None
        return played or (stored[0] if stored else None)

    def outline(self, index: int, label: str | None = None) -> bytes:
        """Where several models flagged it: of the one with that label, or else of them all."""
        (jpeg, cam), cams = self._stored(index) or (b"", None), {}
        with suppress(HanetError):
            cams = self._study.heat_maps(index)
        cams = cams or next((dict(key.cams) for key in list(self._keys) if key.index == index), {})
        if cam is None:
            return b""
        return heat_overlay([cams[label]] if label in cams else list(cams.values()) or [cam], decode_jpeg(jpeg))

    def available(self, first: int, last: int) -> set[int]:
        found = {key.index for key in list(self._keys)}
        with suppress(HanetError), self._study.reading() as database:
            found |= pictures.stored(database, first, last)
        return found | {index for index in range(first, last + 1) if self.playback and self.playback.has(index)}

    def groups(self, indices: Iterable[int]) -> list[list[int]]:
        """These stored frames, with near-duplicates together."""
        indices = list(indices)
        with suppress(HanetError), self._study.reading() as database:
            for index in indices:
                if index not in self._patterns and (found := pictures.find(database, index)):
                    self._patterns[index] = likeness(found[0])
        return near_duplicates({index: self._patterns.get(index) for index in indices})
