"""Video files, URLs and cameras, through FFmpeg."""

import errno
import math
import os
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import HanetError, first_line
from ..core.files import storable
from ..imaging.frames import MAX_PIXELS, check_pixels
from .asf import asf_damage, asf_length_s
from .base import FAULT_AFTER_S, MAX_FRAMES, Capture, Part, SourceLostError, WrongSourceError, redact
from .decoder import UNSTATED, Decoder, hdr_problem
from .receiver import Received, receiving
from .tracks import choose_track

_OPEN_TIMEOUT_S = 5.0
_FILE_TIMEOUT_S = 30.0
_TLS_SCHEMES = ("https:", "rtsps:", "rtmps:", "tls:")
_FILE_SCHEMES = ("http:", "https:", "ftp:", "file:")
# By default FFmpeg studies a stream for 5 s, and then hands over those frames in one burst.
# And over UDP, RTSP gets no frame through a firewall or a container's bridge, and loses packets on a ward's wireless.
_LIVE_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0", "rtsp_flags": "prefer_tcp"}
_NEVER_BLOCK = {"fflags": "+4"}
"""AVFMT_FLAG_NONBLOCK, which has no name as an option. No timeout can interrupt a read that blocks in a driver."""
_DATAGRAM_TIMEOUT_S = 2.0
"""FFmpeg holds the last two frames of MPEG-TS until more come or a read times out. Listening again costs nothing."""
_REORDER_SLACK = 5
"""Frames. A cut may take those that are shown before the last one that is left."""
_WIDE_GAMUTS = (9, 10, 11, 12)
_NO_STATED_LENGTH = ("mpeg", "mpegts")
"""Their duration is FFmpeg's guess from the first and last timestamps."""


@dataclass(frozen=True)
class CameraMode:
    """What to ask a camera for. Left to itself, FFmpeg prefers raw frames to MJPEG, which USB may carry too slowly."""

    format: str | None = None
    size: str | None = None
    rate: float | None = None

    def __post_init__(self) -> None:
        if self.size is not None and not re.fullmatch(r"[1-9]\d*[xX][1-9]\d*", self.size):
            raise HanetError(f"--camera-size is {self.size!r}; expected WIDTHxHEIGHT, such as 640x480")
        if self.rate is not None and not 0 < self.rate <= 1000:
            raise HanetError(f"--camera-rate is {self.rate}; expected frames a second, such as 30")

    @property
    def options(self) -> dict[str, str]:
        given = {"input_format": self.format, "video_size": self.size, "framerate": self.rate}
        return {name: str(value).lower() for name, value in given.items() if value is not None}


class _UnreachableError(HanetError):
    """Nothing answered, which may change."""


class Video(Part):
    """What can only be live is not opened until a run reads it, or frames would pile up.

    A URL that may be either is opened to find out. With `keep_trying`, one that does not answer is taken to be live.
    """

    has_timestamps = True

    def __init__(
        self,
        location: str,
        label: str,
        *,
        pipe: bool = False,
        camera: CameraMode | None = None,
        keep_trying: bool = False,
        track: int | None = None,
    ) -> None:
        self._location, self.camera, self.label = location, camera, storable(label)
        self._wanted_track, self._track, self._tracks = track, 0, 0
        self._timeout_s = FAULT_AFTER_S
        self._remote = "://" in location
        self._either = self._remote and location.lower().startswith(_FILE_SCHEMES)
        self.live = pipe or camera is not None or (self._remote and not self._either)
        self.reopens = self.live and not pipe
        if self.live:
            return
        try:
            opened = self._checked()
        except _UnreachableError:
            if not (keep_trying and self._remote) or location.lower().startswith("file:"):
                raise
            self.live = self.reopens = True
            return
        with opened as container:
            stream = container.streams.video[self._track]
            self.live = self.reopens = self._remote and not container.duration
            self.synthetic = container.metadata.get("comment") == "synthetic"
            self.rate = float(rate) if (rate := stream.average_rate or stream.guessed_rate) else None
            self._duration = 0 if container.format.name in _NO_STATED_LENGTH else (container.duration or 0) / 1e6
            # An AVI file counts slots of time, of which those between the frames of a varying rate are empty.
            in_slots = container.format.name == "avi"
            self.count = None if in_slots else stream.frames or None
            self._slots_s = float(stream.frames * stream.time_base) if in_slots else 0
            self._is_asf = container.format.name == "asf" and not self._remote
            self._stated_s = asf_length_s(Path(location)) if self._is_asf else self._slots_s or self._duration
            codec = stream.codec_context
            warnings: list[str] = []
            if codec.height >= 720 and codec.colorspace == UNSTATED and "yuv" in str(codec.pix_fmt):
                warnings.append(
                    f"{self.label} does not state its colour matrix: BT.601 is assumed, but HD is often BT.709"
                )
            if codec.color_primaries in _WIDE_GAMUTS:
                warnings.append(f"{self.label} has a wide colour gamut, which is not converted: colours will be pale")
            if self._tracks > 1:
                warnings.append(f"{self.label} holds {self._tracks} video tracks, and only track {track} is examined")
            self.warnings = warnings

    def _checked(self) -> Any:
        with ExitStack() as closing:
            container = closing.enter_context(self._open())
            if self.live or not self._tracks:
                endless = self.live or (self._remote and not container.duration)
                self._track, self._tracks = choose_track(container, self.label, self._wanted_track, endless)
            if (codec := container.streams.video[self._track].codec_context) is None:
                raise HanetError(f"{self.label} is in a codec that FFmpeg cannot decode")
            if problem := hdr_problem(codec.color_trc):
                raise WrongSourceError(f"{self.label} cannot be examined: {problem}")
            check_pixels(self.label, codec.width, codec.height)
            if not (codec.width or self.live or self._remote):  # FFmpeg forgets a size that is past `max_pixels`.
                raise HanetError(f"{self.label} has frames that are damaged, or past the limit of 8192 x 8192 pixels")
            if self.live and self._either and container.duration:
                raise WrongSourceError(f"{self.label} answers now, and is a recording: run the command again")
            closing.pop_all()
        return container

    def _open(self) -> Any:
        import av

        options, timeouts = {"max_pixels": str(MAX_PIXELS)}, (_OPEN_TIMEOUT_S, _FILE_TIMEOUT_S)
        if self.live:
            options, timeouts = options | _LIVE_OPTIONS, (max(_OPEN_TIMEOUT_S, self._timeout_s), self._timeout_s)
        if self._remote:  # Whatever the scheme, since a redirect may lead to TLS.
            options |= _tls_options()
        if https := self._location.lower().startswith("https:"):  # FFmpeg checks no certificate for a playlist's parts.
            options["format_whitelist"] = ",".join(av.formats_available - {"hls", "dash"})
        if self.camera:
            options |= _NEVER_BLOCK | self.camera.options
        try:
            return av.open(
                self._location,
                format="v4l2" if self.camera else None,
                timeout=timeouts,
                metadata_errors="replace",
                options=options,
            )
        except (av.FFmpegError, OSError) as error:
            is_invalid = isinstance(error, av.InvalidDataError)
            what = "is not a video, or was cut off before its index" if is_invalid else "cannot be opened"
            kind: type[HanetError] = HanetError
            if isinstance(error, av.ProtocolNotFoundError):
                kind = WrongSourceError
            elif isinstance(error, OSError | av.ExitError | av.EOFError | av.HTTPServerError):
                kind = _UnreachableError
            cause = _cause(error)
            if error.errno == errno.EIO and self._location.lower().startswith(_TLS_SCHEMES):
                cause = (
                    "TLS failed. Its certificate must be in date, for this host name, and from an authority that "
                    "this machine trusts, or that is in the file that SSL_CERT_FILE names"
                )
            elif error.errno == errno.EINVAL and https:
                cause += ". An HLS playlist is refused, since the certificates of its parts cannot be checked"
            # The error itself is left off: its text holds the whole URL.
            raise kind(f"{self.label} {what}: {cause}") from None

    def _receiver(self, period: float, stop: threading.Event) -> AbstractContextManager[tuple[Any, Iterator[Received]]]:
        datagrams = self._location.lower().startswith(("udp:", "rtp:"))
        self._timeout_s = max(_DATAGRAM_TIMEOUT_S if datagrams else FAULT_AFTER_S, 4 * period)
        if self._remote:  # FFmpeg's own timeout comes first, and may take two reads.
            return receiving(self._checked, stop, 2 * max(_OPEN_TIMEOUT_S, self._timeout_s) + 1, self._timeout_s)
        return receiving(self._checked, stop, self._timeout_s + 1 if self.reopens else math.inf, math.inf)

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        import av

        decoder = None
        try:
            with ExitStack() as opened:
                if self.live:
                    container, packets = opened.enter_context(self._receiver(period, stop))
                else:
                    container = opened.enter_context(self._checked())
                    packets = map(Received, container.demux())
                yield from (decoder := Decoder(container, self._track, packets))
        except WrongSourceError:
            raise
        except HanetError as error:
            raise SourceLostError(str(error)) from None
        except (av.FFmpegError, OSError) as error:
            given = decoder.given if decoder else 0
            missing = self._missing(decoder) if decoder and not self.live else ()
            raise SourceLostError(f"{self.label} was lost after {given} frames: {_cause(error)}", *missing) from None
        if self.live:
            raise SourceLostError(f"{self.label} ended after {decoder.given} frames")
        while decoder.given < decoder.wanted:
            decoder.given += 1
            yield Capture(None, reason="the decoder gave no picture for a frame of this file")
        if shortfall := self._shortfall(decoder):
            raise SourceLostError(f"{self.label} is truncated or damaged: {shortfall}", *self._missing(decoder))

    def _missing(self, decoder: Decoder) -> tuple[int | None, float | None]:
        """Frames and seconds, by the length that the file states. A time gives a count only at a steady rate."""
        seconds, frames = self._stated_s - decoder.reached_s, 0
        if self.count:
            frames = self.count - decoder.packets + max(decoder.wanted - decoder.given, 0)
        elif self.rate and abs(decoder.reached_s * self.rate - decoder.given) <= _REORDER_SLACK:
            frames = round(self._stated_s * self.rate) - decoder.given
        if self.count and self.rate and seconds <= 0:  # The count is that of a DICOM object around it.
            seconds = frames / self.rate
        return frames if 0 < frames <= MAX_FRAMES else None, seconds if seconds > 1e-3 else None

    def _shortfall(self, decoder: Decoder) -> str | None:
        slack = 2.5 / (self.rate or 2)
        if self.count and decoder.packets < self.count:
            return f"it holds {decoder.packets} of its {self.count} frames"
        if self._slots_s and decoder.reached_s < self._slots_s - 1e-3:
            return f"it ends at {decoder.reached_s:.1f} s of {self._slots_s:.1f} s"
        if not self.count and self._duration and decoder.reached_s < self._duration - slack:
            return f"it ends at {decoder.reached_s:.1f} s of {self._duration:.1f} s"
        return asf_damage(Path(self._location)) if self._is_asf else None


def _tls_options() -> dict[str, str]:
    """Left to itself FFmpeg accepts any certificate, and looks for authorities where only Red Hat keeps them."""
    import ssl

    authorities = ssl.get_default_verify_paths().cafile
    if not authorities and (named := os.environ.get("SSL_CERT_FILE")):
        raise WrongSourceError(f"SSL_CERT_FILE names {named}, which is not a file")
    return {"tls_verify": "1"} | ({"ca_file": authorities} if authorities else {})


def _cause(error: Exception) -> str:
    import av

    if isinstance(error, av.ExitError):  # How FFmpeg reports that our time limit ran out.
        return "it does not answer"
    return getattr(error, "strerror", None) or redact(first_line(error))
