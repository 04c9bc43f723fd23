"""One examination's record: `study.db`, with every event, the findings' pictures and the reviewer's marks."""

import fcntl
import os
import sqlite3
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from ..core.clock import utc_now
from ..core.errors import HanetError
from ..core.files import refuse_occupied, sha256_text, storable
from ..imaging.frames import Floats, Image, encode_jpeg
from .events import EVENT, Event

FORMAT_VERSION = 3
THUMBNAIL_BUDGET = 100 << 20
NEIGHBOURS = 2
"""On each side of a key frame."""
Decision: TypeAlias = Literal["confirmed", "dismissed"]

# What each format adds to the one before. A study is read as it is, and brought up to date when it is written to.
_FORMATS = {
    1: (
        "CREATE TABLE study (title TEXT, created TEXT NOT NULL)",
        "CREATE TABLE events (id INTEGER PRIMARY KEY, utc TEXT NOT NULL, type TEXT NOT NULL, json TEXT NOT NULL)",
        "CREATE TABLE key_frames (finding INTEGER PRIMARY KEY, frame_index INTEGER NOT NULL, jpeg BLOB NOT NULL, "
        "cam BLOB NOT NULL, cam_side INTEGER NOT NULL)",
    ),
    2: (
        "CREATE TABLE thumbnails (frame_index INTEGER PRIMARY KEY, jpeg BLOB NOT NULL)",
        "CREATE TABLE marks (id INTEGER PRIMARY KEY, finding INTEGER NOT NULL, frame_index INTEGER NOT NULL, "
        "decision TEXT, note TEXT NOT NULL, utc TEXT NOT NULL)",
    ),
    3: ("ALTER TABLE marks ADD COLUMN last_index INTEGER",),
}


@dataclass(frozen=True)
class Picture:
    """A frame with its heat map, if it was scored."""

    index: int
    frame: Image
    cam: Floats | None = None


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
    thumbnails: Sequence[Picture] = ()
    picture: Picture | None = None
    """A frame's own, for a live page. It is not masked, and is never stored."""


def entries(events: Sequence[Event]) -> list[Entry]:
    return [Entry(event, utc_now()) for event in events]


@dataclass(frozen=True)
class Mark:
    """What a reviewer made of a finding, when `frame_index` was its key frame. No decision withdraws the last one."""

    finding: int
    frame_index: int
    decision: Decision | None
    note: str
    utc: str
    last_index: int | None = None
    """The finding's last flag at that moment. Format 2 did not record it."""


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _migrate(database: sqlite3.Connection) -> None:
    """Begins a transaction, which the caller commits."""
    database.execute("BEGIN IMMEDIATE")
    for version in range(_version(database) + 1, FORMAT_VERSION + 1):
        for statement in _FORMATS[version]:
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {version}")


class Study:
    """An existing study. `Study.create` starts a new one."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder) / "study.db"
        self._writer: sqlite3.Connection | None = None
        self._release: Callable[[], object] = lambda: None
        self._thumbnail_bytes = 0
        if not self.path.is_file():
            raise HanetError(f"{folder} is not a study: it has no study.db")
        with self._reading() as database:
            if (version := _version(database)) > FORMAT_VERSION:
                raise HanetError(f"{folder} comes from a newer release (study format {version}): upgrade hanet-edge")
            title, created = database.execute("SELECT title, created FROM study").fetchone()
        self.title: str | None = title
        self.created: str = created
        self.id = sha256_text(created, title or "")[:12]

    @classmethod
    def create(cls, folder: str | Path, title: str | None = None) -> "Study":
        refuse_occupied(Path(folder))
        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(Path(folder) / "study.db")) as database, database:
                # With a write-ahead log, a reader never blocks the run, and a power cut cannot damage what is stored.
                database.execute("PRAGMA journal_mode = WAL")
                _migrate(database)
                database.execute("INSERT INTO study VALUES (?, ?)", (title and storable(title), utc_now()))
        except sqlite3.Error as error:
            for leftover in Path(folder).glob("study.db*"):
                leftover.unlink()
            raise HanetError(f"a study cannot be created in {folder}: {error}") from error
        return cls(folder)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        # On an archive's read-only disk SQLite cannot make the files through which readers and writers meet.
        frozen = not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists()
        address = f"{self.path.absolute().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
        try:
            with closing(sqlite3.connect(address, uri=True)) as database:
                yield database
        except (sqlite3.Error, ValueError) as error:
            raise HanetError(f"{self.path} is damaged: {error}") from error

    def dated_events(self) -> Iterator[tuple[Event, str]]:
        """Every event, with its UTC time."""
        with self._reading() as database:
            for text, utc in database.execute("SELECT json, utc FROM events ORDER BY id"):
                yield EVENT.validate_json(text), utc

    def events(self) -> Iterator[Event]:
        return (event for event, _ in self.dated_events())

    def key_frame(self, finding: int) -> tuple[bytes, Floats]:
        """A finding's key frame as a JPEG, and its heat map."""
        for _, _, jpeg, cam in self.key_frames([finding]):
            return jpeg, cam
        raise HanetError(f"the study has no key frame for finding {finding}")

    def key_frames(self, findings: Sequence[int]) -> Iterator[tuple[int, int, bytes, Floats]]:
        """For each of these findings that has one: its number, its key frame's index, the JPEG and the heat map."""
        query = "SELECT frame_index, jpeg, cam, cam_side FROM key_frames WHERE finding = ?"
        with self._reading() as database:
            for finding in findings:
                for index, jpeg, cam, side in database.execute(query, (finding,)).fetchall():
                    yield finding, index, jpeg, np.frombuffer(cam, "<f4").reshape(side, side)

    def neighbours(self, index: int) -> dict[int, bytes]:
        """The stored thumbnails around a key frame, by their distance from it."""
        query = "SELECT frame_index - :at, jpeg FROM thumbnails WHERE frame_index BETWEEN :at - :reach AND :at + :reach"
        with self._reading() as database:
            rows = database.execute(query, {"at": index, "reach": NEIGHBOURS}) if _version(database) > 1 else []
            return {offset: jpeg for offset, jpeg in rows if offset}

    def marks(self) -> dict[int, Mark]:
        """Each finding's latest mark. Earlier ones stay in the file."""
        with self._reading() as database:
            rows = database.execute("SELECT * FROM marks ORDER BY id") if _version(database) > 1 else []
            return {row[1]: Mark(*row[1:]) for row in rows}

    def store_mark(self, mark: Mark) -> None:
        try:
            with closing(sqlite3.connect(self.path)) as database, database:
                _migrate(database)
                database.execute("INSERT INTO marks VALUES (NULL, ?, ?, ?, ?, ?, ?)", astuple(mark))
        except sqlite3.Error as error:
            raise HanetError(f"the mark cannot be stored: {error}") from error

    def _lock(self, kind: int) -> int | None:
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            return None
        return folder

    def claim(self) -> None:
        """Hold the study for one run, until `close` or the death of this process."""
        if (folder := self._lock(fcntl.LOCK_EX)) is None:
            raise HanetError(f"another run is still recording in {self.path.parent}")
        self._release = weakref.finalize(self, os.close, folder)

    def is_recording(self) -> bool:
        if (folder := self._lock(fcntl.LOCK_SH)) is not None:
            os.close(folder)
        return folder is None

    def append(self, entries: Sequence[Entry]) -> None:
        first = self._writer is None
        database = self._writer or sqlite3.connect(self.path)
        with database:
            if first:
                database.execute("PRAGMA synchronous = FULL")
                _migrate(database)
                self._thumbnail_bytes = database.execute("SELECT total(length(jpeg)) FROM thumbnails").fetchone()[0]
            rows = [(entry.utc, entry.event.type, entry.event.model_dump_json()) for entry in entries]
            database.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?)", rows)
            for key in {entry.key_frame.finding: entry.key_frame for entry in entries if entry.key_frame}.values():
                row = key.finding, key.index, encode_jpeg(key.frame), key.cam.astype("<f4").tobytes(), len(key.cam)
                database.execute("INSERT OR REPLACE INTO key_frames VALUES (?, ?, ?, ?, ?)", row)
            spent = self._thumbnail_bytes
            for thumbnail in (thumbnail for entry in entries for thumbnail in entry.thumbnails):
                if spent + len(jpeg := encode_jpeg(thumbnail.frame, 75)) <= THUMBNAIL_BUDGET:
                    spent += len(jpeg)
                    database.execute("INSERT OR REPLACE INTO thumbnails VALUES (?, ?)", (thumbnail.index, jpeg))
        self._writer, self._thumbnail_bytes = database, spent

    def close(self) -> None:
        """Called on the thread that appended."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
        self._release()
