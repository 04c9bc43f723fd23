"""Storing each event before it is shown, without letting a bad disk hold up a flag."""

import queue
import threading
from collections.abc import Sequence
from dataclasses import replace

from ..core.clock import utc_now
from ..core.errors import first_line
from ..pipeline.faults import Faults
from .database import Entry, Study
from .events import SummaryEvent

STALL_S = 1.0
"""The longest that an event waits for the disk before it is shown anyway."""
_LAST_WAIT_S = 10.0
_BACKLOG = 100_000
_BACKLOG_PICTURES = 64


class Recorder:
    """Writes on a thread of its own. What the disk refuses is kept in memory, and tried again with the next event."""

    def __init__(self, study: Study, faults: Faults, stall_s: float = STALL_S) -> None:
        self._study, self._faults, self._stall_s = study, faults, stall_s
        self._backlog: list[Entry] = []
        self._lock = threading.Lock()
        self._lost = self._pictures = 0
        self._error: str | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="hanet-recorder", daemon=True)
        self._thread.start()

    def record(self, entries: Sequence[Entry]) -> list[Entry]:
        """Store the entries, and return those to show: the same, with any news of the disk."""
        stored = self._store(entries, self._stall_s if self._idle.is_set() else 0)
        message = f"not recording: {self._error or 'the disk has stalled'}"
        news = [Entry(event, utc_now()) for event in self._faults.set("not_recording", not stored, message)]
        if news:
            self._store(news, self._stall_s if stored else 0)
        return [*entries, *news] if entries and entries[0].event.type == "start" else [*news, *entries]

    def finish(self, summary: SummaryEvent) -> list[Entry]:
        """Store the summary, with the count of events that never reached the disk."""
        self._idle.wait(_LAST_WAIT_S * self._stall_s)
        news = self.record([])
        summary = summary.model_copy(update={"not_recorded": self._lost + len(self._backlog)})
        news += self.record([Entry(summary, utc_now())])[:-1]
        self._wake.put(False)
        self._thread.join(self._stall_s)
        return [*news, Entry(summary.model_copy(update={"not_recorded": self._lost + len(self._backlog)}), utc_now())]

    def _store(self, entries: Sequence[Entry], wait_s: float) -> bool:
        with self._lock:
            behind = bool(self._backlog)
            for entry in entries:
                if len(self._backlog) >= _BACKLOG:
                    self._lost += 1
                    continue
                self._pictures += behind and entry.key_frame is not None
                if self._pictures > _BACKLOG_PICTURES:
                    self._lost += entry.key_frame is not None
                    entry = replace(entry, key_frame=None, thumbnails=())
                self._backlog.append(entry)
            self._idle.clear()
        self._wake.put(True)
        return self._idle.wait(wait_s) and self._error is None

    def _write(self) -> None:
        while self._wake.get():
            with self._lock:
                batch = self._backlog[:1000]
            try:
                self._study.append(batch)
                self._error = None
            except Exception as error:  # Whatever the disk does, flagging goes on.
                self._error = first_line(error)
            with self._lock:
                if self._error is None:
                    del self._backlog[: len(batch)]
                    self._pictures = 0
                if self._error is None and self._backlog:
                    self._wake.put(True)
                else:
                    self._idle.set()
        self._study.close()
