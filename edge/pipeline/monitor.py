"""A run: one thread reads, one scores, one records, and the caller takes the events at its own pace."""

import math
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

from ..bundle.folder import Bundle
from ..core.clock import Clock
from ..core.errors import HanetError
from ..core.files import refuse_occupied
from ..core.progress import SILENT, Progress
from ..inference.engines import EngineSpec
from ..inference.policy import Policy
from ..inference.running import Running
from ..inference.supervisor import Supervisor
from ..inference.worker import Worker
from ..sources import Source
from ..sources.base import UNCOUNTED
from ..sources.watch import ABANDONED_S
from ..study.database import Entry, Patient, Study, entries
from ..study.events import Event, FrameEvent, SummaryEvent
from ..study.key_frames import KeyFrameSelector
from ..study.overview import Overview
from ..study.pictures import Picture
from ..study.recorder import Recorder
from .faults import Faults
from .feed import Arrival, Reading
from .frame_queue import FrameQueue, Outage
from .plan import Plan, resolve_plans
from .provenance import start_event, widest_mask
from .reader import Reader
from .resume import Position, resume_position
from .scorer import Scorer

_TICK_S = 0.2
_LONGEST_WAIT_S = ABANDONED_S + 5
_SCAN_COMMIT_S = 0.05
"""In a scan, between commits. One for each frame would cost more than decoding it."""
Listener: TypeAlias = Callable[[Sequence[Entry], Picture | None], None]
OpenEngine: TypeAlias = Callable[[EngineSpec, bool, threading.Event], Running]
"""It is told whether frames can wait for a restart, and is given the run's signal to stop."""


def _claimed(study: Study, opened: ExitStack) -> Study:
    study.claim()
    opened.callback(study.close)
    return study


class Monitor(AbstractContextManager["Monitor"]):
    """Flags the frames of a source and records them in a study.

    With `realtime` a file is replayed at the capsule's rate and the oldest waiting frame gives way under overload;
    without, it runs as fast as the machine goes and drops nothing. A live source that is lost is tried again, for
    `give_up_after` seconds or until `stop`. Bad input is refused before the study is created, and so is a `resume` with
    another source, model or title, unless `allow_change` says that it is meant.

    Plans stand for the bundle and the options that they were resolved from. By default each engine has its own process.
    """

    def __init__(
        self,
        bundle: Bundle | Sequence[Plan],
        source: Source,
        out: str | Path,
        *,
        realtime: bool,
        backend: str = "auto",
        precision: str = "auto",
        threshold: float | None = None,
        prefilter: bool = True,
        reading: Reading | None = None,
        title: str | None = None,
        resume: bool = False,
        allow_change: bool = False,
        give_up_after: float | None = None,
        progress: Progress = SILENT,
        clock: Clock | None = None,
        policy: Policy | None = None,
        patient: Patient | None = None,
        open_engine: OpenEngine | None = None,
    ) -> None:
        plans, self._clock, self._stop = (
            [] if isinstance(bundle, Bundle) else bundle,
            clock or Clock(),
            threading.Event(),
        )
        if not isinstance(bundle, Bundle):
            bundle, reading = plans[0].bundle.whole if plans[1:] else plans[0].bundle, plans[0].reading
        (reading := reading or Reading()).check(source)
        self.bundle, self._overview, self._position = bundle, Overview(), Position()
        self._realtime, self._engines, self.pushed = realtime, list[Running](), source.pushed
        if self.pushed:
            self.pushed.realtime = realtime
        with ExitStack() as opened:
            if resume:
                self.study = _claimed(Study(out), opened)
                self._overview = Overview.read(self.study)
                self._position = resume_position(
                    self.study, self._overview, source, reading, bundle, title, allow_change
                )
            else:
                refuse_occupied(Path(out))
            asked = {"backend": backend, "precision": precision, "threshold": threshold, "prefilter": prefilter}
            self.plans = plans or resolve_plans(bundle, **asked, reading=reading, policy=policy, progress=progress)
            for plan, spec in ((own, spec) for own in self.plans for spec in own.engines):
                # No live frame waits for a screen, or for one model while another could flag it.
                waits = not realtime or (bool(source.watched) and spec is plan.engine and not self.plans[1:])
                self._engines.append((open_engine or self._supervised)(spec, waits, self._stop))
                opened.callback(self._engines[-1].close)
            self.start = start_event(bundle, self.plans, source, self._position, realtime)
            frames = FrameQueue.suited_to(source, realtime, max(engine.ready() for engine in self._engines))
            if not resume:
                self.study = _claimed(Study.create(out, title, patient), opened)
            self._connect(reading, source, frames, give_up_after)
            self._unused = opened.pop_all()
        if self.start.frames == 0:
            progress.note("The study holds all of this recording already.")

    def _supervised(self, spec: EngineSpec, waits: bool, stop: threading.Event) -> Running:
        start = partial(Worker, spec, batches=not self._realtime)
        return Supervisor(start, realtime=self._realtime, waits=waits, clock=self._clock, stop=stop)

    def _connect(self, reading: Reading, source: Source, frames: FrameQueue, give_up_after: float | None) -> None:
        plans, period, engines = self.plans, reading.period, iter(self._engines)
        self._views = [plan.bundle.manifest.preprocessing for plan in plans]
        self.mask_diameter = round(widest_mask(plans) * self._views[0].size)
        """Of what is stored and shown, in the first model's pixels."""
        rates = [rate for plan in plans if (rate := plan.false_flag_rate) is not None]
        flag_rate = 1 - math.prod(1 - rate for rate in rates) if len(rates) == len(plans) else None
        faults = Faults(self._position.time_s, live=source.live, period=period, flag_rate=flag_rate)
        self._reader = Reader(source, reading, frames, faults, self._clock, self._stop, give_up_after)
        self._scorer = Scorer(
            [plan.stages(engines, named=len(plans) > 1) for plan in plans],
            self._record,
            faults=faults,
            first_finding=self._position.finding,
            key_frames=KeyFrameSelector(self.mask_diameter, period),
            late_ms=1000 * period if self._realtime else math.inf,
            clock=self._clock,
            batches=not self._realtime,
        )
        self._recorder = Recorder(self.study, self._show, pause_s=0 if self._realtime else _SCAN_COMMIT_S)
        self._listeners: list[Listener] = []
        self._picture: Picture | None = None
        self._shown: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._used = self._ending = False
        self._error: BaseException | None = None

    def listen(self, listener: Listener) -> None:
        """Hear of each event once it is stored, with the latest picture, however slowly `events` is consumed."""
        self._listeners.append(listener)

    def end_finding(self, finding: int) -> None:
        """Call this when a reader marks a finding, so that later flags open a new one. Safe from any thread."""
        for own in self._scorer.findings:
            own.marked(finding)

    @property
    def unexamined_share(self) -> float | None:
        """Of the lit field so far: what lay outside the mask."""
        return self._scorer.tally.unexamined_share

    def stop(self) -> None:
        """End the run after the frames that have already arrived. Safe from any thread or a signal handler."""
        if self.pushed:  # Each frame that it has taken is owed an event, so the run ends when those are through.
            self.pushed.close(stopped=True)
        if self._error or not self.pushed:
            self._stop.set()

    def end(self) -> None:
        """A person ends the examination. The files that a watched folder holds now are read first, while any can be."""
        self._ending, watched, read = True, self._reader.source.watched, -1
        with suppress(OSError):
            if watched:
                watched.end_with(watched.files())
            while watched and read < (read := self._overview.next_index) and not self._stop.wait(_LONGEST_WAIT_S):
                pass
        self.stop()

    def close(self) -> None:
        """Stop, wait for the study to get its summary, and free the study and the engine."""
        self._used = True
        self.stop()
        self._unused.close()
        for thread, timeout in zip(self._threads, (None, 1, 1), strict=False):  # A disk or a source may hang.
            thread.join(timeout)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def events(self) -> Generator[Event, None, None]:
        """Run, once. The first event is `start` and the last is the summary. An error in any thread is raised here."""
        if self._used:
            raise HanetError("a Monitor runs once")
        self._used, left_open = True, self._position.left_open
        self._record(entries([self.start, *(each.model_copy(update={"state": "closed"}) for each in left_open)]))
        self._unused.pop_all()  # From here on, the threads close what they use.
        for job in (self._score, self._recorder.run, self._read):
            self._threads.append(threading.Thread(target=self._guarded, args=(job,), name="hanet", daemon=True))
            self._threads[-1].start()
        try:
            while self._threads[0].is_alive() or not self._shown.empty():
                with suppress(queue.Empty):
                    if isinstance(event := self._shown.get(timeout=_TICK_S), SummaryEvent):
                        break
                    yield event
                self._recorder.check()
        finally:
            self.close()  # A caller that leaves early still gets a study that ends with its summary.
        if self._error:
            raise self._error
        yield event

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self._error = self._error or error
            self.stop()

    def _read(self) -> None:
        self._reader.run(self._views, self._realtime, self._position)

    def _score(self) -> None:
        self._heard = self._clock.now()
        self._guarded(self._score_the_queue)
        faults, live = self._scorer.faults, self.start.live
        end_s = round(faults.time_s + (self._clock.now() - self._heard if live else 0), 3)
        self._reader.queue.close()
        for engine in self._engines:
            self._guarded(engine.close)
        self._guarded(lambda: self._record(entries(self._scorer.close_findings())))
        ended = "interrupted" if self._error else self._reader.ended
        if self._ending and not self._error:
            if ended == "interrupted":
                self._record(entries(faults.set("source_lost", True, f"it was ended with files unread{UNCOUNTED}")))
            ended = "stopped"
        summary = self._scorer.tally.summary(ended, end_s, faults.source_gaps)
        self._show(entries([self._recorder.finish(self._overview.whole_study(summary))]))

    def _score_the_queue(self) -> None:
        frames, faults, source = self._reader.queue, self._scorer.faults, self._reader.source
        seeking = self._position.skip > 0  # The frames that are passed over take time to decode.
        while not frames.finished:
            if self._stop.is_set():
                frames.close()
            match frames.take(_TICK_S):
                case Arrival() as arrival:
                    self._heard, seeking = self._clock.now() if source.watched else arrival.arrived, False
                    self._scorer.process(arrival)
                    if not frames.has_next():
                        self._scorer.flush()
                case Outage(message=message, lost_s=lost_s):
                    self._record(entries(faults.set("source_lost", True, message, lost_s)))
                case None if (self._realtime or source.live) and not seeking:
                    quiet_s = self._clock.now() - self._heard
                    closed = self._scorer.close_findings(faults.time_s + quiet_s) if source.live else []
                    self._record(entries([*closed, *faults.waited(quiet_s)]))
            self._recorder.check()

    def _record(self, news: list[Entry]) -> None:
        for entry in news:
            self._overview.add(entry.event, entry.utc)
        self._recorder.add(news)

    def _show(self, news: list[Entry]) -> None:
        for entry in news:
            if isinstance(entry.event, FrameEvent):
                self._picture = entry.picture
        for listener in self._listeners:
            self._guarded(partial(listener, news, self._picture))
        for entry in news:
            self._shown.put(entry.event)
