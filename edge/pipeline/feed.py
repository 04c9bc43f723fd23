"""Getting frames from a source to the scorer: their times, their pace, and what gives way under overload."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from ..bundle.model import Preprocessing
from ..core.clock import Clock
from ..core.errors import HanetError
from ..core.machine import cpu_count
from ..imaging.frames import Crop, Image, blank_reason, cropped, full_size, lit_pixels
from ..sources import Capture, Source, SourceLostError
from ..sources.base import OVERLOAD

_LIT_EVERY = 4
"""The lit field is the capsule's own shape, so its share need not be measured on every frame."""
_MOST_THREADS = 4


@dataclass(frozen=True)
class Reading:
    """How a source's pictures and times are read."""

    fps: float = 2.0
    crop: Crop | None = None
    timestamps: bool = False
    """Use a file's own times, for capsules with a varying rate."""
    sample: bool = False
    """Take one frame a period, for a screen grabber that repeats each capture."""

    def __post_init__(self) -> None:
        if not 0.01 <= self.fps <= 1000:
            raise HanetError(f"--fps is {self.fps}; expected a capture rate between 0.01 and 1000")

    @property
    def period(self) -> float:
        return 1 / self.fps

    @property
    def timing(self) -> str:
        """The options that decide which frames there are, and their times."""
        return f"--fps {self.fps:g}" + "".join(f" --{flag}" for flag in ("timestamps", "sample") if getattr(self, flag))

    def lost_s(self, error: SourceLostError) -> float | None:
        """What is missing from a recording's end, on the study's clock."""
        if self.timestamps or self.sample:
            return error.seconds
        return None if error.frames is None else error.frames / self.fps

    def check(self, source: Source) -> None:
        if self.sample and source.pushed:
            raise HanetError("--sample does not go with pushed frames, since each gets an event: push fewer")
        if (self.timestamps or self.sample) and not source.has_timestamps:
            raise HanetError("--timestamps and --sample need a video or a live source: images carry no times")
        if self.crop and (first := source.first_picture()) is not None:
            self.crop.apply(first)


@dataclass(frozen=True)
class Arrival:
    """A prepared frame, or why there is none."""

    index: int
    time_s: float
    name: str | None
    arrived: float
    suspect: bool = False
    checksum: str | None = None
    written: float | None = None
    overdue: bool = False
    views: Sequence[tuple[Image, Image]] = ()
    """For each model: its frame, and the small copy of that."""
    reason: str | None = None
    dropped: bool = False
    lit: tuple[int, int] = (0, 0)
    full: Image | None = None
    """What `frame` shows, at the source's own size."""

    @property
    def frame(self) -> Image | None:
        return self.views[0][0] if self.views else None

    @property
    def small(self) -> Image | None:
        return self.views[0][1] if self.views else None


def _prepared(arrival: Arrival, capture: Capture, models: Sequence[Preprocessing], crop: Crop | None) -> Arrival:
    if capture.image is None:
        return replace(arrival, reason=capture.reason, dropped=capture.reason == OVERLOAD)
    try:
        image = cropped(capture.image, crop)
    except HanetError as error:
        return replace(arrival, reason=str(error))
    views = []
    for own in models:
        # A decoder pads its rows, and `prepare` would copy a frame that is the right size already just to drop that.
        frame = image if image.shape[:2] == (own.size,) * 2 else own.prepare(image)
        views.append((frame, small := own.small_copy(frame)))
        if reason := blank_reason(small, own.mask_share):
            return replace(arrival, reason=reason)
    narrowest = min((own.mask_share for own in models if own.mask_diameter), default=0)
    lit = (0, 0) if arrival.index % _LIT_EVERY else lit_pixels(image, narrowest)
    return replace(arrival, views=views, lit=lit, full=full_size(image))


def prepared_frames(captures: Iterator[Capture], preprocessing: Preprocessing, crop: Crop | None) -> Iterator[Arrival]:
    """For work that needs no times."""
    for index, capture in enumerate(captures):
        yield _prepared(Arrival(index, 0, capture.name, 0), capture, [preprocessing], crop)


def arrivals(
    source: Source,
    reading: Reading,
    preprocessing: Preprocessing | Sequence[Preprocessing],
    clock: Clock | None = None,
    *,
    captures: Iterator[Capture] | None = None,
    skip: int = 0,
    hurry: Callable[[], bool] | None = None,
) -> Iterator[Arrival]:
    """Every frame of a source, timed and prepared for one model or several, as fast as it can be read.

    `captures` stands for the source's own. After `skip` frames, indices start at 0 and times at the last one skipped.
    While `hurry` says so, other threads prepare a frame as later ones are decoded. No live frame may wait for those.
    """
    timed = _timed(source, reading, clock or Clock(), captures or source.captures(reading.period), skip)
    models = [preprocessing] if isinstance(preprocessing, Preprocessing) else preprocessing
    jobs = (partial(_prepared, arrival, capture, models, reading.crop) for arrival, capture in timed)
    return _on_threads(jobs, hurry) if hurry else (job() for job in jobs)


def _on_threads(jobs: Iterator[Callable[[], Arrival]], hurry: Callable[[], bool]) -> Iterator[Arrival]:
    """Beside an engine that fills every core, more threads would only add work."""
    threads, pending = min(cpu_count(), _MOST_THREADS), deque[Future[Arrival]]()

    def finished(leaving: int = 0) -> Iterator[Arrival]:
        while len(pending) > leaving:
            yield pending.popleft().result()

    with ThreadPoolExecutor(threads, "hanet") as pool:
        try:
            for job in jobs:
                if hurry():
                    pending.append(pool.submit(job))
                    yield from finished(leaving=2 * threads)
                else:
                    yield from finished()
                    yield job()
        except (HanetError, OSError):  # The frames before a damaged end still count.
            yield from finished()
            raise
        yield from finished()


def _timed(
    source: Source, reading: Reading, clock: Clock, captures: Iterator[Capture], skip: int
) -> Iterator[tuple[Arrival, Capture]]:
    index, last_slot, began, origin, time_s = 0, -1, clock.now(), 0.0, -reading.period
    for capture in captures:
        now = max(began, clock.now() - capture.waited_s)
        if source.live and not (source.watched or source.pushed):
            time_s = max(time_s, now - began)  # A codec may send frames in another order than it shows them.
        elif source.live or reading.timestamps or reading.sample:
            time_s = capture.timestamp or 0.0
        else:
            time_s = index / reading.fps
        if reading.sample:
            slot = math.floor(time_s * reading.fps + 1e-6)
            if slot == last_slot and capture.image is not None:
                continue
            last_slot = last_slot if capture.image is None else slot
        if index < skip:
            origin = time_s
        else:
            facts = capture.suspect, capture.checksum, capture.written, capture.overdue
            yield Arrival(index - skip, round(time_s - origin, 6), capture.name, now, *facts), capture
        index += 1


def paced(recorded: Iterator[Arrival], clock: Clock, stop: threading.Event) -> Iterator[Arrival]:
    """Replay a recording at its own rate. Every frame is due at a time counted from the first, so nothing drifts."""
    start = None
    for arrival in recorded:
        start = clock.now() - arrival.time_s if start is None else start
        clock.wait_until(start + arrival.time_s, stop)
        yield replace(arrival, arrived=start + arrival.time_s)
