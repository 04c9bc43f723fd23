"""One bed: its studies, one after another. Whatever goes wrong in one stays in its own threads."""

import gc
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import HanetError, explained, first_line
from ..hospital.metrics import Vitals
from ..hospital.notifier import Notifier
from ..pipeline.monitor import Monitor
from ..sources import Source, redact
from ..sources.watch import is_picture
from ..study.database import Patient, Study, entries
from ..study.events import Event, FaultEvent, SummaryEvent
from ..study.overview import Overview
from ..study.patient import confirm
from ..web.page_state import PageState
from .config import BedConfig
from .history import History, Latest

Opener = Callable[[BedConfig, Source, Path, Path | Patient], Monitor]
"""Is given a study's folder; and its patient or, if it is resumed, the release that it began with."""
Hearer = Callable[["Bed", Event], None]


@dataclass(frozen=True)
class _Run:
    monitor: Monitor
    thread: threading.Thread

    def stop(self) -> None:
        self.monitor.stop()
        self.thread.join()


def _written(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0.0


class Bed:
    def __init__(
        self, config: BedConfig, folder: Path, vitals: Vitals, opener: Opener, heard: Hearer, notifier: Notifier | None
    ) -> None:
        self.config, self.name, self.vitals = config, config.name, vitals
        self._open, self._heard, self._notifier = opener, heard, notifier
        self.page_state: PageState | None = None
        self.problem: str | None = None
        self.lost_frames = False
        self.stored_study: str | None = None
        """The folder of its latest study, when it last woke. Their dates cannot tell, since a clock may be unset."""
        self._history = History(folder)
        self._run: _Run | None = None
        self._leftovers: _Run | None = None
        self._lock, self._closing, self._ended = threading.Lock(), False, False

    @property
    def running(self) -> bool:
        return (run := self._run) is not None and run.thread.is_alive()

    def wake(self) -> None:
        """Go on with the examination that was under way, or begin the first. A failure is this bed's alone."""
        if self.running or self._closing:
            return
        with self._lock:
            try:
                if self._ended:
                    self._history.end()  # The disk may have refused it so far.
                elif not (self.running or self._closing):
                    self._wake(self._history.latest())
            except (HanetError, OSError) as error:
                self._fail(error)

    def _wake(self, latest: Latest | None) -> None:
        self.stored_study = latest.study if latest else None
        if latest is None and self.config.start:
            self._begin(None, Patient(bed=self.name))
        elif latest and not latest.ended:
            try:
                self._resume(latest)
            except HanetError:
                patient = Patient(bed=self.name, confirmed=False, after=latest.study)
                self._begin(latest, patient, since=self._history.last_heard(latest.study))

    def _resume(self, latest: Latest) -> None:
        """Raises an error unless the source is proven to be still that study's. The run has its own checks too."""
        source, folder = self.config.open(), self._history.folder
        self._stop_leftovers()
        if latest.leftovers and not Overview.read(Study(folder / latest.leftovers)).complete:
            raise HanetError("some files from before Start may be unread")
        files = source.files()
        if not source.live and latest.source_id != source.identity():
            raise HanetError("the recording is another one")
        if files is not None:
            if not source.live and len(files) != latest.files:
                raise HanetError("the folder has changed")
            before = self._history.read_before(latest.studies[:-1], files)
            source.leave_out(before.present, before.contents)
        self._follow(self._open(self.config, source, folder / latest.study, latest.bundle))

    def start(self, title: str | None, resume: bool = False) -> None:
        """`resume` says that the patient of the study under way is that of the one before."""
        with self._lock:
            if resume and self._run and self.running:
                return confirm(self._run.monitor.study, same=True)
            if resume:
                raise HanetError(f"{self.name} has no examination to go on with")
            if self.running or self._closing:
                raise HanetError(f"{self.name} has an examination under way: end that first")
            with explained(f"{self.name} cannot start", OSError):
                return self._begin(self._history.latest(), Patient(title=title, bed=self.name), since=math.inf)

    def _begin(self, latest: Latest | None, patient: Patient, since: float = -math.inf) -> None:
        """Nothing in a file says whose it is. So unread ones from before `since` get a study of their own."""
        source, history = self.config.open(), self._history
        self._stop_leftovers()
        files, source_id = source.files(), source.identity()
        before = history.read_before(latest.studies if latest and files is not None else [], files or {})
        unread = {name for name, path in (files or {}).items() if is_picture(path)} - before.present
        if not source.live and latest and (source_id == latest.source_id if files is None else not unread):
            raise HanetError(
                f"{self.config.source} still holds the recording of the examination before: move that away"
            )
        unread = {name for name in unread if files and source.watched and _written(files[name]) <= since}
        if files is not None:
            source.leave_out(before.present | unread, before.contents)
        with ExitStack() as undo:

            def opened(source: Source, patient: Patient) -> Monitor:
                folder = history.folder / history.new_name()
                return undo.enter_context(self._open(self.config, source, folder, patient))

            aside = None
            if unread and source.watched and (other := self.config.open()).watched:
                source.watched.hand_over(unread, other.watched)
                aside = opened(other, Patient(bed=self.name, confirmed=False, after=latest.study if latest else None))
            monitor = opened(source, patient)
            begun = Latest(
                study=monitor.study.path.parent.name,
                bundle=monitor.bundle.path.resolve(),
                source_id=source_id,
                files=None if files is None else len(files),
                leftovers=aside.study.path.parent.name if aside else None,
                earlier=before.studies,
            )
            history.begin(begun)
            undo.pop_all()
        self._leftovers = self._started(aside, is_main=False) if aside else None
        self._follow(monitor)

    def _follow(self, monitor: Monitor) -> None:
        try:
            page_state = PageState.following(monitor)
        except BaseException:
            monitor.close()
            raise
        monitor.listen(self.vitals.hear)
        self.page_state, self.problem, self._ended = page_state, None, False
        self._run = self._started(monitor, is_main=True)
        gc.collect()  # A run's threads and listeners refer to each other, and so outlive it by many collections.

    def _started(self, monitor: Monitor, is_main: bool) -> _Run:
        thread = threading.Thread(target=self._hear, args=(monitor, is_main), name="hanet-bed", daemon=True)
        thread.start()
        return _Run(monitor, thread)

    def _hear(self, monitor: Monitor, is_main: bool) -> None:
        try:
            for event in monitor.events():
                self._heard(self, event)
            assert isinstance(event, SummaryEvent)
            self.lost_frames |= not event.complete
            if is_main and event.ended == "source_lost":
                self._fail(HanetError("the source was lost for good"))
            if is_main and event.ended in ("end", "source_lost"):
                self._end()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._notifier and not self.problem:  # No run can report this fault.
            fault = FaultEvent(kind="source_lost", state="began", message="")
            self._notifier.listener(bed=self.name)(entries([fault]), None)
        self.problem, self.vitals.failed = redact(first_line(error)), True

    def _end(self) -> None:
        self._ended = True
        try:
            self._history.end()
        except OSError as error:
            self._fail(error)

    def end(self, study: str) -> None:
        """`study` is its identifier, so that a page that was left open cannot end the next patient's."""
        with self._lock:
            if not (self.running and self._run and self._run.monitor.study.id == study):
                raise HanetError(f"that examination is not the one under way in {self.name}")
            self._end()  # First, or a crash would bring it back with the bed's next patient.
            self._run.monitor.end()
            self._run.thread.join()

    def _stop_leftovers(self) -> None:
        run, self._leftovers = self._leftovers, None
        if run:
            run.stop()

    def interrupt(self) -> None:
        """The examination will go on when the ward starts again."""
        self._closing = True
        for run in filter(None, (self._run, self._leftovers)):
            run.monitor.stop()

    def join(self) -> None:
        with self._lock:
            for run in filter(None, (self._run, self._leftovers)):
                run.stop()

    def status(self) -> dict[str, Any]:
        state = self.page_state.status() if self.page_state else None
        return {"name": self.name, "running": self.running, "problem": self.problem, "examination": state}
