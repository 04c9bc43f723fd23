"""What the parts of a manifest share."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from ..core.files import sha256_text

Precision: TypeAlias = Literal["fp32", "fp16", "int8"]
Sha256: TypeAlias = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Record(BaseModel):
    """Plain data that is valid once constructed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _distinct(hashes: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, hashes))))


class Used(Record):
    """The frames and cases that a step has seen, as hashes, so that the gate can refuse them."""

    frames: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    videos: tuple[str, ...] = ()
    """The recordings that the frames' file names point to, hashed as cases are."""

    @classmethod
    def of(cls, frames: Iterable[str], cases: Iterable[str | None], videos: Iterable[str | None]) -> "Used":
        return cls(frames=_distinct(frames), cases=_distinct(cases), videos=_distinct(videos))

    def __or__(self, other: "Used") -> "Used":
        return Used.of(self.frames + other.frames, self.cases + other.cases, self.videos + other.videos)

    def __sub__(self, other: "Used") -> "Used":
        return Used.of(
            {*self.frames} - {*other.frames}, {*self.cases} - {*other.cases}, {*self.videos} - {*other.videos}
        )

    @property
    def sha256(self) -> str:
        return sha256_text(*sorted(self.frames))
