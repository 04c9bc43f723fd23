"""Whether a bundle's screen can stand in front of an engine."""

from dataclasses import dataclass

from ..bundle.folder import WEIGHTS
from ..bundle.prefilter_records import ScreenRecord
from .engines import EngineSpec


@dataclass(frozen=True)
class ScreenSpec:
    record: ScreenRecord
    engine: EngineSpec

    def __str__(self) -> str:
        return f"{self.record.name}, in {self.record.precision.upper()}"


def screen_for(spec: EngineSpec, threshold: float, crop: str | None) -> ScreenSpec | None:
    """The screen runs on the engine's backend, in the precision that its cut was fitted in."""
    record, offered = spec.bundle.manifest.screen, spec.backend.precisions()
    if not record or (record.threshold, record.crop) != (threshold, crop) or record.precision not in offered:
        return None
    small = spec.bundle.screen_bundle(record)
    if spec.backend.suffix is None and not (small.path / WEIGHTS).exists():
        return None
    return ScreenSpec(record, EngineSpec(small, spec.backend, record.precision))
