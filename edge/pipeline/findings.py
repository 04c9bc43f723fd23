"""Grouping flags into findings. At 2 frames a second even a good network flags hundreds of frames an hour."""

import itertools
from collections.abc import Iterator

from ..imaging.descriptors import view_changed
from ..imaging.frames import Floats
from ..study.events import FindingEvent, extended

CLOSE_AFTER_S = 2.0
LONGEST_S = 30.0
TIME_TOLERANCE_S = 1e-6


class Findings:
    """A reader judges a finding by its key frame, so one ends when the view or class changes, or after 30 s."""

    def __init__(self, ids: Iterator[int] | None = None) -> None:
        """Several models' findings are numbered from the same `ids`."""
        self.open: FindingEvent | None = None
        self._ids = ids or itertools.count(1)
        self._view: Floats | None = None
        self._marked: set[int] = set()

    def marked(self, finding: int) -> None:
        """A reader has judged this finding, so it takes no more flags. Safe from any thread."""
        self._marked.add(finding)

    def update(
        self, index: int, time_s: float, flag_score: float | None, view: Floats | None = None, label: str = "ulcer"
    ) -> list[FindingEvent]:
        """Take the next frame, with its score and view if it is flagged, and return what opened or closed."""
        if flag_score is None:
            return self.wait_until(time_s + TIME_TOLERANCE_S)
        events = self.wait_until(time_s - TIME_TOLERANCE_S)
        moved = view is not None and self._view is not None and bool(view_changed(self._view, view))
        moved |= self.open is not None and self.open.label != label
        self._view = view
        if self.open and (moved or self.open.id in self._marked or time_s - self.open.first_time_s > LONGEST_S):
            events += self.close()
        if self.open is None:
            self.open = FindingEvent(
                id=next(self._ids),
                state="open",
                first_index=index,
                last_index=index,
                first_time_s=time_s,
                last_time_s=time_s,
                flags=1,
                peak_score=flag_score,
                peak_index=index,
                label=label,
            )
            return [*events, self.open]
        self.open = extended(self.open, index, time_s, flag_score)
        return events

    def wait_until(self, time_s: float) -> list[FindingEvent]:
        return self.close() if self.open and time_s - self.open.last_time_s >= CLOSE_AFTER_S else []

    def close(self) -> list[FindingEvent]:
        finding, self.open = self.open, None
        return [finding.model_copy(update={"state": "closed"})] if finding else []
