"""One contender, loaded, with the product's own path from a video to a stored event. Its stages run one by one."""

import itertools
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import psutil

from ..edge import FrameEvent, HanetError, Reading, Source, Study
from ..edge.bundle.manifest import Classes, Preprocessing
from ..edge.bundle.prefilter_records import PrefilterLimits
from ..edge.bundle.profile import Profile
from ..edge.core.clock import Clock
from ..edge.imaging.frames import Image
from ..edge.inference.supervisor import Supervisor
from ..edge.inference.worker import Job, Worker
from ..edge.pipeline.alarm import Alarm
from ..edge.pipeline.batching import RunningModel
from ..edge.pipeline.familiarity import Familiarity
from ..edge.pipeline.feed import arrivals
from ..edge.pipeline.prefilter import Prefilter
from ..edge.pipeline.scorer import Scorer, Stages
from ..edge.sources import Capture
from ..edge.study import Entry
from ..edge.study.key_frames import KeyFrameSelector
from .power import Meter, gpu_megabytes, mean_watts
from .results import Latency, Speed, Timing

_OUR_OWN = ("prefilter", "handover", "store")
_NEVER_SKIPS = PrefilterLimits(local_change=0, global_change=0, guard_band=1e9)
_MOST_UNREADABLE = 200


class _TimedPrefilter(Prefilter):
    seconds = 0.0

    def skip(self, small: Image, time_s: float, finding_open: bool) -> str | None:
        start = time.perf_counter()
        reason = super().skip(small, time_s, finding_open)
        self.seconds = time.perf_counter() - start
        return reason


class TimedPipeline(ExitStack):
    """A rival is charged for decoding, preparing and its engine alone: it has no prefilter, and stores nothing."""

    def __init__(self, source: Source, meter: Meter | None, rival: bool) -> None:
        super().__init__()
        self._source, self._meter, self._rival = source, meter, rival
        self._taken: defaultdict[float, list[dict[str, float]]] = defaultdict(list)
        """By period: each timed frame's seconds in each stage."""
        self._decode_s = self._startup_s = self._memory_mb = 0.0
        self._rates: list[float] = []
        self._entries: list[Entry] = []

    def load(self, job: Job, preprocessing: Preprocessing, profiles: Iterable[Profile] = ()) -> None:
        start = time.perf_counter()
        self.engine = Supervisor(lambda: Worker(job), realtime=False, waits=True, clock=Clock(), stop=threading.Event())
        self.callback(self.engine.close)
        self.engine.ready()
        assert self.engine.worker is not None
        self._worker, self._startup_s = self.engine.worker, time.perf_counter() - start
        self._prefilter = _TimedPrefilter(_NEVER_SKIPS, 1.0, 0.5, preprocessing.mask_share)
        stages = Stages(RunningModel(self.engine, Classes()), Alarm(1.0), Familiarity(profiles), self._prefilter)
        self._scorer = Scorer(stages, self._entries.extend, key_frames=KeyFrameSelector(0))
        self._study = Study.create(self.enter_context(tempfile.TemporaryDirectory()))
        self.callback(self._study.close)
        self._arrivals = arrivals(self._source, Reading(), preprocessing, captures=self._round_and_round())

    def _round_and_round(self) -> Iterator[Capture]:
        start = time.perf_counter()
        while True:
            for capture in self._source.captures():
                self._decode_s = time.perf_counter() - start
                yield capture
                start = time.perf_counter()

    def _frame(self) -> dict[str, float]:
        for _ in range(_MOST_UNREADABLE):
            start = time.perf_counter()
            if (arrival := next(self._arrivals)).frame is not None:
                break
        prepared = time.perf_counter()
        self._entries.clear()
        self._scorer.process(arrival)
        scored = time.perf_counter()
        self._study.append(self._entries)
        stored, worker = time.perf_counter(), self._worker
        if failed := [e.event for e in self._entries if isinstance(e.event, FrameEvent) and e.event.status != "scored"]:
            raise HanetError(str(failed[0].reason))
        stages = {
            "decode": self._decode_s,
            "prepare": prepared - start - self._decode_s + worker.preparing_s,
            "prefilter": self._prefilter.seconds,
            "engine": worker.engine_s,
            "handover": scored - prepared - self._prefilter.seconds - worker.engine_s - worker.preparing_s,
            "store": stored - scored,
        }
        return {name: seconds for name, seconds in stages.items() if not (self._rival and name in _OUR_OWN)}

    def turn(self, frames: int, period: float) -> None:
        """With a period of 0, back to back. The first frame refills the caches, and is not counted."""
        self._paced_frame(period)
        self._taken[period] += [self._paced_frame(period) for _ in range(frames)]

    def _paced_frame(self, period: float) -> dict[str, float]:
        due, stages = time.perf_counter() + period, self._frame()
        time.sleep(max(0.0, due - time.perf_counter()))
        return stages

    def _timing(self, period: float) -> Timing:
        """Power is measured now, in a run of its own: a fast engine's turn is over before a meter has noticed it."""

        def work(seconds: float) -> int:
            end, frames = time.perf_counter() + seconds, 0
            while not frames or time.perf_counter() < end:
                self._paced_frame(period)
                frames += 1
            return frames

        frames, power = self._taken[period], mean_watts(self._meter, work) if self._meter else None
        return Timing(
            frames=len(frames),
            engine_ms=Latency.of([frame["engine"] for frame in frames]),
            event_ms=Latency.of([sum(frame.values()) for frame in frames]),
            stages_ms={name: round(1000 * statistics.median(each[name] for each in frames), 3) for name in frames[0]},
            watts=round(power[0], 2) if power else None,
            joules_per_frame=round(power[1], 4) if power else None,
        )

    def time_a_batch(self) -> None:
        """The bare engine on a full batch. Its memory is read first, since `stream` sends none."""
        self._memory_mb = self._memory_mb or round(psutil.Process(self._worker.pid).memory_info().rss / 1e6)
        frames = (arrival.frame for arrival in self._arrivals if arrival.frame is not None)
        batch = list(itertools.islice(frames, self._worker.max_batch))
        for _ in range(1 if self._rates else 2):
            self.engine.submit(batch)()
        self._rates.append(len(batch) / self._worker.engine_s)

    def speed(self, group: int) -> Speed:
        return Speed(
            back_to_back=self._timing(0),
            paced=self._timing(max(self._taken)),
            frames_per_s=round(statistics.median(self._rates), 2),
            batch=self._worker.max_batch,
            startup_s=round(self._startup_s, 2),
            memory_mb=self._memory_mb,
            gpu_memory_mb=gpu_megabytes(self._worker.pid),
            heat=group,
        )
