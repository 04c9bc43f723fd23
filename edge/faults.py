"""The reasons why a quiet screen may not mean a healthy bowel."""

import threading

from .events import FaultEvent, FaultKind
from .findings import TIME_TOLERANCE_S
from .frames import Image
from .lazy import cv2

FAULT_AFTER_S = 5.0
# Mean absolute difference in grey levels. A resting capsule's sensor noise alone is several times this.
_FROZEN_CHANGE = 0.02

_MESSAGES: dict[FaultKind, tuple[str, str]] = {
    "silent": ("no frame has arrived for 5 s", "frames are arriving again"),
    "frozen": ("the picture has not changed for 5 s", "the picture is changing again"),
    "blank": ("frames have been blank or unreadable for 5 s", "frames are readable again"),
    "engine": ("the engine failed", "the engine is scoring again"),
    "damaged": ("these frames build on a damaged one, so they may hide an ulcer", "the picture is whole again"),
    "not_recording": ("not recording", "recording again"),
    "source_lost": ("the source was lost", "the source is back"),
}


class Faults:
    """Turns conditions into one event when a fault begins and one when it ends, dated by the last frame."""

    def __init__(self, time_s: float = 0.0, *, live: bool = False) -> None:
        # A live picture that is frozen hides what the capsule sees meanwhile. A recording has no more to show.
        self._gap_kinds = {"silent", "source_lost", "damaged", *["frozen"] * live}
        self.time_s = time_s
        self.source_gaps = 0
        self._active: set[FaultKind] = set()
        self._lock = threading.Lock()
        self._since: dict[FaultKind, float] = {}
        self._previous: Image | None = None

    @property
    def picture_is_dead(self) -> bool:
        return "frozen" in self._active or "blank" in self._active

    def set(self, kind: FaultKind, present: bool, message: str | None = None) -> list[FaultEvent]:
        with self._lock:
            if present == (kind in self._active):
                return []
            self.source_gaps += kind in self._gap_kinds and not self._active & self._gap_kinds
            self._active ^= {kind}
        began, ended = _MESSAGES[kind]
        if present:
            since = self._since.get(kind, self.time_s)
            return [FaultEvent(kind=kind, state="began", message=message or began, time_s=since)]
        return [FaultEvent(kind=kind, state="ended", message=ended, time_s=self.time_s)]

    def arrived(self, time_s: float) -> list[FaultEvent]:
        self.time_s = time_s
        return self.set("source_lost", False) + self.set("silent", False)

    def frame(self, time_s: float, small: Image | None) -> list[FaultEvent]:
        """Take the next frame's small copy, or None if it was blank or unreadable."""
        previous, self._previous = self._previous, small
        same = (
            small is not None
            and previous is not None
            and cv2.norm(small, previous, cv2.NORM_L1) < _FROZEN_CHANGE * small.size
        )
        if not same:
            self._since["frozen"] = time_s
        if small is not None:
            self._since.pop("blank", None)
        else:
            self._since.setdefault("blank", time_s)
        lasted = {kind: time_s - since >= FAULT_AFTER_S - TIME_TOLERANCE_S for kind, since in self._since.items()}
        return self.set("frozen", lasted["frozen"]) + self.set("blank", lasted.get("blank", False))
