"""Video files, URLs and cameras, through FFmpeg."""

import threading
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import HanetError, first_line
from ..frames import MAX_PIXELS, check_pixels
from .asf import asf_damage
from .base import Capture, Part, SourceLostError, WrongSourceError, redact, storable
from .decoder import UNSTATED, Decoder

_OPEN_TIMEOUT_S = 5.0
_FILE_TIMEOUT_S = 30.0
_FILE_SCHEMES = ("http:", "https:", "ftp:", "file:")
# By default FFmpeg studies a stream for 5 s, and then hands over those frames in one burst.
# And over UDP, RTSP gets no frame through a firewall or a container's bridge, and loses packets on a ward's wireless.
_LIVE_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0", "rtsp_flags": "prefer_tcp"}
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
        self, location: str, label: str, *, pipe: bool = False, camera: bool = False, patient: bool = False
    ) -> None:
        self._location, self._camera, self.label = location, camera, storable(label)
        self._remote = "://" in location
        self._either = self._remote and location.lower().startswith(_FILE_SCHEMES)
        self.live = pipe or camera or (self._remote and not self._either)
        self.reopens = self.live and not pipe
        if self.live:
            return
        try:
            opened = self._checked()
        except _UnreachableError:
            if not (patient and self._remote) or location.lower().startswith("file:"):
                raise
            self.live = self.reopens = True
            return
        with opened as container:
            stream = container.streams.video[0]
            self.live = self.reopens = self._remote and not container.duration
            self.synthetic = container.metadata.get("comment") == "synthetic"
            self.rate = float(rate) if (rate := stream.average_rate or stream.guessed_rate) else None
            self._duration = container.duration and container.duration / 1e6
            # An AVI file counts slots of time, of which those between the frames of a varying rate are empty.
            in_slots = container.format.name == "avi"
            self.count = None if in_slots else stream.frames or None
            self._slots_s = float(stream.frames * stream.time_base) * in_slots
            self._is_asf = container.format.name == "asf" and not self._remote
            codec = stream.codec_context
            if codec.height >= 720 and codec.colorspace == UNSTATED and "yuv" in str(codec.pix_fmt):
                self.doubts = [
                    f"{self.label} does not state its colour matrix: BT.601 is assumed, but HD is often BT.709"
                ]

    def _checked(self) -> Any:
        with ExitStack() as closing:
            container = closing.enter_context(self._open())
            if not container.streams.video or getattr(container.streams.video[0], "name", "") in _NOT_VIDEO_CODECS:
                raise HanetError(f"{self.label} is not a video: it has no picture stream")
            if (codec := container.streams.video[0].codec_context) is None:
                raise HanetError(f"{self.label} is in a codec that FFmpeg cannot decode")
            check_pixels(self.label, codec.width, codec.height)
            if not (codec.width or self.live or self._remote):  # FFmpeg forgets a size that is past `max_pixels`.
                raise HanetError(f"{self.label} has frames that are damaged, or past the limit of 8192 x 8192 pixels")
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
                options={"max_pixels": str(MAX_PIXELS)} | (_LIVE_OPTIONS if self.live else {}),
            )
        except (av.FFmpegError, OSError) as error:
            what = (
                "is not a video, or was cut off before its index"
                if isinstance(error, av.InvalidDataError)
                else "cannot be opened"
            )
            kind: type[HanetError] = HanetError
            if isinstance(error, av.ProtocolNotFoundError):
                kind = WrongSourceError
            elif isinstance(error, OSError | av.ExitError | av.EOFError | av.HTTPServerError):
                kind = _UnreachableError
            # The error itself is left off: its text holds the whole URL.
            raise kind(f"{self.label} {what}: {_cause(error)}") from None

    def captures(self, stop: threading.Event) -> Generator[Capture, None, None]:
        import av

        decoder = None
        try:
            with self._checked() as container:
                yield from (decoder := Decoder(container))
        except WrongSourceError:
            raise
        except HanetError as error:
            raise SourceLostError(str(error)) from None
        except (av.FFmpegError, OSError) as error:
            given = decoder.given if decoder else 0
            raise SourceLostError(f"{self.label} was lost after {given} frames: {_cause(error)}") from None
        if self.live:
            raise SourceLostError(f"{self.label} ended after {decoder.given} frames")
        for _ in range(decoder.wanted - decoder.given):
            yield Capture(None, reason="the decoder gave no picture for a frame of this file")
        if shortfall := self._shortfall(decoder):
            raise SourceLostError(f"{self.label} is truncated or damaged: {shortfall}")

    def _shortfall(self, decoder: Decoder) -> str | None:
        slack = 2.5 / (self.rate or 2)
        if self.count and decoder.packets < self.count:
            return f"it holds {decoder.packets} of its {self.count} frames"
        if self._slots_s and decoder.reached_s < self._slots_s - 1e-3:
            return f"it ends at {decoder.reached_s:.1f} s of {self._slots_s:.1f} s"
        if not self.count and self._duration and decoder.reached_s < self._duration - slack:
            return f"it ends at {decoder.reached_s:.1f} s of {self._duration:.1f} s"
        return asf_damage(Path(self._location)) if self._is_asf else None


def _cause(error: Exception) -> str:
    import av

    if isinstance(error, av.ExitError):  # How FFmpeg reports that our time limit ran out.
        return "it does not answer"
    return getattr(error, "strerror", None) or redact(first_line(error))
