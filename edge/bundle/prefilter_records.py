"""What a manifest holds of the prefilter's two stages: the limits for a view at rest, and the screen."""

from pydantic import Field

from ..core.files import sha256_text
from .record import Precision, Record, Sha256, Used


class OutlierBound(Record):
    """Skip a frame whose feature lies outside `low` to `high`."""

    feature: str
    low: float | None = None
    high: float | None = None


class PrefilterLimits(Record):
    """A view is still while both changes stay within these."""

    local_change: float = Field(ge=0)
    global_change: float = Field(ge=0)
    guard_band: float = Field(ge=0)
    """In log odds: nothing is skipped after a score this close to a flag."""
    outliers: tuple[OutlierBound, ...] = ()


class PrefilterCost(Record):
    frames: int
    skipped: int
    findings: int
    findings_lost: int
    mean_delay_s: float
    max_delay_s: float


class PrefilterRecord(Record):
    limits: PrefilterLimits
    threshold: float
    graph_sha256: Sha256
    fitted: PrefilterCost
    held_out: PrefilterCost
    crop: str | None = None
    used: Used = Used()
    """The recordings that it was fitted on."""

    @property
    def sha256(self) -> str:
        return sha256_text(self.limits.model_dump_json())


class ScreenRecord(Record):
    """A small model that sees every frame. The full one sees those that it scores at `cut` or above."""

    folder: str = Field(pattern="^screen-[0-9a-f]{16}$")
    """A bundle inside this one."""
    name: str
    precision: Precision
    graph_sha256: Sha256
    model_sha256: Sha256
    cut: float = Field(ge=0, le=1)
    threshold: float
    crop: str | None = None
    used: Used
    """What the cut was fitted on."""

    @property
    def sha256(self) -> str:
        return sha256_text(self.graph_sha256, self.model_sha256, repr(self.cut))
