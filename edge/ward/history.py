"""What a bed remembers between examinations: its latest study, and which of its source's files were read."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePath

from pydantic import BaseModel

from ..core.errors import HanetError
from ..core.files import write_atomically
from ..sources.base import file_checksum
from ..study.database import Study
from ..study.overview import Overview

_UNDER_WAY, _ENDED = "bed.json", "ended.json"
_ALWAYS_RECALLED = 4
"""Studies whose files are known even if none is there now, as when a share is not mounted."""


class Latest(BaseModel, frozen=True):
    study: str
    bundle: Path
    source_id: str | None
    files: int | None = None
    """How many a folder that is not watched held."""
    leftovers: str | None = None
    """The study of the files that lay unread at Start."""
    earlier: tuple[str, ...] = ()
    """The studies before it whose files may still be there."""
    ended: bool = False

    @property
    def studies(self) -> list[str]:
        return [*self.earlier, *filter(None, [self.leftovers]), self.study]


@dataclass(frozen=True)
class ReadBefore:
    contents: set[tuple[str, str | None]]
    """Each file's own name and its checksum: a receiver may number the next patient's files from 1 again."""
    present: set[str]
    """Those of the source's files that are among them."""
    studies: tuple[str, ...]
    """Those that are still worth recalling."""


@dataclass(frozen=True)
class History:
    folder: Path

    def latest(self) -> Latest | None:
        for path in (self.folder / name for name in (_UNDER_WAY, _ENDED) if (self.folder / name).exists()):
            try:
                latest = Latest.model_validate_json(path.read_bytes())
            except ValueError:
                raise HanetError(f"{path} is damaged: move the last patient's frames away, and delete it") from None
            return latest.model_copy(update={"ended": latest.ended or path.name == _ENDED})
        return None

    def begin(self, latest: Latest) -> None:
        write_atomically(self.folder / _UNDER_WAY, latest.model_dump_json().encode())

    def end(self) -> None:
        """By a new name, since a full disk still allows that."""
        with suppress(FileNotFoundError):
            (self.folder / _UNDER_WAY).replace(self.folder / _ENDED)

    def new_name(self) -> str:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        numbers = (path.name.rpartition("-")[2] for path in self.folder.glob(f"{stamp}-*"))
        return f"{stamp}-{1 + max(map(int, filter(str.isdecimal, numbers)), default=0)}"

    def last_heard(self, study: str) -> float:
        """In Unix time. It only sorts unread files between two unconfirmed studies, so it may be wrong."""
        with suppress(HanetError, IndexError):
            return datetime.fromisoformat(Overview.read(Study(self.folder / study)).runs[-1].last_heard).timestamp()
        return 0.0

    def read_before(self, studies: Sequence[str], files: Mapping[str, Path]) -> ReadBefore:
        contents: set[tuple[str, str | None]] = set()
        present: set[str] = set()
        recalled, checksums = [], dict[str, str | None]()
        for place, name in enumerate(studies):
            if not (self.folder / name / "study.db").is_file():
                continue
            own = {(PurePath(file).name, checksum) for file, checksum in Study(self.folder / name).files_read()}
            names = {file for file, _ in own}
            alike = [file for file in files if PurePath(file).name in names]
            checksums |= {file: file_checksum(files[file]) for file in alike if file not in checksums}
            found = {file for file in alike if (PurePath(file).name, checksums[file]) in own}
            if found or place >= len(studies) - _ALWAYS_RECALLED:
                recalled.append(name)
                contents |= own
                present |= found
        return ReadBefore(contents, present, tuple(recalled))
