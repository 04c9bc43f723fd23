"""Frames that are files in a folder."""

import re
import threading
from collections.abc import Generator
from pathlib import Path, PurePath
from typing import Any

from ..errors import HanetError
from ..frames import read_image
from .base import Capture, Part, storable

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})


def natural_key(text: str) -> list[Any]:
    """Sorts frame2 before frame10."""
    return [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", text)]


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    """Such as macOS's `._` twins."""
    return name.startswith(".")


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
    try:
        return Capture(read_image(path), storable(name))
    except HanetError as error:
        return Capture(None, storable(name), storable(str(error)))


class Images(Part):
    def __init__(self, path: Path) -> None:
        files = visible_files(path) if path.is_dir() else [path]
        self.paths = [file for file in files if is_image(file)]
        if not self.paths:
            found = f"its {len(files)} files are of other kinds" if files else "it is empty"
            raise HanetError(f"{path} holds no images: {found}")
        self.label, self.count, self.ignored = storable(path.name), len(self.paths), len(files) - len(self.paths)

    def captures(self, stop: threading.Event) -> Generator[Capture, None, None]:
        return (image_capture(path, path.name) for path in self.paths)
