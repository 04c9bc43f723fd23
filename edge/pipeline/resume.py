"""Where a resumed run goes on, and whether it is the same examination."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import NamedTuple

from ..bundle.folder import Bundle
from ..bundle.model import Preprocessing
from ..core.clock import clock_was_set, seconds_between, utc_now
from ..core.errors import HanetError
from ..core.files import storable
from ..sources import Source, SourceLostError
from ..sources.base import file_checksum
from ..study.database import Study
from ..study.events import FindingEvent, FrameEvent, StartEvent, Status
from ..study.overview import Overview
from .feed import Reading, arrivals

PROVEN_SHORT_S = 120.0
"""No receiver passes to another patient in a shorter break."""
_SLACK_S = 600.0
"""A last file that seems further than this from when it was read shows that the clock has been set."""


@dataclass(frozen=True)
class Position:
    """Where a run starts in a study, and in its source."""

    index: int = 0
    time_s: float = 0.0
    finding: int = 1
    gap_s: float | None = None
    left_open: Sequence[FindingEvent] = ()
    skip: int = 0
    """How many frames of a video to pass over, since the study holds them already."""
    done: frozenset[str] = frozenset()
    """The files to pass over."""
    continues: bool = False
    changes: list[str] = field(default_factory=list)


class _Stored(NamedTuple):
    place: int
    """In its source."""
    name: str | None
    checksum: str | None
    status: Status


class _OtherSourceError(Exception):
    """Says how the source differs from the one in the study."""


def resume_position(
    study: Study,
    overview: Overview,
    source: Source,
    reading: Reading,
    bundle: Bundle,
    title: str | None,
    allow_change: bool,
) -> Position:
    """The same recording or folder goes on with what is left of it. Anything else comes after the time that has passed.

    Another source, model or title may mean another patient, and so may a long break in a live source. Each is refused
    unless `allow_change` says that it is meant.
    """
    changes = []
    if title and storable(title) != study.title and not any(_retitled(title) in r.start.changes for r in overview.runs):
        changes.append(_retitled(title))
    if source.live and not (break_s := study.break_s()) < PROVEN_SHORT_S:
        when = "before this machine last started" if math.isinf(break_s) else f"{break_s / 60:.0f} minutes ago"
        changes.append(f"it broke off {when}, and a live source may have passed to another patient since")
    position = Position()
    if overview.runs:
        before = overview.runs[-1].start
        if any(before.hashes.get(name, own) != own for name, own in bundle.model_hashes.items()):
            changes.append(f"the model is another one ({bundle.model_name}, after {before.model})")
        position = _after_a_gap(overview, source, _gap_s(study, overview.runs[-1].last_heard))
        try:
            continued = _continued(position, study, overview, source, reading, bundle.models[0].manifest.preprocessing)
        except _OtherSourceError as error:
            changes.append(str(error))
        else:
            if before.source == source.labels:
                position = continued
            else:  # An earlier run read some of it, and another source came between.
                position = replace(position, skip=continued.skip, done=continued.done)
                changes.append(_renamed(before, source))
    if changes and not allow_change:
        raise HanetError(
            f"{study.path.parent} may be another examination: {'; '.join(changes)}. "
            "Name a new folder with --out, or add --allow-change if this is meant"
        )
    if position.done:
        source.pass_over(position.done)
    if source.watched and position.continues:
        heard = time.time() - (position.gap_s or 0) - (overview.end_s - position.time_s)
        written = (overview.last and overview.last.written) or heard
        source.watched.go_on_from(written if abs(written - heard) < _SLACK_S else heard)
    return replace(position, changes=changes)


def _retitled(title: str) -> str:
    return f'the title "{storable(title)}" is not the study\'s'


def _renamed(before: StartEvent, source: Source) -> str:
    return f"the source is {', '.join(source.labels)}, after {', '.join(before.source) or 'one that was not recorded'}"


def _gap_s(study: Study, last_heard: str) -> float:
    """After a new boot only the time of day tells, and not if it was never set."""
    if math.isfinite(gap_s := study.break_s()):
        return gap_s
    return seconds_between(last_heard, utc_now()) if clock_was_set(last_heard) else 0.0


def _after_a_gap(overview: Overview, source: Source, gap_s: float) -> Position:
    time_s = overview.end_s + gap_s if overview.last or source.live else 0.0
    left_open = list(overview.opened.values())
    return Position(overview.next_index, time_s, max(overview.findings, default=0) + 1, gap_s, left_open)


def _continued(
    position: Position, study: Study, overview: Overview, source: Source, reading: Reading, preprocessing: Preprocessing
) -> Position:
    runs = [run for run in overview.runs if run.start.source == source.labels]
    if not runs:
        raise _OtherSourceError(_renamed(overview.runs[-1].start, source))
    if source.live and not source.watched:
        if runs[-1].start.address_id not in (None, source.address_id):
            raise _OtherSourceError(f"the hidden part of the address {source.labels[0]} is another one")
        return position
    frames = _stored_frames(study, source)
    if frames and not source.live and runs[-1].start.timing != reading.timing:
        raise HanetError(f"this recording was read with {runs[-1].start.timing}, and must be resumed with the same")
    last_s = overview.last.time_s if overview.last else 0.0
    files = None if reading.timestamps or reading.sample else source.files()
    # Without checksums, files are known by their place alone.
    if files is not None and (source.watched or all(run.start.checksums for run in runs)):
        done = _files_done(frames, files, source.labels)
        if source.watched:
            return replace(position, time_s=last_s, done=done, continues=True)
        # Files that were listed but never read, and are gone now, leave a gap.
        known = files.keys() | {frame.name for frame in frames}
        whole = len(known) >= max(run.start.first_frame + (run.start.frames or 0) for run in runs)
        return replace(position, time_s=last_s + reading.period if overview.last else 0.0, done=done, continues=whole)
    if frames and runs[-1].start.source_id != source.identity():
        raise _OtherSourceError(f"{', '.join(source.labels)} begins with another picture than before")
    skip = _check_frames(frames, source, reading, preprocessing)
    return replace(position, time_s=last_s if skip else position.time_s, skip=skip, continues=True)


def _stored_frames(study: Study, source: Source) -> list[_Stored]:
    """What the runs on this source have recorded, since it last turned out to be another of the same name."""
    frames: list[_Stored] = []
    ours, index, offset = False, 0, 0
    for event in study.events():
        if isinstance(event, StartEvent):
            ours, offset = event.source == source.labels, index - event.first_frame
            if ours and event.changes and not (event.continues or event.first_frame):
                frames.clear()
        elif isinstance(event, FrameEvent):
            index = event.index + 1
            if ours:
                frames.append(_Stored(event.index - offset, event.name, event.checksum, event.status))
    return frames


def _files_done(frames: Sequence[_Stored], files: Mapping[str, Path], labels: list[str]) -> frozenset[str]:
    """Those that were examined, or were unreadable and have not changed. The others are read again."""
    latest = {frame.name: frame for frame in frames if frame.name in files}
    if frames and not latest:
        raise _OtherSourceError(f"{', '.join(labels)} holds none of the files that were read")
    done = set()
    for name, frame in latest.items():
        assert name is not None
        same = frame.checksum in (None, file_checksum(files[name]))
        if not same and frame.status != "unreadable":
            raise _OtherSourceError(f"{name} is not the picture that was read under that name")
        if same and frame.status not in ("dropped", "failed"):
            done.add(name)
    return frozenset(done)


def _check_frames(frames: Sequence[_Stored], source: Source, reading: Reading, preprocessing: Preprocessing) -> int:
    """How many frames to pass over. Two exports may begin with the same title card, so each of them is compared."""
    stored, label = {frame.place: frame for frame in frames}, ", ".join(source.labels)
    count, compared = max(stored, default=-1) + 1, 0
    with suppress(SourceLostError):
        for arrival in itertools.islice(arrivals(source, reading, preprocessing), count):
            if frame := stored.get(arrival.index):
                same_name = PurePath(frame.name or "").name == PurePath(arrival.name or "").name
                if not same_name or frame.checksum not in (None, arrival.checksum):
                    raise _OtherSourceError(f"frame {arrival.index} of {label} is not the one that was read")
            compared += 1
    if compared < count:
        raise _OtherSourceError(f"{label} is shorter than what was read of it")
    return count
