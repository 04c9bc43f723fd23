"""Reading a source into the frame queue, and reconnecting a live one."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from ..bundle.model import Preprocessing
from ..core.clock import Clock
from ..core.errors import first_line
from ..sources import Capture, Source, SourceLostError, redact
from ..sources.base import WrongSourceError
from ..study.events import Ending
from .faults import Faults
from .feed import Reading, arrivals, paced
from .frame_queue import FrameQueue, Outage
from .resume import Position

RETRY_S = 1.0
RECONNECT_S = 10.0
"""Between reconnections to a source whose picture stays frozen or blank. Each may cost a frame or two."""


@dataclass
class Reader:
    """`run` needs a thread of its own, so that frames are taken and dated while the engine is busy."""

    source: Source
    reading: Reading
    queue: FrameQueue
    faults: Faults
    clock: Clock
    stop: threading.Event
    give_up_after: float | None
    _ended: Ending | None = None
    _cut_short: bool = False

    @property
    def ended(self) -> Ending:
        watched = self.source.watched
        unread = not self.source.live or (watched and (watched.waiting or self._cut_short))
        return self._ended or ("interrupted" if unread else "stopped")

    def run(self, preprocessing: Sequence[Preprocessing], realtime: bool, start: Position) -> None:
        pushed, offset_s = self.source.pushed, start.time_s
        captures = self._reconnecting() if self.source.live and not pushed else None
        hurry = None if realtime or self.source.live else self.queue.runs_low
        frames = arrivals(
            self.source, self.reading, preprocessing, self.clock, captures=captures, skip=start.skip, hurry=hurry
        )
        if realtime and not self.source.live:
            frames = paced(frames, self.clock, self.stop)
        try:
            for frame in frames:
                if pushed and not frame.index and frame.time_s >= start.time_s - (start.gap_s or 0):
                    offset_s = 0  # The caller's clock has run on through the break.
                placed = replace(frame, index=start.index + frame.index, time_s=round(offset_s + frame.time_s, 6))
                self._cut_short = True
                if self.stop.is_set() or not self.queue.put(placed):
                    return
                self._cut_short = False
            if not (self.stop.is_set() or (pushed and pushed.stopped)):
                self._ended = "end"
        except Exception as error:  # Whatever ends the reading, the study must not pass for a whole one.
            self._ended = "source_lost"
            lost_s = self.reading.lost_s(error) if isinstance(error, SourceLostError) else None
            self.queue.put(Outage(redact(first_line(error)), lost_s))
        finally:
            self.queue.close()

    def _reconnecting(self) -> Iterator[Capture]:
        heard, reconnected = self.clock.now(), -math.inf
        timeout = math.inf if self.give_up_after is None else self.give_up_after
        while not (self.stop.is_set() or (self.source.watched and self.source.watched.finished)):
            try:
                with closing(self.source.captures(self.reading.period, self.stop)) as captures:
                    for capture in captures:
                        yield capture
                        heard = self.clock.now()
                        if self.faults.picture_is_dead and self.source.reopens and heard - reconnected >= RECONNECT_S:
                            reconnected = heard
                            break
            except (SourceLostError, OSError) as error:
                if self.stop.is_set():
                    return
                if isinstance(error, WrongSourceError) or self.clock.now() - heard >= timeout:
                    raise
                self.queue.put(Outage(f"{error}; trying again"))
                self.stop.wait(RETRY_S)
