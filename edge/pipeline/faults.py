"""The reasons why a quiet page may not mean a healthy bowel."""

from collections import deque

from ..core.lazy import cv2
from ..imaging.frames import Image
from ..sources.base import FAULT_AFTER_S, silence_limit
from ..study.events import FaultEvent, FaultKind, FrameEvent, hides_frames
from .feed import Arrival
from .findings import TIME_TOLERANCE_S

# Mean absolute difference in grey values. A resting capsule's sensor noise alone is several times this.
_FROZEN_CHANGE = 0.02
_UNFAMILIAR_S, _FAMILIAR_AGAIN_S = 10.0, 2.0
_RATE_FRAMES = 60
_RATE_BEGINS, _RATE_ENDS = 0.75, 0.5
"""As shares of the way from the verified rate of false flags to flagging every frame."""

_MESSAGES: dict[FaultKind, tuple[str, str]] = {
    "silent": ("no frame has arrived for 5 s", "frames are arriving again"),
    "frozen": ("the picture has not changed for 5 s", "the picture is changing again"),
    "blank": ("frames have been blank or unreadable for 5 s", "frames are readable again"),
    "engine": ("the engine failed", "the engine is scoring again"),
    "damaged": ("these frames build on a damaged one, so they may hide an ulcer", "the picture is whole again"),
    "source_lost": ("the source was lost", "the source is back"),
    "unfamiliar": ("frames have been unfamiliar for 10 s", "frames are familiar again"),
    "screen": ("the screen is not to be trusted", "the screen is skipping frames again"),
    "flag_rate": (
        "far more frames are flagged than when it was verified: a long lesion, or video of another kind",
        "the flag rate has fallen again",
    ),
}


class Faults:
    """Turns conditions into one event when a fault begins and one when it ends, dated by the last frame."""

    def __init__(
        self, time_s: float = 0.0, *, live: bool = False, period: float = 0.5, flag_rate: float | None = None
    ) -> None:
        """`flag_rate` is the share of normal frames that the bundle is known to flag."""
        self._flag_rate, self._flags, self._period = flag_rate, deque[bool](maxlen=_RATE_FRAMES), period
        self._unfamiliar_s = self._familiar_s = 0.0
        self._judged_s: float | None = None
        self._gap_kinds = {kind for kind in _MESSAGES if hides_frames(kind, live)}
        self._live, self._silence_s = live, silence_limit(period)
        self.time_s = self._waited_until = time_s
        self.source_gaps = 0
        self._active: set[FaultKind] = set()
        self._since: dict[FaultKind, float] = {}
        self._previous: Image | None = None
        self._troubles: dict[FaultKind, dict[str, str]] = {"engine": {}, "screen": {}}

    @property
    def picture_is_dead(self) -> bool:
        return "frozen" in self._active or "blank" in self._active

    def set(
        self, kind: FaultKind, present: bool, message: str | None = None, lost_s: float | None = None
    ) -> list[FaultEvent]:
        if present == (kind in self._active):
            return []
        self.source_gaps += kind in self._gap_kinds and not self._active & self._gap_kinds
        self._active ^= {kind}
        began, ended = _MESSAGES[kind]
        if present:
            since = self._since.get(kind, self.time_s)
            return [FaultEvent(kind=kind, state="began", message=message or began, time_s=since, lost_s=lost_s)]
        return [FaultEvent(kind=kind, state="ended", message=ended, time_s=max(self.time_s, self._waited_until))]

    def of_model(self, kind: FaultKind, name: str, trouble: str | None) -> list[FaultEvent]:
        """The fault names each model that has the trouble, so it begins anew when those change."""
        troubles = self._troubles[kind]
        if (name in troubles) == bool(trouble):
            return []
        if trouble:
            troubles[name] = name + trouble
        else:
            del troubles[name]
        ended = [e.model_copy(update={"message": "it has changed"}) if troubles else e for e in self.set(kind, False)]
        return ended + self.set(kind, bool(troubles), "; ".join(troubles.values()))

    def waited(self, quiet_s: float) -> list[FaultEvent]:
        """No frame has come for this long."""
        if self._live:
            self._waited_until = round(self.time_s + quiet_s, 3)
        return self.set("silent", True) if quiet_s >= self._silence_s else []

    def arrived(self, time_s: float, overdue: bool = False) -> list[FaultEvent]:
        # A pause shows in the frames' times even if nobody was waiting, as before a run is resumed.
        paused = self._live and time_s - self.time_s >= self._silence_s and "source_lost" not in self._active
        events = self.set("silent", True) if paused else []
        self.time_s = time_s
        if not overdue:
            events += self.set("source_lost", False) + self.set("silent", False)
            self._waited_until = time_s
        return events

    def picture(self, arrival: Arrival) -> list[FaultEvent]:
        """What is wrong with the pictures, up to this one."""
        if arrival.dropped:
            return []
        time_s, small = arrival.time_s, arrival.small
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
        events = self.set("frozen", lasted["frozen"]) + self.set("blank", lasted.get("blank", False))
        return events if small is None else events + self.set("damaged", arrival.suspect)

    def judged(self, frame: FrameEvent) -> list[FaultEvent]:
        """Whether the model is out of its depth, up to this frame."""
        if frame.status not in ("scored", "skipped"):
            return []
        return self._unfamiliar(frame) + self._high_flag_rate(bool(frame.flagged))

    def _unfamiliar(self, frame: FrameEvent) -> list[FaultEvent]:
        """A few familiar frames in between do not start the count again."""
        lasts_s = self._period if self._judged_s is None else min(frame.time_s - self._judged_s, self._silence_s)
        self._judged_s = frame.time_s
        if frame.unfamiliar:
            if not self._unfamiliar_s:
                self._since["unfamiliar"] = frame.time_s
            self._unfamiliar_s, self._familiar_s = self._unfamiliar_s + lasts_s, 0.0
        else:
            self._familiar_s += lasts_s
            if self._familiar_s >= _FAMILIAR_AGAIN_S - TIME_TOLERANCE_S:
                self._unfamiliar_s = 0.0
        message = f"{_MESSAGES['unfamiliar'][0]} ({frame.unfamiliar}), so a low score shows nothing"
        return self.set("unfamiliar", self._unfamiliar_s >= _UNFAMILIAR_S - TIME_TOLERANCE_S, message)

    def _high_flag_rate(self, flagged: bool) -> list[FaultEvent]:
        self._flags.append(flagged)
        if self._flag_rate is None or len(self._flags) < _RATE_FRAMES:
            return []
        way = _RATE_ENDS if "flag_rate" in self._active else _RATE_BEGINS
        return self.set("flag_rate", sum(self._flags) / _RATE_FRAMES > self._flag_rate + way * (1 - self._flag_rate))
