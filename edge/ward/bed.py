"""One bed: its examinations, one after another. Whatever goes wrong in one stays in its own threads."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..bedside.page_state import PageState
from ..bedside.vitals import Vitals
from ..bundle.folder import Bundle
from ..bundle.record import Record
from ..core.errors import HanetError, counted, first_line
from ..core.files import write_atomically
from ..pipeline.monitor import Monitor
from ..sources import Source, is_image, redact
from ..study.events import Event, FaultEvent, SummaryEvent
from .config import BedConfig

_RECORD = "bed.json"
RESUME_WITHIN_S = 30 * 60
"""After a longer break the bed may hold another patient, so a person must say that it does not."""


class _Latest(Record):
    """A bed's latest examination. One that has not ended goes on when the ward starts again."""

    study: str
    bundle: Path
    title: str | None
    source_id: str | None
    ended: bool = False


@dataclass(frozen=True)
class Services:
    """What a bed has from its ward."""

    open: Callable[[BedConfig, Source, Path, Path | None, str | None], tuple[Monitor, Bundle]]
    """Given a study's folder, the release that it began with if it is resumed, and its title."""
    release: Callable[[Bundle], None]
    watch: Callable[["Bed", Monitor], None]
    heard: Callable[["Bed", Event], None]
    tell: Callable[["Bed", FaultEvent], None]
    """Of a fault that no run can report."""


class Bed:
    def __init__(self, config: BedConfig, folder: Path, vitals: Vitals, services: Services) -> None:
        self.config, self.name, self.vitals, self._folder, self._services = (
            config,
            config.name,
            vitals,
            folder,
            services,
        )
        self.page_state: PageState | None = None
        self.problem: str | None = None
        self.interrupted = False
        self.summaries: list[SummaryEvent] = []
        self._monitor: Monitor | None = None
        self._thread: threading.Thread | None = None
        self._lock, self._closing, self._ended_unstored = threading.Lock(), False, False

    @property
    def running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _latest(self) -> _Latest | None:
        if not (self._folder / _RECORD).exists():
            return None
        try:
            return _Latest.model_validate_json((self._folder / _RECORD).read_bytes())
        except ValueError:
            raise HanetError(
                f"{self._folder / _RECORD} is damaged: move the last patient's frames away, and delete it"
            ) from None

    def _store(self, latest: _Latest) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / _RECORD, latest.model_dump_json().encode())

    def wake(self) -> None:
        """Go on with the examination that was under way, or begin the first. A failure is this bed's alone."""
        with self._lock:
            if self.running or self._closing or self._ended_unstored:
                return
            try:
                latest = self._latest()
                self.interrupted = bool(latest and not latest.ended)
                if latest and self.interrupted:
                    self._refuse_stale(latest)
                    self._run(self.config.open(), latest.study, latest.bundle, latest.title)
                elif not latest and self.config.start:
                    self._run(self.config.open(), None, None, None)
            except (HanetError, OSError) as error:
                self._fail(error)

    def _refuse_stale(self, latest: _Latest) -> None:
        files = (self._folder / latest.study).glob("study.db*")
        if time.time() - max((file.stat().st_mtime for file in files), default=0) > RESUME_WITHIN_S:
            raise HanetError(f"{latest.title or 'it'} was interrupted long ago: go on only if the patient is the same")

    def start(self, title: str | None, resume: bool = False) -> None:
        with self._lock:
            if self.running or self._closing:
                raise HanetError(f"{self.name} has an examination under way: end that first")
            try:
                source, latest = self.config.open(), self._latest()
                if resume and latest and not latest.ended:
                    return self._run(source, latest.study, latest.bundle, latest.title)
                if resume:
                    raise HanetError(f"{self.name} has no examination to go on with")
                if latest:
                    self._refuse_leftovers(source, latest)
                return self._run(source, None, None, title)
            except OSError as error:
                raise HanetError(f"{self.name} cannot start: {first_line(error)}") from error

    def _refuse_leftovers(self, source: Source, latest: _Latest) -> None:
        """Nothing in a file says whose it is, so a new examination begins with an empty folder."""
        left = sum(map(is_image, (source.files() or {}).values())) if source.watched else 0
        if left or (not source.live and source.identity() == latest.source_id):
            held = counted(left, "frame") if left else "the recording"
            raise HanetError(f"{self.config.source} still holds {held} of the examination before: move that away first")

    def _run(self, source: Source, study: str | None, release: Path | None, title: str | None) -> None:
        if study is None:
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            study = f"{stamp}-{1 + len(list(self._folder.glob(f'{stamp}-*')))}"
        monitor, bundle = self._services.open(self.config, source, self._folder / study, release, title)
        try:
            self._store(
                latest := _Latest(
                    study=study, bundle=bundle.path.resolve(), title=title, source_id=monitor.start.source_id
                )
            )
            page_state = PageState.following(monitor)
        except BaseException:
            monitor.close()
            self._services.release(bundle)
            raise
        self._services.watch(self, monitor)
        self._monitor, self.page_state, self.problem, self.interrupted = monitor, page_state, None, False
        self._thread = threading.Thread(
            target=self._follow, args=(monitor, bundle, latest), name="hanet-bed", daemon=True
        )
        self._thread.start()

    def _follow(self, monitor: Monitor, bundle: Bundle, latest: _Latest) -> None:
        try:
            for event in monitor.events():
                self._services.heard(self, event)
            assert isinstance(event, SummaryEvent)
            self.summaries.append(event)
            if event.ended == "source_lost":
                self._fail(HanetError("the source was lost for good"))
            if event.ended in ("end", "source_lost"):
                self._store(latest.model_copy(update={"ended": True}))
        except Exception as error:
            self._fail(error)
        finally:
            self._services.release(bundle)

    def _fail(self, error: Exception) -> None:
        if not self.problem:
            self._services.tell(self, FaultEvent(kind="source_lost", state="began", message=""))
        self.problem, self.vitals.failed = redact(first_line(error)), True

    def end(self, study: str) -> None:
        """`study` is its identifier, so that a page that was left open cannot end the next patient's."""
        with self._lock:
            if not (self.running and self._monitor and self._thread and self._monitor.study.id == study):
                raise HanetError(f"that examination is not the one under way in {self.name}")
            try:  # First, or a power cut would bring it back with the bed's next patient.
                if latest := self._latest():
                    self._store(latest.model_copy(update={"ended": True}))
            except OSError as error:
                self._ended_unstored = True
                self._fail(error)
            self._monitor.stop()
            self._thread.join()

    def interrupt(self) -> None:
        """The examination will go on when the ward starts again."""
        self._closing = True
        if self._monitor:
            self._monitor.stop()

    def join(self) -> None:
        with self._lock:
            self.interrupt()
            if self._thread:
                self._thread.join()

    def status(self) -> dict[str, Any]:
        state = self.page_state.status() if self.page_state else None
        return {
            "name": self.name,
            "running": self.running,
            "problem": self.problem,
            "interrupted": self.interrupted,
            "examination": state,
        }
