"""What a run's summary counts."""

from array import array
from collections import Counter
from typing import get_args

import numpy as np

from ..study.events import Ending, FindingEvent, FrameEvent, Status, SummaryEvent


class Tally:
    def __init__(self, late_ms: float) -> None:
        self._late_ms = late_ms
        self._counts: Counter[Status] = Counter()
        self._latencies = array("f")
        self._flagged = self._late = self._lit = self._unexamined = self._findings = self._unfamiliar = 0

    def add(self, event: FrameEvent, lit: tuple[int, int], findings: list[FindingEvent]) -> None:
        self._findings += sum(finding.state == "open" for finding in findings)
        self._counts[event.status] += 1
        self._flagged += bool(event.flagged)
        self._unfamiliar += bool(event.unfamiliar)
        self._late += event.latency_ms > self._late_ms
        self._lit += lit[0]
        self._unexamined += lit[1]
        if event.status == "scored":
            self._latencies.append(event.latency_ms)

    @property
    def unexamined_share(self) -> float | None:
        return round(self._unexamined / self._lit, 4) if self._lit else None

    def summary(self, ended: Ending, time_s: float | None = None, source_gaps: int = 0) -> SummaryEvent:
        points = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
        return SummaryEvent(
            frames=self._counts.total(),
            counts={status: self._counts[status] for status in get_args(Status)},
            flagged=self._flagged,
            unfamiliar=self._unfamiliar,
            late=self._late,
            findings=self._findings,
            latency_ms={
                name: round(float(np.percentile(self._latencies, point)), 1) if self._latencies else None
                for name, point in points.items()
            },
            unexamined_share=self.unexamined_share,
            ended=ended,
            time_s=time_s,
            source_gaps=source_gaps,
        )
