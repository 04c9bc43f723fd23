"""The frames that a label's row means: by number or by time, as a range or singly."""

import functools
import math
import re
from pathlib import Path

from ...edge import HanetError, Reading, Source
from ...edge.core.errors import listing
from ..marks import FRAME, parse_seconds
from ..tables import Table, TableRow, key, parse_number

NOTHING = ("", "none", "nolesion", "negative", "na", "-")
_TIME_UNITS = ("time", "times", "s", "sec", "seconds", "timesec")
_MOST_FRAMES = 100_000_000


def _headings(*words: str) -> list[str]:
    """With a frame's words first, then those that do not say, and last a time's."""
    frames = [name for word in words for name in (f"{word}frame", f"frame{word}", f"{word}index")]
    return [*frames, *words, *(word + unit for word in words for unit in _TIME_UNITS)]


_BEGINS = ("first", "start", "from", "begin")
FIRST, _LAST = _headings(*_BEGINS), _headings("last", "end", "to", "stop")


class Spans:
    def __init__(self, table: Table, reading: Reading, clock: str | None) -> None:
        self._table, self._reading, self._clock = table, reading, clock
        first, last = table.column(FIRST, "the first frame"), table.column(_LAST, "the last frame")
        self.single = first is None
        self._first = table.column(FRAME, "the frame") if first is None else first
        self._last = self._first if first is None else last
        if self._first is None or self._last is None:
            raise HanetError(
                f"{table.name} needs the columns `first frame` and `last frame`; it has {listing(table.header, 20)}"
            )
        heading, cells = key(table.header[self._first]), (row[c] for row in table.rows for c in (first, last))
        self.guessed = heading in _BEGINS
        self.timed = (
            any(re.search("[:s]|[.,]\\d*[1-9]", cell) for cell in cells)
            if self.guessed
            else not re.search("frame|index", heading)
        )
        if ("frame" in heading) != ("frame" in key(table.header[self._last])) and not self.guessed:
            ends = " and ".join(repr(table.header[column]) for column in (self._first, self._last))
            raise HanetError(f"{table.name} has the columns {ends}: give both as frames, or both as times")
        self._source = functools.cache(Source)
        self._rate = functools.cache(self._frames_a_second)

    def _frames_a_second(self, recording: Path) -> float:
        if self._reading.timestamps:
            raise HanetError(f"{self._table.name} gives times, which name no frame when the rate varies: give frames")
        fps, played = self._reading.fps, self._source(recording).rate
        if played and abs(played / fps - 1) > 0.01 and self._clock is None:
            raise HanetError(
                f"{recording.name} plays at {played:.4g} frames a second and was captured at {fps:g}, so the times in "
                f"{self._table.name} are ambiguous: give --times player or --times capsule"
            )
        return played if played and self._clock == "player" else fps

    def _number(self, row: TableRow, text: str) -> float:
        number = parse_seconds(text) if self.timed else parse_number(text)
        where = f"{self._table.name}, row {row.number}: {text!r}"
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}" if self.timed and not self.guessed else r"[1-9]\d{0,2}[.,]\d{3}", text):
            raise HanetError(f"{where} is ambiguous; write it without a thousands separator")
        if number is None or not 0 <= number < _MOST_FRAMES or (number % 1 and not self.timed):
            raise HanetError(
                f"{where} is not {'a time, in seconds, m:ss or h:mm:ss' if self.timed else 'a frame number'}"
            )
        return number

    def of(self, row: TableRow, recording: Path) -> range | None:
        if key(row[self._first]) in NOTHING and key(row[self._last]) in NOTHING:
            return None
        first, last = (self._number(row, row[column]) for column in (self._first, self._last))
        if last < first:
            raise HanetError(f"{self._table.name}, row {row.number}: it ends before it begins")
        if self.timed:  # A frame is on the screen from its own time until the next one's.
            first, last = (math.floor(seconds * self._rate(recording) + 1e-6) for seconds in (first, last))
            last -= first < last == self._source(recording).count  # It runs to the very end.
        return range(int(first), int(last) + 1)
