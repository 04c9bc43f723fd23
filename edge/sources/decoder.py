"""From a video's packets to upright RGB pictures with square pixels, and an account of what is damaged."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..frames import MAX_PIXELS, square_pixels
from .base import Capture

DAMAGED = "the video is damaged here"
UNSTATED, _RESERVED = 2, 3
"""Among the values of a colour tag."""
_SKIPPED_BYTES = 1024
"""Between two blocks of a Matroska file. Headers take a few dozen; more is damage that FFmpeg has stepped over."""


class Decoder:
    """Of a container's first video stream. Timestamps count from its first picture."""

    def __init__(self, container: Any) -> None:
        from av.video.reformatter import VideoReformatter

        self._container, self._stream = container, container.streams.video[0]
        # Without `explode`, the H.265 and JPEG decoders conceal damage and say nothing.
        strict = {"err_detect": "explode"} if self._stream.codec_context.name in ("hevc", "mjpeg") else {}
        self._stream.codec_context.options = {"max_pixels": str(MAX_PIXELS), **strict}
        self._aspect = float(self._stream.sample_aspect_ratio or 1)
        self._converter = VideoReformatter()  # Setting one up takes longer than converting a frame.
        self._bad: list[int] = []
        # AVI stores no presentation times, and those that FFmpeg makes up are one frame out where the rate varies.
        self._slots: deque[float] | None = deque() if container.format.name == "avi" else None
        self._suspect = False
        self._first: float | None = None
        self.packets = self.wanted = self.given = 0
        self.reached_s = 0.0
        """Where the packets of any stream end, on the container's own clock."""

    def __iter__(self) -> Iterator[Capture]:
        import av

        in_blocks, end = "matroska" in self._container.format.name, None
        for packet in self._container.demux():
            if in_blocks and packet.pos is not None:
                if end is not None and packet.pos - end > _SKIPPED_BYTES:
                    self.wanted += 1
                    yield self._lost(f"{packet.pos - end} bytes are damaged here, and the frames in them are lost")
                end = packet.pos + packet.size
            if (tick := packet.dts if packet.pts is None else packet.pts) is not None:
                self.reached_s = max(self.reached_s, float((tick + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not self._stream:
                continue
            self.packets += packet.size > 0
            self.wanted += packet.size > 0 and not packet.is_discard
            if self._slots is not None and packet.dts is not None:
                self._slots.append(float(packet.dts * packet.time_base))
            try:
                frames, bad = packet.decode(), packet.is_corrupt
            except av.FFmpegError:
                frames, bad = [], packet.size > 0
            if bad and packet.pts is not None:
                self._bad = sorted([*self._bad, packet.pts])
            self._suspect |= bad and packet.pts is None
            for frame in frames:
                yield from self._captures(frame)

    def _lost(self, reason: str, timestamp: float | None = None) -> Capture:
        self.given, self._suspect = self.given + 1, True
        return Capture(None, reason=reason, timestamp=timestamp)

    def _captures(self, frame: Any) -> Iterator[Capture]:
        """A bad packet's frame is reported in its place, whether or not the decoder makes something of it."""
        damaged = frame.is_corrupt
        while self._bad and frame.pts is not None and self._bad[0] <= frame.pts:
            if self._bad.pop(0) == frame.pts:
                damaged = True
            else:
                yield self._lost(DAMAGED)
                if self._slots:
                    self._slots.popleft()
        timestamp = self._slots.popleft() if self._slots else frame.time
        if timestamp is not None:
            self._first = timestamp if self._first is None else self._first
            timestamp -= self._first
        if damaged:
            yield self._lost(DAMAGED, timestamp)
            return
        self.given += 1
        self._suspect &= not frame.key_frame
        # Neither is converted, and the converter refuses some of their values.
        frame.color_trc = frame.color_primaries = UNSTATED
        frame.colorspace = UNSTATED if frame.colorspace == _RESERVED else frame.colorspace
        converted: Any = self._converter.reformat(frame, format="rgb24", threads=1)
        image = square_pixels(converted.to_ndarray(), self._aspect)
        if turns := round(frame.rotation / 90) % 4:
            image = np.ascontiguousarray(np.rot90(image, turns))
        yield Capture(image, timestamp=timestamp, suspect=self._suspect)
