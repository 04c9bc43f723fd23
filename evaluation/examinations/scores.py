"""Running a recording through the pipeline once, and keeping all that any threshold or alarm rule could ask of it."""

import heapq
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ...edge import Bundle, HanetError, Progress, Reading, Source
from ...edge.backends import get_backend
from ...edge.bundle.manifest import Precision
from ...edge.bundle.profile import Profile
from ...edge.core.errors import counted, listing
from ...edge.core.progress import SILENT
from ...edge.imaging.descriptors import appearance, view
from ...edge.imaging.field import shown
from ...edge.imaging.frames import BLANK, Floats, Image, encode_jpeg, frame_hash, resize
from ...edge.inference.engines import EngineSpec
from ...edge.inference.running import InProcess
from ...edge.pipeline.batching import Outcome
from ...edge.pipeline.feed import Arrival, arrivals
from ...edge.pipeline.plan import plan_for
from ...edge.pipeline.scorer import Passing, Scorer
from ...edge.sources import Capture, SourceLostError
from ...edge.study.key_frames import THUMBNAIL
from ..metrics import Flags

CUT_SHORT = "it cannot be read to its end"
_VIEW = 36
_DRAWN = 150
_PICTURES, _PICTURE_EVERY = 300, 4
"""The highest-scoring frames keep a picture, but only the best of any few in a row."""


@dataclass(frozen=True)
class RecordingScores:
    """One entry for each frame, as far as `unfamiliar`."""

    times: Floats
    scores: Floats
    """NaN where there is none. A frame that the prefilter skips has one, since another threshold turns that off."""
    labels: NDArray[np.integer]
    """Places among the flagged classes."""
    views: Floats
    skipped: Flags
    unfamiliar: Flags
    pictured: NDArray[np.integer]
    pictures: NDArray[np.bytes_]
    problems: NDArray[np.str_]
    """What could not be read or scored. A blank frame is no problem."""
    appearances: Floats
    embeddings: Floats
    """Those two are of a draw of the frames, for a profile."""

    @classmethod
    def of(cls, times: Sequence[float], scores: Floats, views: Sequence[Floats | None]) -> "RecordingScores":
        """With no more than counting needs."""
        seen = np.array([np.zeros(_VIEW, np.float32) if each is None else each for each in views])
        unset, nothing = np.zeros(len(times), bool), (np.zeros(0, kind) for kind in (int, bytes, str, float, float))
        return cls(np.array(times), scores, unset.astype(int), seen, unset, unset, *nothing)

    @property
    def cut_short(self) -> bool:
        return any(problem.startswith(CUT_SHORT) for problem in self.problems.tolist())

    def padded(self, length: int, period: float) -> "RecordingScores":
        """With frames that have no score in the place of those that could not be read."""
        more = max(0, length - len(self.times))
        times = np.append(self.times, self.times[-1] + period * np.arange(1, more + 1))
        empty = {
            name: np.concatenate(
                [column := getattr(self, name), np.zeros_like(column, shape=(more, *column.shape[1:]))]
            )
            for name in ("labels", "views", "skipped", "unfamiliar")
        }
        return replace(self, times=times, scores=np.append(self.scores, np.full(more, np.nan)), **empty)

    def packed(self) -> bytes:
        np.savez_compressed(file := io.BytesIO(), **vars(self))
        return file.getvalue()

    @classmethod
    def load(cls, file: Path | IO[bytes]) -> "RecordingScores":
        with np.load(file) as stored:
            return cls(*(stored[field.name] for field in fields(cls)))

    def picture(self, frames: NDArray[np.intp]) -> tuple[int, bytes]:
        """The highest-scoring of these frames that has one, and its number."""
        if not len(places := np.flatnonzero(np.isin(self.pictured, frames))):
            return int(frames[0]), b""
        best = places[np.nan_to_num(self.scores[self.pictured[places]]).argmax()]
        return int(self.pictured[best]), bytes(self.pictures[best])


def _slot(random: np.random.Generator, index: int, held: int) -> int:
    """Reservoir sampling: every frame has the same chance of being among those drawn."""
    return held if held < _DRAWN else int(random.integers(index + 1))


@dataclass(frozen=True)
class ScoringJob:
    """Plain data, so that it can be sent to another machine that sees the same files."""

    bundle: Path
    backend: str
    precision: Precision
    processor: str
    threshold: float
    prefilter: bool
    profiles: tuple[Profile, ...]
    reading: Reading
    recording: Path
    lesions: Sequence[Sequence[int]]
    """The frames of each. The middle one keeps a picture."""

    def _captures(self, source: Source, bundle: Bundle) -> Iterator[Capture]:
        """Names and cases are refused beforehand. A training frame under another name shows only once it is read."""
        learnt = set(bundle.manifest.trained.frames)
        for index, capture in enumerate(source.captures(self.reading.period)):
            if learnt and capture.image is not None and frame_hash(capture.image) in learnt:
                frame = f"{capture.name or f'frame {index}'} of {self.recording.name}"
                raise HanetError(f"{frame} was used to train {bundle.path.name}: give recordings that are new to it")
            yield capture

    def run(self, progress: Progress = SILENT) -> bytes:
        bundle, source = Bundle(self.bundle), Source(self.recording)
        if self.precision != "fp32" and (here := get_backend(self.backend).processor()) != self.processor:
            engine = f"{self.backend} {self.precision.upper()}"
            raise HanetError(f"a worker has {here}, whose {engine} scores differ from those of {self.processor}")
        spec, asked = EngineSpec(bundle, get_backend(self.backend), self.precision), {"prefilter": self.prefilter}
        plan = plan_for(spec, **asked, threshold=self.threshold, reading=self.reading, trial=True, progress=progress)
        plan, pre = replace(plan, profiles=self.profiles), bundle.manifest.preprocessing
        rows: list[tuple[float, float, int, Floats, bool, bool]] = []
        problems, failed = list[str](), list[str]()
        gallery, random = _Gallery(self.lesions), np.random.default_rng(0)
        drawn: list[tuple[Floats, Floats | None]] = []

        def judged(scorer: Scorer) -> Iterator[Passing]:
            try:
                for arrival in arrivals(source, self.reading, pre, captures=self._captures(source, bundle)):
                    yield from scorer.process(arrival)
            except SourceLostError as error:
                problems.append(f"{CUT_SHORT}: {error}")
            yield from scorer.flush()

        with ExitStack() as opened:
            engines = [InProcess(opened.enter_context(spec.open(progress))) for spec in plan.engines]
            scorer = Scorer([plan.stages(iter(engines))], lambda news: None, batches=True, every_frame=True)
            for frame in progress.track(judged(scorer), f"Scoring {self.recording.name}", source.count):
                arrival, event = frame.arrival, frame.event
                assert event is not None
                outcome = frame.prepared[0].scored.outcome() if frame.prepared else Outcome("unreadable")
                score = math.nan if outcome.score is None else outcome.score
                if outcome.score is None and not (arrival.reason or "").startswith(BLANK):
                    failed.append(arrival.name or f"frame {arrival.index}")
                label = bundle.manifest.classes.flagged.index(outcome.label) if outcome.label else 0
                seen = np.zeros(_VIEW, np.float32) if arrival.small is None else view(arrival.small)
                rows.append((arrival.time_s, score, label, seen, event.status == "skipped", bool(event.unfamiliar)))
                gallery.add(arrival, score)
                if arrival.small is not None and (slot := _slot(random, arrival.index, len(drawn))) < _DRAWN:
                    drawn[slot : slot + 1] = [(appearance(arrival.small), outcome.embedding)]
        if not rows:
            raise HanetError(f"{self.recording} holds no frames")
        if failed:
            problems.append(f"{counted(len(failed), 'frame')} could not be read or scored: {listing(failed, 3)}")
        pictures = gallery.encoded(round(pre.mask_share * THUMBNAIL))
        columns = [*zip(*rows, strict=True), [*pictures], [*pictures.values()], problems]
        drawn = [drawn[place] for place in random.permutation(len(drawn))]
        columns += [[each for each, _ in drawn], [each for _, each in drawn if each is not None]]
        return RecordingScores(*map(np.array, columns)).packed()


class _Gallery:
    """The pictures that a report may need: of each lesion, and of the highest scores away from them."""

    def __init__(self, lesions: Sequence[Sequence[int]]) -> None:
        self._middles, self._inside = {span[len(span) // 2] for span in lesions}, {i for span in lesions for i in span}
        self._kept: dict[int, Image] = {}
        self._highest: list[tuple[float, int, Image]] = []
        self._best: tuple[float, int, Image] | None = None

    def _settle(self) -> None:
        if self._best and (len(self._highest) < _PICTURES or self._best[0] > self._highest[0][0]):
            push = heapq.heappush if len(self._highest) < _PICTURES else heapq.heapreplace
            push(self._highest, (*self._best[:2], resize(self._best[2], THUMBNAIL)))
        self._best = None

    def add(self, arrival: Arrival, score: float) -> None:
        if not arrival.index % _PICTURE_EVERY:
            self._settle()
        if arrival.frame is None:
            return
        if arrival.index in self._middles:
            self._kept[arrival.index] = resize(arrival.frame, THUMBNAIL)
        elif arrival.index not in self._inside and score > (self._best[0] if self._best else 0):
            self._best = score, arrival.index, arrival.frame

    def encoded(self, mask_diameter: int) -> dict[int, bytes]:
        self._settle()
        frames = self._kept | {index: frame for _, index, frame in self._highest}
        return {index: encode_jpeg(shown(frame, mask_diameter), 80) for index, frame in frames.items()}
