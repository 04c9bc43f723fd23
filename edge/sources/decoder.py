"""From a video's packets to upright RGB pictures with square pixels, and an account of what is damaged."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..imaging.frames import MAX_PIXELS, square_pixels
from .base import UNCOUNTED, Capture
from .receiver import Received

DAMAGED = "the video is damaged here"
UNSTATED, _RESERVED = 2, 3
"""Among the values of a colour tag."""
_SKIPPED_BYTES = 1024
"""Between two blocks of a Matroska file. Headers take a few dozen; more is damage that FFmpeg has stepped over."""
_HDR = {8: "linear", 9: "logarithmic", 10: "logarithmic", 16: "PQ, SMPTE 2084", 17: "SMPTE 428", 18: "HLG"}
_REORDERED = 64
"""More packets than any decoder holds back."""


def hdr_problem(transfer: int) -> str | None:
    """Read as ordinary video, such pictures are pale, and the model misses their ulcers."""
    if transfer in _HDR:
        return f"it is HDR video ({_HDR[transfer]}), which the model was not trained on: export it as SDR"
    return None


def _dated(capture: Capture, received: Received) -> Capture:
    if received.arrived is None:
        return capture
    return replace(capture, waited_s=time.monotonic() - received.arrived, overdue=received.overdue)


class Decoder:
    """Of one video track, from the packets of all streams. Timestamps count from its first picture."""

    def __init__(self, container: Any, track: int, packets: Iterable[Received]) -> None:
        from av.video.reformatter import VideoReformatter

        self._container, self._stream = container, container.streams.video[track]
        self._packets = packets
        # Without `explode`, the H.265 and JPEG decoders conceal damage and say nothing.
        strict = {"err_detect": "explode"} if self._stream.codec_context.name in ("hevc", "mjpeg") else {}
        self._stream.codec_context.options = {"max_pixels": str(MAX_PIXELS), **strict}
        stated = self._stream.sample_aspect_ratio
        self._container_aspect = None if stated == self._stream.codec_context.sample_aspect_ratio else stated
        self._first_aspect: float | None = None
        self._origins: dict[int | None, tuple[Received, float]] = {}
        """For recent packets, by presentation time: their arrival and their pixel aspect."""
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
        in_blocks, end, block = "matroska" in self._container.format.name, None, None
        for received in self._packets:
            packet = received.packet
            if in_blocks and packet.pos is not None:
                if end is not None and packet.pos - end > _SKIPPED_BYTES:
                    self.wanted += 1
                    yield self._lost(f"{packet.pos - end} bytes are damaged here{UNCOUNTED}")
                start = end if end and packet.pos == block else packet.pos  # Laced packets share a block.
                end, block = start + packet.size, packet.pos
            if (tick := packet.dts if packet.pts is None else packet.pts) is not None:
                self.reached_s = max(self.reached_s, float((tick + (packet.duration or 0)) * packet.time_base))
            if packet.stream is self._stream:
                yield from self._decoded(received)

    def _decoded(self, received: Received) -> Iterator[Capture]:
        import av

        packet = received.packet
        # An empty packet without a time ends the stream. With one, it is a frame that a camera's driver gave up on,
        # except in Theora and AVI, where it repeats the frame before. Decoding it would end the stream too.
        empty = packet.size == 0 and packet.pts is not None
        if empty and (self._slots is not None or self._stream.codec_context.name == "theora"):
            return
        self.packets += packet.size > 0 or empty
        self.wanted += (packet.size > 0 or empty) and not packet.is_discard
        if empty:
            yield _dated(self._lost(DAMAGED), received)
            return
        if self._slots is not None and packet.dts is not None:
            self._slots.append(float(packet.dts * packet.time_base))
        try:
            frames, bad = packet.decode(), packet.is_corrupt
        except av.FFmpegError:
            frames, bad = [], packet.size > 0
        if bad and packet.pts is not None:
            self._bad = sorted([*self._bad, packet.pts])
        self._suspect |= bad and packet.pts is None
        self._origins[packet.pts] = latest = received._replace(packet=None), self._aspect()
        if len(self._origins) > _REORDERED:
            del self._origins[next(iter(self._origins))]
        for frame in frames:
            origin, aspect = self._origins.pop(frame.pts, latest)
            for capture in self._captures(frame, aspect):
                yield _dated(capture, origin)

    def _aspect(self) -> float:
        """Of the packet that was just decoded. A container overrules its codec until that changes."""
        own = float(self._stream.codec_context.sample_aspect_ratio or 1)
        self._first_aspect = self._first_aspect or own
        return float(self._container_aspect) if self._container_aspect and own == self._first_aspect else own

    def _lost(self, reason: str, timestamp: float | None = None) -> Capture:
        self.given, self._suspect = self.given + 1, True
        return Capture(None, reason=reason, timestamp=timestamp)

    def _captures(self, frame: Any, aspect: float) -> Iterator[Capture]:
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
        if problem := DAMAGED if damaged else hdr_problem(frame.color_trc):
            yield self._lost(problem, timestamp)
            return
        self.given += 1
        self._suspect &= not frame.key_frame
        # Neither is converted, and the converter refuses some of their values.
        frame.color_trc = frame.color_primaries = UNSTATED
        frame.colorspace = UNSTATED if frame.colorspace == _RESERVED else frame.colorspace
        converted: Any = self._converter.reformat(frame, format="rgb24", threads=1)
        image = square_pixels(converted.to_ndarray(), aspect)
        if turns := round(frame.rotation / 90) % 4:
            image = np.ascontiguousarray(np.rot90(image, turns))
        yield Capture(image, timestamp=timestamp, suspect=self._suspect)
