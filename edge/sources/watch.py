"""A folder that the receiver is still writing to. It is polled, since network shares send no notice of a change."""

import heapq
import os
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import numpy as np

from ..core.errors import HanetError
from ..core.files import storable
from ..imaging.frames import Image
from .base import Capture, Part, SourceLostError, name_below, silence_limit
from .images import image_capture, is_hidden, is_image, loops, natural_key, visible_files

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
_RECHECKED, _OWN_RECHECKED = 300, 10
"""Of another study's files, and of this one's, at each poll. A receiver may write a new frame under an old name."""
_Passed: TypeAlias = deque[tuple[str, tuple[int, int] | None]]


def is_picture(path: PurePath) -> bool:
    return is_image(path) or path.suffix.lower() in _OTHER_PICTURES


def _state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _half_written(image: Image) -> bool:
    """Whether it breaks off into rows of zeros at the top or the bottom. A black border is at both."""
    lit = np.flatnonzero(image.any(axis=(1, 2)))
    if not lit.size:
        return True
    above, below = lit[0], len(image) - 1 - lit[-1]
    edge = image[lit[0] : lit[0] + 2] if above > below else image[max(lit[-1] - 1, 0) : lit[-1] + 1]
    # The edge of a round field tapers, where a write that has stalled leaves whole rows.
    return bool(abs(above - below) > len(image) / 20 and edge.any(axis=(0, 2)).mean() > 0.25)


@dataclass(order=True)
class _File:
    order: list[Any]
    name: str
    state: tuple[int, int] | None = field(compare=False)
    found: float = field(compare=False)
    changed: float = field(compare=False)
    written: float = field(compare=False)
    tried: Capture | None = field(default=None, compare=False)


class _Timeline:
    """From when files were written to capture times, which are at least one period apart."""

    def __init__(self, written: float, time_s: float) -> None:
        self.written, self._time_s, self._origin = written, time_s, written

    def next(self, written: float, period: float) -> float:
        if written - self.written >= silence_limit(period):
            # A burst may have carried the time ahead of the clock. A pause keeps its length all the same.
            self._origin = min(self._origin, self.written - self._time_s)
        self.written = max(self.written, written)
        self._time_s = max(self._time_s + period, self.written - self._origin)
        return self._time_s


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
        self._epoch = time.time() - time.monotonic()
        """Unix time is counted from here, so that setting the clock makes no gap."""
        self._timeline: _Timeline | None = None
        self._polled = self._newest = 0.0
        self._own: _Passed = deque()
        self._own_checksums: dict[str, str | None] = {}
        self._others: _Passed = deque()
        """Another study's files, which a receiver may yet replace with this one's."""
        self._others_contents: set[tuple[str, str | None]] = set()
        self._handed_over: set[str] = set()
        self._wanted: set[str] | None = None
        """Once it is ending: the files that are still to be read."""
        self.finished = False

    @property
    def waiting(self) -> int:
        return len(self._queue) + len(self._overtaken)

    def files(self) -> dict[str, Path]:
        return {name_below(self._folder, path): path for path in visible_files(self._folder)}

    def pass_over(self, names: Collection[str]) -> None:
        self._known.update(names)

    def leave_out(self, names: Collection[str], contents: set[tuple[str, str | None]]) -> None:
        """Pass these over until they change, and any file whose own name and checksum are in `contents`."""
        self.pass_over(names)
        self._others.extend((name, _state(self._folder / name)) for name in sorted(names, key=natural_key))
        self._others_contents = contents

    def hand_over(self, names: set[str], other: "WatchedFolder") -> None:
        """`other` reads these, which were left out here, and then finishes."""
        other.end_with(names)
        self._handed_over, other._others_contents = other._wanted or set(), self._others_contents

    def end_with(self, names: Collection[str]) -> None:
        """Read what is left of these files, and no other. Safe from any thread."""
        self._wanted = set(names)

    def go_on_from(self, written: float) -> None:
        """Count times from an earlier run's last file, so that those written since then keep their own."""
        self._polled = min(written, self._epoch + time.monotonic())
        self._timeline = _Timeline(self._polled, 0.0)

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        if self._timeline is None:
            self._polled = self._epoch + time.monotonic()
            self._timeline = _Timeline(self._polled, -period)
        for capture in self._finished(stop):
            # Files that come in a burst were captured before it, one period apart.
            written = min(capture.written or 0, self._newest - len(self._queue) * period)
            timestamp = self._timeline.next(written, period)
            yield replace(capture, timestamp=timestamp, written=round(self._timeline.written, 3))

    def _finished(self, stop: threading.Event) -> Iterator[Capture]:
        polled, ending = -POLL_S, False
        while not (stop.is_set() or self.finished):
            if time.monotonic() - polled >= POLL_S:
                ending, folders = self._wanted is not None, len(self._folders)
                self._poll(polled := time.monotonic())
                for files, count in ((self._others, _RECHECKED), (self._own, _OWN_RECHECKED)):
                    self._recheck(files, polled, len(files) if ending and not self.waiting else count)
                ending &= folders == len(self._folders)  # A folder that is new is listed at the next poll.
                self._polled = self._epoch + polled
                for file in list(self._overtaken):
                    if capture := self._read(file):
                        self._overtaken.remove(file)
                        yield from self._if_ours(file, capture)
            if self._queue and (capture := self._read(self._queue[0])):
                yield from self._if_ours(heapq.heappop(self._queue), capture)
            elif self._queue and time.monotonic() - self._queue[0].found >= HOLD_S:
                self._overtaken.append(heapq.heappop(self._queue))
            elif ending and not self.waiting:
                self.finished = True
            else:
                stop.wait(POLL_S)

    def _if_ours(self, file: _File, capture: Capture) -> Iterator[Capture]:
        name, content = storable(file.name), (PurePath(storable(file.name)).name, capture.checksum)
        if capture.checksum and content in self._others_contents:
            self._others.append((file.name, file.state))
            return
        self._own.append((file.name, file.state))
        if self._own_checksums.get(name, "") == capture.checksum or not (self._wanted is None or name in self._wanted):
            return
        self._own_checksums[name] = capture.checksum
        if self._wanted is not None:
            self._others_contents.add(content)
            self._wanted.discard(name)
        yield capture

    def _recheck(self, files: _Passed, now: float, count: int) -> None:
        for _ in range(min(count, len(files))):
            name, before = files.popleft()
            if name in self._handed_over or (state := _state(self._folder / name)) == before:
                files.append((name, before))
            elif state is None:
                self._known.discard(name)
            else:
                self._enqueue(name, now)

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
        elif is_picture(path):
            self._enqueue(name, now)
        self._known.add(name)

    def _enqueue(self, name: str, now: float) -> None:
        if self._wanted is not None and storable(name) not in self._wanted:
            return
        order = [natural_key(part) for part in PurePath(name).parts]
        state = _state(self._folder / name)
        # A share's clock may be wrong, and a copy may keep its original's time. It appeared since the last poll.
        written = min(max(state[1] / 1e9 if state else 0, self._polled), self._epoch + now)
        self._newest = max(self._newest, written)
        heapq.heappush(self._queue, _File(order, name, state, now, now, written))

    def _read(self, file: _File) -> Capture | None:
        """None while it may still be being written: it must have stopped changing, and decode to its end."""
        path, now = self._folder / file.name, time.monotonic()
        if (state := _state(path)) != file.state:
            file.state, file.changed, file.tried = state, now, None
        raw = path.suffix.lower() in _RAW
        if now - file.changed < (_RAW_SETTLE_S if raw else POLL_S):
            return None
        if file.tried is None:
            file.tried = image_capture(path, file.name)
            if raw and file.tried.image is not None and _half_written(file.tried.image):
                file.tried = replace(file.tried, image=None, reason=f"{file.tried.name} is black, or only half written")
        if _state(path) != state or (file.tried.image is None and now - file.changed < ABANDONED_S):
            return None
        return replace(file.tried, waited_s=0 if file.tried.image is None else now - file.changed, written=file.written)
