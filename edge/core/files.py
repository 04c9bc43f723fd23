"""Hashes, and writes that either finish or leave nothing behind."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import HanetError


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()


def sha256_text(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogateescape")).hexdigest()


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def naming(path: Path, staged: Path | None = None) -> Iterator[None]:
    """Errors name `path`, where they would name its temporary stand-in or, like a full disk's, nothing."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = str(error.filename or path).replace(str(staged or path), str(path))
        raise
    except HanetError as error:
        error.args = (str(error).replace(str(staged or path), str(path)),)
        raise


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A temporary name that replaces `path` if the block ends well."""
    staged = _beside(path)
    with naming(path, staged):
        staged.touch()  # A folder that cannot be written is found out now, and not by some runtime in its own words.
        try:
            yield staged
            with staged.open("rb") as file:
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with staged_file(path) as staged:
        staged.write_bytes(content)


def refuse_existing(file: Path) -> None:
    if file.exists():
        raise HanetError(f"{file} already exists, and is never overwritten: name a new file")


def refuse_foreign(file: Path, sign: bytes, kind: str) -> None:
    """A result may replace an earlier one, which has `sign` near its beginning, and nothing else."""
    if file.exists():
        with file.open("rb") as content:
            if sign not in content.read(4096):
                raise HanetError(f"{file} exists, and is not part of an earlier {kind}: give --out another name")


def refuse_occupied(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise HanetError(f"{folder} already exists, and is never overwritten: name a new folder")


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """A temporary folder that becomes `folder` if the block ends well."""
    refuse_occupied(folder)
    folder = folder.resolve()
    staged = _beside(folder)
    with naming(folder, staged):
        staged.mkdir(parents=True)
        try:
            yield staged
            staged.replace(folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def storable(name: str) -> str:
    """A name that can be stored, even if its bytes are not UTF-8."""
    return name.encode(errors="replace").decode()
