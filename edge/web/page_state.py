"""What the live page and the review page show. A run tells it of each event; the server asks what has changed."""

import statistics
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any

from ..core.errors import HanetError
from ..imaging.frames import Image
from ..pipeline.monitor import Monitor
from ..rendering.pages import data_url
from ..report.marks import marked
from ..report.pictures import heat_overlay, shrunk
from ..report.timeline import timeline
from ..report.writing import study_state, study_warnings
from ..study.changes import (
    AddedChange,
    Change,
    DecisionChange,
    FindingId,
    LandmarkChange,
    Review,
    finding_of,
    store_change,
)
from ..study.database import Entry, Study
from ..study.events import Event, FindingEvent, FrameEvent
from ..study.key_frames import context_frames, visible
from ..study.overview import Overview
from ..study.patient import confirm
from ..study.pictures import Picture
from .gallery import FrameGallery
from .intake import Intake
from .recording import Playback

_RECENT_S = 300.0
_GAPS_LISTED = 100


def _whose(study: Study) -> dict[str, Any]:
    """`earlier` names the study that this one may be joined to."""
    patient, folder, earlier = study.patient(), study.path.absolute().parent, None
    if patient.after:
        with suppress(HanetError):  # It has been moved away, so only a name can be given.
            earlier = Study(folder.with_name(patient.after)).title or "the study before"
    in_ward = (folder.parents[1] / ".lock").exists() if len(folder.parents) > 1 else False
    return {
        "title": patient.title,
        "bed": patient.bed or (folder.parent.name if in_ward or folder.with_name("bed.json").exists() else None),
        "confirmed": patient.confirmed,
        "earlier": earlier,
        "joined_to": patient.after if patient.same else None,
    }


class PageState:
    """Live if it is given the diameter to mask frames with; otherwise it follows the study as it is stored.

    A `brief` one is good for its `row` alone. Frames that were not flagged change no finding, so it parses none.
    """

    def __init__(
        self, study: Study, mask_diameter: int | None = None, playback: Playback | None = None, brief: bool = False
    ) -> None:
        self.study, self.boot, self.version = study, uuid.uuid4().hex, 1
        self.changed: Callable[[], object] = lambda: None
        self.marking: Callable[[int], object] = lambda finding: None
        """Is told of a finding that is being confirmed or dismissed."""
        self.outside_mask: Callable[[], float | None] = lambda: None
        self.intake: Intake | None = None
        self.gallery = FrameGallery(study, playback)
        self._mask_diameter, self.live = mask_diameter or 0, mask_diameter is not None
        self._overview, self._review, self._events_read = Overview(), Review(), 0
        self._touched: dict[FindingId, int] = {}
        """The version in which each finding last changed."""
        self._unreviewed: set[int] = set()
        self._whose: dict[str, Any] = {}
        self._lock, self._refreshing = threading.Lock(), threading.Lock()
        self._state, self._budgets = "recording", list[str]()
        self._frame: FrameEvent | None = None
        self._picture: Picture | None = None
        self._heard = time.monotonic()
        self._latencies: deque[float] = deque(maxlen=60)
        self._drawn: tuple[object, dict[str, Any]] = None, {}
        self._read(events=True, brief=brief)

    @classmethod
    def following(cls, monitor: Monitor) -> "PageState":
        state = cls(monitor.study, monitor.mask_diameter)
        run = weakref.ref(monitor)  # It holds the state, which would otherwise keep both after the run.
        state.marking = lambda finding: alive.end_finding(finding) if (alive := run()) else None
        state.outside_mask = lambda: alive.unexamined_share if (alive := run()) else None
        monitor.listen(state.hear)
        if monitor.pushed:
            state.intake = Intake(monitor.pushed)
            monitor.listen(state.intake.hear)
        return state

    def _add(self, event: Event, utc: str) -> None:
        self._overview.add(event, utc)
        for finding in [event.id] if isinstance(event, FindingEvent) else self._overview.opened:
            self._touch(finding)

    def _touch(self, finding: FindingId) -> None:
        self._touched[finding] = self.version
        if isinstance(finding, int):
            overview, review = self._overview, self._review
            known = finding in overview.findings
            waits = known and not (finding in review.marks and marked(overview, finding, review)["mark"])
            (self._unreviewed.add if waits else self._unreviewed.discard)(finding)

    def hear(self, entries: Sequence[Entry], picture: Picture | None) -> None:
        with self._lock:
            self.version += 1
            for entry in entries:
                self._add(event := entry.event, entry.utc)
                if isinstance(event, FrameEvent):
                    self._frame, self._picture, self._heard = event, picture, time.monotonic()
                    if event.status == "scored":
                        self._latencies.append(event.latency_ms)
                elif event.type == "summary":
                    self._state = "interrupted" if event.ended == "interrupted" else "finished"
                for key in entry.key_frames:
                    self.gallery.keep(key)
        self.changed()

    def refresh(self) -> None:
        """Take in what other processes have stored: marks, and for a review, a run's events."""
        with suppress(HanetError):  # The page has other ways to learn that the disk has failed.
            self._read(events=not self.live)

    def _read(self, events: bool, brief: bool = False) -> None:
        with self._refreshing:
            changes = self._review.unread(self.study)
            recording = not self.live and self.study.is_recording()
            news = list(self.study.dated_events(self._events_read, quiet_frames=not brief)) if events else []
            budgets, patient = self.study.budgets_reached(), _whose(self.study)
            with self._lock:
                same = patient == self._whose and (self.live or recording == (self._state == "recording"))
                if same and not (changes or news):
                    self._budgets = budgets
                    return
                self.version += 1
                self._events_read, self._budgets, self._whose = self._events_read + len(news), budgets, patient
                for event, utc in news:
                    self._add(event, utc)
                self._review.add(changes)
                for change, _ in changes:
                    if finding := finding_of(change):
                        self._touch(finding)
                if not self.live:
                    self._state = study_state(recording, self._overview)
        for change, _ in changes:
            if isinstance(change, DecisionChange) and change.value:
                self.marking(change.subject)
        self.changed()

    def change(self, change: Change) -> None:
        jpeg = None
        if isinstance(change, AddedChange | LandmarkChange):
            index = change.subject if isinstance(change, AddedChange) else change.value
            if index is not None and self._overview.frames.frame(index) is None:
                raise HanetError(f"the study has no frame {index}")
            if isinstance(change, AddedChange) and change.value and not (jpeg := self.gallery.jpeg(change.subject)):
                raise HanetError(f"there is no picture of frame {index}")
        elif isinstance(change.subject, int) and change.subject not in self._overview.findings:
            raise HanetError(f"the study has no finding {change.subject}")
        elif isinstance(change, DecisionChange) and change.value:
            self.marking(change.subject)
        store_change(self.study, change, jpeg)
        self.refresh()

    def confirm_patient(self, same: bool, title: str | None) -> None:
        confirm(self.study, same=same, title=title)
        self.refresh()

    def _timelines(self, end_s: float) -> dict[str, Any]:
        overview = self._overview
        if (drawn_for := (overview.next_index, len(overview.gaps), len(overview.faults), end_s)) != self._drawn[0]:
            recent = timeline(overview, end_s - _RECENT_S, end_s) if self.live and end_s > _RECENT_S else None
            self._drawn = drawn_for, {"whole": timeline(overview, 0, end_s), "recent": recent, "end_s": end_s}
        return self._drawn[1]

    def row(self) -> dict[str, Any]:
        """What a list says of the study."""
        with self._lock:
            overview, unreviewed = self._overview, self._unreviewed
            summary = overview.runs[-1].summary if overview.runs else None
            return self._whose | {
                "study": self.study.id,
                "created": self.study.created,
                "began": f"{datetime.fromisoformat(self.study.created).astimezone():%Y-%m-%d %H:%M}",
                "state": self._state,
                "complete": bool(summary and summary.complete),
                "finding_count": len(overview.findings),
                "to_review": len(unreviewed),
                "newest_unreviewed": overview.findings[max(unreviewed)].model_dump() if unreviewed else None,
            }

    def status(self) -> dict[str, Any]:
        """Whether a quiet page can be trusted. It holds no picture."""
        row = self.row()
        with self._lock:
            overview, frame = self._overview, self._frame
            start = overview.runs[-1].start if overview.runs else None
            opened = [finding.model_dump() for finding in overview.opened.values()]
            return row | {
                "live": self.live,
                "start": start and start.model_dump(),
                "warnings": study_warnings(overview),
                "frame": frame and frame.model_dump(),
                "quiet_s": time.monotonic() - self._heard if self.live and self._state == "recording" else 0,
                "faults": {kind: gap.reason for kind, gap in overview.faults.items()},
                "counts": dict(overview.counts),
                "open": opened[-1] if opened else None,
                "also_open": opened[:-1],
                "decided": row["finding_count"] - row["to_review"],
                "unfamiliar": overview.unfamiliar.total(),
                "gaps": len(overview.gaps),
                "latency_ms": statistics.median(self._latencies) if self._latencies else None,
            }

    def state(self, since: int) -> dict[str, Any]:
        """Everything, but only those findings that have changed since that version."""
        version, state = self.version, self.status()
        with self._lock:
            overview, review, frame, picture = self._overview, self._review, self._frame, self._picture
            end_s = overview.end_s + (max(0, state["quiet_s"] - overview.period) if overview.faults else 0)
            changed = (name for name, touched in self._touched.items() if touched > since)
            known = (name for name in changed if name in (overview.findings if isinstance(name, int) else review.marks))
            playback = self.gallery.playback
            state |= self._timelines(end_s) | {
                "boot": self.boot,
                "version": version,
                "findings": [marked(overview, name, review) for name in known],
                "frames": overview.next_index,
                "context": context_frames(overview.period),
                "clock": review.clock,
                "landmarks": {name: overview.frames.frame(index) for name, index in review.landmarks.items()},
                "conclusion": review.conclusion[0].value if review.conclusion else "",
                "gap_list": [asdict(gap) for gap in overview.gaps[-_GAPS_LISTED:]],
                "gaps_unlisted": max(len(overview.gaps) - _GAPS_LISTED, 0),
                "fault_list": [asdict(fault) for fault in overview.other_faults[-_GAPS_LISTED:]],
                "outside_mask": self.outside_mask() or overview.outside_mask,
                "budgets": self._budgets,
                "recording": playback and {"share_read": playback.share_read, "problem": playback.problem},
            }
        if picture and frame:
            shown = visible(picture, self._mask_diameter)
            state |= {"frame": frame.model_dump(), "picture": data_url(shrunk(shown, 640, 80))}
            if picture.cam is not None and (frame.score is not None or frame.flagged):
                cams = list(picture.cams.values()) or [picture.cam]
                state["heat"] = data_url(heat_overlay(cams, shown, bool(frame.flagged)))
        return state

    def latest_frame(self) -> Image | None:
        """Masked."""
        return visible(picture, self._mask_diameter) if (picture := self._picture) else None

    def frames(self, first: int, last: int) -> list[dict[str, Any]]:
        available = self.gallery.available(first, last)
        with self._lock:
            return [row | {"picture": row["index"] in available} for row in self._overview.frames.between(first, last)]

    def index_at(self, time_s: float) -> int:
        return self._overview.frames.index_at(time_s)

    def history(self, finding: str) -> list[dict[str, Any]]:
        return [c.model_dump() | {"utc": utc} for c, utc in list(self._review.history) if str(finding_of(c)) == finding]
