"""Where frames come from: videos, image folders, DICOM objects, cameras and URLs."""

import itertools
import os
import re
import threading
from collections.abc import Collection, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from ..core.errors import HanetError, counted, listing
from ..core.files import sha256_text
from ..imaging.frames import Image, frame_hash
from .base import Capture, Part, SourceLostError, in_sequence, redact
from .dicom import SEVERAL_STUDIES, Dicom, is_dicom
from .images import Images, is_image, natural_key, visible_files
from .push import PUSH, Pushed
from .video import CameraMode, Video
from .watch import WatchedFolder

__all__ = ["Capture", "PushSource", "Source", "SourceLostError", "is_image", "natural_key", "redact", "visible_files"]
SYNTHETIC_RECORDING = "synthetic recording"


def _common_folder(locations: Sequence[str | Path]) -> Path:
    """Files are named by their path below it, so that no two have one name."""
    paths = [Path(location) for location in locations]
    return Path(os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in paths]))  # noqa: PTH100


def _part(location: str, root: Path, keep_trying: bool, track: int | None, camera: CameraMode) -> Part:
    path = Path(location)
    if location.lower() == PUSH:
        return Pushed()
    if "://" in location:
        return Video(location, redact(location), keep_trying=keep_trying, track=track)
    if location.isdecimal() and not path.exists():
        path = Path(f"/dev/video{location}")
    unplugged = keep_trying and not path.exists() and str(path).startswith(("/dev/video", "/dev/v4l/"))
    if path.is_char_device() or unplugged:
        return Video(str(path), str(path), camera=camera)
    if not path.exists():
        raise HanetError(f"{redact(str(path))} does not exist; a source is a video, an image folder, a camera or a URL")
    files = visible_files(path) if path.is_dir() else [path]
    if objects := [file for file in files if not is_image(file) and is_dicom(file)]:
        if images := [file.name for file in files if is_image(file)]:
            raise HanetError(
                f"{path} holds both DICOM files and images ({listing(images, 2)}): give a folder of one kind"
            )
        return Dicom(path.name, objects, root, len(files) - len(objects))
    if path.is_dir() or is_image(path):
        return Images(path, files, root)
    # An absolute path cannot be taken for one of FFmpeg's protocols, whatever colons it has.
    return Video(str(path.absolute()), path.name, pipe=path.is_fifo(), track=track)


def _address_id(url: str, track: int | None) -> str:
    """Tells apart URLs that differ only in a part that is hidden. It is too short to test a guessed password with."""
    return sha256_text(re.sub(r"://.*@", "://", url), str(track))[:4]


class Source:
    """One recording, in one or several parts, or one live source. Files are checked when it is constructed.

    With `watch` it is one folder that is still being written to. With `keep_trying`, a camera that is unplugged or a
    server that does not answer is no error: a run reports the fault, and keeps trying. `track` chooses among a file's
    video tracks, from 0. A camera can be asked for a format such as `mjpeg`, a size such as `640x480`, and a rate.
    """

    watched: WatchedFolder | None = None
    address_id: str | None = None

    def __init__(
        self,
        *locations: str | Path,
        watch: bool = False,
        keep_trying: bool = False,
        track: int | None = None,
        camera_format: str | None = None,
        camera_size: str | None = None,
        camera_rate: float | None = None,
    ) -> None:
        if not locations:
            raise HanetError("no source was given")
        self.watched = WatchedFolder(Path(locations[0])) if watch else None
        root, camera = _common_folder(locations), CameraMode(camera_format, camera_size, camera_rate)
        parts: Sequence[Part] = (
            [self.watched] if self.watched else [_part(str(at), root, keep_trying, track, camera) for at in locations]
        )
        videos = [part for part in parts if isinstance(part, Video)]
        if camera.options and not any(video.camera for video in videos):
            raise HanetError("--camera-format, --camera-size and --camera-rate are for a camera, such as /dev/video0")
        if track is not None and not videos:
            raise HanetError("--track is for a video file or a URL")
        self.address_id = _address_id(str(locations[0]), track) if "://" in str(locations[0]) else None
        self._consist_of(parts)

    def _consist_of(self, parts: Sequence[Part]) -> None:
        self._parts, self.live = parts, any(part.live for part in parts)
        if self.live and len(parts) > 1:
            raise HanetError("a camera, live URL or watched folder cannot be one of several parts: give it alone")
        self.pushed = parts[0] if isinstance(parts[0], Pushed) else None
        self.labels = [part.label for part in self._parts]
        counts = [part.count or 0 for part in self._parts]
        self.count = sum(counts) if all(counts) else None
        self._identity: str | None = None
        origins = [part.origin for part in self._parts if isinstance(part, Dicom) and part.origin]
        mixed = len({digest for _, digest in origins}) > 1
        self.dicom_origin = ("", SEVERAL_STUDIES) if mixed else next(iter(origins), None)
        self.reopens = self._parts[0].reopens
        self.rate = self._parts[0].rate
        """At which a player shows its frames, if the file says."""
        self.synthetic = any(part.synthetic for part in self._parts)
        self.has_timestamps = all(part.has_timestamps for part in self._parts)

    def first_picture(self) -> Image | None:
        """Of a recording, if one of its first frames is readable."""
        with suppress(SourceLostError), closing(self.captures()) as captures:
            first = itertools.islice(captures, 0 if self.live else 10)
            return next((capture.image for capture in first if capture.image is not None), None)
        return None

    def files(self) -> dict[str, Path] | None:
        """Its files by their names in events, if each is one frame and has a name of its own."""
        files: dict[str, Path] = {}
        for part in self._parts:
            if (own := part.files()) is None:
                return None
            files |= own
        return files if self.watched or len(files) == self.count else None

    def pass_over(self, names: Collection[str]) -> None:
        """Leave out these of its `files`."""
        self.identity()  # It is that of the whole.
        for part in self._parts:
            part.pass_over(names)
        self.count = None if self.live else sum(part.count or 0 for part in self._parts)

    def leave_out(self, names: Collection[str], contents: set[tuple[str, str | None]]) -> None:
        """Those of its `files` that are another study's. A watched folder also knows any that come back."""
        if self.watched:
            self.watched.leave_out(names, contents)
        elif names:
            self.pass_over(names)

    def identity(self) -> str:
        """The same for the same recording, wherever it is copied to."""
        if self._identity is None:
            first = self.first_picture()
            self._identity = sha256_text(*self.labels, "" if first is None else frame_hash(first))
        return self._identity

    def warnings(self, fps: float | None) -> list[str]:
        """`fps` is the capture rate that times are worked out from, if they are."""
        found = [SYNTHETIC_RECORDING] if self.synthetic else []
        for part in self._parts:
            if fps and part.rate and not self.live and abs(part.rate / fps - 1) > 0.01:
                found.append(
                    f"{part.label} plays at {part.rate:.4g} frames a second; each frame is "
                    f"taken as one capture at {fps:g}"
                )
            found += part.warnings
            if part.ignored:
                found.append(f"{part.label} holds {counted(part.ignored, 'file')} of other kinds than images, left out")
        return found

    def captures(self, period: float = 0.5, stop: threading.Event | None = None) -> Generator[Capture, None, None]:
        """Every frame in order. A lost part does not stop the later ones; SourceLostError follows the last."""
        return in_sequence([part.captures(period, stop or threading.Event()) for part in self._parts], period)


class PushSource(Source):
    """Frames from your own program, for one `Monitor`. `push` and `close` are safe from any thread."""

    pushed: Pushed

    def __init__(self) -> None:
        super().__init__(PUSH)

    def push(self, frame: Image, time_s: float | None = None, name: str | None = None) -> None:
        """Hand over a copy of an RGB picture, with its seconds since the examination began.

        In real time it never blocks, and the oldest waiting frame gives way. Otherwise it waits for the engine.
        """
        self.pushed.push(frame, time_s, name)

    def close(self) -> None:
        """The examination is over. The run ends once it has scored what was pushed."""
        self.pushed.close()
