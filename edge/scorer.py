"""The path of one frame, from its arrival to its events."""

import math
from typing import NamedTuple

from .events import Event, FrameEvent, Status
from .faults import Faults
from .feed import Arrival, Clock
from .findings import Findings
from .frames import Floats, Image
from .keepsakes import Keepsakes
from .manifest import utc_now
from .prefilter import Prefilter
from .resume import Position
from .study import Entry, Picture
from .supervisor import Supervisor
from .tally import Tally
from .worker import EngineError


def entries(events: list[Event]) -> list[Entry]:
    return [Entry(event, utc_now()) for event in events]


class _Result(NamedTuple):
    score: float | None = None
    cam: Floats | None = None
    reason: str | None = None


class Scorer:
    """Gives every frame exactly one status. Its decisions depend on the frames and their times, never on the clock."""

    def __init__(
        self,
        engine: Supervisor,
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
        self._tally, self._faults, self._clock, self._start = tally, faults, clock, start
        self._findings, self._keepsakes = Findings(start.finding), Keepsakes(mask_diameter)
        self.picture: Picture | None = None
        """The last frame that was processed, unless it had no picture. It is not masked yet."""

    def process(self, arrival: Arrival) -> list[Entry]:
        index, time_s = self._start.index + arrival.index, round(self._start.time_s + arrival.time_s, 6)
        status: Status
        score, cam, reason = None, None, arrival.reason
        recovered = self._faults.arrived(time_s)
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
        self.picture = None if arrival.frame is None else Picture(index, arrival.frame, cam)
        pictures = self._keepsakes.choose(self.picture, self._findings.open)
        event = FrameEvent(
            index=index,
            time_s=time_s,
            name=arrival.name,
            status=status,
            score=score,
            flagged=flagged,
            reason=reason,
            latency_ms=round(1000 * (self._clock.now() - arrival.arrived), 1),
        )
        self._tally.add(event, arrival.lit)
        self._tally.findings += sum(finding.state == "open" for finding in findings)
        return [*entries([*recovered]), Entry(event, utc_now(), *pictures), *entries([*findings, *faults])]

    def wait_until(self, time_s: float) -> list[Entry]:
        """Time passes on a live source even when no frame comes."""
        return entries([*self._findings.wait_until(time_s)])

    def finish(self) -> list[Entry]:
        return entries([*self._findings.close()])

    def _infer(self, frame: Image) -> _Result:
        try:
            prediction = self._engine.infer([frame])
        except EngineError as error:  # One bad frame must not end an examination.
            return _Result(reason=str(error))
        score = float(prediction.scores[0])
        return _Result(score, prediction.cam[0]) if math.isfinite(score) else _Result(reason="the score is not finite")
