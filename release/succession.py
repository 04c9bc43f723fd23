"""Whether a release is clearly worse than the one that it would replace."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..edge import Bundle, HanetError, Progress
from ..edge.bundle.criteria import Criteria
from ..edge.bundle.folder import short_name
from ..edge.bundle.manifest import Manifest
from ..edge.imaging.frames import Floats
from ..edge.pipeline.plan import Plan, resolve_plan
from ..evaluation.examinations.cache import ScoreCache, ScoringPlan
from ..evaluation.examinations.counting import LabelledRecording
from ..evaluation.examinations.lesions import Examinations
from ..evaluation.gate import FEWEST_CASES, judge, non_inferior, paired_with_labels
from ..evaluation.metrics import Estimate, Flags, estimate_ratio
from ..evaluation.scoring import Frames
from ..evaluation.verification import Verification, refuse_overlap

MUCH_LOWER_AUC = 0.05
"""Two recorded AUCs may be from different data, so a smaller difference shows nothing."""


@dataclass(frozen=True)
class Succession:
    figures: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _flagged(bundle: Bundle) -> set[str]:
    return {name.casefold() for model in bundle.models for name in model.manifest.classes.flagged}


def counterpart(model: Bundle, present: Path) -> Path | None:
    """The present release's model that this one would replace."""
    with suppress(HanetError):  # A damaged release must not keep a sound one out.
        if (models := Bundle(present).models)[1:] or model.whole is not model:
            return next((each.path for each in models if _flagged(each) & _flagged(model)), None)
    return present


def no_longer_flagged(new: Bundle, present: Path) -> list[str]:
    """Where either has several models. Otherwise a class may just have been renamed."""
    with suppress(HanetError):
        if (old := Bundle(present)).models[1:] or new.models[1:]:
            return sorted(_flagged(old) - _flagged(new))
    return []


def _units(cases: Sequence[str | None]) -> Sequence[str | None]:
    """What is resampled. A few cases give no interval, and that must not let a bad release in."""
    return cases if len(set(cases)) >= FEWEST_CASES else [None] * len(cases)


def _measured(old: Plan, differences: dict[str, Estimate], worse: list[str]) -> Succession:
    name = short_name(old.bundle.path)
    figures = [f"Against {name}, the {figure} changes by {each:+.4f}." for figure, each in differences.items()]
    return Succession(figures, worse)


def _log_odds(plan: Plan, frames: Frames, progress: Progress) -> Floats:
    with plan.engine.open(progress) as engine:
        return frames.log_odds(engine, f"Scoring with {plan.bundle.path.name}", progress)


def _on_frames(new: Plan, old: Plan, gate: Verification, limits: Criteria, progress: Progress) -> Succession:
    assert isinstance(gate.frames, Frames)
    frames = theirs = gate.frames
    if (view := old.bundle.manifest.preprocessing) != frames.preprocessing:
        theirs = Frames(frames.data, view, progress, frames.crop, frames.classes)
    refuse_overlap(theirs, old.bundle.manifest.trained, "train it", "A comparison")
    own = (
        gate.engine if gate.skipped is None and str(gate.spec) == str(new.engine) else _log_odds(new, frames, progress)
    )
    scores, thresholds = (own, _log_odds(old, theirs, progress)), (new.threshold, old.threshold)
    return _measured(old, *judge_frames(frames.truth, scores, thresholds, frames.cases, limits))


def judge_frames(
    truth: Flags,
    log_odds: tuple[Floats, Floats],
    thresholds: tuple[float, float],
    cases: Sequence[str | None],
    limits: Criteria,
) -> tuple[dict[str, Estimate], list[str]]:
    """The new release's come first. It may trade sensitivity for specificity, but not give up either for nothing."""
    units = _units(cases)
    paired = paired_with_labels(truth, log_odds[1], log_odds[0], thresholds[0], units)
    if (networks := non_inferior(paired, limits, units)).verdict == "fail":
        return paired, networks.reasons
    own, theirs = (judge(truth, each, at) for each, at in zip(log_odds, thresholds, strict=True))
    changes, worse = own.differences(theirs, units), []
    for lost, other, limit in (
        ("sensitivity", "specificity", limits.ulcers),
        ("specificity", "sensitivity", limits.specificity),
    ):
        if (changes[lost].high or 0) < -limit and (changes[other].value or 0) <= 0:
            worse.append(f"at their own thresholds, the {lost} changes by {changes[lost]:+.4f}, with no more {other}")
    return paired, worse


def judge_findings(
    gained: Sequence[Floats], false: Floats, hours: Floats, cases: Sequence[str], limits: Criteria
) -> tuple[dict[str, Estimate], list[str]]:
    """For each recording: 1, 0 or -1 for each lesion, and the false findings of the new release and of the old."""
    lesions, more = np.concatenate(gained), false[:, 0] - false[:, 1]
    whose = _units([case for case, own in zip(cases, gained, strict=True) for _ in own])
    found = estimate_ratio(lesions, 1, whose)
    rate, noise = float(more.sum() / hours.sum()), 1.96 * math.sqrt(false.sum()) / float(hours.sum())
    low, high = rate - noise, rate + noise  # Two Poisson counts differ so much by chance; cases may differ by more.
    if len(set(cases)) >= FEWEST_CASES:
        drawn = estimate_ratio(more, hours, cases)
        low, high = min(low, drawn.low or 0), max(high, drawn.high or 0)
    findings, worse = Estimate(rate, low, high), []
    if found.high is not None and found.high < -limits.ulcers:
        worse.append(f"the share of lesions found changes by {found:+.3f}, past the limit of {limits.ulcers:g}")
    if low > 0 and (found.low or 0) <= 0:
        worse.append(f"false findings an hour change by {findings:+.1f}, with no clear gain in lesions")
    return {"share of lesions found": found, "number of false findings an hour": findings}, worse


def _on_recordings(
    new: Plan, old: Plan, exams: Examinations, scoring: ScoringPlan, limits: Criteria, progress: Progress
) -> Succession:
    caches = [ScoreCache(plan.bundle, exams, scoring, progress, plan, "A comparison") for plan in (new, old)]
    gained, false, hours = [], [], []
    for exam in exams.items:
        sides = [LabelledRecording(exam, cache[exam], scoring.reading.period) for cache in caches]
        own, theirs = (each.count(p.threshold, p.alarm, True) for each, p in zip(sides, (new, old), strict=True))
        gained.append(own.found.astype(float) - theirs.found)
        false.append((own.false.sum(), theirs.false.sum()))
        hours.append(sides[0].hours)
    cases = [exam.case for exam in exams.items]
    return _measured(old, *judge_findings(gained, np.array(false), np.array(hours), cases, limits))


def _recorded_aucs(manifest: Manifest) -> dict[str, float]:
    """By the frames that each was earned on, the latest last."""
    return {v.frames_sha256: v.reached["auc"] for v in manifest.verdicts if v.verdict == "pass" and "auc" in v.reached}


def by_record(new: Bundle, present: Path) -> Succession:
    own, theirs, name = _recorded_aucs(new.manifest), {}, short_name(present)
    with suppress(HanetError):  # A damaged release must not keep a sound one out.
        theirs = _recorded_aucs(Bundle(present).manifest)
    if not (own and theirs):
        return Succession(warnings=[f"it was not compared with {name}: that takes a recorded AUC of each"])
    shared = [frames for frames in own if frames in theirs]
    now, before = (aucs[(shared or list(aucs))[-1]] for aucs in (own, theirs))
    said = f"recorded AUC is {now:.3f}, and that of {name} is {before:.3f}"
    return Succession([f"Its {said}."], [f"its {said}"] if before - now > MUCH_LOWER_AUC else [])


def on_data(
    new: Plan, present: Path, gate: Verification, exams: Examinations | None, scoring: ScoringPlan, progress: Progress
) -> Succession:
    """Each as it runs. If the present one cannot be judged on this data, by what was recorded."""
    try:
        if (bundle := Bundle(present)).manifest.classes.flagged != new.bundle.manifest.classes.flagged:
            raise HanetError("it flags other classes")
        old = resolve_plan(bundle, reading=new.reading)
        limits = new.bundle.manifest.criteria_in_force.tightened(bundle.manifest.criteria_in_force)
        if exams:
            return _on_recordings(new, old, exams, scoring, limits, progress)
        return _on_frames(new, old, gate, limits, progress)
    except HanetError as error:
        recorded = by_record(new.bundle, present)
        return replace(
            recorded, warnings=[f"{short_name(present)} cannot be judged on this data: {error}", *recorded.warnings]
        )
