"""What a run says. The field names are a contract with outside scripts: add freely, rename none."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

Status: TypeAlias = Literal["scored", "skipped", "dropped", "unreadable", "failed"]
FaultKind: TypeAlias = Literal[
    "silent",
    "frozen",
    "blank",
    "engine",
    "not_recording",
    "no_pictures",
    "source_lost",
    "damaged",
    "unfamiliar",
    "flag_rate",
    "screen",
]
Ending: TypeAlias = Literal["end", "stopped", "interrupted", "source_lost"]

_EXPLAINED = {
    "untuned": "the threshold is untuned: hanet tune chooses one on labelled frames",
    "unverified": "this engine is unverified: it has not passed hanet verify here at this threshold",
    "unverified screen": "the screen is unverified: it has not passed hanet verify with this engine",
    "failed verification": "this engine has failed verification",
    "synthetic model": "this is a synthetic model, which says nothing about patients",
    "synthetic recording": "this is a synthetic recording",
    "untrained model, for timing alone": "this is an untrained model, for timing alone",
}


def explain(warning: str) -> str:
    """A warning as a sentence. Events hold the short form, which scripts rely on."""
    return _EXPLAINED.get(warning, warning)


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True)


class ModelRun(_Event):
    """One model of several. The start event's fields of these names are for the whole."""

    model: str
    backend: str
    precision: str
    threshold: float
    thresholds: dict[str, float]
    hashes: dict[str, str | None]
    warnings: list[str]


class StartEvent(_Event):
    type: Literal["start"] = "start"
    mode: Literal["stream", "scan"]
    model: str
    backend: str
    precision: str
    device: str
    threshold: float
    fps: float
    prefilter: bool
    frames: int | None
    """How many the source says it holds, if it does."""
    hashes: dict[str, str | None]
    warnings: list[str]
    resumed_after_s: float | None = None
    source: list[str] = []
    source_id: str | None = None
    first_frame: int = 0
    """How many of the recording's frames an earlier run has read."""
    timing: str | None = None
    release: str | None = None
    installed: str | None = None
    """The bundle's name among its device's releases. `release` is that of hanet-edge."""
    live: bool = False
    address_id: str | None = None
    """For a URL: tells it from another that differs only where `source` hides it."""
    crop: str | None = None
    continues: bool = False
    """The run goes on where the one before it stopped, with nothing left out."""
    checksums: bool = Field(default=True, exclude=True)
    """Whether its frames are stored with their checksums, and its files with their subfolders."""
    changes: list[str] = []
    """How a resumed run differs from the study so far: another source, model or title."""
    alarm: str | None = None
    """The alarm rule, in words."""
    profile: bool = False
    """Whether frames are checked against the bundle's profile. If not, none is called unfamiliar."""
    screen: str | None = None
    """The small model in front of this one, in words."""
    dicom: tuple[str, str] | None = None
    """Of a DICOM source: its first file, and a hash of its study and patient. The fields themselves are not kept."""
    classes: list[str] = []
    """Those that raise a flag."""
    mask_share: float | None = None
    """The mask's diameter, as a share of a frame's side."""
    thresholds: dict[str, float] = {}
    """Of each class that raises a flag."""
    models: list[ModelRun] = []


class FrameEvent(_Event):
    type: Literal["frame"] = "frame"
    index: int
    time_s: float
    name: str | None
    status: Status
    score: float | None = None
    flagged: bool | None = None
    label: str | None = None
    """Of a scored frame: the likeliest of the classes that raise a flag."""
    unfamiliar: str | None = None
    """Why it is unlike the frames that the bundle knows. Its flag counts, but its low score shows nothing."""
    reason: str | None = None
    latency_ms: float
    checksum: str | None = None
    """Of its file, or else of its picture."""
    written: float | None = None
    """In a watched folder: when its file was written, in Unix time."""
    scores: dict[str, float] | None = None
    """Of each class that raises a flag, from the models that scored the frame."""
    flags: dict[str, float] | None = None
    """With several models: the label and the score of each that flags it."""

    def flag_score(self, label: str) -> float | None:
        """What it adds to an open finding with that label."""
        return self.flags.get(label) if self.flags else self.score if self.flagged else None


class FindingEvent(_Event):
    type: Literal["finding"] = "finding"
    id: int
    state: Literal["open", "closed"]
    first_index: int
    last_index: int
    first_time_s: float
    last_time_s: float
    flags: int
    peak_score: float
    peak_index: int
    label: str = "ulcer"


class FaultEvent(_Event):
    type: Literal["fault"] = "fault"
    kind: FaultKind
    state: Literal["began", "ended"]
    message: str
    time_s: float | None = None
    """When the trouble began or ended, which is earlier than the event for a fault that takes 5 s to show."""
    lost_s: float | None = None
    """Of a recording that is lost: how much is missing from its end, if its file says."""


class SummaryEvent(_Event):
    type: Literal["summary"] = "summary"
    frames: int
    counts: dict[Status, int]
    flagged: int
    late: int
    findings: int
    latency_ms: dict[str, float | None]
    unexamined_share: float | None
    """Of the lit field: what lay outside the centre square or the mask."""
    ended: Ending
    not_recorded: int = 0
    time_s: float | None = None
    source_gaps: int = 0
    """How often the source fell silent, was lost or damaged or, if it is live, froze."""
    gaps: int = 0
    """The stretches of the whole study, earlier runs included, that were not examined."""
    earlier_frames: int = 0
    """How many frames earlier runs had put in the study."""
    unfamiliar: int = 0

    @property
    def complete(self) -> bool:
        """Whether every frame of the study was examined and recorded. The exit status and the report both ask this."""
        missed = self.counts["dropped"] + self.counts["unreadable"] + self.counts["failed"] + self.not_recorded
        if missed or self.source_gaps or self.gaps:
            return False
        return self.frames + self.earlier_frames > 0 and self.ended in ("end", "stopped")


def hides_frames(kind: FaultKind, live: bool) -> bool:
    """A live picture that is frozen hides what the capsule sees meanwhile. A recording has no more to show."""
    return kind in ("silent", "source_lost", "damaged") or (live and kind == "frozen")


def extended(finding: FindingEvent, index: int, time_s: float, score: float) -> FindingEvent:
    """The finding with one more flag."""
    peak = {"peak_score": score, "peak_index": index} if score > finding.peak_score else {}
    return finding.model_copy(update={"last_index": index, "last_time_s": time_s, "flags": finding.flags + 1} | peak)


Event: TypeAlias = StartEvent | FrameEvent | FindingEvent | FaultEvent | SummaryEvent
