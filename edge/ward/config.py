"""A ward's configuration file."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from ..bundle.record import Record
from ..core.errors import HanetError, explained
from ..imaging.frames import Crop
from ..pipeline.feed import Reading
from ..sources import Source, redact
from ..sources.push import PUSH
from .addresses import Address

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BEDS = 256
_MAX_BYTES = 1 << 20


class BedConfig(Record):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")]
    """It shows in addresses and metrics, so it is the bed's, and never the patient's."""
    source: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
    watch: bool = False
    start: bool = True
    """Whether a bed that has never had an examination begins one at once."""
    fps: float = 2.0
    crop: str | None = None
    timestamps: bool = False
    sample: bool = False
    track: int | None = None
    camera_format: str | None = None
    camera_size: str | None = None
    camera_rate: float | None = None

    @property
    def reading(self) -> Reading:
        return Reading(self.fps, Crop.parse(self.crop) if self.crop else None, self.timestamps, self.sample)

    def open(self) -> Source:
        options = self.model_dump(include={"watch", "track", "camera_format", "camera_size", "camera_rate"})
        return Source(self.source, keep_trying=True, **options)


class WardConfig(Record):
    bundle: Path
    studies: Path
    backend: str = "auto"
    precision: str = "auto"
    prefilter: bool = True
    beds: Annotated[list[BedConfig], Field(min_length=1, max_length=MAX_BEDS)]


def _placed(source: str, folder: Path) -> str:
    if "://" in source or source.lower() == PUSH:
        return source
    return f"/dev/video{source}" if source.isdecimal() else str(folder / Path(source).expanduser())


def _shared(one: BedConfig, other: BedConfig, addresses: dict[str, Address]) -> bool:
    """Whether one patient's frames could reach both. A recording may be replayed in several beds."""
    if "://" in one.source or "://" in other.source:
        return one.name in addresses and other.name in addresses and addresses[one.name].overlaps(addresses[other.name])
    outer, inner = sorted((Path(each.source).resolve() for each in (one, other)), key=lambda path: len(path.parts))
    return inner.is_relative_to(outer) and (one.watch or other.watch or inner.is_fifo() or inner.is_relative_to("/dev"))


def read_config(path: Path) -> WardConfig:
    """Its paths are relative to the file."""
    if path.stat().st_size > _MAX_BYTES:
        raise HanetError(f"{path} is past the limit of 1 MB for a ward's configuration")
    with explained(f"{path} is not TOML in UTF-8", ValueError), explained(str(path), ValidationError):
        config = WardConfig.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    folder = path.absolute().parent
    beds = [bed.model_copy(update={"source": _placed(bed.source, folder)}) for bed in config.beds]
    addresses = {}
    for bed in beds:
        try:
            if "://" in bed.source:
                addresses[bed.name] = Address(bed.source)
            bed.reading  # noqa: B018  (making it checks it)
        except HanetError as error:
            raise HanetError(f"{path}, the bed {bed.name}: {str(error).replace('--', '')}") from None
    for one, other in itertools.combinations(beds, 2):
        if one.name.casefold() == other.name.casefold():
            raise HanetError(f"{path} has two beds called {one.name}")
        if _shared(one, other, addresses):
            raise HanetError(f"{path}: {one.name} and {other.name} would both read {redact(one.source)}")
    places = {name: folder / getattr(config, name).expanduser() for name in ("bundle", "studies")}
    lowered = {"backend": config.backend.lower(), "precision": config.precision.lower()}
    return config.model_copy(update={"beds": beds, **places, **lowered})
