"""One contender in a running `Monitor`, which is given its frames by turns. Times are from decoding to the event."""

import itertools
import math
import queue
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from ..edge import FrameEvent, HanetError, Monitor, Reading, Source
from ..edge.backends.base import Prediction
from ..edge.core.clock import Clock
from ..edge.imaging.frames import Image
from ..edge.inference.running import Answer
from ..edge.inference.supervisor import Supervisor
from ..edge.inference.worker import Job, Worker
from ..edge.pipeline.plan import Plan
from ..edge.sources import Capture
from ..edge.sources.base import Part
from .power import Meter, gpu_megabytes, mean_watts
from .results import Latency, Speed, Timing

_MOST_UNREADABLE = 200


class _Replay(Part):
    """A recording, round and round. It decodes each frame when it is told to, as a live source would get it."""

    label, live = "bench", True

    def __init__(self, source: Source) -> None:
        self._source, self.go_on, self.decoded = source, queue.SimpleQueue[bool](), 0.0

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        frames = (capture for _ in itertools.count() for capture in self._source.captures())
        while self.go_on.get():
            capture, self.decoded = next(frames), time.perf_counter()
            yield capture


class _Replayed(Source):
    def __init__(self, replay: _Replay) -> None:
        self._consist_of([replay])


class _WatchedEngine(Supervisor):
    """It notes when a frame went in and came out."""

    sent = answered = 0.0
    latest: Sequence[Image] = ()

    def submit(self, frames: list[Image]) -> Answer:
        self.sent, self.latest = time.perf_counter(), frames
        pending = super().submit(frames)

        def answer() -> Prediction:
            prediction, self.answered = pending(), time.perf_counter()
            return prediction

        return answer


def median_between(turns: Sequence[Sequence[float]]) -> tuple[float, float]:
    """A 95% interval. Frames of one turn meet the same load, so it is over the turns' medians, if there are several."""
    from scipy.stats import t

    logs = np.log([statistics.median(turn) for turn in turns] if len(turns) > 1 else turns[0])
    reach = t.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs)) if len(logs) > 1 else 1.0
    median = statistics.median(itertools.chain(*turns))
    return median * math.exp(-reach), median * math.exp(reach)


class TimedMonitor(ExitStack):
    """Nothing is skipped or flagged, so that every contender has the same work."""

    def __init__(self, source: Source, meter: Meter | None) -> None:
        super().__init__()
        self._replay, self._meter = _Replay(source), meter
        self._taken: defaultdict[float, list[list[dict[str, float]]]] = defaultdict(list)
        """By period, turn and frame: the seconds in each stage."""
        self._startup_s = self._memory_mb = 0.0
        self._rates: list[float] = []
        self.engines, self._workers = list[_WatchedEngine](), list[Worker]()

    def load(self, jobs: Sequence[Job], plans: Sequence[Plan]) -> None:
        """Each job stands for a plan's engine."""
        start, stop = time.perf_counter(), threading.Event()
        for job in jobs:
            engine = _WatchedEngine(partial(Worker, job), realtime=False, waits=True, clock=Clock(), stop=stop)
            self.callback(engine.close)
            engine.ready()
            assert engine.worker is not None
            self.engines.append(engine)
            self._workers.append(engine.worker)
        self._startup_s, engines = time.perf_counter() - start, iter(self.engines)
        plans = [replace(p, threshold=1.0, reading=Reading(), alarm=None, prefilter=None, screen=None) for p in plans]
        study = Path(self.enter_context(tempfile.TemporaryDirectory()))
        monitor = Monitor(plans, _Replayed(self._replay), study, realtime=True, open_engine=lambda *_: next(engines))
        self._events: Iterator[object] = self.enter_context(monitor).events()
        self.callback(self._replay.go_on.put, False)
        next(self._events)

    def _frame(self) -> dict[str, float]:
        for _ in range(_MOST_UNREADABLE):
            start = time.perf_counter()
            self._replay.go_on.put(True)
            event = next((event for event in self._events if isinstance(event, FrameEvent)), None)
            if event is None or event.status != "unreadable":
                break
        shown, sent, answered = time.perf_counter(), self.engines[0].sent, self.engines[-1].answered
        engine_s, preparing_s = sum(w.engine_s for w in self._workers), sum(w.preparing_s for w in self._workers)
        if event is None or event.status != "scored":
            raise HanetError(str(event.reason) if event else "the source was lost")
        return {
            "decode": self._replay.decoded - start,
            "prepare": sent - self._replay.decoded + preparing_s,
            "engine": engine_s,
            "handover": answered - sent - engine_s - preparing_s,
            "store": shown - answered,
        }

    def turn(self, frames: int, period: float) -> None:
        """With a period of 0, back to back. The first frame refills the caches, and is not counted."""
        self._paced_frame(period)
        self._taken[period].append([self._paced_frame(period) for _ in range(frames)])

    def _paced_frame(self, period: float) -> dict[str, float]:
        due, stages = time.perf_counter() + period, self._frame()
        time.sleep(max(0.0, due - time.perf_counter()))
        return stages

    def median_between(self, period: float) -> tuple[float, float]:
        """In milliseconds."""
        return median_between([[1000 * sum(frame.values()) for frame in turn] for turn in self._taken[period]])

    def timing(self, period: float) -> Timing:
        """Power is measured now, in a run of its own: a fast engine's turn is over before a meter has noticed it."""

        def work(seconds: float) -> int:
            end, frames = time.perf_counter() + seconds, 0
            while not frames or time.perf_counter() < end:
                self._paced_frame(period)
                frames += 1
            return frames

        frames = [frame for turn in self._taken[period] for frame in turn]
        power = mean_watts(self._meter, work) if self._meter else None
        return Timing(
            frames=len(frames),
            engine_ms=Latency.of([frame["engine"] for frame in frames]),
            event_ms=Latency.of([sum(frame.values()) for frame in frames]),
            stages_ms={name: round(1000 * statistics.median(each[name] for each in frames), 3) for name in frames[0]},
            median_between_ms=self.median_between(period),
            watts=round(power[0], 2) if power else None,
            joules_per_frame=round(power[1], 4) if power else None,
        )

    def time_a_batch(self) -> None:
        """The bare engine on a full batch. Its memory is read first, since `stream` sends none."""
        resident = (psutil.Process(worker.pid).memory_info().rss for worker in self._workers)
        self._memory_mb = self._memory_mb or round(sum(resident) / 1e6)
        for engine, worker in zip(self.engines, self._workers, strict=True):
            for _ in range(1 if self._rates else 2):
                engine.submit([engine.latest[0]] * worker.max_batch)()
        self._rates.append(1 / sum(worker.engine_s / worker.max_batch for worker in self._workers))

    def speed(self, group: int) -> Speed:
        return Speed(
            back_to_back=self.timing(0),
            paced=self.timing(max(self._taken)),
            frames_per_s=round(statistics.median(self._rates), 2),
            batch=self._workers[0].max_batch,
            startup_s=round(self._startup_s, 2),
            memory_mb=self._memory_mb,
            gpu_memory_mb=sum(gpu_megabytes(worker.pid) or 0 for worker in self._workers) or None,
            heat=group,
        )
