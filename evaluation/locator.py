"""Finding the image that a label file's row names."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ..edge.core.errors import HanetError, listing
from ..edge.core.files import sha256_file
from ..edge.sources import is_image, visible_files
from .label_rows import LabelRow
from .tables import key


def _folded(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path).casefold()).parts


class Locator:
    """Finds an image by its path from the root or, failing that, by the end of its path anywhere below the root."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise HanetError(f"--root {root} is not a folder")
        self._root = root

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in filter(is_image, visible_files(self._root)):
            for name in (path.name, path.stem):
                index[_folded(name)[0]].append(path)
        return index

    def find(self, row: LabelRow, is_foreign: Callable[[LabelRow, str], bool]) -> Path | None:
        """`is_foreign` tells the name of a folder that holds another class's or case's images."""
        names = (name for name in (row.uploaded_as, row.file) if name)
        return next(filter(None, (self._find(name, row, is_foreign) for name in names)), None)

    def _find(self, file: str, row: LabelRow, is_foreign: Callable[[LabelRow, str], bool]) -> Path | None:
        if os.path.isfile(self._root / file):  # noqa: PTH113  (Path raises an error for a name that is too long)
            return self._root / file
        written = _folded(file)

        def agrees(path: Path) -> bool:
            """One path must end in the other: `ulcer/1.jpg` is never `normal/1.jpg`."""
            found = _folded(str(self._root.resolve().name / path.relative_to(self._root)))[:-1]
            shared = min(len(found), len(written) - 1)
            unnamed = found[1 : len(found) - shared]
            return found[len(found) - shared :] == written[-1 - shared : -1] and not any(
                is_foreign(row, name) for name in unnamed
            )

        matches = [path for path in self._by_name.get(written[-1] if written else "", ()) if agrees(path)]
        if len(matches) > 1 and len(set(map(sha256_file, matches))) > 1:
            labels = set(map(key, row.labels))
            in_class = [path for path in matches if labels.intersection(map(key, path.relative_to(self._root).parts))]
            if len(in_class) != 1:
                raise HanetError(
                    f"{row.where}: {row.file} could be any of {listing(matches, 3)}. Narrow it with --root"
                )
            return in_class[0]
        return matches[0] if matches else None
