"""Where a resumed run goes on."""

from dataclasses import dataclass

from .digest import Digest, seconds_between
from .events import FindingEvent, FrameEvent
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


def resume_position(study: Study, source: Source, identity: str, period: float) -> Position:
    """An unfinished recording goes on at its next frame. Anything else comes later, by the time that has passed."""
    digest = Digest.read(study)
    if not digest.runs:
        return Position()
    run, last = digest.runs[-1], digest.last
    if source.watched:
        source.watched.pass_over(e.name for e in study.events() if isinstance(e, FrameEvent) and e.name)
    unfinished = (
        run.start.source_id == identity and not source.live and not (run.summary and run.summary.ended == "end")
    )
    skip = run.start.first_frame + digest.next_index - run.first_index if unfinished else 0
    gap_s = seconds_between(run.last_heard, utc_now())
    if last and skip:
        time_s = last.time_s
    else:
        # A fault is stored when it begins, so the run may have outlived its last frame by any length of time.
        silence = max((seconds_between(fault.utc, run.last_heard) for fault in digest.faults.values()), default=0)
        time_s = digest.end_s + silence + max(gap_s - period, 0) if last or source.live else 0.0
    return Position(digest.next_index, time_s, max(digest.findings, default=0) + 1, gap_s, skip, digest.open)
