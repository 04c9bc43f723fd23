"""`verify`: the gate, on the engine that will run and on frames that nothing was fitted to."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..edge.backends.base import score_of
from ..edge.bundle.folder import Bundle, check_threshold
from ..edge.bundle.manifest import Manifest, Used, VerdictRecord
from ..edge.core.errors import CheckFailedError, HanetError, listing
from ..edge.core.progress import SILENT, Progress
from ..edge.imaging.frames import Crop, Floats, crop_text
from ..edge.inference.engines import EngineSpec, candidates, median_latencies
from ..edge.inference.screens import screen_for
from ..edge.pipeline.familiarity import Familiarity
from ..edge.pipeline.feed import Reading
from .cascade import behind_screen, screened_out
from .gate import ClassLoss, Comparison, Limits, compare
from .labels import LabelledSet, case_hash
from .scoring import Frames, Scored, reference_scores, reference_spec


@dataclass(frozen=True)
class Verification:
    spec: EngineSpec
    record: VerdictRecord
    comparison: Comparison
    frames: Frames
    reference: Floats
    engine: Floats
    """The two sets of log odds. With a screen that was gated, the engine's are those behind it."""
    against: Bundle | None = None
    skipped: int | None = None
    """By the screen."""

    @property
    def verdict(self) -> str:
        return self.comparison.verdict

    @property
    def warnings(self) -> list[str]:
        if self.verdict == "pass" and self.spec.standing(self.record.threshold) == "failed verification":
            return [f"{self.spec} has failed under stricter limits, and that stands: `auto` will not run it"]
        return []

    @property
    def compared_with_itself(self) -> bool:
        alone = self.against is None and self.skipped is None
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
        reached, bundle = self.comparison.engine, self.spec.bundle.path.resolve().name
        rate = f"{self.false_flags_per_hour:.0f} false flags an hour"
        said = [
            f"{bundle} on {self.frames.data.name}: sensitivity {reached['sensitivity']},",
            f"specificity {reached['specificity']}, or {rate} at 2 frames a second.",
        ]
        if (tuned := self.spec.bundle.manifest.threshold) and tuned.alarm:
            said.append("These are single frames, without the bundle's alarm rule.")
        if self.against:
            teacher = f"{self.against.manifest.title}, at its threshold {self.against.threshold:.4g}"
            said.append(f"The reference is {self.reference_name}: {teacher}.")
        if self.skipped is not None:
            said.append(f"That is behind the screen, which skips {self.skipped} of {len(self.frames.samples)} frames.")
            said.append("A skipped frame counts as not flagged. The AUC is still nearly the engine's own.")
            if self.verdict == "fail" and self.record.verdict == "pass":
                said.append("The engine alone passes, so it will run without the screen.")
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
            "precision": self.spec.precision,
            "bundle": self.spec.bundle.path.resolve().name,
            "labels": self.frames.data.name,
            "sensitivity": self.comparison.engine["sensitivity"].value,
            "false_flags_per_hour": self.false_flags_per_hour,
            "compared_with_itself": self.compared_with_itself,
            "reference_model": self.against.manifest.title if self.against else None,
            "skipped_by_screen": self.skipped,
            "warnings": self.warnings,
            "backend_version": self.spec.backend.version(),
            "convolutions": self.spec.built().convolutions,
            "counts": self.frames.data.counts(),
            **asdict(self.comparison),
            "lost_frames": [
                {
                    "name": self.frames.samples[place].name,
                    "file": self.frames.samples[place].file,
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
    return steps | {step: record.used for step, record in fitted.items() if record}


def refuse_fitted(bundle: Bundle, frames: Frames) -> None:
    for step, used in fitted_on(bundle.manifest).items():
        refuse_overlap(frames, used, step, "The gate")


def was_fitted_on(bundle: Bundle, frames: Frames) -> bool:
    try:
        refuse_fitted(bundle, frames)
    except HanetError:
        return True
    return False


def _compared(
    frames: Frames, reference: Scored, scored: Scored, threshold: float, against: Bundle | None, limits: Limits | None
) -> Comparison:
    theirs, class_losses = against.threshold if against else None, []
    for name, members in frames.by_class.items():
        before, after = (
            members & (score_of(each.log_odds) >= at) & (each.labels == name)
            for each, at in ((reference, theirs or threshold), (scored, threshold))
        )
        class_losses.append(ClassLoss(name, int(before.sum()), int((before & ~after).sum())))
    return compare(
        frames.truth,
        reference.log_odds,
        scored.log_odds,
        threshold=threshold,
        cases=frames.cases,
        areas=frames.areas,
        limits=limits,
        by_class=frames.by_class,
        class_losses=class_losses,
        lesion=frames.classes.lesion,
        reference_threshold=theirs,
    )


def verify_engine(
    spec: EngineSpec,
    frames: Frames,
    reference: Scored,
    threshold: float,
    limits: Limits | None,
    progress: Progress,
    against: Bundle | None = None,
) -> Verification:
    """Score `frames` with one engine, judge it against the reference's log odds, and store the verdict.

    An engine that passes is judged again behind the bundle's screen, so that a bad screen does not condemn it.
    """
    speedup = skipped = None
    with spec.open(progress) as engine:
        is_reference = against is None and str(spec) == str(reference_spec(spec.bundle))
        scored = reference if is_reference else frames.scored(engine, f"Scoring with {spec}", progress)
        if spec.precision == "int8":
            floating = next(other for other in candidates(spec.bundle, spec.backend.name) if other.precision != "int8")
            with floating.open(progress) as baseline:
                own, other = median_latencies([engine, baseline])
            speedup = round(other / own, 2)
    shown = comparison = _compared(frames, reference, scored, threshold, against, limits)
    if against and comparison.weak_reference:  # That is no verdict on this engine.
        raise CheckFailedError(f"{against.path} cannot be the reference: {comparison.reasons[0]}")
    if screen := screen_for(spec, threshold, crop_text(frames.crop)) if comparison.verdict == "pass" else None:
        passed_over = screened_out(screen, Familiarity(spec.bundle.manifest.profiles.values()), frames, progress)
        scored = scored._replace(log_odds=behind_screen(scored.log_odds, passed_over, threshold))
        shown, skipped = _compared(frames, reference, scored, threshold, against, limits), int(passed_over.sum())
    record = VerdictRecord(
        verdict=comparison.verdict,
        graph_sha256=spec.graph_sha256,
        backend=spec.backend.name,
        processor=spec.backend.processor(),
        engine_sha256=spec.built().sha256,
        threshold=threshold,
        frames_sha256=frames.used.sha256,
        limits=comparison.limits.losses,
        minimums=(comparison.limits.min_sensitivity, comparison.limits.min_specificity),
        specificity=comparison.engine["specificity"].value,
        weak_reference=comparison.weak_reference,
        against=against.manifest.model_sha256 if against else None,
        screen=(screen.record.sha256, shown.verdict) if screen else None,
        speedup=speedup,
        crop=crop_text(frames.crop),
    )
    spec.bundle.store_verdict(record, frames.used)
    return Verification(spec, record, shown, frames, reference.log_odds, scored.log_odds, against, skipped)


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
) -> Verification:
    """Put an engine through the gate. `auto` is the engine that would run once it has passed: INT8, if there is one.

    With `against`, the reference is that bundle's, at its own threshold.
    """
    check_threshold(threshold)
    spec = next(candidates(bundle, backend, precision))
    if "auto" in (backend, precision):
        progress.note(f"auto chose {spec} on {spec.backend.processor()}")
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
    reference = reference_scores(judge, theirs, progress)
    return verify_engine(spec, frames, reference, threshold or bundle.threshold, limits, progress, against)
