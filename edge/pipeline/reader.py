"""The thread that reads a source into the mailbox, and reconnects a live one."""

import math
import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing

from ..bundle.manifest import Preprocessing
from ..core.clock import Clock
from ..core.errors import first_line
from ..sources import Capture, Source, SourceLostError, redact
from ..sources.base import WrongSourceError
from ..study.events import Ending
from .feed import Reading, arrivals, paced
from .frame_queue import Mailbox, Outage

_DECODED_AHEAD = 4
RETRY_S = 1.0
RECONNECT_S = 10.0
"""Between reconnections to a source whose picture stays frozen or blank. Each may cost a frame or two."""


def _decoded_ahead(captures: Generator[Capture, None, None]) -> Generator[Capture, None, None]:
    """Decoding is the longest step before the engine, so it has a thread to itself."""
    ready: queue.Queue[Capture | Exception | None] = queue.Queue(_DECODED_AHEAD)
    unwanted = threading.Event()

    def decode() -> None:
        try:
            with closing(captures):
                for capture in captures:
                    ready.put(capture)
                    if unwanted.is_set():
                        return
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=decode, name="hanet-decoder", daemon=True).start()
    try:
        while item := ready.get():
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        unwanted.set()
        while not ready.empty():
            ready.get()


class Intake:
    def __init__(
        self,
        source: Source,
        reading: Reading,
        mailbox: Mailbox,
        *,
        clock: Clock,
        stop: threading.Event,
        give_up_after: float | None,
    ) -> None:
        self._source, self._reading, self._mailbox, self._clock, self._stop = source, reading, mailbox, clock, stop
        self._give_up_after = math.inf if give_up_after is None else give_up_after
        self._ended: Ending | None = None
        self._cut_short = False
        self.picture_is_dead = False
        """Set by the scorer while frames are frozen or blank."""

    @property
    def ended(self) -> Ending:
        source = self._source
        unread = not source.live or (source.watched and (source.watched.waiting or self._cut_short))
        return self._ended or ("interrupted" if unread else "stopped")

    def run(self, preprocessing: Preprocessing, realtime: bool, skip: int) -> None:
        source = self._source
        captures = self._reconnecting() if source.live else _decoded_ahead(source.captures(self._reading.period))
        frames = arrivals(source, self._reading, preprocessing, self._clock, captures=captures, skip=skip)
        if realtime and not source.live:
            frames = paced(frames, self._clock, self._stop)
        try:
            for arrival in frames:
                self._cut_short = True
                if self._stop.is_set() or not self._mailbox.put(arrival):
                    return
                self._cut_short = False
            if not self._stop.is_set():
                self._ended = "end"
        except Exception as error:  # Whatever ends the reading, the study must not pass for a whole one.
            self._ended = "source_lost"
            self._mailbox.put(Outage(redact(first_line(error))))
        finally:
            self._mailbox.close()

    def _reconnecting(self) -> Iterator[Capture]:
        heard, reconnected = self._clock.now(), -math.inf
        while not self._stop.is_set():
            try:
                with closing(self._source.captures(self._reading.period, self._stop)) as captures:
                    for capture in captures:
                        yield capture
                        heard = self._clock.now()
                        if self.picture_is_dead and self._source.reopens and heard - reconnected >= RECONNECT_S:
                            reconnected = heard
                            break
            except (SourceLostError, OSError) as error:
                if self._stop.is_set():
                    return
                if isinstance(error, WrongSourceError) or self._clock.now() - heard >= self._give_up_after:
                    raise
                self._mailbox.put(Outage(f"{error}; trying again"))
                self._stop.wait(RETRY_S)
