"""Video files, URLs and cameras, through FFmpeg."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ..errors import HanetError, first_line
from ..frames import MAX_PIXELS
from .base import Capture, Part, SourceLostError, WrongSourceError, redact, storable

_OPEN_TIMEOUT_S = 5.0
_FILE_TIMEOUT_S = 30.0
_FILE_SCHEMES = ("http:", "https:", "ftp:", "file:")
# By default FFmpeg studies a stream for 5 s, and then hands over those frames in one burst.
_LIVE_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0"}
# FFmpeg will render a text file as a video, given the chance.
_NOT_VIDEO_CODECS = ("ansi", "bintext", "idf", "xbin")


class _UnreachableError(HanetError):
    """Nothing answered, which may change."""


class Video(Part):
    """What can only be live is not opened until a run reads it, or frames would pile up.

    A URL that may be either is opened to find out. With `patient`, one that does not answer is taken to be live.
    """

    has_timestamps = True
    silence_s = 5.0
    """After which a live connection is given up."""

    def __init__(
        self, location: str, label: str, *, live: bool = False, camera: bool = False, patient: bool = False
    ) -> None:
        self._location, self._camera, self.label = location, camera, storable(label)
        self._remote = "://" in location
        self._either = self._remote and location.lower().startswith(_FILE_SCHEMES)
        self.live = live or camera or (self._remote and not self._either)
        if self.live:
            return
        try:
            opened = self._checked()
        except _UnreachableError:
            if not (patient and self._remote) or location.lower().startswith("file:"):
                raise
            self.live = True
            return
        with opened as container:
            stream = container.streams.video[0]
            self.live = self._remote and not container.duration
            self.count = stream.frames or None
            self.synthetic = container.metadata.get("comment") == "synthetic"
            self.rate = float(stream.average_rate) if stream.average_rate else None
            # Sound may outlast the picture, and then the file's length says nothing about missing frames.
            self._duration = container.duration / 1e6 if container.duration and len(container.streams) == 1 else None

    def _checked(self) -> Any:
        with ExitStack() as closing:
            container = closing.enter_context(self._open())
            if not container.streams.video or container.streams.video[0].name in _NOT_VIDEO_CODECS:
                raise HanetError(f"{self.label} is not a video: it has no picture stream")
            width, height = container.streams.video[0].width, container.streams.video[0].height
            if width * height > MAX_PIXELS:
                raise HanetError(f"{self.label} is {width} x {height}, past the limit of 8192 x 8192 pixels")
            if self.live and self._either and container.duration:
                raise WrongSourceError(f"{self.label} answers now, and is a recording: run the command again")
            closing.pop_all()
        return container

    def _open(self) -> Any:
        import av

        try:
            return av.open(
                self._location,
                format="v4l2" if self._camera else None,
                timeout=(self.silence_s,) * 2 if self.live else (_OPEN_TIMEOUT_S, _FILE_TIMEOUT_S),
                metadata_errors="replace",
                options=_LIVE_OPTIONS if self.live else {},
            )
        except (av.FFmpegError, OSError) as error:
            what = "is not a video, or is truncated" if isinstance(error, av.InvalidDataError) else "cannot be opened"
            kind: type[HanetError] = HanetError
            if isinstance(error, av.ProtocolNotFoundError):
                kind = WrongSourceError
            elif isinstance(error, OSError | av.ExitError | av.EOFError | av.HTTPServerError):
                kind = _UnreachableError
            # The error itself is left off: its text holds the whole URL.
            raise kind(f"{self.label} {what}: {_cause(error)}") from None

    def captures(self, stop: threading.Event) -> Generator[Capture, None, None]:
        import av

        packets = pictures = wanted = 0
        first = last = None
        try:
            with self._checked() as container:
                for packet in container.demux(container.streams.video[0]):
                    packets += packet.size > 0
                    wanted += packet.size > 0 and not packet.is_discard
                    for capture in _decode(packet):
                        pictures += 1
                        if capture.timestamp is not None:
                            first, last = capture.timestamp if first is None else first, capture.timestamp
                            capture = replace(capture, timestamp=last - first)
                        yield capture
        except WrongSourceError:
            raise
        except HanetError as error:
            raise SourceLostError(str(error)) from None
        except (av.FFmpegError, OSError) as error:
            raise SourceLostError(f"{self.label} was lost after {pictures} frames: {_cause(error)}") from None
        if self.live:
            raise SourceLostError(f"{self.label} ended after {pictures} frames")
        for _ in range(wanted - pictures):
            yield Capture(None, reason="the decoder gave no picture for a frame of this file")
        if self.count and packets < self.count:
            raise SourceLostError(f"{self.label} is truncated: it holds {packets} of its {self.count} frames")
        if not self.count and self._duration and self.rate and (last or 0) < self._duration - 2.5 / self.rate:
            raise SourceLostError(f"{self.label} is truncated: it ends at {last or 0:.1f} s of {self._duration:.1f} s")


def _cause(error: Exception) -> str:
    import av

    if isinstance(error, av.ExitError):  # How FFmpeg reports that our time limit ran out.
        return "it does not answer"
    return getattr(error, "strerror", None) or redact(first_line(error))


def _decode(packet: Any) -> Iterator[Capture]:
    import av

    try:
        frames = packet.decode()
    except av.InvalidDataError:
        yield Capture(None, reason="the video is damaged here")
        return
    for frame in frames:
        if frame.is_corrupt:
            yield Capture(None, reason="the video is damaged here", timestamp=frame.time)
        else:
            yield Capture(frame.to_ndarray(format="rgb24"), timestamp=frame.time)
