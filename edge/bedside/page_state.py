"""What the live page and the review page show. A run tells it of each event; the server asks what has changed."""

import statistics
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..core.clock import utc_now
from ..core.errors import HanetError
from ..imaging.field import shown
from ..imaging.frames import encode_jpeg
from ..rendering.pages import data_url
from ..study.database import Decision, Entry, KeyFrame, Mark, Picture, Study
from ..study.events import FindingEvent, FrameEvent
from ..study.overview import Overview
from .marks import marked
from .pictures import decode_jpeg, heat_overlay, shrunk
from .report import study_state, study_warnings
from .timeline import timeline

_RECENT_S = 300.0
_KEPT_KEY_FRAMES = 16
"""In memory, so that the newest findings have their pictures even when the disk is full."""


class PageState:
    """Live if it is given the diameter to mask frames with; otherwise it shows the study as it is stored."""

    def __init__(self, study: Study, mask_diameter: int | None = None) -> None:
        self.study, self.boot, self.version = study, uuid.uuid4().hex, 1
        self.changed: Callable[[], object] = lambda: None
        self.marking: Callable[[int], object] = lambda finding: None
        """Is told of a finding that is being confirmed or dismissed."""
        self._mask_diameter, self._live = mask_diameter or 0, mask_diameter is not None
        self._overview, self._marks = Overview.read(study), study.marks()
        self._touched = dict.fromkeys(self._overview.findings, 1)
        """The version in which each finding last changed."""
        self._lock = threading.Lock()
        self._state = "recording" if self._live else study_state(study, self._overview)
        self._frame: FrameEvent | None = None
        self._picture: Picture | None = None
        self._heard = time.monotonic()
        self._latencies: deque[float] = deque(maxlen=60)
        self._keys: deque[KeyFrame] = deque(maxlen=_KEPT_KEY_FRAMES)

    def hear(self, entries: Sequence[Entry], picture: Picture | None) -> None:
        with self._lock:
            self.version += 1
            for entry in entries:
                event = entry.event
                self._overview.add(event, entry.utc)
                if isinstance(event, FrameEvent):
                    self._frame, self._picture, self._heard = event, picture, time.monotonic()
                    if event.status == "scored":
                        self._latencies.append(event.latency_ms)
                elif event.type == "summary":
                    self._state = "interrupted" if event.ended == "interrupted" else "finished"
                if finding := event if isinstance(event, FindingEvent) else self._overview.open:
                    self._touched[finding.id] = self.version
                if entry.key_frame:
                    if self._keys and self._keys[-1].finding == entry.key_frame.finding:
                        self._keys.pop()
                    self._keys.append(entry.key_frame)
        self.changed()

    def mark(self, finding: int, frame_index: int, decision: Decision | None, note: str) -> None:
        if finding not in self._overview.findings:
            raise HanetError(f"the study has no finding {finding}")
        if decision:
            self.marking(finding)
        mark = Mark(finding, frame_index, decision, note, utc_now(), self._overview.findings[finding].last_index)
        self.study.store_mark(mark)
        with self._lock:
            self.version += 1
            self._marks[finding], self._touched[finding] = mark, self.version
        self.changed()

    def state(self, since: int) -> dict[str, Any]:
        """Everything, but only those findings that have changed since that version."""
        with self._lock:
            overview, frame, picture = self._overview, self._frame, self._picture
            quiet_s = time.monotonic() - self._heard if self._live and self._state == "recording" else 0
            end_s = overview.end_s + (max(0, quiet_s - overview.period) if overview.faults else 0)
            start = overview.runs[-1].start if overview.runs else None
            state = {
                "study": self.study.id,
                "boot": self.boot,
                "version": self.version,
                "live": self._live,
                "state": self._state,
                "title": self.study.title,
                "start": start and start.model_dump(),
                "warnings": study_warnings(overview),
                "frame": frame and frame.model_dump(),
                "quiet_s": quiet_s,
                "faults": {kind: gap.reason for kind, gap in overview.faults.items()},
                "counts": dict(overview.counts),
                "unfamiliar": overview.unfamiliar.total(),
                "gaps": len(overview.unexamined),
                "latency_ms": statistics.median(self._latencies) if self._latencies else None,
                "findings": [
                    marked(overview, number, self._marks.get(number))
                    for number, version in self._touched.items()
                    if version > since
                ],
                "whole": timeline(overview, 0, end_s),
                "recent": timeline(overview, end_s - _RECENT_S, end_s) if self._live and end_s > _RECENT_S else None,
            }
        if picture and frame and start:
            visible = shown(picture.frame, self._mask_diameter)
            state["picture"] = data_url(shrunk(visible, 640, 80))
            if picture.cam is not None and frame.score is not None:
                state["heat"] = data_url(heat_overlay(picture.cam, visible, frame.score / start.threshold))
        return state

    def pictures(self, finding: int) -> dict[str, Any]:
        """A finding's key frame, its heat map and its neighbours; nothing if they were never stored."""
        with self._lock:
            found = [(k.finding, k.index, encode_jpeg(k.frame), k.cam) for k in self._keys if k.finding == finding]
        around = {}
        with suppress(HanetError):  # The disk has failed, and the page says so already.
            found = found or list(self.study.key_frames([finding]))
            around = self.study.neighbours(found[0][1]) if found else {}
        for _, index, jpeg, cam in found:
            return {
                "index": index,
                "key": data_url(jpeg),
                "heat": data_url(heat_overlay(cam, decode_jpeg(jpeg))),
                "around": {offset: data_url(thumbnail) for offset, thumbnail in around.items()},
            }
        return {}
