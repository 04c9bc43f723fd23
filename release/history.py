"""What has been done in a folder of releases, and when."""

from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter

from ..edge import Bundle, HanetError
from ..edge.bundle.folder import CURRENT, RELEASE_NAME, RELEASES
from ..edge.bundle.manifest import Manifest, VerdictRecord
from ..edge.core.clock import utc_now
from ..edge.core.files import sha256_text, write_atomically

HISTORY = "history.json"


class HistoryEntry(BaseModel, frozen=True):
    """Anyone may read it, so it names no patient's file."""

    action: Literal["install", "rollback", "refusal"]
    release: str
    previous: str | None = None
    time: str | None = Field(default_factory=utc_now)
    derived: bool = False
    """From the folder's links and dates, where no entry was written."""
    model: str | None = None
    engine: str | None = None
    standing: str | None = None
    reason: str | None = None
    """Why it was refused, or what it was installed in spite of."""
    record: str | None = None
    subject: str | None = None
    verdicts: tuple[VerdictRecord, ...] = ()
    """Of the gates that ran, on that `subject`."""


_ENTRIES = TypeAdapter(list[HistoryEntry])


def subject_of(manifest: Manifest) -> str:
    """What a failure stays with: a model, until its criteria are loosened."""
    return sha256_text(manifest.model_sha256, *manifest.loosened)


def linked(link: Path) -> str | None:
    return link.readlink().name if link.is_symlink() else None


def previous_of(folder: Path, release: str | None) -> str | None:
    return linked(folder / RELEASES / f"{release}.previous")


def releases_in(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / RELEASES).glob("*") if RELEASE_NAME.fullmatch(path.name))


def _written(path: Path) -> str:
    return datetime.fromtimestamp(path.lstat().st_mtime, timezone.utc).isoformat(timespec="milliseconds")


def read_history(folder: Path) -> list[HistoryEntry]:
    """From the first. An earlier hanet-edge wrote none, and a power cut may lose the last entry."""
    try:
        entries = _ENTRIES.validate_json((folder / HISTORY).read_bytes()) if (folder / HISTORY).exists() else []
    except ValueError as error:
        raise HanetError(f"{folder / HISTORY} is damaged: restore it, or move it away to begin again") from error
    switches = [entry.release for entry in entries if entry.action != "refusal"]
    running, present = switches[-1] if switches else None, linked(folder / CURRENT)

    def derive(action: Literal["install", "rollback"], release: str, time: str | None) -> str:
        entries.append(HistoryEntry(action=action, release=release, previous=running, time=time, derived=True))
        return release

    for path in releases_in(folder):
        # Once entries are written, a release that has none and does not run was cut off before its switch.
        if present and path.name > max(switches, default="") and (path.name == present or not switches):
            if (before := previous_of(folder, path.name)) and running and before != running:
                running = derive("rollback", before, None)
            running = derive("install", path.name, min(map(_written, [path, *path.glob("*.onnx")])))
    if present and present != running:
        derive("rollback", present, _written(folder / CURRENT))
    return entries


def write_history(folder: Path, entries: list[HistoryEntry]) -> None:
    write_atomically(folder / HISTORY, _ENTRIES.dump_json(entries, indent=1), public=True)


def failures_here(folder: Path, history: list[HistoryEntry], model: Manifest) -> list[VerdictRecord]:
    """Those that stand on this device. The copy that failed is gone, and the bundle that it came from never knew."""
    subject = subject_of(model)
    verdicts = [verdict for entry in history if entry.subject == subject for verdict in entry.verdicts]
    for path in releases_in(folder):
        with suppress(HanetError):
            for manifest in (each.manifest for each in Bundle(path).models):
                verdicts += manifest.verdicts if subject_of(manifest) == subject else ()
    standing: list[VerdictRecord] = []
    for verdict in sorted(verdicts, key=lambda each: each.time):
        standing = [
            *(earlier for earlier in standing if earlier != verdict and not verdict.overturns(earlier)),
            verdict,
        ]
    return [verdict for verdict in standing if verdict.verdict == "fail"]
