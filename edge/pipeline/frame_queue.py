"""The frames that wait to be scored, and which of them give way under overload."""

import itertools
import threading
from collections import deque
from dataclasses import dataclass, replace

from ..sources import Source
from ..sources.base import OVERLOAD
from .feed import Arrival

STREAM_QUEUE = 2
SCAN_QUEUE = 24
_MOST_BYTES, _GATHER_S = 64 << 20, 0.05
LIVE_SCAN_QUEUE = 256
"""A live source cannot be made to wait: it would lose frames unseen. So even a scan must drop in the end."""


@dataclass(frozen=True)
class Outage:
    """The source was lost after the frames that stand before this."""

    message: str
    lost_s: float | None = None
    frame: None = None


class FrameQueue:
    """The frames that wait for the scorer, in order.

    Past `drop_beyond` pictures the oldest is dropped, and keeps its place as a notice. With None, the reader waits.
    """

    @classmethod
    def suited_to(cls, source: Source, realtime: bool, batch: int) -> "FrameQueue":
        if source.watched or not (realtime or (source.live and not source.pushed)):  # These frames can wait.
            return cls(None, 1 if source.watched else batch)
        return cls(STREAM_QUEUE if realtime else LIVE_SCAN_QUEUE)

    def __init__(self, drop_beyond: int | None, batch: int = 1) -> None:
        self._most, self._gathered = drop_beyond, min(batch, 16)
        self._room = self._most_room = max(SCAN_QUEUE, 2 * batch)
        self._notices: deque[Arrival | Outage] = deque()
        self._waiting: deque[Arrival | Outage] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def put(self, arrival: Arrival | Outage) -> bool:
        """False if the queue is closed."""
        with self._changed:
            if self._most is None:
                size = arrival.full.size if isinstance(arrival, Arrival) and arrival.full is not None else 1
                self._room = min(self._most_room, max(SCAN_QUEUE, _MOST_BYTES // size))
                self._changed.wait_for(lambda: len(self._waiting) < self._room or self._closed)
            if self._closed:
                return False
            self._waiting.append(arrival)
            while self._most and sum(waiting.frame is not None for waiting in self._waiting) > self._most:
                oldest = self._waiting.popleft()
                if isinstance(oldest, Arrival) and oldest.frame is not None:
                    oldest = replace(oldest, views=(), full=None, dropped=True, reason=OVERLOAD)
                self._notices.append(oldest)
            self._changed.notify_all()
            return True

    def take(self, timeout: float) -> Arrival | Outage | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed, timeout)
            queue = self._notices or self._waiting
            self._changed.notify_all()
            return queue.popleft() if queue else None

    def runs_low(self) -> bool:
        """Whether the reader, and not the engine, sets a scan's pace."""
        return len(self._waiting) < self._room // 4

    def has_next(self) -> bool:
        """Whether `take` would give a frame at once. A file's reader gets a moment to bring several."""
        with self._changed:
            if self._gathered > 1 and not self._waiting:
                self._changed.wait_for(lambda: len(self._waiting) >= self._gathered or self._closed, _GATHER_S)
            return any(isinstance(waiting, Arrival) for waiting in itertools.islice(self._notices or self._waiting, 1))

    def close(self) -> None:
        """Take no more frames. Those that wait are still handed out."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    @property
    def finished(self) -> bool:
        with self._changed:
            return self._closed and not self._waiting
