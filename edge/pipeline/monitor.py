"""A run: one thread reads, one scores, one records, and the caller takes the events at its own pace."""

import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import TypeAlias

from ..backends.base import MAX_BATCH
from ..bundle.folder import Bundle, check_threshold
from ..core.clock import Clock
from ..core.errors import HanetError
from ..core.files import refuse_occupied
from ..core.progress import SILENT, Progress
from ..imaging.frames import crop_text
from ..inference.engines import choose_engine
from ..inference.supervisor import Supervisor
from ..inference.worker import Worker
from ..sources import Source
from ..study.database import Entry, Picture, Study, entries
from ..study.events import Event, StartEvent, SummaryEvent
from ..study.overview import Digest
from ..study.recorder import Recorder
from .faults import Faults
from .feed import Arrival, Reading
from .frame_queue import LIVE_SCAN_WAITING, STREAM_WAITING, Mailbox, Outage
from .prefilter import Prefilter
from .provenance import hashes, model_warnings
from .reader import Intake
from .resume import Position, resume_position
from .scorer import Scorer
from .tally import Tally

_TICK_S = 0.2
_GATHER_S = 0.05
"""In a scan, between commits. One for each frame would cost more than decoding it."""
Listener: TypeAlias = Callable[[Sequence[Entry], Picture | None], None]


class Monitor:
    """Flags the frames of a source and records them in a study.

    With `realtime` a file is replayed at the capsule's rate and the oldest waiting frame gives way under overload;
    without, it runs as fast as the machine goes and drops nothing. A live source that is lost is tried again, for
    `give_up_after` seconds or until `stop`. Bad input is refused before the study is created, and so is a `resume` with
    another source, model or title, unless `allow_change` says that it is meant.
    """

    def __init__(
        self,
        bundle: Bundle,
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
    ) -> None:
        check_threshold(threshold)
        threshold = bundle.threshold if threshold is None else threshold
        self._source, self._reading, self._clock = source, reading or Reading(), clock or Clock()
        self._realtime, self.preprocessing = realtime, bundle.manifest.preprocessing
        self._stop, period = threading.Event(), self._reading.period
        # A watched folder's frames wait on the disk, so none has to give way.
        drops = None if source.watched else STREAM_WAITING if realtime else LIVE_SCAN_WAITING if source.live else None
        self._reading.check(source)
        self._digest, self._position = Digest(), Position()
        with ExitStack() as undo:
            if resume:
                self.study = Study(out)
                self.study.claim()
                undo.callback(self.study.close)
                identity, self._digest = source.identity(), Digest.read(self.study)
                self._position = resume_position(
                    self.study, self._digest, source, self._reading, bundle.manifest, title, allow_change
                )
            else:
                refuse_occupied(Path(out))
            spec = choose_engine(bundle, backend, precision, threshold, progress)
            spec.built(progress)
            self._engine = Supervisor(
                lambda: Worker(spec, batches=not realtime),
                realtime=realtime,
                patient=drops != STREAM_WAITING,
                clock=self._clock,
                stop=self._stop,
            )
            undo.callback(self._engine.close)
            identity = identity if resume else source.identity()
            self._engine.wait_for_the_first()
            if not resume:
                self.study = Study.create(out, title)
                self.study.claim()
            undo.pop_all()

        own_times = self._reading.timestamps or self._reading.sample
        crop = crop_text(self._reading.crop)
        warnings = model_warnings(spec, threshold, crop) + source.warnings(None if own_times else self._reading.fps)
        fitted = bundle.manifest.prefilter if prefilter else None
        if fitted and fitted.threshold != threshold:
            warnings.append(f"the prefilter is off: it was fitted at the threshold {fitted.threshold:.4g}")
            fitted = None
        if fitted and fitted.crop != crop:
            warnings.append("the prefilter is off: it was fitted with another --crop")
            fitted = None
        skip = self._position.skip
        if source.count == skip:
            progress.note("The study holds all of this recording already.")
        self.start = StartEvent(
            mode="stream" if realtime else "scan",
            model=bundle.manifest.network.name,
            backend=spec.backend.name,
            precision=spec.precision,
            device=spec.backend.processor(),
            threshold=threshold,
            fps=self._reading.fps,
            prefilter=fitted is not None,
            frames=max(source.count - skip, 0) if source.count is not None and not self._reading.sample else None,
            hashes=hashes(spec),
            warnings=warnings,
            resumed_after_s=self._position.gap_s,
            source=source.labels,
            source_id=identity,
            first_frame=skip + len(self._position.done),
            timing=self._reading.timing,
            release=version("hanet-edge"),
            live=source.live,
            address_id=source.address_id,
            crop=crop,
            continues=self._position.continues,
            changes=self._position.changes,
        )
        self._faults = Faults(self._position.time_s, live=source.live, period=period)
        self._tally = Tally(1000 * period if realtime else math.inf)
        self._scorer = Scorer(
            self._engine,
            threshold,
            prefilter=Prefilter(fitted.cuts, threshold, period, self.preprocessing.mask_share) if fitted else None,
            mask_diameter=self.preprocessing.mask_diameter,
            tally=self._tally,
            faults=self._faults,
            clock=self._clock,
            start=self._position,
        )
        self._scorer.announce = self._send
        self._mailbox = Mailbox(drops)
        if not realtime:
            self._scorer.look_ahead = lambda: self._mailbox.upcoming(MAX_BATCH - 1)
        self._intake = Intake(
            source, self._reading, self._mailbox, clock=self._clock, stop=self._stop, give_up_after=give_up_after
        )
        self._has_run = False
        self._listeners: list[Listener] = []
        self._to_record: queue.SimpleQueue[tuple[list[Entry], Picture | None] | SummaryEvent] = queue.SimpleQueue()
        self._to_show: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()

    def listen(self, listener: Listener) -> None:
        """Hear of each event once it is stored, with the latest picture, however slowly `events` is consumed."""
        self._listeners.append(listener)

    def end_finding(self, finding: int) -> None:
        """Call this when a reader marks a finding, so that later flags open a new one. Safe from any thread."""
        self._scorer.findings.marked(finding)

    def stop(self) -> None:
        """End the run after the frames that have already arrived. Safe from any thread or a signal handler."""
        self._stop.set()

    def events(self) -> Generator[Event, None, None]:
        """Run, once. The first event is `start` and the last is the summary."""
        if self._has_run:
            raise HanetError("a Monitor runs once")
        self._has_run = True
        left_open = self._position.left_open
        self._send(entries([self.start, *([left_open.model_copy(update={"state": "closed"})] if left_open else [])]))
        for job in (self._read, self._score, self._record):
            threading.Thread(target=self._guarded, args=(job,), name=f"hanet{job.__name__}", daemon=True).start()
        event: Event | BaseException | None = None
        try:
            while not isinstance(event, SummaryEvent):
                event = self._to_show.get()
                if isinstance(event, BaseException):
                    raise event
                yield event
        finally:
            self.stop()
            # A caller that leaves early still gets a study that ends with its summary.
            while not isinstance(event, SummaryEvent | BaseException):
                event = self._to_show.get()

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self._to_show.put(error)

    def _send(self, made: list[Entry]) -> None:
        if made:
            self._to_record.put((made, self._scorer.picture if self._listeners else None))

    def _read(self) -> None:
        self._intake.run(self.preprocessing, self._realtime, self._position.skip)

    def _score(self) -> None:
        faults, heard, live = self._faults, self._clock.now(), self._source.live
        seeking = self._position.skip > 0  # The frames that are passed over take time to decode.
        try:
            while not self._mailbox.finished:
                if self._stop.is_set():
                    self._mailbox.close()
                match self._mailbox.take(_TICK_S):
                    case Arrival() as arrival:
                        heard = self._clock.now() if self._source.watched else arrival.arrived
                        seeking = False
                        self._send(self._scorer.process(arrival))
                        self._intake.picture_is_dead = faults.picture_is_dead
                    case Outage(message=message):
                        self._send(entries([*faults.set("source_lost", True, message)]))
                    case None if (self._realtime or live) and not seeking:
                        quiet = self._clock.now() - heard
                        silent = faults.waited(quiet)
                        self._send(
                            (self._scorer.wait_until(faults.time_s + quiet) if live else []) + entries([*silent])
                        )
            end_s = round(faults.time_s + (self._clock.now() - heard if live else 0), 3)
        finally:
            self._engine.close()
        self._send(self._scorer.finish())
        self._to_record.put(self._tally.summary(self._intake.ended, end_s, faults.source_gaps))

    def _record(self) -> None:
        recorder, picture, summary = Recorder(self.study, self._faults), None, None
        while summary is None:
            batch: list[Entry] = []
            # Whatever has piled up goes into one transaction, so a slow disk falls no further behind.
            for _ in range(max(1, self._to_record.qsize())):
                if isinstance(item := self._to_record.get(), SummaryEvent):
                    summary = item
                else:
                    batch += item[0]
                    picture = item[1]
            for entry in batch:
                self._digest.add(entry.event, entry.utc)
            shown = recorder.record(batch) if batch else []
            if summary:
                shown += recorder.finish(self._digest.whole_study(summary))
            for listener in self._listeners:
                listener(shown, picture)
            for entry in shown:
                self._to_show.put(entry.event)
            if not self._realtime and summary is None:
                time.sleep(_GATHER_S)
