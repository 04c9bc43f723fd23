"""What will run: all that decides a flag on this device, resolved once from a bundle, options and a policy."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..bundle.folder import Bundle, check_threshold
from ..bundle.manifest import AlarmRule
from ..bundle.prefilter_records import PrefilterRecord
from ..core import machine
from ..core.progress import SILENT, Progress
from ..imaging.frames import crop_text, crop_words
from ..inference.engines import EngineSpec, Standing, choose_engine
from ..inference.policy import Policy
from ..inference.running import Running
from ..inference.screens import ScreenSpec, screen_to_run
from .alarm import Alarm
from .batching import RunningModel
from .familiarity import Familiarity
from .feed import Reading
from .prefilter import Prefilter
from .scorer import Stages
from .screen import Screen


@dataclass(frozen=True)
class Plan:
    engine: EngineSpec
    threshold: float
    reading: Reading
    alarm: AlarmRule | None
    prefilter: PrefilterRecord | None
    screen: ScreenSpec | None
    signer: str | None
    stage_warnings: tuple[str, ...]
    """Of the stages that the bundle has, those that are off or unverified."""

    @property
    def bundle(self) -> Bundle:
        return self.engine.bundle

    @property
    def engines(self) -> list[EngineSpec]:
        return [self.engine, *([self.screen.engine] if self.screen else [])]

    @property
    def standing(self) -> Standing:
        return self.engine.standing(self.threshold)

    @property
    def warnings(self) -> list[str]:
        """Of the model and its engine."""
        spec, manifest, crop = self.engine, self.bundle.manifest, crop_text(self.reading.crop)
        warnings = manifest.warnings + ([] if self.bundle.is_tuned_to(self.threshold) else ["untuned"])
        crops = [verdict.crop for verdict in spec.passes(self.threshold)]
        if self.standing != "verified":
            warnings.append(self.standing)
        elif crop not in crops:
            warnings += [
                "unverified",
                f"the gate ran with {crop_words(crops[-1])}, and this run has {crop_words(crop)}",
            ]
        if any(profile.embedding for profile in manifest.profiles.values()) and not spec.built().embedding:
            cure = ": run hanet build, and verify again" if spec.backend.gives_embedding else ""
            warnings.append(
                f"this engine gives no pooled features, so another camera's frames may pass as familiar{cure}"
            )
        if problem := machine.gpu_problem():
            warnings.append(problem)
        return warnings

    @property
    def hashes(self) -> dict[str, str | None]:
        """Of the model and its engine."""
        spec, manifest = self.engine, self.bundle.manifest
        calibration = manifest.calibration if spec.precision == "int8" else None
        return {
            **manifest.model_hashes,
            "graph": spec.graph_sha256,
            "calibration": calibration.used.sha256 if calibration else None,
            "engine": spec.built().sha256,
            "tuning": manifest.threshold.used.sha256 if manifest.threshold else None,
        }

    @property
    def false_flag_rate(self) -> float | None:
        """The share of normal frames that were flagged at the gate or, failing that, in tuning."""
        verdict, tuned = self.engine.passing_verdict(self.threshold), self.bundle.manifest.threshold
        if verdict and verdict.specificity is not None:
            return 1 - verdict.specificity
        return 1 - tuned.specificity if tuned and tuned.value == self.threshold else None

    def stages(self, running: Sequence[Running]) -> Stages:
        """New ones, for one run. `running` has one for each of `engines`."""
        manifest, prefilter, screen = self.bundle.manifest, None, None
        if self.prefilter:
            mask_share = manifest.preprocessing.mask_share
            prefilter = Prefilter(self.prefilter.limits, self.threshold, self.reading.period, mask_share)
        if self.screen:
            own = self.screen.engine.bundle.manifest
            small = RunningModel(running[1], own.classes, self.screen.engine.size)
            screen = Screen(small, self.screen.record.cut, self.threshold, Familiarity(own.profiles.values()))
        model, known = RunningModel(running[0], manifest.classes), Familiarity(manifest.profiles.values())
        return Stages(model, Alarm(self.threshold, self.alarm), known, prefilter, screen)


def resolve_plan(
    bundle: Bundle,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threshold: float | None = None,
    reading: Reading | None = None,
    prefilter: bool = True,
    policy: Policy | None = None,
    progress: Progress = SILENT,
) -> Plan:
    """Its engines are built if need be. A stage that was fitted to another threshold, crop or rate is left out."""
    check_threshold(threshold)
    threshold = bundle.threshold if threshold is None else threshold
    reading, policy, manifest = reading or Reading(), policy or Policy(), bundle.manifest
    signer, crop, warnings = policy.signer(bundle), crop_text(reading.crop), []
    engine = choose_engine(bundle, backend, precision, threshold, progress)
    at_rest = bundle.prefilter(threshold, crop) if prefilter else None
    if prefilter and (fitted := manifest.prefilter) and not at_rest:
        setting = f"at the threshold {fitted.threshold:.4g}, with {crop_words(fitted.crop)}"
        warnings.append(f"the prefilter is off: it was fitted {setting}")
    screen, of_screen = screen_to_run(engine, threshold, crop) if prefilter else (None, [])
    warnings += of_screen
    alarm = bundle.alarm_rule(threshold, reading.fps)
    if (tuned := manifest.threshold) and tuned.alarm and not alarm:
        warnings.append(f"the alarm rule is off: it was tuned at {tuned.value:.4g}, with --fps {tuned.alarm.fps:g}")
    policy.check(engine, threshold, crop, screen)
    plan = Plan(engine, threshold, reading, alarm, at_rest, screen, signer, tuple(warnings))
    for each in plan.engines:
        each.built(progress)
    return plan
