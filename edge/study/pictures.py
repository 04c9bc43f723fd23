"""The pictures in a study's database: key frames, the other flagged frames, and the frames around those."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..imaging.frames import Floats, Image, encode_jpeg

_CONTEXT_QUALITY, _FLAGGED_QUALITY = 80, 90
_TABLES = "key_frames", "frames"


@dataclass(frozen=True)
class Picture:
    """A frame with its heat map, if it was scored."""

    index: int
    frame: Image
    cam: Floats | None = None
    full: Image | None = None
    """At the source's own size."""


@dataclass(frozen=True)
class KeyFrame:
    """A finding's highest-scoring frame so far, masked, with its heat map."""

    finding: int
    index: int
    frame: Image
    cam: Floats


def heat_map(cam: bytes, side: int) -> Floats:
    return np.frombuffer(cam, "<f4").reshape(side, side)


def _columns(cam: Floats | None) -> tuple[bytes | None, int | None]:
    return (None, None) if cam is None else (cam.astype("<f4").tobytes(), len(cam))


def store(database: sqlite3.Connection, key: KeyFrame | None, others: Sequence[Picture]) -> None:
    """`others` are masked, and have a heat map only if they are flagged. No picture is stored twice."""
    rows = []
    if key:
        earlier = "SELECT frame_index, jpeg, cam, cam_side FROM key_frames WHERE finding = ? AND frame_index != ?"
        rows += database.execute(earlier, (key.finding, key.index)).fetchall()
        row = key.finding, key.index, encode_jpeg(key.frame), *_columns(key.cam)
        database.execute("INSERT OR REPLACE INTO key_frames VALUES (?, ?, ?, ?, ?)", row)
    for picture in others:
        jpeg = encode_jpeg(picture.frame, _CONTEXT_QUALITY if picture.cam is None else _FLAGGED_QUALITY)
        rows.append((picture.index, jpeg, *_columns(picture.cam)))
    database.executemany("INSERT OR REPLACE INTO frames VALUES (?, ?, ?, ?)", rows)


def find(database: sqlite3.Connection, index: int) -> tuple[bytes, Floats | None] | None:
    for table in _TABLES:
        for jpeg, cam, side in database.execute(
            f"SELECT jpeg, cam, cam_side FROM {table} WHERE frame_index = ?", (index,)
        ):
            return jpeg, heat_map(cam, side) if cam else None
    return None


def stored(database: sqlite3.Connection, first: int, last: int) -> set[int]:
    queries = (f"SELECT frame_index FROM {table} WHERE frame_index BETWEEN ? AND ?" for table in _TABLES)
    return {index for query in queries for (index,) in database.execute(query, (first, last))}
