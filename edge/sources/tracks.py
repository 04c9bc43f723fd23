"""Which of a container's picture streams is the recording."""

from collections import Counter
from typing import Any

from ..core.errors import HanetError
from .base import WrongSourceError

# FFmpeg will render a text file as a video, given the chance.
_NOT_VIDEO_CODECS = ("ansi", "bintext", "idf", "xbin")
_STILL_DISPOSITIONS = 0x400 | 0x800 | 0x100000
"""An attached picture, timed thumbnails and a still image."""


def _moving(container: Any, streams: list[Any]) -> list[Any]:
    """Those with more than one frame. Few containers state a count, so this reads until it knows."""
    packets: Counter[int] = Counter()
    unknown = [stream for stream in streams if not stream.frames]
    for packet in container.demux(unknown) if unknown else ():
        packets[packet.stream.index] += packet.size > 0
        if all(packets[stream.index] > 1 for stream in unknown):
            break
    return [stream for stream in streams if (stream.frames or packets[stream.index]) > 1]


def choose_track(container: Any, label: str, wanted: int | None, live: bool) -> tuple[int, int]:
    """The recording's number among the picture streams, and how many of them are more than a still."""
    streams = list(container.streams.video)
    if not streams or getattr(streams[0], "name", "") in _NOT_VIDEO_CODECS:
        raise HanetError(f"{label} is not a video: it has no picture stream")
    tracks = streams
    if len(streams) > 1:
        tracks = [stream for stream in streams if not stream.disposition.value & _STILL_DISPOSITIONS] or streams
    if len(tracks) > 1 and not live:
        tracks = _moving(container, tracks) or tracks
    numbers = [number for number, stream in enumerate(streams) if stream in tracks]
    choices = " or ".join(f"--track {number}" for number in numbers)
    if wanted is None and len(tracks) > 1:
        raise WrongSourceError(
            f"{label} holds {len(tracks)} video tracks: give `scan` or `stream` {choices}, or save each as a file"
        )
    if wanted is not None and not 0 <= wanted < len(streams):
        raise WrongSourceError(f"{label} has no video track {wanted}: give {choices}")
    return numbers[0] if wanted is None else wanted, len(tracks)
