"""The path of one frame, from its arrival to its events."""

from collections.abc import Callable
from dataclasses import dataclass

from ..core.clock import Clock, utc_now
from ..imaging.descriptors import view
from ..study.database import Entry, entries
from ..study.events import FrameEvent
from ..study.key_frames import KeyFrameSelector
from ..study.pictures import Picture
from .alarm import Alarm
from .batching import Outcome, Scoring
from .familiarity import Familiarity
from .faults import Faults
from .feed import Arrival
from .findings import Findings
from .prefilter import Prefilter
from .screen import Screen
from .tally import Tally


@dataclass
class Scorer:
    """Gives every frame exactly one status. Its decisions depend on the frames and their times, never on the clock."""

    alarm: Alarm
    familiarity: Familiarity
    prefilter: Prefilter | None
    engine: Scoring
    findings: Findings
    key_frames: KeyFrameSelector | None
    faults: Faults
    tally: Tally
    clock: Clock
    record: Callable[[list[Entry]], None]
    screen: Screen | None = None

    def process(self, arrival: Arrival) -> None:
        self.record(entries(self.faults.arrived(arrival.time_s, arrival.overdue)))
        unfamiliar = self.familiarity.of_picture(arrival.small)
        outcome = self._unusable(arrival) or self._skipped(arrival, unfamiliar) or self._scored(arrival)
        unfamiliar = unfamiliar or self.familiarity.of_embedding(outcome.embedding)
        if self.prefilter and outcome.status != "skipped":
            self.prefilter.observe(outcome.score, trusted=not unfamiliar)
        event = self._event(arrival, outcome, unfamiliar)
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

    def _unusable(self, arrival: Arrival) -> Outcome | None:
        if arrival.frame is not None:
            return None
        return Outcome("dropped" if arrival.dropped else "unreadable", arrival.reason)

    def _skipped(self, arrival: Arrival, unfamiliar: str | None) -> Outcome | None:
        reason = None
        if self.prefilter and arrival.small is not None:
            reason = self.prefilter.skip(arrival.small, arrival.time_s, self.findings.open is not None)
        if self.screen and not (reason or unfamiliar):
            reason = self.screen.skip(arrival)
        return Outcome("skipped", reason) if reason and not unfamiliar else None

    def _scored(self, arrival: Arrival) -> Outcome:
        return self.engine.score(arrival, lambda reason: self.record(entries(self.faults.set("engine", True, reason))))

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
