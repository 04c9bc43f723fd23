"""One examination's record: `study.db`, with every event, the findings' pictures and the reader's history."""

import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..core.clock import since_boot, utc_now
from ..core.errors import HanetError, explained
from ..core.files import make_file, make_folder, refuse_occupied, sha256_text, storable
from ..core.locks import is_locked, locked
from ..imaging.frames import HeatMap
from . import pictures
from .events import Event
from .formats import FORMAT_VERSION, begin_reading, begin_writing, budgets_reached, parse_event, version
from .pictures import KeyFrame, Picture

_CREATING = threading.Lock()
NEIGHBOURS = 2
"""On each side of a key frame."""


@dataclass(frozen=True)
class Entry:
    """What the study stores of one event."""

    event: Event
    utc: str
    key_frames: Sequence[KeyFrame] = ()
    frames: Sequence[Picture] = ()
    picture: Picture | None = None
    """A frame's own, for a live page. It is not masked, and is never stored."""


def entries(events: Sequence[Event]) -> list[Entry]:
    return [Entry(event, utc_now()) for event in events]


class Patient(BaseModel, frozen=True):
    """Whose a study is. `after` and `followed_by` name the folders of studies beside it."""

    title: str | None = None
    bed: str | None = None
    confirmed: bool = True
    after: str | None = None
    """The bed's study before a break, if a ward began this one by itself."""
    same: bool = False
    """A person has said that the patient is that study's."""
    followed_by: tuple[str, ...] = ()

    def insert(self, database: sqlite3.Connection) -> None:
        stored = self.model_copy(update={"title": self.title and storable(self.title)})
        database.execute("INSERT INTO patients VALUES (NULL, ?, ?)", (utc_now(), stored.model_dump_json()))


class NotStoredError(HanetError):
    """The disk refused, so it is worth trying again."""


class Study:
    """An existing study. `Study.create` starts a new one."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder) / "study.db"
        self._writer: sqlite3.Connection | None = None
        self._release: Callable[[], object] = lambda: None
        if not self.path.is_file():
            raise HanetError(f"{folder} is not a study: it has no study.db")
        with self.reading() as database:
            if (stored := version(database)) > FORMAT_VERSION:
                raise HanetError(f"{folder} comes from a newer release (study format {stored}): upgrade hanet-edge")
            title, created = database.execute("SELECT title, created FROM study").fetchone()
        self._first_title: str | None = title
        self.created: str = created
        self.id = sha256_text(created, title or "")[:12]
        self.title = self.patient().title
        """As it was when the study was opened."""

    @classmethod
    def create(cls, folder: str | Path, title: str | None = None, patient: Patient | None = None) -> "Study":
        refuse_occupied(Path(folder))
        make_folder(Path(folder))
        make_file(Path(folder) / "study.db")  # SQLite gives its -wal and -shm files the same mode.
        with _CREATING:  # A study is known by this time, so a ward must not create two in one millisecond.
            created = utc_now()
            time.sleep(0.002)
        try:
            with closing(sqlite3.connect(Path(folder) / "study.db")) as database, database:
                # With a write-ahead log, a reader never blocks the run, and a power cut cannot damage what is stored.
                database.execute("PRAGMA journal_mode = WAL")
                begin_writing(database)
                database.execute("INSERT INTO study VALUES (?, ?)", (title and storable(title), created))
                if patient:
                    patient.insert(database)
        except sqlite3.Error as error:
            for leftover in Path(folder).glob("study.db*"):
                leftover.unlink()
            raise HanetError(f"a study cannot be created in {folder}: {error}") from error
        return cls(folder)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        # On an archive's read-only disk SQLite cannot make the files through which readers and writers meet.
        frozen = not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists()
        address = f"{self.path.absolute().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
        damaged = explained(f"{self.path} is damaged", sqlite3.Error, ValueError)
        with damaged, closing(sqlite3.connect(address, uri=True)) as database:
            begin_reading(database)
            yield database

    def _latest(self, table: str) -> tuple[Any, ...] | None:
        with self.reading() as database:
            return next(database.execute(f"SELECT * FROM {table} ORDER BY id DESC LIMIT 1"), None)

    def patient(self) -> Patient:
        """As it now stands. Earlier answers stay in the file."""
        row = self._latest("patients")
        return Patient.model_validate_json(row[2]) if row else Patient(title=self._first_title)

    def store_patient(self, patient: Patient) -> None:
        with self.marking() as database:
            patient.insert(database)
        self.title = self.patient().title

    def break_s(self) -> float:
        """Since a run last wrote to it, by a clock that cannot be set. Infinite if that was before this boot."""
        (boot, now), row = since_boot(), self._latest("last_written")
        return now - row[2] if row and row[1] == boot and row[2] <= now else math.inf

    def dated_events(self, after: int = 0, *, quiet_frames: bool = True) -> Iterator[tuple[Event, str]]:
        """Every event with its UTC time, but for the first `after`, and perhaps the frames that were not flagged."""
        only = "" if quiet_frames else """AND (type != 'frame' OR json LIKE '%"flagged":true%')"""
        with self.reading() as database:
            for text, utc in database.execute(f"SELECT json, utc FROM events WHERE id > ? {only} ORDER BY id", [after]):
                yield parse_event(text), utc

    def events(self) -> Iterator[Event]:
        return (event for event, _ in self.dated_events())

    def files_read(self) -> list[tuple[str, str | None]]:
        """The name and the checksum of each frame that was a file."""
        query = "SELECT json_extract(json, '$.name'), json_extract(json, '$.checksum') FROM events WHERE type = 'frame'"
        with self.reading() as database:
            return [row for row in database.execute(query) if row[0]]

    def key_frame(self, finding: int) -> tuple[bytes, HeatMap]:
        """A finding's key frame as a JPEG, and its heat map."""
        query = "SELECT jpeg, cam, cam_side FROM key_frames WHERE finding = ?"
        with self.reading() as database:
            for jpeg, cam, side in database.execute(query, (finding,)):
                return jpeg, pictures.heat_map(cam, side)
        raise HanetError(f"the study has no key frame for finding {finding}")

    def picture(self, index: int) -> tuple[bytes, HeatMap | None] | None:
        """A frame as a JPEG if it is stored, with its heat map if it was flagged."""
        with self.reading() as database:
            return pictures.find(database, index)

    def heat_maps(self, index: int) -> dict[str, HeatMap]:
        """With several models: a frame's, by the label of each that flagged it."""
        with self.reading() as database:
            return pictures.labelled(database, index)

    def neighbours(self, index: int) -> dict[int, bytes]:
        """The stored pictures around a key frame, by their distance from it."""
        with self.reading() as database:
            around = {
                step: pictures.find(database, index + step) for step in range(-NEIGHBOURS, NEIGHBOURS + 1) if step
            }
        return {step: found[0] for step, found in around.items() if found}

    def budgets_reached(self) -> list[str]:
        """What is no longer stored, in words."""
        with self.reading() as database:
            return budgets_reached(database)

    @contextmanager
    def marking(self) -> Iterator[sqlite3.Connection]:
        """One transaction, beside a run's own."""
        try:
            with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", uri=True)) as database, database:
                begin_writing(database)
                yield database
        except sqlite3.Error as error:
            raise NotStoredError(f"the mark cannot be stored: {error}") from error

    def claim(self) -> None:
        """Hold the study for one run, until `close` or the death of this process."""
        held = ExitStack()
        held.enter_context(locked(self.path.parent, f"another run is still recording in {self.path.parent}"))
        self._release = weakref.finalize(self, held.close)

    def is_recording(self) -> bool:
        return is_locked(self.path.parent)

    def append(self, entries: Sequence[Entry]) -> None:
        first = self._writer is None
        database = self._writer or sqlite3.connect(self.path)
        with database:
            if first:
                database.execute("PRAGMA synchronous = FULL")
                begin_writing(database)
            rows = [(entry.utc, entry.event.type, entry.event.model_dump_json()) for entry in entries]
            database.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?)", rows)
            database.execute("REPLACE INTO last_written VALUES (1, ?, ?)", since_boot())
            for entry in entries:
                if entry.key_frames or entry.frames:
                    pictures.store(database, entry.key_frames, entry.frames)
        self._writer = database

    def close(self) -> None:
        """Called on the thread that appended."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
        self._release()
