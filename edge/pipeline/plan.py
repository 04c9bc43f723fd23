"""What will run: all that decides a model's flags on this device, resolved once from a bundle, options and a policy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..bundle.folder import Bundle, check_threshold
from ..bundle.manifest import SHORTCUT_WORDS, AlarmRule, Shortcut, Threshold, VerdictRecord
from ..bundle.prefilter_records import PrefilterRecord, ScreenRecord
from ..bundle.profile import Profile
from ..bundle.signature import is_signed
from ..core.errors import HanetError
from ..core.progress import SILENT, Progress
from ..imaging.frames import crop_text, crop_words
from ..inference.engines import EngineSpec, Standing, choose_engine, gpu_problem
from ..inference.policy import Policy
from ..inference.running import Running
from ..inference.screens import ScreenSpec, screen_for
from .alarm import Alarm
from .batching import RunningModel
from .familiarity import Familiarity
from .feed import Reading
from .prefilter import Prefilter
from .screen import Screen
from .stages import Stages


@dataclass(frozen=True)
class Plan:
    engine: EngineSpec
    threshold: float
    reading: Reading
    alarm: AlarmRule | None
    prefilter: PrefilterRecord | None
    screen: ScreenSpec | None
    profiles: tuple[Profile, ...]
    signer: str | None
    stage_warnings: tuple[str, ...]
    """Why each shortcut that the bundle has is off."""

    @property
    def bundle(self) -> Bundle:
        return self.engine.bundle

    @property
    def thresholds(self) -> dict[str, float]:
        return self.bundle.manifest.readout.thresholds_at(self.threshold)

    @property
    def engines(self) -> list[EngineSpec]:
        return [self.engine, *([self.screen.engine] if self.screen else [])]

    @property
    def tuning(self) -> Threshold | None:
        return self.bundle.manifest.threshold if self.bundle.is_tuned_to(self.threshold) else None

    @property
    def shortcuts(self) -> dict[Shortcut, str]:
        """Those that run, with their hashes."""
        records: dict[Shortcut, AlarmRule | PrefilterRecord | ScreenRecord | None]
        records = {
            "prefilter": self.prefilter,
            "screen": self.screen.record if self.screen else None,
            "alarm": self.alarm,
        }
        return {name: record.sha256 for name, record in records.items() if record}

    @property
    def passes_here(self) -> list[VerdictRecord]:
        """Its engine's, with this crop and at this rate."""
        crop, fps = crop_text(self.reading.crop), self.reading.fps
        return [v for v in self.engine.passes(self.threshold) if v.crop == crop and v.fps in (None, fps)]

    @property
    def passes(self) -> list[VerdictRecord]:
        """Those that cover all of it. One that was earned with more shortcuts does, unless it needed them."""
        own = self.shortcuts
        covering = (verdict for verdict in self.passes_here if verdict.passed(own) == own.keys())
        return [verdict for verdict in covering if not verdict.needs_shortcuts or len(own) == len(verdict.shortcuts)]

    @property
    def standing(self) -> Standing:
        of_engine = self.engine.standing(self.threshold)
        return "unverified" if of_engine == "verified" and not self.passes else of_engine

    @property
    def warnings(self) -> list[str]:
        """Of the model and its engine."""
        spec, manifest, crop = self.engine, self.bundle.manifest, crop_text(self.reading.crop)
        warnings = manifest.warnings + ([] if self.bundle.is_tuned_to(self.threshold) else ["untuned"])
        crops = [verdict.crop for verdict in spec.passes(self.threshold)]
        if self.standing != "verified":
            warnings.append(self.standing)
        if crops and crop not in crops:
            warnings.append(f"the gate ran with {crop_words(crops[-1])}, and this run has {crop_words(crop)}")
        if any(profile.embedding for profile in self.profiles) and not spec.built().embedding:
            cure = ": run hanet build, and verify again" if spec.backend.gives_embedding else ""
            warnings.append(
                f"this engine gives no pooled features, so another camera's frames may pass as familiar{cure}"
            )
        if self.bundle.installed and is_signed(self.bundle) and not self.signer:
            warnings.append("the release's signature was not checked, as its folder holds no key: give --trust")
        if problem := gpu_problem():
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
        passes, tuned = self.engine.passes(self.threshold), self.bundle.manifest.threshold
        if passes and (specificity := passes[-1].specificity) is not None:
            return 1 - specificity
        return 1 - tuned.specificity if tuned and tuned.value == self.threshold else None

    def stages(self, running: Iterator[Running], named: bool = False) -> Stages:
        """New ones, for one run. They take one of `running` for each of `engines`."""
        manifest, prefilter, screen = self.bundle.manifest, None, None
        model, known = RunningModel(next(running), manifest.readout), Familiarity(self.profiles)
        if self.prefilter:
            mask_share = manifest.preprocessing.mask_share
            prefilter = Prefilter(self.prefilter.limits, self.threshold, self.reading.period, mask_share)
        if self.screen:
            own = self.screen.engine.bundle.manifest
            small = RunningModel(next(running), own.readout, own.preprocessing)
            screen = Screen(small, self.screen.record.cut, self.threshold, Familiarity(own.known_profiles))
        name = f"the {' and '.join(manifest.classes.flagged)} model: " if named else ""
        return Stages(model, Alarm(self.threshold, self.alarm), known, prefilter, screen, name)


def _with_fitted_shortcuts(engine: EngineSpec, threshold: float, reading: Reading, prefilter: bool) -> Plan:
    """Each holds at the threshold, and the crop or the rate, that it was fitted with."""
    bundle, manifest, crop, warnings = engine.bundle, engine.bundle.manifest, crop_text(reading.crop), []
    at_rest = bundle.prefilter(threshold, crop) if prefilter else None
    if prefilter and (fitted := manifest.prefilter) and not at_rest:
        setting = f"at the threshold {fitted.threshold:.4g}, with {crop_words(fitted.crop)}"
        warnings.append(f"the prefilter is off: it was fitted {setting}")
    screen = screen_for(engine, threshold, crop) if prefilter else None
    if prefilter and (small := manifest.screen) and not screen:
        setting = f"in {small.precision.upper()}, at the threshold {small.threshold:.4g}, with {crop_words(small.crop)}"
        warnings.append(f"the screen is off: it was fitted {setting}")
    alarm = bundle.alarm_rule(threshold, reading.fps)
    if (tuned := manifest.threshold) and tuned.alarm and not alarm:
        warnings.append(f"the alarm rule is off: it was tuned at {tuned.value:.4g}, with --fps {tuned.alarm.fps:g}")
    return Plan(engine, threshold, reading, alarm, at_rest, screen, manifest.known_profiles, None, tuple(warnings))


def _with_passed_shortcuts(plan: Plan) -> Plan:
    """Those that have passed together, behind this engine."""
    fitted, failed = plan.shortcuts, plan.bundle.manifest.failed_shortcuts
    sound = {name: sha256 for name, sha256 in fitted.items() if sha256 not in failed}
    passes = (verdict.passed(sound) for verdict in plan.passes_here)
    passed, warnings = max(passes, key=len, default=set()), list(plan.stage_warnings)
    for name in fitted:
        words = SHORTCUT_WORDS[name]
        if name not in sound:
            warnings.append(f"{words} is off: it has failed verification")
        elif name not in passed:
            data = "frames or recordings" if name == "screen" else "recordings"
            warnings.append(f"{words} is off until `hanet verify` passes with it here, on labelled {data}")
    off: dict[str, Any] = dict.fromkeys(fitted.keys() - passed)
    return replace(plan, **off, stage_warnings=tuple(warnings))


def _require_verified(plan: Plan) -> None:
    if plan.standing == "failed verification":
        cause = "has failed verification"
    elif any(verdict.sealed_by_gate for verdict in plan.passes):
        return
    elif plan.passes:
        cause = "has a verdict from an earlier release, which does not show that nothing was edited since"
    elif plan.passes_here:
        cause = "passed only with a shortcut that is now off"
    elif plan.engine.passes(plan.threshold):
        cause = "was verified with another --crop or --fps"
    else:
        cause = "is unverified"
    raise HanetError(
        f"--require-verified: on {plan.engine.backend.processor()}, at the threshold {plan.threshold:.4g}, "
        f"{plan.engine} of {plan.bundle.path} {cause}. Run `hanet verify` here, on that precision"
    )


def resolve_plan(
    bundle: Bundle,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threshold: float | None = None,
    reading: Reading | None = None,
    prefilter: bool = True,
    policy: Policy | None = None,
    trial: bool = False,
    build: bool = True,
    progress: Progress = SILENT,
) -> Plan:
    """Its engines are built if need be. A shortcut runs only where it has passed, unless this is its `trial`."""
    check_threshold(threshold, bundle)
    threshold, policy = bundle.threshold if threshold is None else threshold, policy or Policy()
    if (signer := policy.signer(bundle)) and threshold != bundle.threshold:
        raise HanetError(
            f"a signature holds a run to the signed threshold, {bundle.threshold:.4g}: leave out --threshold"
        )
    engine = choose_engine(
        bundle, backend, precision, threshold, progress, crop_text(reading.crop) if reading else None
    )
    if build:
        engine.built(progress)
    plan = replace(_with_fitted_shortcuts(engine, threshold, reading or Reading(), prefilter), signer=signer)
    plan = plan if trial else _with_passed_shortcuts(plan)
    if policy.require_verified:
        _require_verified(plan)
    for each in plan.engines if build else ():
        each.built(progress)
    return plan


def plan_for(engine: EngineSpec, **options: Any) -> Plan:
    return resolve_plan(engine.bundle, backend=engine.backend.name, precision=engine.precision, **options)


def resolve_plans(bundle: Bundle, **options: Any) -> list[Plan]:
    """One for each of its models, from the options of `resolve_plan`."""
    check_threshold(options.get("threshold"), bundle)
    return [resolve_plan(model, **options) for model in bundle.models]


def standing_of(plans: Sequence[Plan]) -> Standing:
    """The whole is verified when all are."""
    return min((plan.standing for plan in plans), key=("failed verification", "unverified", "verified").index)


def each_once(words: Iterable[object]) -> str:
    """What several plans have, such as their precisions."""
    return " + ".join(dict.fromkeys(str(word) for word in words if word))
