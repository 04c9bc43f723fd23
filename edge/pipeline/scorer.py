"""The path of one frame, from its arrival to its events."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.clock import Clock, utc_now
from ..imaging.descriptors import view
from ..imaging.frames import Floats
from ..inference.supervisor import Supervisor
from ..inference.worker import BATCHES, EngineError
from ..study.database import Entry, Picture, entries
from ..study.events import FaultEvent, FrameEvent, Status
from ..study.key_frames import Keepsakes
from .faults import Faults
from .feed import Arrival
from .findings import Findings
from .prefilter import Prefilter
from .resume import Position
from .tally import Tally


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
        self.findings, self._keepsakes = Findings(start.finding), Keepsakes(mask_diameter)
        self._ahead: dict[int, _Result] = {}
        self._singly_until = -1
        self.look_ahead: Callable[[], list[Arrival]] = list
        """Gives the frames that wait, if they are to be scored in batches."""
        self.announce: Callable[[list[Entry]], None] = lambda news: None
        """Takes news that cannot wait for the end of a frame."""
        self.picture: Picture | None = None
        """The last frame that was processed, unless it had no picture. It is not masked yet."""

    def process(self, arrival: Arrival) -> list[Entry]:
        index, time_s = self._start.index + arrival.index, round(self._start.time_s + arrival.time_s, 6)
        status: Status
        score, cam, reason = None, None, arrival.reason
        recovered = self._faults.arrived(time_s, arrival.overdue)
        faults = [] if arrival.dropped else self._faults.frame(time_s, arrival.small)
        if arrival.frame is not None:
            faults += self._faults.set("damaged", arrival.suspect)

        if arrival.frame is None or arrival.small is None:
            status = "dropped" if arrival.dropped else "unreadable"
        elif self._prefilter and (
            reason := self._prefilter.skip(arrival.small, time_s, self.findings.open is not None)
        ):
            status = "skipped"
        else:
            (score, cam, reason), news = self._result(arrival)
            status, faults = "failed" if score is None else "scored", faults + news
        if self._prefilter and status != "skipped":
            self._prefilter.observe(score)

        flagged = None if score is None else score >= self._threshold
        seen = view(arrival.small) if flagged and arrival.small is not None else None
        findings = self.findings.update(index, time_s, score if flagged else None, seen)
        self.picture = None if arrival.frame is None else Picture(index, arrival.frame, cam)
        pictures = self._keepsakes.choose(self.picture, self.findings.open)
        event = FrameEvent(
            index=index,
            time_s=time_s,
            name=arrival.name,
            status=status,
            score=score,
            flagged=flagged,
            reason=reason,
            latency_ms=round(1000 * (self._clock.now() - arrival.arrived), 1),
            checksum=arrival.checksum,
            written=arrival.written,
        )
        self._tally.add(event, arrival.lit)
        self._tally.findings += sum(finding.state == "open" for finding in findings)
        return [*entries([*recovered]), Entry(event, utc_now(), *pictures), *entries([*findings, *faults])]

    def wait_until(self, time_s: float) -> list[Entry]:
        """Time passes on a live source even when no frame comes."""
        return entries([*self.findings.wait_until(time_s)])

    def finish(self) -> list[Entry]:
        return entries([*self.findings.close()])

    def _result(self, arrival: Arrival) -> tuple[_Result, list[FaultEvent]]:
        if arrival.index not in self._ahead:
            batch = [arrival, *(self._sure_to_be_scored(arrival) if arrival.index > self._singly_until else [])]
            self._ahead = self._infer(batch := batch[: max(size for size in BATCHES if size <= len(batch))])
            if len(batch) > 1 and (reason := self._ahead[arrival.index].reason):
                # One frame may be to blame, and must not take the others with it.
                self._singly_until = batch[-1].index
                self._engine_failed(reason)
                self._ahead = self._infer([arrival])
        result = self._ahead.pop(arrival.index)
        if result.score is not None and not math.isfinite(result.score):
            result = _Result(reason="the score is not finite")
        return result, self._faults.set("engine", result.score is None, result.reason)

    def _engine_failed(self, reason: str) -> None:
        self.announce(entries([*self._faults.set("engine", True, reason)]))

    def _sure_to_be_scored(self, arrival: Arrival) -> list[Arrival]:
        """Waiting frames to share this one's batch. Each still gets its own decision, so batches change no status."""
        upcoming = self.look_ahead()
        if self._prefilter is None:
            return upcoming
        for count, (before, after) in enumerate(itertools.pairwise([arrival, *upcoming])):
            if (
                before.small is None
                or after.small is None
                or not self._prefilter.surely_moved(before.small, after.small)
            ):
                return upcoming[:count]
        return upcoming

    def _infer(self, batch: list[Arrival]) -> dict[int, _Result]:
        try:
            frames = [arrival.frame for arrival in batch if arrival.frame is not None]
            prediction = self._engine.infer(frames, self._engine_failed)
        except EngineError as error:  # One bad frame must not end an examination.
            return {arrival.index: _Result(reason=str(error)) for arrival in batch}
        results = map(_Result, prediction.scores.tolist(), prediction.cam)
        return {arrival.index: result for arrival, result in zip(batch, results, strict=True)}
