"""Whether a bundle's screen can stand in front of an engine, and what the gate said of the two together."""

from dataclasses import dataclass

from ..bundle.folder import WEIGHTS
from ..bundle.manifest import Verdict, VerdictRecord
from ..bundle.prefilter_records import ScreenRecord
from ..imaging.frames import crop_words
from .engines import EngineSpec


@dataclass(frozen=True)
class ScreenSpec:
    record: ScreenRecord
    engine: EngineSpec
    verdict: Verdict | None

    def __str__(self) -> str:
        return f"{self.record.name}, in {self.record.precision.upper()}"


def screen_for(spec: EngineSpec, threshold: float, crop: str | None) -> ScreenSpec | None:
    """The screen runs on the engine's backend, in the precision that its cut was fitted in."""
    record = spec.bundle.screen(threshold, crop)
    if record is None or record.precision not in spec.backend.precisions():
        return None
    small = spec.bundle.screen_bundle(record)
    if spec.backend.suffix is None and not (small.path / WEIGHTS).exists():
        return None
    judged = [v for v in spec.bundle.manifest.verdicts if v.screen and v.screen[0] == record.sha256]
    failures: list[VerdictRecord] = []
    for each in judged:  # A failure holds behind every engine, until a pass under limits as strict.
        failures = [old for old in failures if each.screen != (record.sha256, "pass") or not each.as_strict_as(old)]
        failures += [each] * (each.screen == (record.sha256, "fail"))
    passed = any(v.screen == (record.sha256, "pass") for v in spec.passes(threshold))
    return ScreenSpec(
        record, EngineSpec(small, spec.backend, record.precision), "fail" if failures else "pass" if passed else None
    )


def screen_to_run(spec: EngineSpec, threshold: float, crop: str | None) -> tuple[ScreenSpec | None, list[str]]:
    """With the warnings that a run must give of it."""
    if (fitted := spec.bundle.manifest.screen) is None:
        return None, []
    if (screen := screen_for(spec, threshold, crop)) is None:
        setting = (
            f"in {fitted.precision.upper()}, at the threshold {fitted.threshold:.4g}, with {crop_words(fitted.crop)}"
        )
        return None, [f"the screen is off: it was fitted {setting}"]
    if screen.verdict == "fail":
        return None, ["the screen is off: it has failed verification"]
    return screen, [] if screen.verdict == "pass" else ["unverified screen"]
