"""Every study in a folder, or in its subfolders. A study is read again only when its files have changed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from ..core.errors import first_line
from ..study.database import Study
from .page_state import PageState

Row: TypeAlias = dict[str, Any]
_Stamp: TypeAlias = tuple[tuple[int, int], ...]


def _stamp(folder: str) -> _Stamp:
    """Empty unless it is a study. An empty log is only some reader's."""
    found: list[tuple[int, int]] = []
    with suppress(OSError):
        for name in ("study.db", "study.db-wal"):
            if (file := os.stat(f"{folder}/{name}")).st_size or not found:  # noqa: PTH116
                found.append((file.st_mtime_ns, file.st_size))
    return tuple(found)


def study_folders(folder: str, depth: int = 2) -> Iterator[tuple[str, _Stamp]]:
    """Paths are kept as text, since thousands of them are looked at every few seconds."""
    with suppress(OSError), os.scandir(folder) as children:
        for child in children:
            if stamp := _stamp(child.path):
                yield child.path, stamp
            elif depth > 1 and child.is_dir():
                yield from study_folders(child.path, depth - 1)


def read_row(study: Study) -> Row:
    return PageState(study, brief=True).row()


def _waits(row: Row) -> bool:
    return "problem" in row or row["to_review"] > 0 or not row["confirmed"]


def _words(row: Row) -> str:
    return " ".join(str(row.get(key) or "") for key in ("title", "bed", "began", "state", "study", "folder")).casefold()


class Worklist:
    """One thread at a time calls `refresh`. Any other may read meanwhile, and sees the rows that are ready."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder.absolute())
        self._rows: dict[str, tuple[_Stamp, Row]] = {}
        self.unread: int | None = None
        """How many studies have no row yet, once they are counted."""
        self.closed = False

    def refresh(self, live: Mapping[str, PageState]) -> None:
        """The most recently written come first. `live` holds, by folder, the studies that need not be read."""
        found = dict(study_folders(self._folder))
        self._rows = {folder: known for folder, known in self._rows.items() if folder in found}
        self.unread = len(found) - len(self._rows)
        for folder in sorted(found, key=lambda folder: max(found[folder]), reverse=True):
            if self.closed:
                return
            if folder in live:
                live[folder].refresh()
                self._keep(folder, (), live[folder].row())
            elif folder not in self._rows or self._rows[folder][0] != found[folder]:
                try:
                    row = read_row(Study(folder))
                except Exception as error:  # One damaged study must not hide the others.
                    self._keep(folder, (), {"problem": first_line(error)})
                else:  # A run that is killed changes no file.
                    self._keep(folder, () if row["state"] == "recording" else found[folder], row)
            self.unread = len(found) - len(self._rows)

    def _keep(self, folder: str, stamp: _Stamp, row: Row) -> None:
        self._rows[folder] = stamp, row | {"folder": os.path.relpath(folder, self._folder)}

    def _originals_first(self) -> list[tuple[str, Row]]:
        """A study that lies in its bed's folder is the original. Of others, the names decide."""
        rows = ((folder, row) for folder, (_, row) in self._rows.copy().items())
        return sorted(rows, key=lambda each: (each[0].split(os.sep)[-2] != each[1].get("bed"), each[0]))  # noqa: PTH206

    def rows(self) -> list[Row]:
        """From the newest. Copies of a study would share its address, so only one of them is opened."""
        rows, first = [], dict[str, str]()
        for _, row in self._originals_first():
            if "study" in row and (original := first.setdefault(row["study"], row["folder"])) != row["folder"]:
                rows.append({"folder": row["folder"], "problem": f"it is a copy of {original}: review it by itself"})
            else:
                rows.append(row)
        return sorted(rows, key=lambda row: row.get("created", ""), reverse=True)

    def folder_of(self, study: str) -> Path | None:
        return next((Path(folder) for folder, row in self._originals_first() if row.get("study") == study), None)

    def examinations(self, search: str = "", waiting: bool = False) -> list[list[Row]]:
        """Studies that a person has joined are the parts of one, from the first. Each word searched for must occur."""
        rows, groups = {row["folder"]: row for row in self.rows()}, dict[str, list[tuple[int, Row]]]()
        for folder, row in rows.items():
            before = [folder]
            while name := rows[before[-1]].get("joined_to"):
                if (earlier := str(Path(folder).with_name(name))) in before or "study" not in rows.get(earlier, {}):
                    break
                before.append(earlier)
            groups.setdefault(before[-1], []).insert(0, (len(before), row))
        words = search.casefold().split()
        return [
            parts
            for parts in ([row for _, row in sorted(group, key=lambda part: part[0])] for group in groups.values())
            if all(any(word in _words(row) for row in parts) for word in words)
            and (not waiting or any(map(_waits, parts)))
        ]
