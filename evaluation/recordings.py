"""Several recordings, each given as one video or image folder."""

from collections.abc import Sequence
from pathlib import Path

from ..edge import HanetError, Source
from ..edge.core.errors import listing


def open_recordings(paths: Sequence[str | Path]) -> dict[Path, Source]:
    """All are checked before any is read."""
    sources = {Path(path): Source(path) for path in paths}
    if not sources:
        raise HanetError("no recording was given")
    if live := [source.labels[0] for source in sources.values() if source.live]:
        raise HanetError(f"{listing(live)} is a live source, and this command reads recordings")
    if len({path.resolve() for path in sources}) < len(paths):
        raise HanetError("a recording is given twice, so it would be checked against itself")
    return sources
