"""The studies of one examination on one time line. Each keeps its own numbers for its frames and findings."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.clock import clock_was_set, seconds_between
from ..study.database import Study
from ..study.events import Event, FaultEvent, FrameEvent, StartEvent, SummaryEvent
from ..study.overview import Overview
from ..study.reading_time import duration


@dataclass(frozen=True)
class StudyPart:
    study: Study
    overview: Overview
    from_s: float = 0.0
    break_s: float | None = 0.0
    """Before it, by this machine's clock. None if that clock was not set, or went back."""


def _break_s(before: Overview, after: Overview) -> float | None:
    if not (before.runs and after.runs):
        return 0.0
    ended, began = before.runs[-1].last_heard, after.runs[0].began
    return seconds_between(ended, began) if clock_was_set(ended) and ended <= began else None


def _moved(event: Event, frames: int, seconds: float) -> Event:
    if isinstance(event, FrameEvent):
        return event.model_copy(update={"index": event.index + frames, "time_s": event.time_s + seconds})
    if isinstance(event, FaultEvent | SummaryEvent) and event.time_s is not None:
        return event.model_copy(update={"time_s": event.time_s + seconds})
    return event


def join(studies: Sequence[Study]) -> tuple[list[StudyPart], Overview]:
    """The parts, and the frames, runs and gaps of them all. Each break is a gap."""
    if len(studies) == 1:
        return [StudyPart(studies[0], whole := Overview.read(studies[0]))], whole
    parts, whole = [], Overview()
    for number, study in enumerate(studies, 1):
        own, frames, from_s = Overview(), whole.next_index, whole.end_s
        break_s: float | None = 0.0
        for event, utc in study.dated_events():
            own.add(event, utc)
            if isinstance(event, StartEvent) and len(own.runs) == 1 and whole.runs:
                break_s = _break_s(whole, own)
                from_s += break_s or 0
                whole.add(event.model_copy(update={"continues": False}), utc)
                length = "unknown length" if break_s is None else f"{duration(break_s)} by this machine's clock"
                whole.gaps[-1].kind, whole.gaps[-1].reason = "break", f"part {number} began after a break of {length}"
                whole.gaps[-1].length_known = break_s is not None
            elif event.type != "finding":
                whole.add(_moved(event, frames, from_s), utc)
        parts.append(StudyPart(study, own, from_s, break_s))
    return parts, whole
