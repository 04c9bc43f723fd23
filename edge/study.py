"""One examination's record: `study.db`, with every event and each finding's key frame."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from .errors import HanetError
from .events import EVENT, Event
from .files import refuse_occupied
from .frames import Floats, Image, encode_jpeg
from .manifest import utc_now

FORMAT_VERSION = 1
_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE study (title TEXT, created TEXT NOT NULL);
CREATE TABLE events (id INTEGER PRIMARY KEY, utc TEXT NOT NULL, type TEXT NOT NULL, json TEXT NOT NULL);
CREATE TABLE key_frames (
    finding INTEGER PRIMARY KEY, frame_index INTEGER NOT NULL, jpeg BLOB NOT NULL,
    cam BLOB NOT NULL, cam_side INTEGER NOT NULL
);
"""


@dataclass(frozen=True)
class KeyFrame:
    """A finding's highest-scoring frame so far, masked, with its heat map."""

    finding: int
    index: int
    frame: Image
    cam: Floats


@dataclass(frozen=True)
class Entry:
    """What the study stores of one event."""

    event: Event
    utc: str
    key_frame: KeyFrame | None = None


@dataclass(frozen=True)
class Position:
    """Where a run starts in a study."""

    index: int = 0
    time_s: float = 0.0
    finding: int = 1
    gap_s: float | None = None


class Study:
    """An existing study. `Study.create` starts a new one."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder) / "study.db"
        self._writer: sqlite3.Connection | None = None
        if not self.path.is_file():
            raise HanetError(f"{folder} is not a study: it has no study.db")
        try:
            with closing(sqlite3.connect(self.path)) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise HanetError(
                        f"{folder} comes from a newer release (study format {version}): upgrade hanet-edge"
                    )
                self.title: str | None = database.execute("SELECT title FROM study").fetchone()[0]
        except sqlite3.Error as error:
            raise HanetError(f"{self.path} is damaged: {error}") from error

    @classmethod
    def create(cls, folder: str | Path, title: str | None = None) -> "Study":
        refuse_occupied(Path(folder))
        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(Path(folder) / "study.db")) as database, database:
                # With a write-ahead log, a reader never blocks the run, and a power cut cannot damage what is stored.
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(_SCHEMA)
                database.execute(
                    "INSERT INTO study VALUES (?, ?)", (title and title.encode(errors="replace").decode(), utc_now())
                )
        except sqlite3.Error as error:
            raise HanetError(f"a study cannot be created in {folder}: {error}") from error
        return cls(folder)

    def events(self) -> Iterator[Event]:
        with closing(sqlite3.connect(self.path)) as database:
            for (text,) in database.execute("SELECT json FROM events ORDER BY id"):
                yield EVENT.validate_json(text)

    def key_frame(self, finding: int) -> tuple[bytes, Floats]:
        """A finding's key frame as a JPEG, and its heat map."""
        with closing(sqlite3.connect(self.path)) as database:
            row = database.execute(
                "SELECT jpeg, cam, cam_side FROM key_frames WHERE finding = ?", (finding,)
            ).fetchone()
        if row is None:
            raise HanetError(f"the study has no key frame for finding {finding}")
        return row[0], np.frombuffer(row[1], "<f4").reshape(row[2], row[2])

    def position(self, period: float) -> Position:
        """Where a resumed run goes on: after the last frame and finding, and later by the time that has passed."""
        with closing(sqlite3.connect(self.path)) as database:
            utc, index, time_s, finding = database.execute(
                "SELECT max(utc), max(json_extract(json, '$.index')), max(json_extract(json, '$.time_s')), "
                "max(json_extract(json, '$.id')) FROM events"
            ).fetchone()
        if utc is None:
            return Position()
        gap = max(0.0, (datetime.fromisoformat(utc_now()) - datetime.fromisoformat(utc)).total_seconds())
        if index is None:
            return Position(gap_s=gap)
        return Position(index + 1, time_s + max(gap, period), (finding or 0) + 1, gap)

    def append(self, entries: Sequence[Entry]) -> None:
        if self._writer is None:
            self._writer = sqlite3.connect(self.path)
        with self._writer as database:
            for entry in entries:
                event = entry.event
                database.execute(
                    "INSERT INTO events VALUES (NULL, ?, ?, ?)", (entry.utc, event.type, event.model_dump_json())
                )
                if key := entry.key_frame:
                    row = key.finding, key.index, encode_jpeg(key.frame), key.cam.astype("<f4").tobytes(), len(key.cam)
                    database.execute("INSERT OR REPLACE INTO key_frames VALUES (?, ?, ?, ?, ?)", row)

    def close(self) -> None:
        """Called on the thread that appended."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
