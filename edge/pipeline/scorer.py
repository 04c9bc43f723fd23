"""The path of one frame, from its arrival to its events."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..core.clock import Clock, utc_now
from ..imaging.descriptors import view
from ..imaging.frames import Image
from ..study.database import Entry, entries
from ..study.events import FaultEvent, FaultKind, FindingEvent, FrameEvent
from ..study.key_frames import KeyFrameSelector
from ..study.pictures import Picture
from .alarm import Alarm
from .batching import Batcher, Outcome, Request, RunningModel
from .familiarity import Familiarity
from .faults import Faults
from .feed import Arrival
from .findings import Findings
from .merging import ModelResult, leading, merged
from .prefilter import Prefilter
from .screen import Screen
from .tally import Tally

_LEAST_SPAN = 16
_MOST_HELD_BYTES = 128 << 20


class Stages(NamedTuple):
    """Those that decide one model's flags. A plan makes them."""

    model: RunningModel
    alarm: Alarm
    familiarity: Familiarity
    prefilter: Prefilter | None = None
    screen: Screen | None = None
    name: str = ""
    """Of one model among several."""


class Prepared(NamedTuple):
    """A frame as one model sees it."""

    small: Image
    moved: bool
    """It cannot be a view at rest."""
    screened: Request | None
    scored: Request


@dataclass
class Passing:
    """A frame on its way."""

    arrival: Arrival
    prepared: list[Prepared]
    """For each model, if it has a picture."""
    event: FrameEvent | None = None

    @property
    def bytes(self) -> int:
        return 0 if self.arrival.full is None else self.arrival.full.size


class Scorer:
    """Gives every frame exactly one status. Its decisions depend on the frames and their times, never on the clock.

    With `batches`, `process` holds frames back until their batch is sent, or until `flush`. With `every_frame`, those
    that will be skipped join the batches too, for a caller that wants their scores.
    """

    def __init__(
        self,
        models: Sequence[Stages],
        record: Callable[[list[Entry]], object],
        *,
        faults: Faults | None = None,
        first_finding: int = 1,
        key_frames: KeyFrameSelector | None = None,
        late_ms: float = math.inf,
        clock: Clock | None = None,
        batches: bool = False,
        every_frame: bool = False,
    ) -> None:
        self.models, self.record, self.key_frames, self.clock = models, record, key_frames, clock or Clock()
        self.faults, self.tally, ids = faults or Faults(), Tally(late_ms), itertools.count(first_finding)
        self.findings = [Findings(ids) for _ in models]
        self._batches, self._every_frame, self._held_bytes = batches, every_frame, 0
        self._before: list[Image | None] = [None] * len(models)
        self._batchers: list[Batcher[Passing]] = []
        for place, stages in enumerate(models if batches else ()):
            if stages.screen:
                self._add_batcher(stages.screen.model, partial(self._probably_screened, place))
            self._add_batcher(stages.model, partial(self._probably_scored, place))

    def _add_batcher(self, model: RunningModel, wanted: Callable[[Passing], Request | None]) -> None:
        most = model.engine.ready()
        self._batchers.append(Batcher(most, max(most, _LEAST_SPAN), lambda f: wanted(f) if f.prepared else None))

    @staticmethod
    def _probably_screened(place: int, frame: Passing) -> Request | None:
        return own.screened if (own := frame.prepared[place]).moved else None

    def _probably_scored(self, place: int, frame: Passing) -> Request | None:
        own, screen = frame.prepared[place], self.models[place].screen
        if self._every_frame:
            return own.scored
        cleared = own.moved and screen and own.screened and screen.may_skip(own.screened.outcome())
        return own.scored if own.moved and not cleared else None

    def _prepared(self, place: int, frame: Image, small: Image) -> Prepared:
        stages, before, self._before[place] = self.models[place], self._before[place], small
        moved = self._batches and (not stages.prefilter or stages.prefilter.surely_moved(before, small))
        screened = Request(stages.screen.model, frame) if stages.screen else None
        return Prepared(small, moved, screened, Request(stages.model, frame))

    def process(self, arrival: Arrival) -> list[Passing]:
        """Returns the frames that have now been judged."""
        frame = Passing(arrival, [self._prepared(place, *own) for place, own in enumerate(arrival.views)])
        frames, self._held_bytes = [frame], self._held_bytes + frame.bytes
        for batcher in self._batchers:
            frames = batcher.add(frames)
        judged = list(map(self._judge, frames))
        return judged + self.flush() if self._held_bytes > _MOST_HELD_BYTES else judged

    def flush(self) -> list[Passing]:
        frames: list[Passing] = []
        for batcher in self._batchers:
            frames = batcher.add(frames) + batcher.flush()
        return list(map(self._judge, frames))

    def close_findings(self, time_s: float = math.inf) -> list[FindingEvent]:
        """Those that have had no flag for long enough by then."""
        return [event for own in self.findings for event in own.wait_until(time_s)]

    def _result(self, place: int, frame: Passing) -> ModelResult:
        stages, arrival = self.models[place], frame.arrival
        outcome, unfamiliar = Outcome("dropped" if arrival.dropped else "unreadable", arrival.reason), None
        if own := frame.prepared[place] if frame.prepared else None:
            unfamiliar, reason = stages.familiarity.of_picture(own.small), None
            if stages.prefilter:
                reason = stages.prefilter.skip(own.small, arrival.time_s, self.findings[place].open is not None)
            if stages.screen and own.screened and not (reason or unfamiliar):
                reason = stages.screen.skip(own.screened.outcome())
            if reason and not unfamiliar:
                outcome = Outcome("skipped", reason)
            else:
                outcome = own.scored.outcome(partial(self._engine_failed, stages.name))
            unfamiliar = unfamiliar or stages.familiarity.of_embedding(outcome.embedding)
        if stages.prefilter and outcome.status != "skipped":
            stages.prefilter.observe(outcome.score, trusted=not unfamiliar)
        flagged = stages.alarm.update(outcome.score, outcome.status == "skipped")
        return ModelResult(outcome, flagged, unfamiliar, stages.alarm.threshold, stages.name)

    def _engine_failed(self, name: str, reason: str) -> None:
        self.record(entries(self.faults.of_model("engine", name, reason)))

    def _model_faults(self, results: Sequence[ModelResult]) -> list[FaultEvent]:
        troubles: list[tuple[FaultKind, str, str | None]] = []
        for stages, result in zip(self.models, results, strict=True):
            if result.outcome.status in ("scored", "failed"):
                troubles.append(("engine", stages.name, result.outcome.reason))
            if stages.screen:
                stages.screen.observe(result)
                troubles.append(("screen", stages.name, stages.screen.trouble))
        return [event for trouble in troubles for event in self.faults.of_model(*trouble)]

    def _judge(self, frame: Passing) -> Passing:
        arrival, self._held_bytes = frame.arrival, self._held_bytes - frame.bytes
        self.record(entries(self.faults.arrived(arrival.time_s, arrival.overdue)))
        results, findings = [self._result(place, frame) for place in range(len(self.models))], []
        for place, (own, result) in enumerate(zip(self.findings, results, strict=True)):
            score, seen = (result.score, view(frame.prepared[place].small)) if result.flagged else (None, None)
            findings += own.update(arrival.index, arrival.time_s, score, seen, result.outcome.label or "")
        flags = {str(each.outcome.label): each.outcome for each in results if each.flagged and each.name}
        event = frame.event = FrameEvent(
            **merged(results),
            flags={label: float(outcome.score or 0) for label, outcome in flags.items()} or None,
            index=arrival.index,
            time_s=arrival.time_s,
            name=arrival.name,
            latency_ms=round(1000 * (self.clock.now() - arrival.arrived), 1),
            checksum=arrival.checksum,
            written=arrival.written,
        )
        cam, cams = leading(results).outcome.cam, {label: o.cam for label, o in flags.items() if o.cam is not None}
        picture = None if arrival.frame is None else Picture(event.index, arrival.frame, cam, arrival.full, cams)
        opened = (own.open for own in self.findings)
        key_frames, kept = self.key_frames.choose(picture, *opened) if self.key_frames else ([], [])
        faults = self.faults.picture(arrival) + self.faults.judged(event) + self._model_faults(results)
        self.tally.add(event, arrival.lit, findings)
        self.record([Entry(event, utc_now(), key_frames, kept, picture), *entries([*findings, *faults])])
        return frame
