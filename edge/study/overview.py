"""What a study's events add up to: its runs, its findings, and what was not examined."""

import math
from array import array
from collections import Counter
from dataclasses import dataclass

from ..sources.base import UNCOUNTED
from .database import Study
from .events import Event, FaultEvent, FindingEvent, FrameEvent, StartEvent, SummaryEvent, extended, hides_frames
from .frame_log import FrameLog

_ONE_GAP_S = 5.0
"""Frames that go unscored in one way, this close together, are listed as one gap."""


@dataclass
class StudyRun:
    start: StartEvent
    began: str
    last_heard: str
    first_index: int
    summary: SummaryEvent | None = None
    """None while it runs, or if it was killed."""


@dataclass
class Gap:
    """A stretch that was not examined: frames that were not scored or recorded, a fault that hid some, or a pause."""

    kind: str
    reason: str
    utc: str
    from_s: float
    to_s: float | None
    """None until it ends, or if its length is not known."""
    frames: int = 0
    length_known: bool = True


class Overview:
    def __init__(self) -> None:
        self.runs: list[StudyRun] = []
        self.findings: dict[int, FindingEvent] = {}
        self.flagged_names: dict[int, str] = {}
        """The files of the flagged frames, by index."""
        self.unreadable_names: list[str] = []
        self.frames = FrameLog()
        self.gaps: list[Gap] = []
        self.other_faults: list[Gap] = []
        """Those that hid nothing by themselves. The frames that one cost, if any, are a gap."""
        self.faults: dict[str, Gap] = {}
        """Those that have not ended."""
        self.counts: Counter[str] = Counter()
        self.last: FrameEvent | None = None
        self.opened: dict[int, FindingEvent] = {}
        """The findings that are open: at most one for each model."""
        self.end_s = 0.0
        self.times, self.scores, self.flags = array("f"), array("f"), array("b")
        """Of the frames that were scored or, with a score of NaN, skipped."""
        self.unfamiliar: Counter[str] = Counter()
        """By reason."""
        self.unfamiliar_times = array("f")
        """Of those that were not flagged, and so would pass for quiet."""
        self._pauses: list[Gap] = []
        self._latest: dict[str, Gap] = {}
        self._lost_end: Gap | None = None

    @classmethod
    def read(cls, study: Study) -> "Overview":
        overview = cls()
        for event, utc in study.dated_events():
            overview.add(event, utc)
        return overview

    @property
    def period(self) -> float:
        return 1 / self.runs[-1].start.fps if self.runs else 0.5

    @property
    def next_index(self) -> int:
        return self.last.index + 1 if self.last else 0

    @property
    def flagged(self) -> int:
        return self.flags.count(1)

    @property
    def outside_mask(self) -> float | None:
        """The share of the lit field that was never examined, once a run has ended."""
        return max((run.summary.unexamined_share or 0 for run in self.runs if run.summary), default=None)

    @property
    def unexamined_s(self) -> float:
        """The length of the gaps, as far as it is known. Where two overlap, that counts once."""
        total = reached = 0.0
        for gap in sorted((gap for gap in self.gaps if gap.length_known), key=lambda gap: gap.from_s):
            end = max(reached, gap.from_s, self.end_s if gap.to_s is None else gap.to_s)
            total, reached = total + end - max(reached, gap.from_s), end
        return round(total, 3)

    @property
    def complete(self) -> bool:
        summary = self.runs[-1].summary if self.runs else None
        return summary is not None and self.whole_study(summary).complete

    def whole_study(self, summary: SummaryEvent) -> SummaryEvent:
        """The last run's summary, with what it must know of the others."""
        return summary.model_copy(update={"gaps": len(self.gaps), "earlier_frames": self.runs[-1].first_index})

    def add(self, event: Event, utc: str) -> None:
        match event:
            case StartEvent():
                self._resume(event)
                self.runs.append(StudyRun(event, utc, utc, self.next_index))
            case FrameEvent():
                self._frame(event, utc)
            case FindingEvent():
                self.findings[event.id] = event
                self.opened[event.id] = event
                if event.state != "open":
                    del self.opened[event.id]
            case FaultEvent():
                self._fault(event, utc)
            case SummaryEvent():
                self.runs[-1].summary = event
                self.end_s = max(self.end_s, event.time_s or 0)
                self._end_faults()
        self.runs[-1].last_heard = utc

    def _frame(self, event: FrameEvent, utc: str) -> None:
        if (missing := event.index - self.next_index) > 0:
            self.counts["not recorded"] += missing
            self.gaps.append(Gap("not recorded", "the disk failed", utc, self.end_s, event.time_s, missing))
        while self._pauses:
            pause = self._pauses.pop()
            pause.to_s = event.time_s if pause.length_known else None
        self.last, self.end_s = event, event.time_s + self.period
        self.counts[event.status] += 1
        self.frames.add(event)
        if event.unfamiliar:
            self.unfamiliar[event.unfamiliar] += 1
            if not event.flagged and event.status == "scored":
                self.unfamiliar_times.append(event.time_s)
        if event.status == "unreadable" and event.name:
            self.unreadable_names.append(event.name)
        if event.flagged and event.name:
            self.flagged_names[event.index] = event.name
        if (examined := event.status in ("scored", "skipped")) or event.flagged:
            self.times.append(event.time_s)
            standing = max(event.flags.values()) if event.flags else math.nan
            self.scores.append(standing if event.score is None else event.score)
            self.flags.append(bool(event.flagged))
        if not examined:
            self._unexamined(event, utc)
        # A finding's own events come when it opens and closes. One that a crash left open is whole all the same.
        for number, finding in self.opened.items():
            if (score := event.flag_score(finding.label)) is not None:
                self.opened[number] = self.findings[number] = extended(finding, event.index, event.time_s, score)

    def _unexamined(self, event: FrameEvent, utc: str) -> None:
        if event.reason and event.reason.endswith(UNCOUNTED):
            self.gaps.append(Gap(event.status, event.reason, utc, event.time_s, None, length_known=False))
        else:
            gap = self._latest.get(event.status)
            if gap is None or event.time_s - (gap.to_s or 0) > _ONE_GAP_S:
                gap = self._latest[event.status] = Gap(event.status, event.reason or "", utc, event.time_s, None)
                self.gaps.append(gap)
            gap.to_s, gap.frames = self.end_s, gap.frames + 1

    def _fault(self, event: FaultEvent, utc: str) -> None:
        time_s = self.end_s if event.time_s is None else event.time_s
        if event.state == "began":
            fault, live = Gap(event.kind, event.message, utc, time_s, None), self.runs[-1].start.live
            hides = hides_frames(event.kind, live)
            if event.kind == "source_lost" and (not live or event.message.endswith(UNCOUNTED)):
                self._lose_end(fault, event.lost_s)
                hides = event.lost_s != 0  # An earlier part's loss is a gap in its own place.
            self.faults[event.kind] = fault
            (self.gaps if hides else self.other_faults).append(fault)
        elif gap := self.faults.pop(event.kind, None):
            gap.to_s, gap.length_known = max(gap.from_s, time_s), True

    def _lose_end(self, gap: Gap, lost_s: float | None) -> None:
        """A recording is cut off. The study lasts as long as the whole would have."""
        self._end_faults()
        self._lost_end, gap.from_s, gap.length_known = gap, self.end_s, lost_s is not None
        self.end_s = round(self.end_s + (lost_s or 0), 6)

    def _end_faults(self) -> None:
        while self.faults:
            gap = self.faults.popitem()[1]
            gap.to_s = self.end_s if gap.length_known else None

    def _resume(self, start: StartEvent) -> None:
        if not self.runs:
            return
        self._end_faults()
        self.opened, before = {}, self.runs[-1]
        lost, self._lost_end = self._lost_end, None
        if start.continues and lost and lost in self.gaps:  # This run reads that end, or loses it again.
            self.gaps.remove(lost)
            self.end_s = lost.from_s
        if not start.continues:
            how = "ended" if before.summary else "was interrupted"
            reason = f"the run {how}, and was resumed {start.resumed_after_s or 0:.0f} s later by this machine's clock"
            self.gaps.append(Gap("resumed", reason, before.last_heard, self.end_s, None))
            self._pauses.append(self.gaps[-1])
