"""Frames that are files in a folder."""

import re
import threading
from collections.abc import Collection, Generator, Sequence
from pathlib import Path, PurePath
from typing import Any

from ..core.errors import HanetError
from ..core.files import storable
from ..imaging.image_files import read_image
from .base import Capture, Part, file_checksum, name_below

IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_SYSTEM_NAMES = frozenset(
    {
        "thumbs.db",
        "ehthumbs.db",
        "desktop.ini",
        "$recycle.bin",
        "system volume information",
        "__macosx",
        "icon\r",
        "@eadir",
        "#recycle",
        "lost+found",
        "dicomdir",
    }
)


def natural_key(text: str) -> list[Any]:
    """Sorts frame2 before frame10."""
    return [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", text)]


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    """Also what Windows, macOS and network drives leave in a folder, some of which holds thumbnails."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def loops(entry: Path) -> bool:
    return entry.is_symlink() and entry.resolve() in entry.absolute().parents


def visible_files(folder: Path) -> list[Path]:
    """Every file below a folder in natural order, but for hidden ones."""
    return [
        path
        for entry in sorted(folder.iterdir(), key=lambda entry: (natural_key(entry.name), entry.name))
        if not is_hidden(entry.name) and not loops(entry)
        for path in (visible_files(entry) if entry.is_dir() else [entry])
    ]


def image_capture(path: Path, name: str) -> Capture:
    checksum = file_checksum(path)
    try:
        return Capture(read_image(path), storable(name), checksum=checksum)
    except HanetError as error:
        return Capture(None, storable(name), storable(str(error)), checksum=checksum)


class Images(Part):
    """Each is named by its path below `root`."""

    def __init__(self, path: Path, files: Sequence[Path], root: Path) -> None:
        self._images = [(name_below(root, file), file) for file in files if is_image(file)]
        if not self._images:
            found = f"its {len(files)} files are of other kinds" if files else "it is empty"
            raise HanetError(f"{path} holds no images: {found}")
        self.label, self.count, self.ignored = storable(path.name), len(self._images), len(files) - len(self._images)

    def files(self) -> dict[str, Path]:
        return dict(self._images)

    def pass_over(self, names: Collection[str]) -> None:
        self._images = [(name, path) for name, path in self._images if name not in names]
        self.count = len(self._images)

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        return (image_capture(path, name) for name, path in self._images)
