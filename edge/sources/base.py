"""What every kind of source has in common."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass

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
    count: int | None = None
    rate: float | None = None
    has_timestamps = False
    ignored = 0
    synthetic = False
    doubts: Sequence[str] = ()

    @abstractmethod
    def captures(self, stop: threading.Event) -> Generator[Capture, None, None]:
        """A part that waits for its frames gives up once `stop` is set."""


def redact(text: str) -> str:
    """Hide the credentials of any URL in the text. Cameras take them in the query too, so that goes as well."""
    return re.sub(r"(:/[^\s?]*)\?[^\s'\"]*", r"\1?***", re.sub(r"(:/+[^\s:/]*):.*@", r"\1:***@", text))


def storable(name: str) -> str:
    """A name that can be stored, even if its bytes are not UTF-8."""
    return name.encode(errors="replace").decode()
