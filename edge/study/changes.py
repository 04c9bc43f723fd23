"""A reader's work as a history. Each change sets one thing, is stored once however often it is sent, and stays."""

import sqlite3
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from ..core.clock import utc_now
from .database import Decision, Mark, Study
from .pictures import has_table

ADDED = 100_000_000
"""A finding that a reader adds has this number plus its frame's, so it can never take one of the model's."""
MAX_NOTE = 500
LandmarkName: TypeAlias = Literal["gastric", "duodenal", "caecal"]
LANDMARKS: tuple[LandmarkName, ...] = get_args(LandmarkName)
Index: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 40)]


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
    subject: Index
    value: Annotated[str, Field(max_length=MAX_NOTE)]


class AddedChange(_Change):
    """A frame, and the class that it shows. With none, the finding is taken away again."""

    kind: Literal["added"] = "added"
    subject: Annotated[int, Field(ge=0, lt=ADDED)]
    value: Annotated[str, Field(min_length=1, max_length=200)] | None


class LandmarkChange(_Change):
    kind: Literal["landmark"] = "landmark"
    subject: LandmarkName
    value: Index | None


Change: TypeAlias = Annotated[DecisionChange | NoteChange | AddedChange | LandmarkChange, Field(discriminator="kind")]
CHANGE: TypeAdapter[Change] = TypeAdapter(Change)


def _with(change: Change, database: sqlite3.Connection, utc: str) -> Mark | None:
    """The finding's mark after a change that counts. Whatever the change does not name stays as it is."""
    if isinstance(change, LandmarkChange):
        return None
    finding = change.subject + ADDED * isinstance(change, AddedChange)
    row = database.execute("SELECT * FROM marks WHERE finding = ? ORDER BY id DESC", (finding,)).fetchone()
    mark = Mark(*row[1:]) if row else Mark(finding, 0, None, "", utc)
    if isinstance(change, NoteChange):
        return replace(mark, note=change.value)
    if isinstance(change, AddedChange):
        return Mark(finding, change.subject, "confirmed" if change.value else None, mark.note, utc, change.subject)
    return Mark(finding, change.frame_index, change.value, mark.note, utc, change.last_index)


def store_change(study: Study, change: Change, jpeg: bytes | None = None) -> None:
    """`jpeg` is the frame of an added finding. A change that was held up does not undo one that was made after it."""
    utc, about = utc_now(), (change.kind, str(change.subject), change.made)
    with study.marking() as database:
        row = change.key, utc, *about, change.model_dump_json()
        if not database.execute("INSERT OR IGNORE INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?)", row).rowcount:
            return
        overtaken = database.execute("SELECT 1 FROM changes WHERE kind = ? AND subject = ? AND made > ?", about)
        if not overtaken.fetchone() and (mark := _with(change, database, utc)):
            mark.insert(database)
        if jpeg:
            database.execute("INSERT OR IGNORE INTO frames VALUES (?, ?, NULL, NULL)", (change.subject, jpeg))


@dataclass
class Review:
    """What the history adds up to."""

    marks: dict[int, Mark] = field(default_factory=dict)
    history: list[tuple[Change, str]] = field(default_factory=list)
    """Each with the time at which it was stored."""
    latest: dict[tuple[str, int | str], Change] = field(default_factory=dict)
    clock: int = 0
    _marks_read: int = 0

    @classmethod
    def read(cls, study: Study) -> "Review":
        (review := cls()).add(*review.unread(study))
        return review

    def unread(self, study: Study) -> tuple[list[Mark], list[tuple[Change, str]]]:
        """What has been stored since `add` was last called, by any process."""
        with study.reading() as database:
            database.execute("BEGIN")
            marks, changes = (
                database.execute(f"SELECT {columns} FROM {table} WHERE id > ? ORDER BY id", (after,)).fetchall()
                if has_table(database, table)
                else []
                for columns, table, after in (
                    ("*", "marks", self._marks_read),
                    ("json, utc", "changes", len(self.history)),
                )
            )
        return [Mark(*row[1:]) for row in marks], [(CHANGE.validate_json(text), utc) for text, utc in changes]

    def add(self, marks: list[Mark], changes: list[tuple[Change, str]]) -> None:
        self.marks |= {mark.finding: mark for mark in marks}
        self._marks_read += len(marks)
        self.history += changes
        for change, _ in changes:
            self.clock = max(self.clock, change.made)
            if change.made >= self.latest.get((change.kind, change.subject), change).made:
                self.latest[change.kind, change.subject] = change

    def added(self) -> dict[int, str | None]:
        """By frame."""
        return {change.subject: change.value for change in self.latest.values() if isinstance(change, AddedChange)}

    def landmarks(self) -> dict[LandmarkName, int]:
        changes = (self.latest.get(("landmark", name)) for name in LANDMARKS)
        return {c.subject: c.value for c in changes if isinstance(c, LandmarkChange) and c.value is not None}

    def reviewer(self, finding: int) -> str:
        change = self.latest.get(("added", finding - ADDED) if finding >= ADDED else ("decision", finding))
        return change.reviewer if change else ""
