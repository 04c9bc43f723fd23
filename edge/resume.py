"""Where a resumed run goes on."""

from dataclasses import dataclass

from .digest import Digest, seconds_between
from .errors import HanetError
from .events import FindingEvent, FrameEvent
from .feed import Reading
from .manifest import utc_now
from .sources import Source
from .study import Study


@dataclass(frozen=True)
class Position:
    """Where a run starts in a study, and in its source."""

    index: int = 0
    time_s: float = 0.0
    finding: int = 1
    gap_s: float | None = None
    skip: int = 0
    """How many of the recording's frames the study holds already."""
    left_open: FindingEvent | None = None
    repeats: bool = False
    """The study holds all of this recording already."""


def resume_position(study: Study, source: Source, identity: str, reading: Reading) -> Position:
    """An unfinished recording goes on at its next frame. Anything else comes later, by the time that has passed."""
    digest = Digest.read(study)
    if not digest.runs:
        return Position()
    run, last, now = digest.runs[-1], digest.last, utc_now()
    if source.watched:
        source.watched.pass_over(e.name for e in study.events() if isinstance(e, FrameEvent) and e.name)
    same = run.start.source_id == identity and not source.live
    repeats = same and run.summary is not None and run.summary.ended == "end"
    skip = run.start.first_frame + digest.next_index - run.first_index if same and not repeats else 0
    if skip and run.start.timing != reading.timing:
        raise HanetError(f"this recording was read with {run.start.timing}, and must be resumed with the same")
    if last is None:
        time_s = seconds_between(digest.runs[0].began, now) if source.live else 0.0
    else:
        time_s = last.time_s + (0 if skip else max(reading.period, seconds_between(digest.last_utc, now)))
    finding, gap_s = max(digest.findings, default=0) + 1, seconds_between(run.last_heard, now)
    return Position(digest.next_index, time_s, finding, gap_s, skip, digest.open, repeats)
