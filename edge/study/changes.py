"""A reader's work as a history. Each change sets one thing, is stored once however often it is sent, and stays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from ..core.clock import utc_now
from .database import Study

Decision: TypeAlias = Literal["confirmed", "dismissed"]
LandmarkName: TypeAlias = Literal["gastric", "duodenal", "caecal"]
LANDMARKS: tuple[LandmarkName, ...] = get_args(LandmarkName)
Index: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 40)]
FindingId: TypeAlias = Index | Annotated[str, Field(pattern=r"^frame-\d{1,12}$")]
"""The model numbers its findings. One that a reader adds is named after its frame."""


class _Change(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: Annotated[str, Field(min_length=1, max_length=64)]
    made: Annotated[int, Field(ge=0, lt=1 << 50)]
    """In Unix milliseconds, and later than any change that its maker had seen. The latest to be made counts."""
    reviewer: Annotated[str, Field(max_length=100)] = ""
    undoes: Annotated[str, Field(max_length=64)] | None = None


class DecisionChange(_Change):
    kind: Literal["decision"] = "decision"
    subject: Index
    value: Decision | None
    frame_index: Index
    last_index: Index
    """The key frame and the last flag that the reader was shown."""


class NoteChange(_Change):
    kind: Literal["note"] = "note"
    subject: FindingId
    value: Annotated[str, Field(max_length=500)]


class AddedChange(_Change):
    """A frame, and the class that it shows. With none, the finding is taken away again."""

    kind: Literal["added"] = "added"
    subject: Index
    value: Annotated[str, Field(min_length=1, max_length=200)] | None


class LandmarkChange(_Change):
    kind: Literal["landmark"] = "landmark"
    subject: LandmarkName
    value: Index | None


class ConclusionChange(_Change):
    kind: Literal["conclusion"] = "conclusion"
    subject: Literal["study"] = "study"
    value: Annotated[str, Field(max_length=2000)]


Change: TypeAlias = Annotated[
    DecisionChange | NoteChange | AddedChange | LandmarkChange | ConclusionChange, Field(discriminator="kind")
]
CHANGE: TypeAdapter[Change] = TypeAdapter(Change)


def finding_of(change: Change) -> FindingId | None:
    if isinstance(change, AddedChange):
        return f"frame-{change.subject}"
    return change.subject if isinstance(change, DecisionChange | NoteChange) else None


def store_change(study: Study, change: Change, jpeg: bytes | None = None) -> None:
    """`jpeg` is the frame of an added finding."""
    with study.marking() as database:
        row = change.key, utc_now(), change.model_dump_json()
        database.execute("INSERT OR IGNORE INTO changes VALUES (NULL, ?, ?, ?)", row)
        if jpeg:
            picture = "INSERT INTO frames VALUES (?, ?, NULL, NULL) ON CONFLICT (frame_index) DO UPDATE SET jpeg = ?"
            database.execute(picture, (change.subject, jpeg, jpeg))


@dataclass
class Review:
    """What the history adds up to. A change that was held up does not undo one that was made after it."""

    history: list[tuple[Change, str]] = field(default_factory=list)
    """Each with the time at which it was stored."""
    marks: dict[FindingId, tuple[DecisionChange | AddedChange, str]] = field(default_factory=dict)
    notes: dict[FindingId, str] = field(default_factory=dict)
    landmarks: dict[LandmarkName, int] = field(default_factory=dict)
    conclusion: tuple[ConclusionChange, str] | None = None
    clock: int = 0
    _made: dict[tuple[str, int | str], int] = field(default_factory=dict)

    @classmethod
    def read(cls, study: Study) -> "Review":
        (review := cls()).add(review.unread(study))
        return review

    def unread(self, study: Study) -> list[tuple[Change, str]]:
        """What has been stored since `add` was last called, by any process."""
        with study.reading() as database:
            rows = database.execute("SELECT json, utc FROM changes ORDER BY id LIMIT -1 OFFSET ?", (len(self.history),))
            return [(CHANGE.validate_json(text), utc) for text, utc in rows]

    def add(self, changes: Sequence[tuple[Change, str]]) -> None:
        self.history += changes
        for change, utc in changes:
            self.clock, about = max(self.clock, change.made), (change.kind, change.subject)
            if change.made < self._made.get(about, 0):
                continue
            self._made[about] = change.made
            match change:
                case DecisionChange():
                    self.marks[change.subject] = change, utc
                case AddedChange():
                    self.marks[f"frame-{change.subject}"] = change, utc
                case NoteChange():
                    self.notes[change.subject] = change.value
                case ConclusionChange():
                    self.conclusion = change, utc
                case LandmarkChange(value=int(index)):
                    self.landmarks[change.subject] = index
                case LandmarkChange():
                    self.landmarks.pop(change.subject, None)
