"""Frames that another program hands over, one call at a time."""

import threading
import time
from collections import deque
from collections.abc import Generator
from dataclasses import replace

from ..core.errors import HanetError
from ..core.files import storable
from ..imaging.frames import Image, check_pixels, checked_picture
from .base import OVERLOAD, Capture, Part

PUSH = "push:"
MAX_TIME_S = 7 * 24 * 3600
MAX_NAME = 1000
_WAITING = 32
_WAITING_BYTES = 1 << 30
"""Before a run has begun to read."""


class Pushed(Part):
    """Every frame that is taken gets one event, in order. All of it is safe from any thread."""

    label, live, has_timestamps = PUSH, True, True

    def __init__(self) -> None:
        self.realtime, self.stopped = True, False
        self._changed, self._reading, self._closed = threading.Condition(), False, False
        self._notices: deque[tuple[Capture, float]] = deque()
        self._waiting: deque[tuple[Capture, float]] = deque()
        """Each with the moment at which it came."""
        self._count = self._bytes = 0
        self._latest_s = 0.0

    def push(self, frame: Image, time_s: float | None = None, name: str | None = None) -> int:
        picture = checked_picture(frame)
        check_pixels("the frame", picture.shape[1], picture.shape[0])
        return self.add(picture.copy(), time_s, name)

    def add(self, picture: Image | str, time_s: float | None, name: str | None) -> int:
        """A picture that nothing else writes to, or why one was unreadable. Returns how many frames came before."""
        if name is not None and len(name := storable(str(name))) > MAX_NAME:
            raise HanetError(f"a frame's name is past the limit of {MAX_NAME} characters")
        if time_s is not None and not 0 <= (time_s := float(time_s)) <= MAX_TIME_S:
            raise HanetError(f"time_s is {time_s:g}; expected the seconds since the examination began, up to 7 days")
        capture = (
            Capture(None, name, picture, time_s) if isinstance(picture, str) else Capture(picture, name, None, time_s)
        )
        with self._changed:
            self._changed.wait_for(lambda: self.realtime or self._closed or not self._is_full())
            if self._closed:
                raise HanetError("the run takes no more frames: it has ended, or its source is closed")
            if time_s is not None and time_s < self._latest_s:
                raise HanetError(
                    f"time_s is {time_s:g}, and an earlier frame had {self._latest_s:g}: times cannot go back"
                )
            if self._is_full() or self._bytes > _WAITING_BYTES:
                oldest, came = self._take(self._waiting)
                self._notices.append(
                    (oldest if oldest.image is None else replace(oldest, image=None, reason=OVERLOAD), came)
                )
            self._waiting.append((capture, time.monotonic()))
            self._bytes += 0 if capture.image is None else capture.image.size
            self._latest_s, self._count = time_s or self._latest_s, self._count + 1
            self._changed.notify_all()
            return self._count - 1

    def _is_full(self) -> bool:
        return self._reading and len(self._waiting) >= _WAITING

    def _take(self, queue: deque[tuple[Capture, float]]) -> tuple[Capture, float]:
        capture, came = queue.popleft()
        self._bytes -= 0 if capture.image is None else capture.image.size
        return capture, came

    def close(self, *, stopped: bool = False) -> None:
        """`stopped` says that the run was ended, and not the examination's frames."""
        with self._changed:
            self.stopped, self._closed = self.stopped or (stopped and not self._closed), True
            self._changed.notify_all()

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        """A frame with no time follows the one before: by the clock in real time, and otherwise by one period."""
        time_s, before = 0.0 if self.realtime else -period, time.monotonic()
        while True:
            with self._changed:
                self._reading = True
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                capture, came = self._take(self._notices or self._waiting)
                self._changed.notify_all()
            untimed, before = time_s + (max(came - before, 0) if self.realtime else period), came
            time_s = untimed if capture.timestamp is None else capture.timestamp
            yield replace(capture, timestamp=time_s, waited_s=time.monotonic() - came)
