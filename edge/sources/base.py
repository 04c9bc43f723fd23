"""What every kind of source has in common."""

import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from ..errors import HanetError
from ..frames import Image


class SourceLostError(HanetError):
    """The source ended before its end."""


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
    """In a watched folder, before it was read."""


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
    doubts: Sequence[str] = ()

    @abstractmethod
    def captures(self, stop: threading.Event) -> Generator[Capture, None, None]:
        """A part that waits for its frames gives up once `stop` is set."""


def in_sequence(parts: Sequence[Generator[Capture, None, None]], period: float) -> Generator[Capture, None, None]:
    """The parts' frames on one clock, which goes on where a part ends, or where its own clock is set back."""
    time, losses = -period, []
    for part in parts:
        offset, step, last = time + period, period, -math.inf
        try:
            with closing(part):
                for capture in part:
                    if (own := capture.timestamp) is None:
                        time += step
                    else:
                        offset = time + step - own if own < last else offset
                        time, step, last = (
                            max(time, offset + own),
                            own - last if 0 < own - last < math.inf else step,
                            own,
                        )
                    yield replace(capture, timestamp=time)
        except SourceLostError as error:
            losses.append(error)
            if part is not parts[-1]:  # Marks the place of the hole, however many frames it held.
                yield Capture(None, reason=str(error), timestamp=(time := time + step))
    if losses:
        raise type(losses[-1])("; ".join(map(str, losses)))


def redact(text: str) -> str:
    """Hide the credentials of any URL in the text. Cameras take them in the query and in the path too."""
    text = re.sub(r"(:/+)([^:/@]*:)?.*@", r"\1\2***@", text)
    return re.sub(r"(:/[^\s=]*/)[^\s/?]*=\S*", r"\1***", re.sub(r"(:/[^\s?]*)\?\S*", r"\1?***", text))


def storable(name: str) -> str:
    """A name that can be stored, even if its bytes are not UTF-8."""
    return name.encode(errors="replace").decode()
