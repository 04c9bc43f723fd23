"""The path of one frame, from its arrival to its events."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ..core.clock import Clock, utc_now
from ..imaging.descriptors import view
from ..study.database import Entry, entries
from ..study.events import FaultEvent, FindingEvent, FrameEvent
from ..study.key_frames import KeyFrameSelector
from ..study.pictures import Picture
from .batching import Batcher, Outcome, Request, RunningModel
from .faults import Faults
from .feed import Arrival
from .findings import Findings
from .stages import Prepared, Stages, leading, merged
from .tally import Tally

_LEAST_SPAN = 16
_MOST_HELD_BYTES = 128 << 20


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
        self._batches, self._held_bytes = batches, 0
        self._batchers: list[Batcher[Passing]] = []
        for place, stages in enumerate(models if batches else ()):
            if stages.screen:
                self._add_batcher(place, stages.screen.model, lambda own: own.screened if own.moved else None)
            self._add_batcher(place, stages.model, (lambda own: own.scored) if every_frame else stages.probably_scored)

    def _add_batcher(self, place: int, model: RunningModel, wanted: Callable[[Prepared], Request | None]) -> None:
        span = max(most := model.engine.ready(), _LEAST_SPAN)
        self._batchers.append(Batcher(most, span, lambda f: wanted(f.prepared[place]) if f.prepared else None))

    def process(self, arrival: Arrival) -> list[Passing]:
        """Returns the frames that have now been judged."""
        views = zip(self.models, arrival.views, strict=False)
        frame = Passing(arrival, [stages.prepare(*own, self._batches) for stages, own in views])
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

    def _outcome(self, place: int, frame: Passing) -> Outcome:
        stages, arrival, in_finding = self.models[place], frame.arrival, self.findings[place].open is not None
        if not frame.prepared:
            return stages.judged(Outcome("dropped" if arrival.dropped else "unreadable", arrival.reason))
        retrying = partial(self._engine_failed, stages.name)
        return stages.judged(stages.outcome(frame.prepared[place], arrival.time_s, in_finding, retrying))

    def _engine_failed(self, name: str, reason: str) -> None:
        self.record(entries(self.faults.of_model("engine", name, reason)))

    def _model_faults(self, outcomes: Sequence[Outcome]) -> Iterator[FaultEvent]:
        for stages, outcome in zip(self.models, outcomes, strict=True):
            if outcome.status in ("scored", "failed"):
                yield from self.faults.of_model("engine", stages.name, outcome.reason)
            if stages.screen:
                stages.screen.observe(outcome)
                yield from self.faults.of_model("screen", stages.name, stages.screen.trouble)

    def _judge(self, frame: Passing) -> Passing:
        arrival, self._held_bytes = frame.arrival, self._held_bytes - frame.bytes
        self.record(entries(self.faults.arrived(arrival.time_s, arrival.overdue)))
        outcomes, findings = [self._outcome(place, frame) for place in range(len(self.models))], []
        for place, (own, outcome) in enumerate(zip(self.findings, outcomes, strict=True)):
            score, seen = (outcome.score, view(frame.prepared[place].small)) if outcome.flagged else (None, None)
            findings += own.update(arrival.index, arrival.time_s, score, seen, outcome.label or "")
        flags = {str(each.label): each for each in outcomes if each.flagged and each.model}
        event = frame.event = FrameEvent(
            **merged(outcomes),
            flags={label: float(each.score or 0) for label, each in flags.items()} or None,
            index=arrival.index,
            time_s=arrival.time_s,
            name=arrival.name,
            latency_ms=round(1000 * (self.clock.now() - arrival.arrived), 1),
            checksum=arrival.checksum,
            written=arrival.written,
        )
        cam, cams = leading(outcomes).shown, {label: o.shown for label, o in flags.items() if o.shown is not None}
        picture = None if arrival.frame is None else Picture(event.index, arrival.frame, cam, arrival.full, cams)
        opened = (own.open for own in self.findings)
        key_frames, kept = self.key_frames.choose(picture, *opened) if self.key_frames else ([], [])
        faults = [*self.faults.picture(arrival), *self.faults.judged(event), *self._model_faults(outcomes)]
        self.tally.add(event, arrival.lit, findings)
        self.record([Entry(event, utc_now(), key_frames, kept, picture), *entries([*findings, *faults])])
        return frame
