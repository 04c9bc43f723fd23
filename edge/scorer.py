"""The path of one frame, from its arrival to its events."""

import math
from array import array
from collections import Counter
from typing import Literal, get_args

import numpy as np

from .backends.base import Engine
from .errors import first_line
from .events import Event, FrameEvent, Status, SummaryEvent
from .faults import Faults
from .feed import Arrival, Clock
from .findings import Findings
from .frames import Floats, Image, masked
from .manifest import utc_now
from .prefilter import Prefilter
from .study import Entry, KeyFrame, Position


def entries(events: list[Event]) -> list[Entry]:
    return [Entry(event, utc_now()) for event in events]


class Tally:
    """What the summary counts."""

    def __init__(self, late_ms: float) -> None:
        self._late_ms = late_ms
        self._counts: Counter[Status] = Counter()
        self._latencies = array("f")
        self._flagged = self._late = self._lit = self._unexamined = self.findings = 0

    def add(self, event: FrameEvent, lit: tuple[int, int]) -> None:
        self._counts[event.status] += 1
        self._flagged += bool(event.flagged)
        self._late += event.latency_ms > self._late_ms
        self._lit += lit[0]
        self._unexamined += lit[1]
        if event.status == "scored":
            self._latencies.append(event.latency_ms)

    def summary(self, ended: Literal["end", "stopped", "interrupted", "source_lost"]) -> SummaryEvent:
        points = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
        return SummaryEvent(
            frames=self._counts.total(),
            counts={status: self._counts[status] for status in get_args(Status)},
            flagged=self._flagged,
            late=self._late,
            findings=self.findings,
            latency_ms={
                name: round(float(np.percentile(self._latencies, point)), 1) if self._latencies else None
                for name, point in points.items()
            },
            unexamined_share=round(self._unexamined / self._lit, 4) if self._lit else None,
            ended=ended,
        )


class Scorer:
    """Gives every frame exactly one status. Its decisions depend on the frames and their times, never on the clock."""

    def __init__(
        self,
        engine: Engine,
        threshold: float,
        *,
        prefilter: Prefilter | None,
        mask_diameter: int,
        tally: Tally,
        faults: Faults,
        clock: Clock,
        start: Position,
    ) -> None:
        self._engine, self._threshold, self._prefilter = engine, threshold, prefilter
        self._mask_diameter, self._tally, self._faults, self._clock = mask_diameter, tally, faults, clock
        self._start = start
        self._findings = Findings(start.finding)

    def process(self, arrival: Arrival) -> list[Entry]:
        index, time_s = self._start.index + arrival.index, round(self._start.time_s + arrival.time_s, 6)
        status: Status
        score, cam, reason = None, None, arrival.reason
        faults = [] if arrival.dropped else self._faults.frame(time_s, arrival.small)

        if arrival.frame is None or arrival.small is None:
            status = "dropped" if arrival.dropped else "unreadable"
        elif self._prefilter and (
            reason := self._prefilter.skip(arrival.small, time_s, self._findings.open is not None)
        ):
            status = "skipped"
        else:
            score, cam, reason = self._infer(arrival.frame)
            status = "failed" if score is None else "scored"
            faults += self._faults.set("engine", score is None, reason)
        if self._prefilter and status != "skipped":
            self._prefilter.observe(score)

        flagged = None if score is None else score >= self._threshold
        findings = self._findings.update(index, time_s, score if flagged else None)
        latency_ms = round(1000 * (self._clock.now() - arrival.arrived), 1)
        event = FrameEvent(
            index=index,
            time_s=time_s,
            name=arrival.name,
            status=status,
            score=score,
            flagged=flagged,
            reason=reason,
            latency_ms=latency_ms,
        )
        self._tally.add(event, arrival.lit)
        self._tally.findings += sum(finding.state == "open" for finding in findings)
        return [Entry(event, utc_now(), self._key_frame(index, arrival.frame, cam)), *entries([*findings, *faults])]

    def wait_until(self, time_s: float) -> list[Entry]:
        """Time passes on a live source even when no frame comes."""
        return entries([*self._findings.wait_until(self._start.time_s + time_s)])

    def finish(self) -> list[Entry]:
        return entries([*self._findings.close()])

    def _infer(self, frame: Image) -> tuple[float | None, Floats | None, str | None]:
        try:
            prediction = self._engine.infer(frame[None])
        except Exception as error:  # One bad frame must not end an examination.
            return None, None, f"the engine failed: {first_line(error)}"
        score = float(prediction.scores[0])
        return (score, prediction.cam[0], None) if math.isfinite(score) else (None, None, "the score is not finite")

    def _key_frame(self, index: int, frame: Image | None, cam: Floats | None) -> KeyFrame | None:
        finding = self._findings.open
        if finding is None or finding.peak_index != index or frame is None or cam is None:
            return None
        return KeyFrame(finding.id, index, masked(frame, self._mask_diameter), cam)
