"""The path of one frame, from its arrival to its events."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..core.clock import Clock, utc_now
from ..imaging.descriptors import view
from ..imaging.frames import Image
from ..study.database import Entry, entries
from ..study.events import FrameEvent
from ..study.key_frames import KeyFrameSelector
from ..study.pictures import Picture
from .alarm import Alarm
from .batching import Batcher, Outcome, Request, RunningModel
from .familiarity import Familiarity
from .faults import Faults
from .feed import Arrival
from .findings import Findings
from .prefilter import Prefilter
from .screen import Screen
from .tally import Tally

_LEAST_SPAN = 16
_MOST_HELD_BYTES = 128 << 20


class Stages(NamedTuple):
    """Those that decide a flag. A plan makes them."""

    model: RunningModel
    alarm: Alarm
    familiarity: Familiarity
    prefilter: Prefilter | None = None
    screen: Screen | None = None


@dataclass
class Passing:
    """A frame on its way. One with no picture has no request."""

    arrival: Arrival
    moved: bool = False
    """It cannot be a view at rest."""
    screened: Request | None = None
    scored: Request | None = None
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
        stages: Stages,
        record: Callable[[list[Entry]], object],
        *,
        faults: Faults | None = None,
        findings: Findings | None = None,
        key_frames: KeyFrameSelector | None = None,
        late_ms: float = math.inf,
        clock: Clock | None = None,
        batches: bool = False,
        every_frame: bool = False,
    ) -> None:
        self.model, self.alarm, self.familiarity, self.prefilter, self.screen = stages
        self.record, self.key_frames, self.clock = record, key_frames, clock or Clock()
        self.faults, self.findings, self.tally = faults or Faults(), findings or Findings(), Tally(late_ms)
        self._batches, self._every_frame, self._held_bytes = batches, every_frame, 0
        self._before: Image | None = None
        self._batchers: list[Batcher[Passing]] = []
        if batches and self.screen:
            self._add_batcher(self.screen.model, lambda frame: frame.screened if frame.moved else None)
        if batches:
            self._add_batcher(self.model, self._probably_scored)

    def _add_batcher(self, model: RunningModel, wanted: Callable[[Passing], Request | None]) -> None:
        most = model.engine.ready()
        self._batchers.append(Batcher(most, max(most, _LEAST_SPAN), wanted))

    def _probably_scored(self, frame: Passing) -> Request | None:
        if self._every_frame:
            return frame.scored
        cleared = frame.moved and self.screen and frame.screened and self.screen.may_skip(frame.screened.outcome())
        return frame.scored if frame.moved and not cleared else None

    def process(self, arrival: Arrival) -> list[Passing]:
        """Returns the frames that have now been judged."""
        frame = Passing(arrival)
        if arrival.frame is not None:
            frame.scored = Request(self.model, arrival.frame)
            frame.screened = Request(self.screen.model, arrival.frame) if self.screen else None
            frame.moved = self._batches and (
                not self.prefilter or self.prefilter.surely_moved(self._before, arrival.small)
            )
            self._before = arrival.small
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

    def _judge(self, frame: Passing) -> Passing:
        arrival, self._held_bytes = frame.arrival, self._held_bytes - frame.bytes
        self.record(entries(self.faults.arrived(arrival.time_s, arrival.overdue)))
        unfamiliar = self.familiarity.of_picture(arrival.small)
        if frame.scored is None:
            outcome = Outcome("dropped" if arrival.dropped else "unreadable", arrival.reason)
        else:
            outcome = self._skipped(frame, unfamiliar) or frame.scored.outcome(self._engine_failed)
        unfamiliar = unfamiliar or self.familiarity.of_embedding(outcome.embedding)
        if self.prefilter and outcome.status != "skipped":
            self.prefilter.observe(outcome.score, trusted=not unfamiliar)
        event = frame.event = self._event(arrival, outcome, unfamiliar)
        seen = view(arrival.small) if event.flagged and arrival.small is not None else None
        score = event.score if event.flagged else None
        findings = self.findings.update(event.index, event.time_s, score, seen, outcome.label or "")
        picture = None if arrival.frame is None else Picture(event.index, arrival.frame, outcome.cam, arrival.full)
        key_frame, kept = self.key_frames.choose(picture, self.findings.open) if self.key_frames else (None, [])
        faults = self.faults.picture(arrival) + self.faults.judged(event)
        if outcome.status in ("scored", "failed"):
            faults += self.faults.set("engine", outcome.status == "failed", outcome.reason)
        if self.screen:
            self.screen.observe(event)
            faults += self.faults.set("screen", bool(trouble := self.screen.trouble), trouble)
        self.tally.add(event, arrival.lit, findings)
        self.record([Entry(event, utc_now(), key_frame, kept, picture), *entries([*findings, *faults])])
        return frame

    def _skipped(self, frame: Passing, unfamiliar: str | None) -> Outcome | None:
        arrival, reason = frame.arrival, None
        if self.prefilter and arrival.small is not None:
            reason = self.prefilter.skip(arrival.small, arrival.time_s, self.findings.open is not None)
        if self.screen and frame.screened and not (reason or unfamiliar):
            reason = self.screen.skip(frame.screened.outcome())
        return Outcome("skipped", reason) if reason and not unfamiliar else None

    def _engine_failed(self, reason: str) -> None:
        self.record(entries(self.faults.set("engine", True, reason)))

    def _event(self, arrival: Arrival, outcome: Outcome, unfamiliar: str | None) -> FrameEvent:
        return FrameEvent(
            index=arrival.index,
            time_s=arrival.time_s,
            name=arrival.name,
            status=outcome.status,
            score=outcome.score,
            flagged=self.alarm.update(outcome.score, outcome.status == "skipped"),
            unfamiliar=unfamiliar,
            label=outcome.label,
            reason=outcome.reason,
            latency_ms=round(1000 * (self.clock.now() - arrival.arrived), 1),
            checksum=arrival.checksum,
            written=arrival.written,
        )
