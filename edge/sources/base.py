"""What every kind of source has in common."""

import math
import os
import re
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import HanetError
from ..core.files import sha256_file, storable
from ..imaging.frames import Image

FAULT_AFTER_S = 5.0
MAX_FRAMES = 2_000_000
OVERLOAD = "overload: newer frames were waiting"
"""The reason of a frame that was dropped."""
UNCOUNTED = "; how many frames are lost is not known"
"""Ends the reason of one unreadable frame that stands for a whole stretch."""


def silence_limit(period: float) -> float:
    """How long a live source may send nothing before that is a fault."""
    return max(FAULT_AFTER_S, 2 * period)


class SourceLostError(HanetError):
    """The source ended before its end. `frames` and `seconds` are what its file says is missing there, if it says."""

    def __init__(self, message: str, frames: int | None = None, seconds: float | None = None) -> None:
        super().__init__(message)
        self.frames, self.seconds = frames, seconds


class WrongSourceError(SourceLostError):
    """The source is lost, and trying again cannot help."""


@dataclass(frozen=True)
class Capture:
    """One frame of a source: its picture, or why there is none."""

    image: Image | None
    name: str | None = None
    reason: str | None = None
    timestamp: float | None = None
    """The file's own time, in seconds from its first frame."""
    suspect: bool = False
    """It was decoded from frames of which one was damaged."""
    waited_s: float = 0.0
    """How long ago it arrived, if the source is live."""
    checksum: str | None = None
    """Of its file, or else of its picture. A resumed run knows the frame by it."""
    written: float | None = None
    """In a watched folder: when its file was written, in Unix time."""
    overdue: bool = False
    """FFmpeg held it back until the connection timed out, so it is no sign that frames are arriving."""


class Part(ABC):
    label: str
    live = False
    reopens = False
    """Whether closing it and opening it again may cure it. A pipe's writer would die of that."""
    count: int | None = None
    rate: float | None = None
    has_timestamps = False
    ignored = 0
    synthetic = False
    warnings: Sequence[str] = ()

    @abstractmethod
    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        """A part that waits for its frames gives up once `stop` is set."""

    def files(self) -> dict[str, Path] | None:
        """Its files by their names in events, if each is one frame."""
        return None

    def pass_over(self, names: Collection[str]) -> None:
        """Leave out these of its `files`."""
        raise NotImplementedError


def file_checksum(path: Path) -> str | None:
    try:
        return sha256_file(path)[:16]
    except OSError:
        return None


def picture_checksum(image: Image) -> str:
    """Of every 16th row, since a hash of them all would take as long as decoding."""
    return f"{zlib.crc32(image[::16].tobytes()):08x}"


def in_sequence(parts: Sequence[Generator[Capture, None, None]], period: float) -> Generator[Capture, None, None]:
    """The parts' frames on one clock, which goes on where a part ends, or where its own clock is set back."""
    time, losses = -period, []
    missing: tuple[int | None, float | None] = 0, 0.0
    for part in parts:
        offset, step, last = time + period, period, -math.inf
        try:
            with closing(part):
                for capture in part:
                    if (own := capture.timestamp) is None:
                        time += step
                    else:
                        offset = time + step - own if own < last else offset
                        step = own - last if 0 < own - last < math.inf else step
                        time, last = max(time, offset + own), own
                    if capture.checksum is None and capture.image is not None:
                        capture = replace(capture, checksum=picture_checksum(capture.image))
                    yield replace(capture, timestamp=time)
        except SourceLostError as error:
            losses.append(error)
            if part is parts[-1]:
                missing = error.frames, error.seconds
                break
            # The lost frames keep their places, or every later time would be too early.
            count, reason = (1, f"{error}{UNCOUNTED}") if error.frames is None else (error.frames, str(error))
            for _ in range(count):
                time += error.seconds / count if error.seconds else step
                yield Capture(None, reason=reason, timestamp=time)
    if losses:
        raise type(losses[-1])("; ".join(map(str, losses)), *missing)


def redact(text: str) -> str:
    """Hide the credentials of any URL in the text. Cameras take them in the query and in the path too."""
    text = re.sub(r"(:/+)([^:/@]*:)?.*@", r"\1\2***@", text)
    return re.sub(r"(:/[^\s=]*/)[^\s/?]*=\S*", r"\1***", re.sub(r"(:/[^\s?]*)\?\S*", r"\1?***", text))


def name_below(root: Path, path: Path) -> str:
    return storable(os.path.relpath(path, root))
