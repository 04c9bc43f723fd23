"""The pictures in a study's database: key frames, the other flagged frames, and the frames around those."""

import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..imaging.frames import HeatMap, Image, encode_jpeg

_CONTEXT_QUALITY, _FLAGGED_QUALITY = 80, 90
_TABLES = "key_frames", "frames"


@dataclass(frozen=True)
class Picture:
    """A frame with its heat map, if it was scored."""

    index: int
    frame: Image
    cam: HeatMap | None = None
    full: Image | None = None
    """At the source's own size."""
    cams: Mapping[str, HeatMap] = field(default_factory=dict)
    """With several models: by the label of each that flags it."""


@dataclass(frozen=True)
class KeyFrame:
    """A finding's highest-scoring frame so far, masked, with its heat map."""

    finding: int
    index: int
    frame: Image
    cam: HeatMap
    cams: Mapping[str, HeatMap] = field(default_factory=dict)


def heat_map(cam: bytes, side: int) -> HeatMap:
    """A region has a bit for each place."""
    if len(cam) < 4 * side**2:
        return np.unpackbits(np.frombuffer(cam, np.uint8), count=side**2).reshape(side, side).astype(bool)
    return np.frombuffer(cam, "<f4").reshape(side, side)


def _columns(cam: HeatMap | None) -> tuple[bytes | None, int | None]:
    if cam is None:
        return None, None
    return (np.packbits(cam) if cam.dtype == bool else cam.astype("<f4")).tobytes(), len(cam)


def store(database: sqlite3.Connection, keys: Sequence[KeyFrame], others: Sequence[Picture]) -> None:
    """`others` are masked, and have a heat map only if they are flagged. No model stores a picture twice."""
    rows = []
    for key in keys:
        earlier = "SELECT frame_index, jpeg, cam, cam_side FROM key_frames WHERE finding = ? AND frame_index != ?"
        rows += database.execute(earlier, (key.finding, key.index)).fetchall()
        row = key.finding, key.index, encode_jpeg(key.frame), *_columns(key.cam)
        database.execute("INSERT OR REPLACE INTO key_frames VALUES (?, ?, ?, ?, ?)", row)
    labelled = {each.index: each.cams for each in keys} | {each.index: each.cams for each in others}
    if maps := [(index, label, *_columns(cam)) for index, cams in labelled.items() for label, cam in cams.items()]:
        database.executemany("INSERT OR REPLACE INTO heat_maps VALUES (?, ?, ?, ?)", maps)
    for picture in others:
        jpeg = encode_jpeg(picture.frame, _CONTEXT_QUALITY if picture.cam is None else _FLAGGED_QUALITY)
        rows.append((picture.index, jpeg, *_columns(picture.cam)))
    database.executemany("INSERT OR REPLACE INTO frames VALUES (?, ?, ?, ?)", rows)


def find(database: sqlite3.Connection, index: int) -> tuple[bytes, HeatMap | None] | None:
    for table in _TABLES:
        for jpeg, cam, side in database.execute(
            f"SELECT jpeg, cam, cam_side FROM {table} WHERE frame_index = ?", (index,)
        ):
            return jpeg, heat_map(cam, side) if cam else None
    return None


def labelled(database: sqlite3.Connection, index: int) -> dict[str, HeatMap]:
    rows = database.execute("SELECT label, cam, cam_side FROM heat_maps WHERE frame_index = ?", (index,))
    return {label: heat_map(cam, side) for label, cam, side in rows}


def stored(database: sqlite3.Connection, first: int, last: int) -> set[int]:
    queries = (f"SELECT frame_index FROM {table} WHERE frame_index BETWEEN ? AND ?" for table in _TABLES)
    return {index for query in queries for (index,) in database.execute(query, (first, last))}
