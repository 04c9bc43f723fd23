"""The frames of a study's own recording, flagged or not, for the review page."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing

from ..core.errors import HanetError, first_line
from ..imaging.field import shown
from ..imaging.frames import Crop, cropped, encode_jpeg, full_size
from ..sources import Capture, Source
from ..study.database import Study
from ..study.events import FrameEvent, StartEvent

_LOOK_AHEAD = 200
"""How many pictures may stand between two of the study's, as they do after `--sample`."""


class Playback:
    """A folder's files are read when they are asked for. A video can be counted only from its start, so it is read once
    in the background, and its masked frames wait in a temporary file.

    A frame is shown only if it has the checksum that the study recorded, unless `trusted`.
    """

    def __init__(self, study: Study, source: Source, trusted: bool = False) -> None:
        if source.live:
            raise HanetError("--recording is a live source: give the recording that was scanned")
        events = list(study.events())
        starts = [event for event in events if isinstance(event, StartEvent)]
        self._frames = {e.index: (e.name, None if trusted else e.checksum) for e in events if isinstance(e, FrameEvent)}
        self._start, self._source, self._files = starts[0] if starts else None, source, source.files()
        self._places: dict[int, tuple[int, int]] = {}
        self.problem: str | None = None
        self.read = len(self._frames) if self._files else 0
        if self._files:
            first = (index for index, (name, _) in self._frames.items() if name in self._files)
            matches = any(self.jpeg(index) for index, _ in zip(first, range(10), strict=False))
        else:
            known = [checksum for _, checksum in self._frames.values() if checksum][:10]
            with closing(source.captures()) as captures:
                seen = {capture.checksum for capture, _ in zip(captures, range(10), strict=False)}
            same_start = trusted or not self._start or self._start.source_id in (None, source.identity())
            matches = not seen.isdisjoint(known) if known else same_start
        if not matches:
            raise HanetError(
                f"{', '.join(source.labels)} does not hold this study's frames, so it may be another patient's. "
                "If it is the same recording, decoded by another machine, add --allow-change"
            )
        if not self._files:
            self._kept = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as this object)
            weakref.finalize(self, self._kept.close)
            self.reader = threading.Thread(target=self._read_all, name="hanet-playback", daemon=True)
            self.reader.start()

    @property
    def share_read(self) -> float:
        return self.read / max(len(self._frames), 1)

    def has(self, index: int) -> bool:
        return self._frames.get(index, (None,))[0] in self._files if self._files else index in self._places

    def jpeg(self, index: int) -> bytes | None:
        if not self.has(index):
            return None
        if not self._files:
            return os.pread(self._kept.fileno(), *self._places[index])
        name, checksum = self._frames[index]
        try:
            with closing(Source(self._files[str(name)]).captures()) as captures:
                return self._encoded(capture) if checksum in (None, (capture := next(captures)).checksum) else None
        except HanetError:
            return None

    def _encoded(self, capture: Capture) -> bytes | None:
        if capture.image is None:
            return None
        crop, share = (self._start.crop, self._start.mask_share) if self._start else (None, None)
        frame = full_size(cropped(capture.image, Crop.parse(crop) if crop else None))
        return encode_jpeg(shown(frame, round((share or 0) * len(frame))), 85)

    def _matched(self) -> Iterator[tuple[int, Capture]]:
        captures, before = self._source.captures(), -1
        for index, (_, checksum) in self._frames.items():
            ahead = (capture for _, capture in zip(range(_LOOK_AHEAD + index - before), captures, strict=False))
            if (capture := next((each for each in ahead if checksum in (None, each.checksum)), None)) is None:
                raise HanetError("the recording's frames are not the study's")
            yield (before := index), capture

    def _read_all(self) -> None:
        try:
            for index, capture in self._matched():
                if jpeg := self._encoded(capture):
                    offset = self._kept.tell()
                    self._places[index] = self._kept.write(jpeg), offset
                self.read += 1
        except (HanetError, OSError) as error:
            self.problem = f"the recording cannot be played past frame {self.read}: {first_line(error)}"
