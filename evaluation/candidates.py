"""`compare`: two bundles on the same frames or recordings, each at the threshold that gives the same sensitivity."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from ..edge import Bundle, HanetError, Progress, choose_engine
from ..edge.bundle.readout import score_of
from ..edge.core.clock import utc_now
from ..edge.core.files import sha256_text, staged_folder
from ..edge.imaging.field import shown
from ..edge.imaging.frames import Floats, encode_jpeg, resize
from ..edge.rendering.pages import render
from ..edge.rendering.spreadsheets import csv_bytes
from ..edge.study.events import explain
from ..edge.study.key_frames import THUMBNAIL
from .examinations.cache import ScoreCache, ScoringPlan
from .examinations.counting import THRESHOLDS, LabelledRecording, usable_thresholds
from .examinations.evaluate import Rows, seen_before, unexamined
from .examinations.gate import RecordedFrames
from .examinations.lesions import Examination, Examinations
from .gate import Judgement, judge, non_inferior, paired_with_labels
from .labels import LabelledSet
from .metrics import Estimate, Flags, Measure, estimate, estimate_difference, ratio
from .roc import threshold_for
from .scoring import Frames
from .verification import refuse_overlap, was_fitted_on

_PICTURES = 100


@dataclass(frozen=True)
class BundleComparison:
    data: str
    bundles: list[str]
    engines: list[str]
    sensitivity: float
    thresholds: list[float]
    metrics: dict[str, dict[str, Estimate]]
    """Each has `a`, `b`, and the paired `difference`, which is b less a."""
    disagreements: Rows
    warnings: list[str]
    data_sha256: str
    non_inferiority: dict[str, Estimate]
    """B less A, as the gate judges one network against another."""
    outcome: str
    conclusion: str
    created: str = field(default_factory=utc_now)


def _concluded(
    bundles: Sequence[Bundle], paired: dict[str, Estimate], cases: Sequence[str | None], failures: Sequence[str] = ()
) -> tuple[str, str]:
    """The outcome, and a sentence. The limits are the stricter of the two bundles' criteria."""
    a, b = (bundle.manifest.criteria_in_force for bundle in bundles)
    judgement = non_inferior(paired, a.tightened(b), cases) & Judgement.of(list(failures))
    said = {
        "pass": "B is no worse than A, within their criteria",
        "fail": "B is worse than A",
        "inconclusive": "The cases are too few to tell whether B is as good as A",
    }[judgement.verdict]
    changes = [f"the {name} changes by {each:+.4f}" for name, each in paired.items()]
    return judgement.verdict, f"{said}: {', and '.join(judgement.reasons if judgement.verdict == 'fail' else changes)}."


def _paired(measures: Sequence[Measure], cases: Sequence[str | None]) -> dict[str, dict[str, Estimate]]:
    a, b = measures
    sides = {"a": estimate(a, cases), "b": estimate(b, cases), "difference": estimate_difference(b, a, cases)}
    return {name: {side: found[name] for side, found in sides.items()} for name in sides["a"]}


def _matched(truth: Flags, log_odds: Floats, sensitivity: float) -> Measure:
    """Each draw finds its own threshold, so that the intervals include the luck of that choice."""
    order = np.argsort(-log_odds)

    def measure(weights: Floats) -> dict[str, float]:
        found = (weights * truth)[order].cumsum()
        flags = log_odds >= log_odds[order[found.searchsorted(sensitivity * found[-1] - 1e-9)]]
        specificity = ratio(float(weights[~truth & ~flags].sum()), float(weights[~truth].sum()))
        return {"specificity": specificity if found[-1] else math.nan}

    return measure


def compare_on_frames(
    bundles: Sequence[Bundle], data: LabelledSet, sensitivity: float, plan: ScoringPlan, progress: Progress
) -> tuple[BundleComparison, list[bytes]]:
    """With pictures of the first frames on which they disagree."""
    manifests, warnings = [bundle.manifest for bundle in bundles], []
    sets = [Frames(data, m.preprocessing, progress, plan.reading.crop, classes=m.classes) for m in manifests]
    frames, specs, log_odds = sets[0], [], []
    if frames.samples != sets[1].samples:
        raise HanetError("the two bundles flag different classes of this set: say which labels count with --ulcer")
    for bundle, own in zip(bundles, sets, strict=True):
        bundle.require_trained()
        refuse_overlap(own, bundle.manifest.trained, f"train {bundle.path.name}", "A comparison")
    for bundle, own in zip(bundles, sets, strict=True):
        warnings += bundle.manifest.warnings
        if was_fitted_on(bundle, own):
            warnings.append(f"{bundle.path.name} was fitted on some of these frames or cases, which flatters it")
        specs.append(choose_engine(bundle, plan.backend, plan.precision, progress=progress))
        with specs[-1].open(progress) as engine:
            log_odds.append(own.log_odds(engine, f"Scoring with {bundle.path.name}", progress))
        if not np.isfinite(log_odds[-1]).all():
            raise HanetError(f"{bundle.path} gives scores that are not finite")
    truth, scores = frames.truth, score_of(np.array(log_odds))
    thresholds = [threshold_for(truth, each, sensitivity) for each in log_odds]
    flags = scores >= np.array(thresholds)[:, None]
    places = sorted(
        np.flatnonzero(flags[0] != flags[1]), key=lambda place: (not truth[place], -np.ptp(scores[:, place]))
    )
    rows = [
        {
            "file": frames.samples[place].file,
            "label": frames.samples[place].label,
            "flagged_by": "ab"[int(flags[1, place])],
        }
        | {"score_a": float(scores[0, place]), "score_b": float(scores[1, place])}
        for place in places
    ]
    metrics = _paired([_matched(truth, each, sensitivity) for each in log_odds], frames.cases)
    specificity, normal = metrics["specificity"], int((~truth).sum())
    specificity |= {
        side: specificity[side].as_share_of(normal) for side in "ab" if specificity[side].low == specificity[side].high
    }
    specificity["difference"] = specificity["difference"].as_difference_over(
        0 if np.array_equal(log_odds[0], log_odds[1]) else normal
    )
    paired = paired_with_labels(truth, log_odds[0], log_odds[1], thresholds[1], frames.cases)
    a, b = (judge(truth, each, 0.5).estimates(frames.cases)["auc"] for each in log_odds)
    metrics["auc"] = {"a": a, "b": b, "difference": paired["AUC"]}
    mask = frames.preprocessing.mask_diameter
    pictures = [encode_jpeg(resize(shown(frames[int(place)], mask), THUMBNAIL)) for place in places[:_PICTURES]]
    names, engines = [bundle.path.resolve().name for bundle in bundles], list(map(str, specs))
    digest = sha256_text(*sorted(f"{frame} {kind}" for frame, kind in zip(frames.hashes, truth.tolist(), strict=True)))
    found = digest, paired, *_concluded(bundles, paired, frames.cases)
    return BundleComparison(
        data.name, names, engines, sensitivity, thresholds, metrics, rows, warnings, *found
    ), pictures


def _at_matched_threshold(cache: ScoreCache, exams: Examinations, sensitivity: float) -> tuple[float, Floats]:
    """The threshold and, for each recording, its lesions found, its false findings and its hours."""
    period, rule = cache.reading.period, cache.bundle.alarm_rule(cache.bundle.threshold, cache.reading.fps)
    sweeps, hours, normal = [], list[float](), 0
    for exam in exams.items:
        sweeps.append((each := LabelledRecording(exam, cache[exam], period)).sweep(rule))
        hours, normal = [*hours, each.hours], normal + each.normal_frames
    total, lesions = np.sum(sweeps, 0), sum(len(exam.lesions) for exam in exams.items)
    found = total[0, : usable_thresholds(total[3], normal)]
    if not len(enough := np.flatnonzero(found >= sensitivity * lesions - 1e-9)):
        most = f"{found.max():.0f} of the {lesions} lesions"
        raise HanetError(f"{cache.bundle.path} finds at most {most}: give a lower --sensitivity")
    return float(THRESHOLDS[enough[0]]), np.vstack([np.array(sweeps)[:, :2, enough[0]].T, hours])


def _disagreements(
    caches: Sequence[ScoreCache], thresholds: Sequence[float], exam: Examination
) -> Iterator[tuple[dict[str, Any], bytes]]:
    """The lesions, and the false findings, in which only one of the two flags a frame."""
    sides = [LabelledRecording(exam, cache[exam], cache.reading.period) for cache in caches]
    rules = (cache.bundle.alarm_rule(cache.bundle.threshold, cache.reading.fps) for cache in caches)
    counts = [side.count(at, rule) for side, at, rule in zip(sides, thresholds, rules, strict=True)]
    stretches = [(lesion.label, lesion.frames) for lesion in exam.lesions]
    for own in counts:
        stretches += [
            ("normal", np.arange(a, b + 1)) for a, b in zip(own.first[own.false], own.last[own.false], strict=True)
        ]
    for label, frames in stretches:
        by_a, by_b = (bool(own.flags[frames].any()) for own in counts)
        if by_a != by_b:
            a, b = (float(np.nan_to_num(side.recording.scores[frames]).max()) for side in sides)
            row = {"file": f"{exam.name}, frames {frames[0]} to {frames[-1]}", "label": label, "flagged_by": "ab"[by_b]}
            yield row | {"score_a": a, "score_b": b}, sides[by_b].recording.picture(frames)[1]


def compare_on_recordings(
    bundles: Sequence[Bundle], exams: Examinations, sensitivity: float, plan: ScoringPlan, progress: Progress
) -> tuple[BundleComparison, list[bytes]]:
    """The sensitivity is by lesion. Each bundle has its alarm rule, and no prefilter."""
    lesions = np.array([len(exam.lesions) for exam in exams.items])
    if not lesions.any():
        raise HanetError(f"{exams.name} labels no lesion, so there is no sensitivity to match")
    if len({frozenset(bundle.manifest.classes.flagged) for bundle in bundles}) > 1:
        raise HanetError("the two bundles flag different classes, so their lesions are not the same")
    caches = [ScoreCache(each, exams, plan, progress, purpose="A comparison", rivals=bundles) for each in bundles]
    thresholds, counts = zip(*(_at_matched_threshold(each, exams, sensitivity) for each in caches), strict=True)

    def measure(own: Floats) -> Measure:
        return lambda weights: {
            "lesions found": ratio(float(own[0] @ weights), float(lesions @ weights)),
            "false findings an hour": ratio(float(own[1] @ weights), float(own[2] @ weights)),
        }

    metrics = _paired([measure(own) for own in counts], [exam.case for exam in exams.items])
    shares, rates, hours = metrics["lesions found"], metrics["false findings an hour"], float(counts[0][2].sum())
    shares |= {side: shares[side].as_share_of(int(lesions.sum())) for side in "ab"}
    rates |= {side: rates[side].as_rate_over(hours) for side in "ab"}
    if not all(np.array_equal(caches[0][each].scores, caches[1][each].scores, equal_nan=True) for each in exams.items):
        shares["difference"] = shares["difference"].as_difference_over(int(lesions.sum()))
        rates["difference"] = rates["difference"].as_difference_over(hours, rate=True)
    differing = [each for exam in exams.items for each in _disagreements(caches, thresholds, exam)]
    differing.sort(key=lambda each: each[0]["label"] == "normal")
    rows = [row for row, _ in differing]
    warnings = unexamined(caches[0], exams)
    warnings += [text for cache in caches for text in (*cache.bundle.manifest.warnings, *seen_before(cache))]
    warnings += [
        f"{cache.bundle.path.name} is compared with its alarm rule, which a run would not use until it has passed"
        for cache in caches
        if cache.plan.alarm and not cache.plan_at(None, False, trial=False).alarm
    ]
    names, engines = [bundle.path.resolve().name for bundle in bundles], [str(cache.plan.engine) for cache in caches]
    frames, more = RecordedFrames(caches[0], exams), rates["difference"]
    a, b = (frames.scored(cache)[0].log_odds for cache in caches)
    paired = paired_with_labels(frames.truth, a, b, thresholds[1], frames.cases)
    noisier = [f"it gives {more:.1f} more false findings an hour"] if (more.low or 0) > 0 else []
    found = caches[0].data_sha256, paired, *_concluded(bundles, paired, frames.cases, noisier)
    comparison = BundleComparison(
        exams.name, names, engines, sensitivity, list(thresholds), metrics, rows, warnings + exams.notes, *found
    )
    return comparison, [picture for _, picture in differing[:_PICTURES]]


def write_comparison(comparison: BundleComparison, pictures: Sequence[bytes], out: Path) -> None:
    values: dict[str, Any] = {
        "comparison": comparison,
        "pictures": pictures,
        "explained": map(explain, dict.fromkeys(comparison.warnings)),
    }
    with staged_folder(out) as folder:
        (folder / "comparison.html").write_bytes(render("hanet.evaluation", "comparison.html", **values))
        (folder / "comparison.json").write_text(json.dumps(to_jsonable_python(comparison), indent=1))
        columns = "file", "label", "flagged_by", "score_a", "score_b"
        (folder / "disagreements.csv").write_bytes(csv_bytes(columns, comparison.disagreements))
