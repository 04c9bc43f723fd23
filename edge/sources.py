"""Where frames come from: videos, image folders, cameras and URLs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import HanetError, first_line
from .frames import MAX_PIXELS, Image, read_image

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_OPEN_TIMEOUT_S, _READ_TIMEOUT_S = 10.0, 30.0
_FILE_SCHEMES = ("http:", "https:", "ftp:", "file:")
# By default FFmpeg studies a stream for 5 s, and then hands over those frames in one burst.
_LIVE_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0"}
# FFmpeg will render a text file as a video, given the chance.
_NOT_VIDEO_CODECS = ("ansi", "bintext", "idf", "xbin")


class SourceLostError(HanetError):
    """The source ended before its end."""


@dataclass(frozen=True)
class Capture:
    """One frame of a source: its picture, or why there is none."""

    image: Image | None
    name: str | None = None
    reason: str | None = None
    timestamp: float | None = None
    """The file's own time, in seconds from its first frame."""


def redact(text: str) -> str:
    """Hide the credentials of any URL in the text. Cameras take them in the query too, so that goes as well."""
    return re.sub(r"(:/[^\s?]*)\?[^\s'\"]*", r"\1?***", re.sub(r"(:/+[^\s:/]*):.*@", r"\1:***@", text))


def _text(name: str) -> str:
    """A file name that can be stored, even if its bytes are not UTF-8."""
    return name.encode(errors="replace").decode()


def natural_key(text: str) -> list[Any]:
    """Sorts frame2 before frame10."""
    return [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", text)]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder in natural order, but for hidden ones such as macOS's `._` twins."""
    return [
        path
        for entry in sorted(folder.iterdir(), key=lambda entry: (natural_key(entry.name), entry.name))
        if not entry.name.startswith(".") and not (entry.is_symlink() and entry.resolve() in entry.absolute().parents)
        for path in (visible_files(entry) if entry.is_dir() else [entry])
    ]


class _Part(ABC):
    label: str
    live = False
    count: int | None = None
    rate: float | None = None
    ignored = 0
    synthetic = False

    def connect(self) -> None:  # noqa: B027  (only a live source has anything to connect to)
        """Open it for reading, or say why that cannot be done."""

    @abstractmethod
    def captures(self) -> Iterator[Capture]: ...


class _Images(_Part):
    def __init__(self, path: Path) -> None:
        files = visible_files(path) if path.is_dir() else [path]
        self.paths = [file for file in files if is_image(file)]
        if not self.paths:
            found = f"its {len(files)} files are of other kinds" if files else "it is empty"
            raise HanetError(f"{path} holds no images: {found}")
        self.label, self.count, self.ignored = _text(path.name), len(self.paths), len(files) - len(self.paths)

    def captures(self) -> Iterator[Capture]:
        for path in self.paths:
            name = _text(path.name)
            try:
                yield Capture(read_image(path), name)
            except HanetError as error:
                yield Capture(None, name, _text(str(error)))


class _Video(_Part):
    """A file, a URL or a camera. What can only be live is not opened until a run is ready, or frames would pile up."""

    def __init__(self, location: str, label: str, *, camera: bool = False, remote: bool = False) -> None:
        self._location, self._camera, self.label = location, camera, _text(label)
        self._held: Any = None
        self.live = camera or (remote and not location.lower().startswith(_FILE_SCHEMES))
        if self.live:
            return
        with self._checked() as container:
            stream = container.streams.video[0]
            self.live = remote and not container.duration
            self.count = stream.frames or None
            self.synthetic = container.metadata.get("comment") == "synthetic"
            self.rate = float(stream.average_rate) if stream.average_rate else None
            # Sound may outlast the picture, and then the file's length says nothing about missing frames.
            self._duration = container.duration / 1e6 if container.duration and len(container.streams) == 1 else None

    def connect(self) -> None:
        if self.live and self._held is None:
            self._held = self._checked()

    def _checked(self) -> Any:
        with ExitStack() as closing:
            container = closing.enter_context(self._open())
            if not container.streams.video or container.streams.video[0].name in _NOT_VIDEO_CODECS:
                raise HanetError(f"{self.label} is not a video: it has no picture stream")
            width, height = container.streams.video[0].width, container.streams.video[0].height
            if width * height > MAX_PIXELS:
                raise HanetError(f"{self.label} is {width} x {height}, past the limit of 8192 x 8192 pixels")
            closing.pop_all()
        return container

    def _open(self) -> Any:
        import av

        try:
            timeout = (_OPEN_TIMEOUT_S, _READ_TIMEOUT_S)
            return av.open(
                self._location,
                format="v4l2" if self._camera else None,
                timeout=timeout,
                metadata_errors="replace",
                options=_LIVE_OPTIONS if self.live else {},
            )
        except (av.FFmpegError, OSError) as error:
            what = "is not a video, or is truncated" if isinstance(error, av.InvalidDataError) else "cannot be opened"
            # The cause is left off: its text holds the whole URL.
            raise HanetError(f"{self.label} {what}: {error.strerror or type(error).__name__}") from None

    def captures(self) -> Iterator[Capture]:
        import av

        packets = pictures = wanted = 0
        first = last = None
        try:
            held, self._held = self._held, None
            with held or self._checked() as container:
                for packet in container.demux(container.streams.video[0]):
                    packets += packet.size > 0
                    wanted += packet.size > 0 and not packet.is_discard
                    for capture in _decode(packet):
                        pictures += 1
                        if capture.timestamp is not None:
                            first, last = capture.timestamp if first is None else first, capture.timestamp
                            capture = replace(capture, timestamp=last - first)
                        yield capture
        except (av.FFmpegError, OSError, HanetError) as error:
            cause = getattr(error, "strerror", None) or redact(first_line(error))
            raise SourceLostError(f"{self.label} was lost after {pictures} frames: {cause}") from None
        if self.live:
            raise SourceLostError(f"{self.label} ended after {pictures} frames")
        for _ in range(wanted - pictures):
            yield Capture(None, reason="the decoder gave no picture for a frame of this file")
        if self.count and packets < self.count:
            raise SourceLostError(f"{self.label} is truncated: it holds {packets} of its {self.count} frames")
        if not self.count and self._duration and self.rate and (last or 0) < self._duration - 2.5 / self.rate:
            raise SourceLostError(f"{self.label} is truncated: it ends at {last or 0:.1f} s of {self._duration:.1f} s")


def _decode(packet: Any) -> Iterator[Capture]:
    import av

    try:
        frames = packet.decode()
    except av.InvalidDataError:
        yield Capture(None, reason="the video is damaged here")
        return
    for frame in frames:
        if frame.is_corrupt:
            yield Capture(None, reason="the video is damaged here", timestamp=frame.time)
        else:
            yield Capture(frame.to_ndarray(format="rgb24"), timestamp=frame.time)


def _part(location: str) -> _Part:
    path = Path(location)
    if "://" in location:
        return _Video(location, redact(location), remote=True)
    if location.isdecimal() and not path.exists():
        path = Path(f"/dev/video{location}")
    if not path.exists():
        raise HanetError(f"{redact(str(path))} does not exist; a source is a video, an image folder, a camera or a URL")
    if path.is_char_device():
        return _Video(str(path), str(path), camera=True)
    # An absolute path cannot be taken for one of FFmpeg's protocols, whatever colons it has.
    return _Images(path) if path.is_dir() or is_image(path) else _Video(str(path.resolve()), path.name)


class Source:
    """One recording, in one or several parts, or one live source. Files are checked when it is constructed."""

    def __init__(self, *locations: str | Path) -> None:
        self._parts: Sequence[_Part] = [_part(str(location)) for location in locations]
        if not self._parts:
            raise HanetError("no source was given")
        self.live = any(part.live for part in self._parts)
        if self.live and len(self._parts) > 1:
            raise HanetError("a camera or live URL cannot be one of several parts: give it alone")
        self.labels = [part.label for part in self._parts]
        counts = [part.count or 0 for part in self._parts]
        self.count = sum(counts) if all(counts) else None
        self.synthetic = any(part.synthetic for part in self._parts)
        self.has_timestamps = all(isinstance(part, _Video) for part in self._parts)

    def connect(self) -> None:
        """Open a live source. Frames pile up from here on, so do it last."""
        for part in self._parts:
            part.connect()

    def warnings(self, fps: float | None) -> list[str]:
        """`fps` is the capture rate that times are worked out from, if they are."""
        found = ["synthetic recording"] * self.synthetic
        for part in self._parts:
            if fps and part.rate and not self.live and abs(part.rate / fps - 1) > 0.01:
                found.append(
                    f"{part.label} plays at {part.rate:.4g} frames a second; each frame is "
                    f"taken as one capture at {fps:g}"
                )
            if part.ignored:
                found.append(f"{part.label} holds {part.ignored} files that are not images, which are left out")
        return found

    def captures(self, period: float = 0.5) -> Generator[Capture, None, None]:
        """Every frame in order. A lost part does not stop the later ones; SourceLostError follows the last."""
        offset, losses = 0.0, []
        for part in self._parts:
            time = offset - period
            try:
                for capture in part.captures():
                    time = time + period if capture.timestamp is None else max(time, offset + capture.timestamp)
                    yield replace(capture, timestamp=time)
            except SourceLostError as error:
                losses.append(str(error))
            offset = time + period
        if losses:
            raise SourceLostError("; ".join(losses))
