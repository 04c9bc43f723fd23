"""The frames of a study's own recording, flagged or not, for the review page."""

import itertools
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
        self._frames: dict[int, tuple[str | None, str | None, StartEvent]] = {}
        starts: list[StartEvent] = []
        for event in study.events():
            if isinstance(event, StartEvent):
                starts.append(event)
            elif isinstance(event, FrameEvent):
                self._frames[event.index] = event.name, None if trusted else event.checksum, starts[-1]
        self._source, self._files = source, source.files()
        self._places: dict[int, tuple[int, int]] = {}
        self.problem: str | None = None
        self.read = len(self._frames) if self._files else 0
        if not (known := [checksum for _, checksum, _ in self._frames.values() if checksum][:10]):
            if (
                any("--sample" in (start.timing or "") for start in starts)
                or len({start.source_id for start in starts}) > 1
            ):
                raise HanetError(
                    "without checksums, the frames of a study that was sampled or has several sources cannot be found"
                )
            matches = trusted or any(start.source_id == source.identity() for start in starts)
        elif self._files:
            matches = any(map(self.jpeg, itertools.islice(filter(self.has, self._frames), 10)))
        else:
            with closing(source.captures()) as captures:
                matches = any(capture.checksum in known for capture in itertools.islice(captures, 10))
        if not matches:
            raise HanetError(
                f"{', '.join(source.labels)} is not known to hold this study's frames, so it may be another patient's. "
                "If it is the same recording, renamed or decoded by another machine, add --allow-change"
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
        name, checksum, _ = self._frames[index]
        try:
            with closing(Source(self._files[str(name)]).captures()) as captures:
                capture = next(captures)
            return self._encoded(index, capture) if checksum in (None, capture.checksum) else None
        except HanetError:
            return None

    def _encoded(self, index: int, capture: Capture) -> bytes | None:
        if capture.image is None:
            return None
        crop, share = (start := self._frames[index][2]).crop, start.mask_share
        frame = full_size(cropped(capture.image, Crop.parse(crop) if crop else None))
        return encode_jpeg(shown(frame, round((share or 0) * len(frame))), 85)

    def _matched(self) -> Iterator[tuple[int, Capture]]:
        captures, before = self._source.captures(), -1
        for index, (_, checksum, _) in self._frames.items():
            ahead = itertools.islice(captures, index - before - 1, index - before + _LOOK_AHEAD)
            if (capture := next((each for each in ahead if checksum in (None, each.checksum)), None)) is None:
                raise HanetError("the recording's frames are not the study's")
            yield (before := index), capture

    def _read_all(self) -> None:
        try:
            for index, capture in self._matched():
                if jpeg := self._encoded(index, capture):
                    offset = self._kept.tell()
                    self._places[index] = self._kept.write(jpeg), offset
                self.read += 1
        except (HanetError, OSError) as error:
            self.problem = f"the recording cannot be played past frame {self.read}: {first_line(error)}"
