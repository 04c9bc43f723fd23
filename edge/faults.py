"""The reasons why a quiet screen may not mean a healthy bowel."""

import threading

import cv2

from .events import FaultEvent, FaultKind
from .findings import TIME_TOLERANCE_S
from .frames import Image

FAULT_AFTER_S = 5.0
# Mean absolute difference in grey levels. A resting capsule's sensor noise alone is several times this.
_FROZEN_CHANGE = 0.02

_MESSAGES: dict[FaultKind, tuple[str, str]] = {
    "silent": ("no frame has arrived for 5 s", "frames are arriving again"),
    "frozen": ("the picture has not changed for 5 s", "the picture is changing again"),
    "blank": ("frames have been blank or unreadable for 5 s", "frames are readable again"),
    "engine": ("the engine has not answered for 5 s", "the engine is scoring again"),
    "not_recording": ("not recording", "recording again"),
    "source_lost": ("the source was lost", ""),
}


class Faults:
    """Turns conditions into one event when a fault begins and one when it ends."""

    def __init__(self) -> None:
        self._active: set[FaultKind] = set()
        self._lock = threading.Lock()
        self._since: dict[FaultKind, float] = {}
        self._previous: Image | None = None

    def set(self, kind: FaultKind, present: bool, message: str | None = None) -> list[FaultEvent]:
        with self._lock:
            if present == (kind in self._active):
                return []
            self._active ^= {kind}
        began, ended = _MESSAGES[kind]
        if present:
            return [FaultEvent(kind=kind, state="began", message=message or began)]
        return [FaultEvent(kind=kind, state="ended", message=ended)]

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
