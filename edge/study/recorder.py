"""Storing each event before it is shown, without letting a bad disk hold up a flag."""

import threading
import time
from collections.abc import Callable, Sequence

from ..core.errors import first_line
from .database import Entry, Study, entries
from .events import FaultEvent, FaultKind, FrameEvent, SummaryEvent
from .room import Room

STALL_S = 1.0
"""How long a write may take before its events are shown anyway."""
_LAST_WAIT_S = 10.0
_TRANSACTION = 1000
_BACKLOG, _SCAN_BACKLOG = 100_000, 500
_BACKLOG_PICTURES = 256


def _flagged_pictures(entry: Entry) -> int:
    return len(entry.key_frames) + sum(each.cam is not None for each in entry.frames)


class Recorder:
    """`run` needs a thread of its own, and passes entries to `show` in order. It pauses for `pause_s` between commits.

    What the disk refuses is shown at once, kept in memory, and tried again with the next event. On a disk that is
    down to its reserve, events are stored without their pictures.
    """

    def __init__(
        self, study: Study, show: Callable[[list[Entry]], None], *, pause_s: float = 0, stall_s: float = STALL_S
    ) -> None:
        self._study, self._show, self._pause_s, self._stall_s = study, show, pause_s, stall_s
        self._unstored: list[Entry] = []
        self._unshown: list[Entry] = []
        self._changed, self._showing = threading.Condition(), threading.Lock()
        self._due = self._failing = self._closing = self._at_reserve = False
        self._writing_since: float | None = None
        self._lost = self._pictures = 0
        self._time_s = 0.0

    def add(self, news: Sequence[Entry]) -> None:
        """A live run never waits for the disk. A scan does a little, or its pictures could pile up without end."""
        with self._changed:
            if self._pause_s and news and isinstance(news[0].event, FrameEvent):
                self._changed.wait_for(lambda: len(self._unstored) < _SCAN_BACKLOG or self._failing, self._stall_s)
            self._unshown += news
            for entry in news:
                if isinstance(entry.event, FrameEvent):
                    self._time_s = entry.event.time_s
                self._pictures += self._failing * (len(entry.key_frames) + len(entry.frames))
                if len(self._unstored) >= _BACKLOG:
                    self._lost += 1
                elif self._pictures > _BACKLOG_PICTURES:
                    self._lost += _flagged_pictures(entry)
                    self._unstored.append(Entry(entry.event, entry.utc))
                else:
                    self._unstored.append(Entry(entry.event, entry.utc, entry.key_frames, entry.frames))
            self._due |= bool(news)
            self._changed.notify_all()

    def check(self) -> None:
        """Call this often from another thread. If the disk has stalled, it shows what was waiting for it."""
        with self._changed:
            stalled = self._writing_since is not None and time.monotonic() - self._writing_since >= self._stall_s
            if stalled:
                self._report("the disk has stalled")
        if stalled:
            self._release()

    def run(self) -> None:
        try:
            while batch := self._next_batch():
                try:
                    self._store(batch)
                except Exception as error:  # Whatever the disk does, flagging goes on.
                    self._written(0, first_line(error))
                else:
                    self._written(len(batch), None)
                self._release()
                time.sleep(self._pause_s)
        finally:
            self._study.close()

    def finish(self, summary: SummaryEvent) -> SummaryEvent:
        """Store the summary, and return it with the count of events that never reached the disk. It is not shown."""
        self._wait_for_the_disk(_LAST_WAIT_S * self._stall_s)
        self.check()
        self._release()
        with self._changed:
            self._unstored += entries([self._counted(summary)])
            self._due = self._closing = True
        self._wait_for_the_disk(self._stall_s)
        return self._counted(summary)

    def _store(self, batch: list[Entry]) -> None:
        room, kept = Room.at(self._study.path.parent), batch
        if at_reserve := not room.takes_pictures(again=self._at_reserve):
            kept = [Entry(each.event, each.utc, each.key_frames if room.takes_key_frames else ()) for each in batch]
        self._study.append(kept)
        with self._changed:
            self._lost += sum(map(_flagged_pictures, batch)) - sum(map(_flagged_pictures, kept))
            if at_reserve != self._at_reserve and not self._closing:
                self._at_reserve = at_reserve
                began = "pictures are not stored: what is left of the disk is kept for events and marks. Make room"
                self._fault("no_pictures", at_reserve, began if at_reserve else "pictures are stored again")

    def _fault(self, kind: FaultKind, began: bool, message: str) -> None:
        fault = FaultEvent(kind=kind, state="began" if began else "ended", message=message, time_s=self._time_s)
        self.add(entries([fault]))

    def _counted(self, summary: SummaryEvent) -> SummaryEvent:
        return summary.model_copy(update={"not_recorded": self._lost + len(self._unstored)})

    def _wait_for_the_disk(self, timeout: float) -> None:
        with self._changed:
            self._due |= bool(self._unstored)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._due and self._writing_since is None, timeout)

    def _next_batch(self) -> list[Entry]:
        """All that has piled up goes into one transaction, so a slow disk falls no further behind."""
        with self._changed:
            self._changed.wait_for(lambda: self._due or self._closing)
            if not self._due:
                return []
            self._due, self._writing_since = False, time.monotonic()
            return self._unstored[:_TRANSACTION]

    def _written(self, count: int, error: str | None) -> None:
        with self._changed:
            del self._unstored[:count]
            self._writing_since = None
            if not error:
                self._due, self._pictures = bool(self._unstored), 0
            if count < _TRANSACTION:
                self._report(error)
            self._changed.notify_all()

    def _report(self, trouble: str | None) -> None:
        if bool(trouble) != self._failing and not self._closing:
            self._failing = bool(trouble)
            self._fault("not_recording", self._failing, f"not recording: {trouble}" if trouble else "recording again")

    def _release(self) -> None:
        with self._showing:
            with self._changed:
                count = len(self._unshown) - (0 if self._failing else len(self._unstored))
                ready = self._unshown[: max(count, 0)]
                del self._unshown[: len(ready)]
            if ready:
                self._show(ready)
