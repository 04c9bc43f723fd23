"""`verify`: the gate, on the engine that will run and on frames that nothing was fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from pydantic_core import to_jsonable_python

from ..edge.bundle.criteria import Criteria
from ..edge.bundle.folder import Bundle, check_threshold, short_name
from ..edge.bundle.manifest import SHORTCUT_WORDS, Manifest, Used, VerdictRecord
from ..edge.bundle.model import Classes
from ..edge.bundle.profile import Profile
from ..edge.bundle.readout import score_of
from ..edge.core.errors import CheckFailedError, HanetError, counted, listing
from ..edge.core.progress import SILENT, Progress
from ..edge.imaging.frames import Crop, Floats, crop_text
from ..edge.inference.engines import EngineSpec, candidates, median_latencies
from ..edge.pipeline.familiarity import Familiarity
from ..edge.pipeline.feed import Reading
from ..edge.pipeline.plan import Plan, plan_for
from .cascade import behind_screen, screened_out
from .criteria import Limits, criteria_for, store_criteria
from .gate import ClassLoss, Comparison, FindingCounts, Judgement, compare
from .labels import LabelledSet, case_hash
from .localisation import in_words, localisation
from .metrics import Flags
from .scoring import Frames, Scored, reference_scores, reference_spec


class GateSet(Protocol):
    """The labelled frames that a gate runs on: a set's, or those of recordings."""

    name: str
    classes: Classes
    counts: dict[str, int]

    @property
    def truth(self) -> Flags: ...
    @property
    def cases(self) -> Sequence[str | None]: ...
    @property
    def areas(self) -> Floats | None: ...
    @property
    def by_class(self) -> Mapping[str, Flags]: ...
    @property
    def used(self) -> Used: ...
    def origin(self, place: int) -> tuple[str, str]: ...
    def picture(self, place: int) -> bytes: ...


@dataclass(frozen=True)
class Verification:
    plan: Plan
    """With the shortcuts that were judged."""
    comparison: Comparison
    """Its verdict is that on the whole plan."""
    frames: GateSet
    reference: Floats
    engine: Floats
    """The two sets of log odds. With a screen that was gated on frames, the engine's are those behind it."""
    against: Bundle | None = None
    skipped: int | None = None
    """By the screen, of a set's frames."""
    findings: FindingCounts | None = None
    unscreened: Floats | None = None
    """The engine's own log odds, if `engine` is behind a screen."""
    flags: Flags | None = None
    """On recordings: those of the whole plan."""
    stored: VerdictRecord | None = field(default=None, repr=False)
    scores: str | None = None
    """The name of the table that was judged, in place of an engine."""
    localisation: dict[str, Any] = field(default_factory=dict)

    @property
    def subject(self) -> str:
        return f"the scores of {self.scores}" if self.scores else str(self.spec)

    @property
    def spec(self) -> EngineSpec:
        return self.plan.engine

    @property
    def record(self) -> VerdictRecord:
        assert self.stored is not None
        return self.stored

    @property
    def verdict(self) -> str:
        return self.comparison.verdict

    @property
    def warnings(self) -> list[str]:
        if self.verdict != "pass" or self.scores or self.spec.standing(self.record.threshold) != "failed verification":
            return []
        wider = "on recordings, against another network, or with another --crop"
        return [f"{self.spec} has failed a gate that judged more ({wider}), and that stands: `auto` will not run it"]

    @property
    def compared_with_itself(self) -> bool:
        alone = not (self.against or self.plan.shortcuts or self.scores)
        return alone and str(self.spec) == str(reference_spec(self.spec.bundle))

    @property
    def reference_name(self) -> str:
        return f"{self.against.path.resolve().name} in FP32" if self.against else "the FP32 reference"

    @property
    def false_flags_per_hour(self) -> float:
        """At 2 frames a second, among normal frames like these."""
        return (1 - (self.comparison.engine["specificity"].value or 0)) * 3600 / Reading().period

    @property
    def statement(self) -> list[str]:
        """What the verdict is about, and how good the engine is in itself. A pass alone does not say that."""
        reached, bundle = self.comparison.engine, short_name(self.spec.bundle.path)
        manifest, rate = self.spec.bundle.manifest, f"{self.false_flags_per_hour:.0f} false flags an hour"
        said = [
            f"{bundle} on {self.frames.name}: sensitivity {reached['sensitivity']},",
            f"specificity {reached['specificity']}, or {rate} at 2 frames a second.",
        ]
        for name in self.plan.thresholds:
            if own := reached.get(f"sensitivity, {name}"):
                unjudged = f"NOT JUDGED: {name}. No frame has that label, so nothing shows that the model finds it."
                said.append(unjudged if own.value is None else f"For {name} the sensitivity is {own}.")
        if found := self.findings:
            stages = " and ".join(SHORTCUT_WORDS[name] for name in self.plan.shortcuts)
            said += [
                f"{f'With {stages}, it' if stages else 'It'} finds {found.lesions_found} of {found.lesions} lesions in "
                f"{counted(found.recordings, 'recording')}: {found.share_found:.3f}.",
                f"It gives {counted(found.false_findings, 'false finding')}, "
                f"or {found.false_findings_per_hour:.1f} an hour.",
            ]
        else:
            fitted = {"prefilter": manifest.prefilter, "alarm": manifest.threshold and manifest.threshold.alarm}
            said.append("Lesions found and false findings were not judged: that takes recordings.")
            if unjudged := " and ".join(SHORTCUT_WORDS[name] for name, record in fitted.items() if record):
                said.append(f"These are single frames, without {unjudged}: only recordings can pass those.")
        said += in_words(self.localisation)
        if self.against:
            teacher = f"{self.against.manifest.title}, at its threshold {self.against.threshold:.4g}"
            said.append(f"The reference is {self.reference_name}: {teacher}.")
        if self.skipped is not None:
            said.append(f"That is behind the screen, which skips {self.skipped} of {len(self.engine)} frames.")
            said.append("A skipped frame counts as not flagged. The AUC is still nearly the engine's own.")
        if self.verdict != "pass" == self.record.verdict:
            without = " or ".join(SHORTCUT_WORDS[name] for name in self.plan.shortcuts)
            said.append(f"The engine alone passes, so it will run without {without}.")
        if self.scores:
            said.append("This verdict is on another program's scores. It says nothing of the bundle's own engines.")
        if self.compared_with_itself:
            said.append("This engine is the FP32 reference, so it was only compared with itself.")
        return said

    def lost(self) -> list[int]:
        """The places in `frames` of the lesions that the reference flags and the engine does not."""
        threshold = self.comparison.threshold
        before = score_of(self.reference) >= (self.comparison.reference_threshold or threshold)
        after = score_of(self.engine) >= threshold
        return [int(place) for place in np.flatnonzero(self.frames.truth & before & ~after)]

    def describe(self) -> dict[str, Any]:
        before, after = score_of(self.reference), score_of(self.engine)
        return {
            **self.record.model_dump(),
            "verdict": self.verdict,
            "precision": None if self.scores else self.spec.precision,
            "subject": self.subject,
            "bundle": short_name(self.spec.bundle.path),
            "labels": self.frames.name,
            "sensitivity": self.comparison.engine["sensitivity"].value,
            "false_flags_per_hour": self.false_flags_per_hour,
            "compared_with_itself": self.compared_with_itself,
            "reference_model": self.against.manifest.title if self.against else None,
            "skipped_by_screen": self.skipped,
            "warnings": self.warnings,
            "backend_version": None if self.scores else self.spec.backend.version(),
            "convolutions": {} if self.scores else self.spec.built().convolutions,
            "counts": self.frames.counts,
            **to_jsonable_python(self.comparison),
            "localisation": to_jsonable_python(self.localisation),
            "thresholds": self.plan.thresholds,
            "findings": to_jsonable_python(self.findings),
            "lost_frames": [
                {
                    **dict(zip(("name", "file"), self.frames.origin(place), strict=True)),
                    "reference_score": float(before[place]),
                    "engine_score": float(after[place]) if np.isfinite(after[place]) else None,
                }
                for place in self.lost()
            ],
        }


def refuse_overlap(frames: Frames, used: Used, step: str, purpose: str) -> None:
    seen_frames, seen_cases = set(used.frames), set(used.cases)
    advice = f"{purpose} needs frames and cases of its own"
    if same := [sample for sample, digest in zip(frames.samples, frames.hashes, strict=True) if digest in seen_frames]:
        raise HanetError(f"{len(same)} frames of {frames.data.name} were used to {step}: {listing(same, 3)}. {advice}")
    if cases := sorted({str(sample.case) for sample in frames.samples if sample.case_hash in seen_cases}):
        raise HanetError(f"{len(cases)} cases of {frames.data.name} were used to {step}: {listing(cases)}. {advice}")
    names = {name for sample in frames.samples for name in (sample.video, sample.case) if name}
    both_name_cases = seen_cases and any(frames.cases)  # Otherwise file names must stand for them.
    seen = seen_cases if both_name_cases else seen_cases.union(used.videos)
    if videos := sorted(name for name in names if case_hash(name) in seen):
        raise HanetError(
            f"the file names of {frames.data.name} share a video's prefix with frames that were used to {step}: "
            f"{listing(videos)}. {advice}. If they are different patients, name the cases in both sets"
        )


def fitted_on(manifest: Manifest) -> dict[str, Used]:
    """What each step that shaped a bundle has seen."""
    steps = {"train": manifest.trained} if manifest.trained.frames else {}
    fitted = {"calibrate": manifest.calibration, "tune": manifest.threshold, "make the screen": manifest.screen}
    steps |= {step: record.used for step, record in fitted.items() if record}
    return steps | ({"fit the prefilter": manifest.prefilter.used} if manifest.prefilter else {})


def refuse_fitted(bundle: Bundle, frames: Frames) -> None:
    for step, used in fitted_on(bundle.manifest).items():
        refuse_overlap(frames, used, step, "The gate")


def was_fitted_on(bundle: Bundle, frames: Frames) -> bool:
    try:
        refuse_fitted(bundle, frames)
    except HanetError:
        return True
    return False


def trial_plan(
    bundle: Bundle,
    backend: str,
    precision: str,
    threshold: float | None,
    reading: Reading,
    prefilter: bool,
    progress: Progress,
) -> Plan:
    """`auto` is the engine that would run once it has passed: INT8, if there is one."""
    bundle.require_trained()
    spec = next(candidates(bundle, backend, precision))
    if "auto" in (backend, precision):
        progress.note(f"auto chose {spec} on {spec.backend.processor()}")
    return plan_for(spec, threshold=threshold, reading=reading, prefilter=prefilter, trial=True, progress=progress)


def compared(
    frames: GateSet,
    reference: Scored,
    scored: Scored,
    plan: Plan,
    criteria: Criteria,
    against: Bundle | None = None,
    on_recordings: bool = False,
) -> Comparison:
    theirs, class_losses = against.threshold if against else None, []
    for name, members in frames.by_class.items():
        before, after = (
            members & each.flags(at) & (each.labels == name)
            for each, at in ((reference, theirs or plan.threshold), (scored, plan.threshold))
        )
        lost = max(before.sum() - after.sum(), 0) if against else (before & ~after).sum()
        class_losses.append(ClassLoss(name, int(before.sum()), int(lost)))
    return compare(
        frames.truth,
        reference.log_odds,
        scored.log_odds,
        threshold=plan.threshold,
        cases=frames.cases,
        areas=frames.areas,
        limits=criteria,
        by_class=frames.by_class,
        class_losses=class_losses,
        lesion=frames.classes.lesion,
        reference_threshold=theirs,
        tuned=plan.tuning,
        on_recordings=on_recordings,
    )


def speedup_of(spec: EngineSpec, progress: Progress) -> float | None:
    """Of an INT8 engine, over its backend's float one."""
    if spec.precision != "int8":
        return None
    floating = next(other for other in candidates(spec.bundle, spec.backend.name) if other.precision != "int8")
    with spec.open(progress) as engine, floating.open(progress) as baseline:
        own, other = median_latencies([engine, baseline])
    return round(other / own, 2)


def concluded(
    gate: Verification,
    alone: Judgement,
    whole: Judgement | None,
    reached: dict[str, float],
    profile: Profile | None,
    speedup: float | None,
) -> Verification:
    """Store the verdict. An engine that passes alone is not condemned by a bad shortcut, which is then left off."""
    plan, spec, comparison, criteria = gate.plan, gate.spec, gate.comparison, gate.comparison.limits
    said, verdict = whole or alone, "pass" if whole and whole.verdict == "pass" else alone.verdict
    # If the engine fails too, its shortcuts are not to blame.
    shortcuts = {name: (sha256, said.verdict) for name, sha256 in plan.shortcuts.items() if verdict == "pass"}
    record = VerdictRecord(
        verdict=verdict,
        graph_sha256=spec.graph_sha256,
        backend=spec.backend.name,
        processor=spec.backend.processor(),
        engine_sha256=spec.built().sha256,
        threshold=plan.threshold,
        frames_sha256=gate.frames.used.sha256,
        criteria=criteria,
        limits=criteria.model_dump(include={"auc", "ulcers", "specificity"}),
        minimums=(criteria.min_sensitivity, criteria.min_specificity),
        reached=reached,
        specificity=comparison.engine["specificity"].value,
        weak_reference=comparison.weak_reference,
        falls_short=verdict == "fail" and (comparison.reference_falls_short or gate.against is not None),
        inferior=verdict == "fail" and comparison.inferior,
        against=gate.against.manifest.model_sha256 if gate.against else None,
        prefilter=shortcuts.get("prefilter"),
        screen=shortcuts.get("screen"),
        alarm=shortcuts.get("alarm"),
        needs_shortcuts=verdict == "pass" != alone.verdict,
        fps=plan.reading.fps if gate.findings else None,
        speedup=speedup,
        crop=crop_text(plan.reading.crop),
    )
    store_criteria(spec.bundle, criteria)
    spec.bundle.store_verdict(record, gate.frames.used, profile)
    said = said if verdict == "pass" else said & alone
    return replace(gate, stored=record, comparison=replace(comparison, verdict=said.verdict, reasons=said.reasons))


def verify_engine(
    plan: Plan, frames: Frames, reference: Scored, criteria: Criteria, progress: Progress, against: Bundle | None = None
) -> Verification:
    """Score `frames` with a plan's engine, and judge it alone and then behind the screen."""
    spec, scored, skipped = plan.engine, reference, None
    if against or str(spec) != str(reference_spec(spec.bundle)):
        with spec.open(progress) as engine:
            scored = frames.scored(engine, f"Scoring with {spec}", progress, profiled=against is not None)
    profile = scored.profile if against else reference.profile
    shown = alone = compared(frames, reference, scored, plan, criteria, against)
    if against and alone.weak_reference:  # That is no verdict on this engine.
        raise CheckFailedError(f"{against.path} cannot be the reference: {alone.reasons[0]}")
    plan = replace(plan, prefilter=None, alarm=None, screen=plan.screen if alone.verdict == "pass" else None)
    unscreened = scored.log_odds if plan.screen else None
    if plan.screen:
        known = Familiarity(spec.bundle.manifest.profiles_with(frames.used.sha256, profile))
        passed_over = screened_out(plan.screen, known, frames, progress)
        scored = scored._replace(log_odds=behind_screen(scored.log_odds, passed_over, plan.threshold))
        shown, skipped = compared(frames, reference, scored, plan, criteria, against), int(passed_over.sum())
    moved = reference.flags(plan.threshold) & (not against and scored.pointed is not reference.pointed)
    where = localisation(reference.pointed, scored.pointed, moved)
    gate = Verification(plan, shown, frames, reference.log_odds, scored.log_odds, against, skipped)
    gate = replace(gate, unscreened=unscreened, localisation=where)
    reached = (shown if shown.verdict == "pass" else alone).reached
    whole = shown.judgement if plan.screen else None
    return concluded(gate, alone.judgement, whole, reached, profile, speedup_of(spec, progress))


def verify(
    bundle: Bundle,
    data: LabelledSet,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threshold: float | None = None,
    limits: Limits | None = None,
    crop: Crop | None = None,
    against: Bundle | None = None,
    progress: Progress = SILENT,
    prefilter: bool = True,
) -> Verification:
    """Put an engine through the gate. `auto` is the engine that would run once it has passed: INT8, if there is one.

    With `against`, it is held to that bundle's network instead, by their results on the labels.
    """
    check_threshold(threshold, bundle)
    criteria = criteria_for(bundle, limits, another_network=against is not None)
    next(candidates(bundle, backend, precision))
    own, judge = bundle.manifest, against or bundle
    classes = judge.manifest.classes
    if own.classes.flagged != classes.flagged or (len(classes.flagged) > 1 and own.classes != classes):
        mine, other = (f"{listing(each.flagged, 20)} of {listing(each.names, 20)}" for each in (own.classes, classes))
        raise HanetError(f"--against needs the same classes: {bundle.path} flags {mine}, and {judge.path} {other}")
    bundle.require_trained()
    frames = theirs = Frames(data, own.preprocessing, progress, crop, classes=classes)
    refuse_fitted(bundle, frames)
    if against:
        refuse_fitted(against, frames)
        theirs = Frames(data, against.manifest.preprocessing, progress, crop, classes=classes)
    plan = trial_plan(bundle, backend, precision, threshold, Reading(crop=crop), prefilter, progress)
    reference = reference_scores(judge, theirs, progress, profiled=against is None)
    return verify_engine(plan, frames, reference, criteria, progress, against)
