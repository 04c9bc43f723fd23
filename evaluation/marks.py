"""Label files for recordings: rows of a recording's name, and a frame number or a time."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from ..edge.core.errors import HanetError, listing
from .tables import key, parse_number, read_table

RECORDING = ("recording", "video", "videoid", "videoname", "file", "filename", "path", "source")
FRAME = ("frame", "frameindex", "framenumber")
_LABEL = ("label", "class", "finding", "findingclass", "event", "type", "ulcer", "contraction", "iscontraction")
_TIME = ("time", "times", "timesec", "timeseconds", "seconds", "timestamp")


def parse_seconds(text: str) -> float | None:
    """Plain seconds, m:ss or h:mm:ss."""
    clock = re.fullmatch(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)", text)
    if clock:
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + (parse_number(clock[3]) or 0)
    return parse_number(text.removesuffix("s").strip())


class Marks:
    """The labelled frames of some recordings, counted from 0. Rows for other recordings are counted, and left out."""

    def __init__(self, path: Path, recordings: Sequence[Path], fps: float | None) -> None:
        """`fps` turns times into frames; None if the rate varies."""
        table = read_table(path, (*FRAME, *_TIME))
        recording, frame = table.column(RECORDING, "the recording"), table.column(FRAME, "the frame")
        time, label = table.column(_TIME, "the time"), table.column(_LABEL, "the label")
        if len(labels := {key(row[label]): row[label] for row in table.rows}) > 1:
            raise HanetError(
                f"{table.name} has several labels "
                f"({listing(list(map(repr, labels.values())))}), but every row counts as "
                "a positive: keep only those rows"
            )
        if fps is None and not all(row[frame] for row in table.rows):
            raise HanetError(f"{table.name} gives times, which name no frame when the rate varies: give frame numbers")
        if recording is None and len(recordings) > 1:
            raise HanetError(f"{table.name} needs a `recording` column, since there are {len(recordings)} recordings")
        self._name = table.name
        self._rows: dict[Path, dict[int, int]] = {path: {} for path in recordings}
        self.other_recordings: dict[str, int] = {}
        owners: dict[str, Path | None] = {}
        for row in table.rows:
            number = parse_number(row[frame]) if row[frame] else parse_seconds(row[time])
            if number is None or number < 0 or not math.isfinite(number) or (row[frame] and number % 1):
                raise HanetError(
                    f"{table.name}, row {row.number}: {row[frame] or row[time]!r} is not "
                    + ("a whole frame number" if row[frame] else "a time; expected seconds, m:ss or h:mm:ss")
                )
            # 1.200 could be frame 1 or, in much of Europe, frame 1200.
            if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", row[frame]) or re.fullmatch(
                r"[1-9]\d{0,2},\d{3}", "" if row[frame] else row[time]
            ):
                raise HanetError(
                    f"{table.name}, row {row.number}: {row[frame] or row[time]!r} is ambiguous; write "
                    "it without a thousands separator"
                )
            name = row[recording]
            if recording is not None and not name:
                raise HanetError(f"{table.name}, row {row.number}: the recording is not named")
            if name not in owners:
                owners[name] = self._owner(name, recordings) if name else recordings[0]
            if owner := owners[name]:
                self._rows[owner][round(number if row[frame] else number * (fps or 0))] = row.number
            else:
                self.other_recordings[name] = self.other_recordings.get(name, 0) + 1
        if not any(self._rows.values()):
            raise HanetError(
                f"{table.name} labels {listing(list(self.other_recordings))}, "
                f"but the recordings are {listing([path.name for path in recordings])}"
            )

    def _owner(self, name: str, recordings: Sequence[Path]) -> Path | None:
        written = PurePosixPath(name.replace("\\", "/").casefold())
        owners = [path for path in recordings if written.name in (path.name.casefold(), path.stem.casefold())]
        if len(owners) > 1:
            closer = [path for path in owners if path.resolve().parent.name.casefold() == written.parent.name]
            if len(closer) != 1:
                raise HanetError(f"{self._name}: {name!r} could be any of {listing(owners)}")
            return closer[0]
        return owners[0] if owners else None

    def frames(self, recording: Path, length: int) -> list[int]:
        rows: Mapping[int, int] = self._rows[recording]
        if outside := [f"row {row} (frame {frame})" for frame, row in rows.items() if frame >= length]:
            raise HanetError(
                f"{self._name}: {recording.name} has frames 0 to {length - 1}, which leaves out {listing(outside)}"
            )
        return sorted(rows)

    def notes(self) -> list[str]:
        others = self.other_recordings
        note = f"{sum(others.values())} labels are for other recordings, and are left out: {listing(list(others))}"
        return [note] if others else []
