"""A folder that the receiver is still writing to. It is polled, since network shares send no notice of a change."""

import heapq
import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from ..errors import HanetError
from .base import Capture, Part, SourceLostError, storable
from .images import image_capture, is_hidden, is_image, loops, natural_key

POLL_S = 0.1
HOLD_S = 2.0
"""How long a half-written file holds up those after it. They then go ahead, and it is still waited for."""
ABANDONED_S = 30.0
"""A file that cannot be decoded is unreadable once it has not changed for this long."""
_RAW, _RAW_SETTLE_S = (".bmp", ".ppm", ".tif", ".tiff"), 1.0
"""These decode even while half of them is zeros, as when a copy sets the size first. So they are given longer."""
_OTHER_PICTURES = (".dcm", ".gif", ".heic", ".avi", ".mkv", ".mov", ".mp4", ".mpg", ".wmv")
"""These cannot be watched, and are `unreadable` rather than overlooked."""
_COARSE_MTIME_S = 2.5
"""FAT records times in steps of 2 s, so a folder can change that long after its time did."""


def _state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(order=True)
class _File:
    order: list[Any]
    name: str
    state: tuple[int, int] | None = field(compare=False)
    found: float = field(compare=False)
    changed: float = field(compare=False)
    tried: Capture | None = field(default=None, compare=False)


class WatchedFolder(Part):
    live = True

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise HanetError(f"--watch takes a folder, and {folder} is not one")
        self.label, self._folder = storable(folder.name), folder
        self._known: set[str] = set()
        self._folders: dict[str, tuple[tuple[int, int] | None, float]] = {"": (None, 0.0)}
        self._queue: list[_File] = []
        self._overtaken: list[_File] = []

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._overtaken)

    def pass_over(self, names: Iterable[str]) -> None:
        self._known.update(names)

    def captures(self, stop: threading.Event) -> Generator[Capture, None, None]:
        polled = -POLL_S
        while not stop.is_set():
            if time.monotonic() - polled >= POLL_S:
                self._poll(polled := time.monotonic())
                yield from self._latecomers()
            if self._queue and (capture := self._read(self._queue[0])):
                heapq.heappop(self._queue)
                yield capture
            elif self._queue and time.monotonic() - self._queue[0].found >= HOLD_S:
                self._overtaken.append(heapq.heappop(self._queue))
            else:
                stop.wait(POLL_S)

    def _latecomers(self) -> Iterator[Capture]:
        for file in list(self._overtaken):
            if capture := self._read(file):
                self._overtaken.remove(file)
                yield capture

    def _poll(self, now: float) -> None:
        for prefix, (before, changed) in list(self._folders.items()):
            state = _state(self._folder / prefix)
            self._folders[prefix] = state, changed if state == before else now
            if state is not None and state == before and now - changed > _COARSE_MTIME_S:
                continue
            try:
                names = os.listdir(self._folder / prefix)  # noqa: PTH208  (a Path for each is ten times as slow)
            except OSError as error:
                if not prefix:
                    raise SourceLostError(f"{self.label} cannot be read: {error.strerror}") from None
                del self._folders[prefix]
                if isinstance(error, FileNotFoundError):
                    self._known.discard(prefix[:-1])
                else:  # It stands as one unreadable frame for all that it holds.
                    self._enqueue(prefix[:-1], now)
            else:
                for name in {prefix + name for name in names} - self._known:
                    self._add(name, now)

    def _add(self, name: str, now: float) -> None:
        path, recorded = self._folder / name, storable(name) in self._known
        if recorded or is_hidden(path.name) or loops(path):
            pass
        elif path.is_dir():
            self._folders[f"{name}/"] = None, now
        elif is_image(path) or path.suffix.lower() in _OTHER_PICTURES:
            self._enqueue(name, now)
        self._known.add(name)

    def _enqueue(self, name: str, now: float) -> None:
        order = [natural_key(part) for part in PurePath(name).parts]
        heapq.heappush(self._queue, _File(order, name, _state(self._folder / name), now, now))

    def _read(self, file: _File) -> Capture | None:
        """None while it may still be being written: it must have stopped changing, and decode to its end."""
        path, now = self._folder / file.name, time.monotonic()
        if (state := _state(path)) != file.state:
            file.state, file.changed, file.tried = state, now, None
        if now - file.changed < (_RAW_SETTLE_S if path.suffix.lower() in _RAW else POLL_S):
            return None
        file.tried = file.tried or image_capture(path, file.name)
        if _state(path) != state or (file.tried.image is None and now - file.changed < ABANDONED_S):
            return None
        return replace(file.tried, waited_s=0 if file.tried.image is None else now - file.changed)
