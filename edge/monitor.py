"""A run: one thread reads, one scores, one records, and the caller takes the events at its own pace."""

import math
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from .backends.base import Engine
from .bundle import Bundle
from .engines import EngineSpec, choose_engine
from .errors import HanetError
from .events import Event, StartEvent, SummaryEvent
from .faults import FAULT_AFTER_S, Faults
from .feed import LIVE_SCAN_WAITING, STREAM_WAITING, Clock, Mailbox, Reading, arrivals, paced
from .files import refuse_occupied
from .prefilter import Prefilter
from .progress import SILENT, Progress
from .recorder import Recorder
from .scorer import Scorer, Tally, entries
from .sources import Source, SourceLostError
from .study import Entry, Position, Study

_TICK_S = 0.2


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 < threshold <= 1:
        raise HanetError(f"--threshold is {threshold}; a score is a probability, so give a number above 0, up to 1")


def model_warnings(spec: EngineSpec, threshold: float) -> list[str]:
    manifest = spec.bundle.manifest
    tuned = spec.bundle.is_tuned_to(threshold)
    standing = spec.standing(threshold)
    return ["synthetic model"] * manifest.synthetic + ["untuned"] * (not tuned) + [standing] * (standing != "verified")


def _hashes(spec: EngineSpec) -> dict[str, str | None]:
    manifest = spec.bundle.manifest
    return {
        "checkpoint": manifest.checkpoint_sha256,
        "preprocessing": manifest.preprocessing.sha256,
        "graph": spec.graph_sha256,
        "calibration": manifest.calibration.used.sha256 if manifest.calibration and spec.precision == "int8" else None,
        "engine": spec.built().sha256,
        "tuning": manifest.threshold.used.sha256 if manifest.threshold else None,
    }


class Monitor:
    """Flags the frames of a source and records them in a study.

    With `realtime` a file is replayed at the capsule's rate and the oldest waiting frame gives way under overload;
    without, it runs as fast as the machine goes and drops nothing. Bad input is refused before the study is created.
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
        progress: Progress = SILENT,
        clock: Clock | None = None,
    ) -> None:
        check_threshold(threshold)
        threshold = bundle.threshold if threshold is None else threshold
        self._source, self._reading, self._clock = source, reading or Reading(), clock or Clock()
        self._realtime, self._preprocessing = realtime, bundle.manifest.preprocessing
        self._reading.check(source)
        resumed = Study(out) if resume else None
        if resumed is None:
            refuse_occupied(Path(out))

        spec = choose_engine(bundle, backend, precision, threshold, progress)
        self._engine = spec.open(progress)
        try:
            _warm_up(self._engine)
            source.connect()
            self._study = resumed or Study.create(out, title)
        except BaseException:
            self._engine.close()
            raise

        own_times = self._reading.timestamps or self._reading.sample
        warnings = model_warnings(spec, threshold) + source.warnings(None if own_times else self._reading.fps)
        fitted = bundle.manifest.prefilter if prefilter else None
        if fitted and fitted.threshold != threshold:
            warnings.append(f"the prefilter is off: it was fitted at the threshold {fitted.threshold:.4g}")
            fitted = None
        period = self._reading.period
        position = resumed.position(period) if resumed else Position()
        self.start = StartEvent(
            mode="stream" if realtime else "scan",
            model=bundle.manifest.network.name,
            backend=spec.backend.name,
            precision=spec.precision,
            device=spec.backend.processor(),
            threshold=threshold,
            fps=self._reading.fps,
            prefilter=fitted is not None,
            frames=None if self._reading.sample else source.count,
            hashes=_hashes(spec),
            warnings=warnings,
            resumed_after_s=position.gap_s,
        )
        self._faults, self._tally = Faults(), Tally(1000 * period if realtime else math.inf)
        self._scorer = Scorer(
            self._engine,
            threshold,
            prefilter=Prefilter(fitted.cuts, threshold, period, self._preprocessing.mask_share) if fitted else None,
            mask_diameter=self._preprocessing.mask_diameter,
            tally=self._tally,
            faults=self._faults,
            clock=self._clock,
            start=position,
        )
        self._mailbox = Mailbox(STREAM_WAITING if realtime else LIVE_SCAN_WAITING if source.live else None)
        self._stop = threading.Event()
        self._ended: Literal["end", "stopped", "interrupted", "source_lost"] = (
            "stopped" if source.live else "interrupted"
        )
        self._loss: str | None = None
        self._busy_since: float | None = None
        self._to_record: queue.SimpleQueue[list[Entry] | SummaryEvent] = queue.SimpleQueue()
        self._to_show: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()

    def stop(self) -> None:
        """End the run after the frames that have already arrived. Safe from any thread or a signal handler."""
        self._stop.set()

    def events(self) -> Generator[Event, None, None]:
        """Run, once. The first event is `start` and the last is the summary."""
        if self._stop.is_set():
            raise HanetError("this run has ended: a Monitor runs once")
        self._to_record.put(entries([self.start]))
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

    def _read(self) -> None:
        frames = arrivals(self._source, self._reading, self._preprocessing, self._clock)
        if self._realtime and not self._source.live:
            frames = paced(frames, self._clock, self._stop)
        try:
            for arrival in frames:
                if self._stop.is_set():
                    return
                self._mailbox.put(arrival)
            if not self._stop.is_set():
                self._ended = "end"
        except SourceLostError as error:
            self._ended, self._loss = "source_lost", str(error)
        finally:
            self._mailbox.close()

    def _score(self) -> None:
        heard, time_s = self._clock.now(), 0.0
        try:
            while not self._mailbox.finished:
                if self._stop.is_set():
                    self._mailbox.close()
                if arrival := self._mailbox.take(_TICK_S):
                    heard, time_s, self._busy_since = arrival.arrived, arrival.time_s, self._clock.now()
                    self._to_record.put(entries([*self._faults.set("silent", False)]) + self._scorer.process(arrival))
                    self._busy_since = None
                elif self._realtime or self._source.live:
                    quiet = self._clock.now() - heard
                    silent = self._faults.set("silent", quiet >= max(FAULT_AFTER_S, 2 * self._reading.period))
                    closed = self._scorer.wait_until(time_s + quiet) if self._source.live else []
                    if silent or closed:
                        self._to_record.put(closed + entries([*silent]))
        finally:
            with suppress(Exception):  # A GPU that has failed its frames may fail its clean-up too.
                self._engine.close()
        lost = self._faults.set("source_lost", self._loss is not None, self._loss)
        self._to_record.put(self._scorer.finish() + entries([*lost]))
        self._to_record.put(self._tally.summary(self._ended))

    def _record(self) -> None:
        """Also watches the scorer, which cannot report that it is stuck."""
        recorder = Recorder(self._study, self._faults)
        while True:
            batch: list[Entry] = []
            try:
                item = self._to_record.get(timeout=_TICK_S)
                # Whatever has piled up goes into one transaction, so a slow disk falls no further behind.
                while isinstance(item, list):
                    batch += item
                    item = self._to_record.get_nowait()
            except queue.Empty:
                item = []
            since = self._busy_since
            if since is not None and self._clock.now() - since >= FAULT_AFTER_S:
                batch += entries([*self._faults.set("engine", True)])
            shown = recorder.record(batch) if batch else []
            for event in shown + (recorder.finish(item) if isinstance(item, SummaryEvent) else []):
                self._to_show.put(event)
            if isinstance(item, SummaryEvent):
                return


def _warm_up(engine: Engine) -> None:
    """The first runs compile kernels and fill caches. They must not be the patient's first frames."""
    for _ in range(2):
        engine.infer(np.full((1, engine.size, engine.size, 3), 128, np.uint8))
