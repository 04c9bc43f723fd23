"""Hashes, and writes that either finish or leave nothing behind.

What is written is *private*: its owner's alone, but in a setgid folder the group has the rights that it has to that
folder. A model holds nothing of a patient and a service's user must read it, so it is `public`, and follows the umask.
"""

import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


def _make_private(path: Path) -> None:
    around = path.parent.stat().st_mode
    mode = stat.S_IRWXU | (around & (stat.S_ISGID | stat.S_IRWXG) if around & stat.S_ISGID else 0)
    with suppress(PermissionError):  # FAT and some network drives have no modes.
        path.chmod(mode if path.is_dir() else mode & 0o660)


def make_file(path: Path) -> None:
    """A new, empty, private file."""
    path.touch(0o600, exist_ok=False)
    _make_private(path)


def make_folder(folder: Path) -> None:
    """Private, as are the parents that it needs. One that exists is left as it is."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    try:
        folder.mkdir(0o700)
    except OSError:
        if not folder.is_dir():
            raise
    else:
        _make_private(folder)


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
def staged_file(path: Path, *, public: bool = False) -> Iterator[Path]:
    """A temporary name that replaces `path` if the block ends well."""
    staged = _beside(path)
    with naming(path, staged):
        # A folder that cannot be written is found out now, and not by some runtime in its own words.
        (Path.touch if public else make_file)(staged)
        try:
            yield staged
            with staged.open("rb") as file:
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, *, public: bool = False) -> None:
    with staged_file(path, public=public) as staged:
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
def staged_folder(folder: Path, *, public: bool = False) -> Iterator[Path]:
    """A temporary folder that becomes `folder` if the block ends well."""
    refuse_occupied(folder)
    folder = folder.resolve()
    staged = _beside(folder)
    with naming(folder, staged):
        if public:
            staged.mkdir(parents=True)
        else:
            make_folder(staged)
        try:
            yield staged
            for path in () if public else staged.rglob("*"):
                if not path.is_symlink():
                    _make_private(path)
            staged.replace(folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def storable(name: str) -> str:
    """A name that can be stored, even if its bytes are not UTF-8."""
    return name.encode(errors="replace").decode()
