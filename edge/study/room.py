"""How much room the studies' disk has, against the reserve that is kept for events and marks."""

import shutil
from dataclasses import dataclass
from pathlib import Path

_RESERVE, _LARGEST_SHARE = 1_000_000_000, 20
"""In bytes, but no more than one part in so many of a small disk."""


@dataclass(frozen=True)
class Room:
    """In bytes."""

    free: int
    reserve: int

    @classmethod
    def at(cls, folder: Path) -> "Room":
        usage = shutil.disk_usage(folder)
        return cls(usage.free, min(_RESERVE, usage.total // _LARGEST_SHARE))

    @property
    def filling(self) -> bool:
        return self.free < 5 * self.reserve

    def takes_pictures(self, *, again: bool = False) -> bool:
        """It takes a little more to start `again`, or the fault would come and go with each write."""
        return self.free >= self.reserve * (1.1 if again else 1)

    @property
    def takes_key_frames(self) -> bool:
        """A finding cannot be reviewed without one, so they may use half of the reserve."""
        return self.free >= self.reserve / 2
