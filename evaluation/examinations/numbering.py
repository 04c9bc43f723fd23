"""Frame numbers in a folder of images, which may be its files' positions or the numbers in their names."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from ...edge import HanetError
from ...edge.core.errors import listing
from ...edge.sources import is_image, visible_files


class _NumberedFiles:
    """A file's number is the last one in its name that rises from each file to the next."""

    def __init__(self, folder: Path) -> None:
        self.files = list(filter(is_image, visible_files(folder)))
        found = {at: runs for at, file in enumerate(self.files) if (runs := re.findall(r"\d+", file.stem))}
        self._positions = list(found)
        fields = zip(*(map(int, reversed(runs)) for runs in found.values()), strict=False)
        self.numbers = next((list(each) for each in fields if all(a < b for a, b in pairwise(each))), [])
        self._step = min((b - a for a, b in pairwise(self.numbers)), default=1)

    def named(self, span: range) -> range | None:
        """The positions of the files with these numbers. None if there are none, or the span runs past the folder."""
        start, stop = bisect_left(self.numbers, span.start), bisect_left(self.numbers, span.stop)
        if start == stop or span.start <= self.numbers[0] - self._step or span.stop > self.numbers[-1] + self._step:
            return None
        return range(self._positions[start], self._positions[stop - 1] + 1)


def as_positions(
    table: str, rows: Sequence[tuple[int, Path, range]], choice: str | None, notes: list[str]
) -> dict[int, range]:
    """The positions for those rows, by their numbers, that mean files' names. One reading holds for a whole table."""
    if choice == "positions":
        return {}
    folders = {path: _NumberedFiles(path) for path in {path for _, path, _ in rows} if path.is_dir()}
    folders = {path: each for path, each in folders.items() if each.files and (each.numbers or choice)}
    rows = [(row, path, span) for row, path, span in rows if path in folders]
    named = {row: found for row, path, span in rows if (found := folders[path].named(span))}
    if all(named.get(row) == span for row, _, span in rows):
        return {}

    def unnamed() -> str:
        row, path, span = next(each for each in rows if each[0] not in named)
        files, frames = folders[path].files, f"{span[0]} to {span[-1]}" if len(span) > 1 else span[0]
        return f"row {row} ({frames}) does not fit the names in {path.name}, {files[0].name} to {files[-1].name}"

    outside = [(row, path, span) for row, path, span in rows if span.stop > len(folders[path].files)]
    if len(named) < len(rows):
        if choice:
            raise HanetError(f"{table}: with --frame-numbers names, {unnamed()}")
        if outside:
            path = outside[0][1]
            late = listing([f"row {row} (frame {span[-1]})" for row, where, span in outside if where == path])
            count = len(folders[path].files)
            raise HanetError(
                f"{table}: {path.name} has frames 0 to {count - 1}, which leaves out {late}; and {unnamed()}"
            )
        notes.append(f"Frame numbers are taken as positions from 0, since {unnamed()}.")
        return {}
    if not (choice or outside):
        row, path, span = next(each for each in rows if named[each[0]] != each[2])
        by_name, by_position = (folders[path].files[each.start].name for each in (named[row], span))
        raise HanetError(
            f"{table}, row {row}: the frames of {path.name} begin at {by_name} by the numbers in the files' names, and "
            f"at {by_position} by position from 0. Give --frame-numbers names or --frame-numbers positions"
        )
    if not choice:
        notes.append(f"Frame numbers are taken as those in the files' names, since row {outside[0][0]} is no position.")
    return named
