"""The one lock between processes. It leaves no file, so it works on a read-only disk, and ends with its process.

The `filelock` package has no shared lock, with which readers can ask about a holder without seeming to be one.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import HanetError


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_WRONLY if path.is_file() else os.O_RDONLY)  # As NFS needs it for a file.
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _taken(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a folder or a file. If another holds it, wait or, given a `refusal`, raise that."""
    with _opened(path) as descriptor:
        if refusal is None:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        elif not _taken(descriptor, fcntl.LOCK_EX):
            time.sleep(0.05)  # `is_locked` holds it for an instant.
            if not _taken(descriptor, fcntl.LOCK_EX):
                raise HanetError(refusal)
        yield


def is_locked(path: Path) -> bool:
    with _opened(path) as descriptor:
        return not _taken(descriptor, fcntl.LOCK_SH)
