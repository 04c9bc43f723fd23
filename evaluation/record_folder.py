"""The folder beside a bundle, for what names or shows a patient's frames."""

import os
from pathlib import Path

from ..edge import HanetError
from ..edge.bundle.folder import whole_path


def record_folder(bundle: Path, given: Path | None, option: str = "--records") -> Path:
    """Where records go. It is checked before the gate runs, which can take an hour."""
    bundle = whole_path(bundle)
    folder = given or bundle.with_name(f"{bundle.name}-records")
    if folder.resolve().is_relative_to(bundle):
        raise HanetError(f"{folder} is inside the bundle, which must hold no patient's frame or file name")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise HanetError(f"nothing can be written to {folder}: name another folder with {option}")
    return folder
