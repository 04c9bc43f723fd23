"""A study as stored. Only this module knows earlier formats: they are read as today's, and migrated when written."""

import sqlite3
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field, TypeAdapter

from .events import Event, FaultEvent, FindingEvent, FrameEvent, StartEvent, SummaryEvent

FORMAT_VERSION = 4
_TABLES = {
    "study": "title TEXT, created TEXT NOT NULL",
    "events": "id INTEGER PRIMARY KEY, utc TEXT NOT NULL, type TEXT NOT NULL, json TEXT NOT NULL",
    "key_frames": "finding INTEGER PRIMARY KEY, frame_index INTEGER NOT NULL, jpeg BLOB NOT NULL, cam BLOB NOT NULL, "
    "cam_side INTEGER NOT NULL",
    "frames": "frame_index INTEGER PRIMARY KEY, jpeg BLOB NOT NULL, cam BLOB, cam_side INTEGER",
    "heat_maps": "frame_index INTEGER, label TEXT, cam BLOB, cam_side INTEGER, PRIMARY KEY (frame_index, label)",
    "budgets_reached": "kind TEXT PRIMARY KEY, frame_index INTEGER NOT NULL",
    "changes": "id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, utc TEXT NOT NULL, json TEXT NOT NULL",
    "patients": "id INTEGER PRIMARY KEY, utc TEXT NOT NULL, json TEXT NOT NULL",
    "last_written": "id INTEGER PRIMARY KEY, boot TEXT NOT NULL, uptime_s REAL NOT NULL",
}
_EARLIER_TABLES = {
    "thumbnails": "frame_index, jpeg",
    "marks": "id, finding, frame_index, decision, note, utc",
    "changes": "id, key, utc, kind, subject, json",
}
_FRAMES = """
    SELECT * FROM {frames} UNION ALL SELECT frame_index, jpeg, NULL, NULL FROM {thumbnails} AS thumbnail
    WHERE NOT EXISTS (SELECT 1 FROM {frames} AS frame WHERE frame.frame_index = thumbnail.frame_index)
"""
# Format 3 numbered a reader's finding 100,000,000 plus its frame, and copied each change into `marks`. Marks that
# are older than its history become the first changes.
_CHANGES = """
    WITH mark AS (
        SELECT *, lag(utc) OVER own IS utc AND lag(decision) OVER own IS decision AS same_decision,
            lag(note, 1, '') OVER own = note AS same_note
        FROM {marks} WHERE utc NOT IN (SELECT utc FROM {changes}) WINDOW own AS (PARTITION BY finding ORDER BY id)
    )
    SELECT 2 * id - (1 << 40) AS id, 'mark-' || id AS key, utc, json_object(
        'key', 'mark-' || id, 'made', 0, 'kind', 'decision', 'subject', finding, 'value', decision,
        'frame_index', frame_index, 'last_index', coalesce({last_index}, (
            SELECT json_extract(json, '$.index') FROM events
            WHERE type = 'frame' AND events.utc <= mark.utc ORDER BY events.id DESC LIMIT 1
        ), 0)
    ) AS json FROM mark WHERE NOT same_decision
    UNION ALL SELECT 2 * id + 1 - (1 << 40), 'note-' || id, utc, json_object(
        'key', 'note-' || id, 'made', 0, 'kind', 'note', 'subject', finding, 'value', note
    ) FROM mark WHERE NOT same_note AND (finding, note) NOT IN (
        SELECT json_extract(json, '$.subject'), json_extract(json, '$.value') FROM {changes} WHERE kind = 'note'
    )
    UNION ALL SELECT id, key, utc, CASE WHEN kind = 'note' AND subject + 0 >= 100000000
        THEN json_set(json, '$.subject', 'frame-' || (subject - 100000000)) ELSE json END FROM {changes}
"""


def version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _start(stored: dict[str, Any]) -> dict[str, Any]:
    """A run of format 1 or 2 stored no checksums, and went on without a gap if it passed over frames."""
    if stored.get("continues") is None:
        return stored | {"continues": bool(stored.get("first_frame")), "checksums": False}
    return stored


_Stored: TypeAlias = (
    Annotated[StartEvent, BeforeValidator(_start)] | FrameEvent | FindingEvent | FaultEvent | SummaryEvent
)
parse_event = TypeAdapter[Event](Annotated[_Stored, Field(discriminator="type")]).validate_json


def budgets_reached(database: sqlite3.Connection) -> list[str]:
    """Format 3 limited the size of a study's pictures. A sentence for each limit that this one reached."""
    what = {
        "context": "the frames around flags are not stored: they have filled their 200 MB",
        "flagged": "of the flagged frames, all but key frames are not stored: they have filled their 1000 MB",
    }
    rows = database.execute("SELECT * FROM budgets_reached")
    return [f"from frame {index}, {what[kind]}" for kind, index in rows]


def _views(database: sqlite3.Connection) -> None:
    """In front of the stored tables, for this connection alone."""
    stored = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    earlier = _TABLES | _EARLIER_TABLES
    sources = {name: f"main.{name}" if name in stored else f"temp.no_{name}" for name in earlier}
    for name in earlier.keys() - stored:
        database.execute(f"CREATE TABLE {sources[name]} ({earlier[name]})")
    views = {name: f"SELECT * FROM {sources[name]}" for name in _TABLES.keys() - stored}
    last_index = "last_index" if version(database) == 3 else "NULL"
    views |= {"frames": _FRAMES.format(**sources), "changes": _CHANGES.format(**sources, last_index=last_index)}
    for name, query in views.items():
        database.execute(f"CREATE TEMP VIEW {name} AS {query}")


def begin_reading(database: sqlite3.Connection) -> None:
    """The study then has today's tables, and its file is not changed."""
    database.execute("BEGIN")
    if version(database) < FORMAT_VERSION:
        _views(database)


def begin_writing(database: sqlite3.Connection) -> None:
    """A transaction that the caller commits. It migrates the study, or gives an empty file its tables."""
    database.execute("BEGIN IMMEDIATE")
    if version(database) >= FORMAT_VERSION:
        return
    _views(database)
    history = database.execute("SELECT * FROM changes").fetchall()
    for kind, name in database.execute("SELECT type, name FROM sqlite_temp_master WHERE sql IS NOT NULL").fetchall():
        database.execute(f"DROP {kind} temp.{name}")
    database.execute("DROP TABLE IF EXISTS changes")
    for name, columns in (_EARLIER_TABLES | _TABLES).items():
        database.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
    database.executemany("INSERT INTO changes VALUES (?, ?, ?, ?)", history)
    database.execute("INSERT OR IGNORE INTO frames SELECT frame_index, jpeg, NULL, NULL FROM thumbnails")
    for name in _EARLIER_TABLES.keys() - _TABLES:
        database.execute(f"DROP TABLE {name}")
    database.execute("CREATE INDEX IF NOT EXISTS key_frames_by_index ON key_frames (frame_index)")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
