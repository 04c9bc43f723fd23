"""Knowing a recording by its content, whatever its path, size and date."""

from collections.abc import Iterable
from pathlib import Path

from ...edge import Source
from ...edge.bundle.manifest import Used
from ...edge.core.files import sha256_file, sha256_text
from ...edge.sources import visible_files
from ..labels import case_hash


def _digest(file: Path) -> str:
    try:
        return sha256_file(file) if file.is_file() else ""
    except OSError:  # Scoring reports it, as a frame that cannot be read.
        return ""


def content_hash(path: Path, source: Source) -> str:
    frames = source.files()
    files = frames.values() if frames else visible_files(path) if path.is_dir() else [path]
    return sha256_text(*map(_digest, files))[:20]


def recordings_used(sources: Iterable[tuple[Path, Source]]) -> Used:
    """By name too, which frames that are cut from one usually keep."""
    marks = [(case_hash(path.resolve().stem), content_hash(path, source)) for path, source in sources]
    return Used.of((), (name for name, _ in marks), (content for _, content in marks))
