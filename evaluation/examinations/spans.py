"""The frames that a label's row means: by number or by time, as a range or singly."""

import functools
import math
import re
from pathlib import Path

from ...edge import HanetError, Reading, Source
from ...edge.core.errors import listing
from ..tables import Table, TableRow, key, parse_number

NOTHING = ("", "none", "nolesion", "negative", "na", "-")
FRAME = ("frame", "frameindex", "framenumber")
TIME = ("time", "times", "timesec", "timeseconds", "seconds", "timestamp")
_TIME_UNITS = ("time", "times", "s", "sec", "seconds", "timesec")
_MOST_FRAMES = 100_000_000


def _headings(*words: str) -> list[str]:
    """With a frame's words first, then those that do not say, and last a time's."""
    frames = [name for word in words for name in (f"{word}frame", f"frame{word}", f"{word}index")]
    return [*frames, *words, *(word + unit for word in words for unit in _TIME_UNITS)]


_BEGINS = ("first", "start", "from", "begin")
FIRST, _LAST = _headings(*_BEGINS), _headings("last", "end", "to", "stop")


def _seconds(text: str) -> float | None:
    """Plain seconds, m:ss or h:mm:ss."""
    if clock := re.fullmatch(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)", text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + (parse_number(clock[3]) or 0)
    return parse_number(text.removesuffix("s").strip())


class Spans:
    def __init__(self, table: Table, reading: Reading, clock: str | None, *, ranges: bool = True) -> None:
        self._table, self._reading, self._clock = table, reading, clock
        self._source = functools.cache(Source)
        self._rate = functools.cache(self._frames_a_second)
        first = table.column(FIRST, "the first frame") if ranges else None
        self.single, self._guessed, self._timed = first is None, False, False
        self.notes: list[str] = []
        if first is None:
            self.columns = table.column(FRAME, "the frame"), table.column(TIME, "the time")
            """A frame and a time, of which one may be missing; or else a range's ends."""
        else:
            self.columns = first, table.column(_LAST, "the last frame")
        if self.columns == (first, None):
            wanted = "the columns `first frame` and `last frame`, or " * ranges + "a `frame` or `time` column"
            raise HanetError(f"{table.name} needs {wanted}; it has {listing(table.header, 20)}")
        if not self.single:
            self._read_ends(*(table.header[column] for column in self.columns if column is not None))

    def _read_ends(self, first: str, last: str) -> None:
        self._guessed = key(first) in _BEGINS
        if self._guessed:
            cells = (row[column] for row in self._table.rows for column in self.columns)
            self._timed = any(re.search(r"[:s]|[.,]\d*[1-9]", cell) for cell in cells)
            self.notes.append(
                f"The rows' beginnings and ends are taken as {'times' if self._timed else 'frame numbers'}."
            )
        elif ("frame" in key(first)) != ("frame" in key(last)):
            raise HanetError(
                f"{self._table.name} has the columns {first!r} and {last!r}: give both as frames, or both as times"
            )
        else:
            self._timed = not re.search("frame|index", key(first))

    def timed(self, row: TableRow) -> bool:
        return not row[self.columns[0]] if self.single else self._timed

    def _frames_a_second(self, recording: Path) -> float:
        if self._reading.timestamps:
            raise HanetError(f"{self._table.name} gives times, which name no frame when the rate varies: give frames")
        fps, played = self._reading.fps, None if self._clock == "capsule" else self._source(recording).rate
        if played and abs(played / fps - 1) > 0.01 and self._clock is None:
            raise HanetError(
                f"{recording.name} plays at {played:.4g} frames a second and was captured at {fps:g}, so the times in "
                f"{self._table.name} are ambiguous: give --times player or --times capsule"
            )
        return played if played and self._clock == "player" else fps

    def _number(self, row: TableRow, text: str) -> float:
        timed = self.timed(row)
        number = _seconds(text) if timed else parse_number(text)
        where = f"{self._table.name}, row {row.number}: {text!r}"
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}" if timed and not self._guessed else r"[1-9]\d{0,2}[.,]\d{3}", text):
            raise HanetError(f"{where} is ambiguous; write it without a thousands separator")
        if number is None or not 0 <= number < _MOST_FRAMES or (number % 1 and not timed):
            raise HanetError(
                f"{where} is not {'a time, in seconds, m:ss or h:mm:ss' if timed else 'a whole frame number'}"
            )
        return number

    def of(self, row: TableRow, recording: Path) -> range | None:
        cells = [row[column] for column in self.columns]
        cells = [cells[0] or cells[1]] * 2 if self.single else cells
        if all(key(cell) in NOTHING for cell in cells):
            return None
        first, last = (self._number(row, cell) for cell in cells)
        if last < first:
            raise HanetError(f"{self._table.name}, row {row.number}: it ends before it begins")
        if self.timed(row):  # A frame is shown from its own time until the next one's.
            first, last = (math.floor(seconds * self._rate(recording) + 1e-6) for seconds in (first, last))
            last -= first < last == self._source(recording).count  # It runs to the very end.
        return range(int(first), int(last) + 1)
