"""`evaluate`: the lesions that a bundle finds in whole recordings, and the false findings that come with them."""

import heapq
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...edge import Progress
from ...edge.core.clock import utc_now
from ...edge.core.errors import counted, listing
from ...edge.imaging.frames import Floats
from ...edge.pipeline.plan import Plan
from ..gate import FindingCounts, Judgement, frames_needed
from ..metrics import Estimate, estimate_ratio, resamples
from ..verification import fitted_on
from .cache import ScoreCache
from .counting import THRESHOLDS, Counted, LabelledRecording, flags_at, usable_thresholds
from .gate import judge_findings
from .lesions import Examinations, Truth

TOP = 100
GALLERY = 48
LENGTHS = {"1 or 2 frames": range(1, 3), "3 to 9 frames": range(3, 10), "10 frames or more": range(10, 1 << 62)}
Rows = list[dict[str, Any]]


@dataclass
class Evaluation:
    summary: dict[str, Any] = field(default_factory=dict)
    examinations: Rows = field(default_factory=list)
    lesions: Rows = field(default_factory=list)
    findings: Rows = field(default_factory=list)
    missed: Rows = field(default_factory=list)
    worst: Rows = field(default_factory=list)
    """Those two are the gallery's, with pictures."""


def _rows(each: LabelledRecording, counts: Counted, classes: Sequence[str]) -> tuple[Rows, Rows]:
    """Of a recording's lesions and its findings."""
    recording, common = each.recording, {"recording": each.exam.name}
    ranks = np.argsort(np.argsort(-counts.peak_scores, kind="stable")) + 1
    lesions = []
    for lesion, frames, hit in zip(each.exam.lesions, each.lesions, counts.first_flags.tolist(), strict=True):
        flagged, scores = frames[counts.flags[frames]], recording.scores[frames]
        lesions.append(
            common
            | {
                "lesion": lesion.name,
                "label": lesion.label,
                "first_frame": int(frames[0]),
                "last_frame": int(frames[-1]),
            }
            | {
                "frames": len(frames),
                "found": hit >= 0,
                "flagged_as": "; ".join(classes[place] for place in np.unique(recording.labels[flagged])),
                "delay_s": float(recording.times[hit] - recording.times[frames[0]]) if hit >= 0 else None,
                "rank": int(ranks[counts.first.searchsorted(flagged, "right") - 1].min()) if hit >= 0 else None,
                "peak_score": None if np.isnan(scores).all() else float(np.nanmax(scores)),
            }
        )
    verdicts = np.select([counts.true, counts.false], ["true", "false"], "not judged")
    columns = counts.first, counts.last, np.take(classes, recording.labels[counts.first]), counts.peak_scores
    names = "first_frame", "last_frame", "label", "peak_score", "rank", "verdict"
    values = zip(*(column.tolist() for column in (*columns, ranks, verdicts)), strict=True)
    return lesions, [common | dict(zip(names, row, strict=True)) for row in values]


def _pictured(each: LabelledRecording, rows: Iterable[dict[str, Any]]) -> Rows:
    shown = ((row, each.recording.picture(np.arange(row["first_frame"], row["last_frame"] + 1))) for row in rows)
    return [row | {"frame": frame, "picture": picture} for row, (frame, picture) in shown]


def _sensitivities(found: Evaluation, exams: Examinations, classes: Sequence[str]) -> Rows:
    places, cases = {exam.name: place for place, exam in enumerate(exams.items)}, [exam.case for exam in exams.items]

    def row(group: str, hits: Iterable[tuple[str, bool]]) -> dict[str, Any]:
        counts = np.zeros((2, len(cases)), int)
        for recording, hit in hits:
            counts[:, places[recording]] += hit, 1
        part, whole = counts.sum(1).tolist()
        share = estimate_ratio(counts[0], counts[1], cases).as_share_of(whole)
        return {"group": group, "found": part, "of": whole, "sensitivity": share}

    lesions = found.lesions
    groups = {f"class {name}": [each for each in lesions if each["label"] == name] for name in classes}
    groups |= {name: [each for each in lesions if each["frames"] in span] for name, span in LENGTHS.items()}
    return [
        row("lesions", ((each["recording"], each["found"]) for each in lesions)),
        row("examinations", ((e["recording"], e["lesions_found"] > 0) for e in found.examinations if e["lesions"])),
        row(f"within the top {TOP} findings", ((e["recording"], e["found"] and e["rank"] <= TOP) for e in lesions)),
        *(row(name, ((each["recording"], each["found"]) for each in group)) for name, group in groups.items()),
    ]


def _froc(sweeps: Floats, exams: Rows, cases: Sequence[str], normal_frames: int) -> Rows:
    """Its points, with the intervals of both coordinates."""
    lesions, hours = (np.array([exam[name] for exam in exams], float) for name in ("lesions", "hours"))
    if not (lesions.any() and hours.any()):
        return []
    weights = np.array([np.ones(len(cases)), *resamples(cases)])
    weights = weights[(weights @ lesions > 0) & (weights @ hours > 0)]
    shares, rates = (
        weights @ sweeps[:, 0] / (weights @ lesions)[:, None],
        weights @ sweeps[:, 1] / (weights @ hours)[:, None],
    )

    def point(draws: Floats) -> Estimate:
        return Estimate(float(draws[0]), *(np.percentile(draws[1:], [2.5, 97.5]).tolist() if len(draws) > 1 else ()))

    usable = usable_thresholds(sweeps[:, 3].sum(0), normal_frames)
    return [
        {
            "threshold": float(THRESHOLDS[place]),
            "sensitivity": point(shares[:, place]).as_share_of(int(lesions.sum())),
            "false_findings_per_hour": point(rates[:, place]).as_rate_over(float(hours.sum())),
        }
        for place in range(usable)
    ]


def seen_before(cache: ScoreCache) -> list[str]:
    """A warning for each step that shaped the bundle on one of these recordings or cases."""
    return [
        f"{len(seen)} of the recordings were used to {step} {cache.bundle.path.name}, which flatters it"
        for step, used in fitted_on(cache.bundle.manifest).items()
        if (seen := cache.seen_in(used))
    ]


def _flag_counts(each: LabelledRecording, threshold: float, prefilter: bool) -> list[Floats]:
    """Of its scored normal and lesion frames: how many are not flagged, and how many are. As in the gate, no rule."""
    scores, skipped = each.recording.scores, each.recording.skipped & (each.truth == Truth.LESION)
    flags = flags_at(scores, skipped if prefilter else None, threshold, None)
    kinds = ((each.truth == kind) & ~np.isnan(scores) for kind in (Truth.NORMAL, Truth.LESION))
    return [np.bincount(flags[own], minlength=2).astype(float) for own in kinds]


def _conclusion(counts: FindingCounts, flags: Floats, plan: Plan) -> tuple[str, str]:
    """The outcome, and a sentence. Losses are against this engine on every frame."""
    criteria, (normal, lesion) = plan.bundle.manifest.criteria_in_force, flags
    reached = {"specificity": normal[0] / normal.sum()} if normal.any() else {}
    if lesion.any() and not (plan.tuning and plan.tuning.false_findings_per_hour is not None):
        reached["sensitivity"] = lesion[1] / lesion.sum()
    if counts.lesions and normal.any():
        judgement, needed = judge_findings(counts, criteria, plan), frames_needed(criteria.ulcers)
        doubt = f"it finds {counted(counts.reference_found, 'lesion')}, and the gate takes {needed}"
    else:
        figure = "lesions_found" if counts.lesions else "false_findings_per_hour"
        reached[figure] = counts.reached[figure]
        judgement, doubt = Judgement("inconclusive", []), "it takes both lesions and normal frames"
    judgement &= Judgement.of(criteria.unmet(reached))
    said = {
        "pass": "it meets the bundle's criteria",
        "fail": f"it falls short, since {', and '.join(judgement.reasons)}",
        "inconclusive": f"there is too little to show that it meets the bundle's criteria, since {doubt}",
    }[judgement.verdict]
    return judgement.verdict, f"On these recordings {said}; this stores no verdict, which only `hanet verify` gives."


def _not_in_use(cache: ScoreCache, plan: Plan, prefilter: bool) -> list[str]:
    """A warning for each shortcut that is tried here, and that a run would leave off."""
    running = cache.plan_at(plan.threshold, prefilter, trial=False)
    reasons = (reason for reason in running.stage_warnings if reason not in plan.stage_warnings)
    return [f"these figures are with a shortcut that a run would not use: {reason}" for reason in reasons]


def unexamined(cache: ScoreCache, exams: Examinations) -> list[str]:
    """A warning, if any recording has frames with no score or ends early."""
    names = [exam.name for exam in exams.items if (each := cache[exam]).cut_short or np.isnan(each.scores).any()]
    return (
        [f"parts of {listing(names)} got no score: their time does not count, and their lesions are missed"]
        if names
        else []
    )


def evaluate(
    cache: ScoreCache,
    exams: Examinations,
    progress: Progress,
    threshold: float | None = None,
    *,
    prefilter: bool = True,
) -> Evaluation:
    """One recording is in memory at a time."""
    bundle, reading, found, sweeps = cache.bundle, cache.reading, Evaluation(), []
    plan, classes, normal_frames = cache.plan_at(threshold or None, prefilter), bundle.manifest.classes.flagged, 0
    warnings = [*plan.warnings, *plan.stage_warnings, *_not_in_use(cache, plan, prefilter), *seen_before(cache)]
    threshold, rule, prefilter = plan.threshold, plan.alarm, bool(plan.prefilter or plan.screen)
    flags, found_on_every_frame, lost = np.zeros((2, 2)), 0, list[str]()
    for exam in progress.track(exams.items, "Counting", len(exams.items)):
        each = LabelledRecording(exam, recording := cache[exam], reading.period)
        lesions, findings = _rows(each, counts := each.count(threshold, rule, prefilter), classes)
        found.lesions += lesions
        found.findings += findings
        found.missed += _pictured(each, [row for row in lesions if not row["found"]][: GALLERY - len(found.missed)])
        worst = sorted((row for row in findings if row["verdict"] == "false"), key=lambda row: row["rank"])[:GALLERY]
        found.worst = heapq.nlargest(GALLERY, found.worst + _pictured(each, worst), key=lambda row: row["peak_score"])
        found.examinations.append(
            {
                "recording": exam.name,
                "frames": len(recording.times),
                "hours": each.hours,
                "unlabelled_hours": each.unlabelled_hours,
                "lesions": len(lesions),
                "lesions_found": int(counts.found.sum()),
                "findings": len(findings),
                "false_findings": int(counts.false.sum()),
                "unjudged_findings": int((~counts.false & ~counts.true).sum()),
                "skipped": int(recording.skipped.sum()) if prefilter else 0,
                "unscored": int(np.isnan(recording.scores).sum()),
                "unfamiliar": int(recording.unfamiliar.sum()),
                "cut_short": recording.cut_short,
            }
        )
        warnings += [f"{exam.name}: {problem}" for problem in recording.problems.tolist()]
        unskipped = each.count(threshold, rule).found
        lost += [exam.lesions[place].name for place in np.flatnonzero(unskipped & ~counts.found)]
        found_on_every_frame += int(unskipped.sum())
        flags += _flag_counts(each, threshold, prefilter)
        sweeps.append(each.sweep(rule))
        normal_frames += each.normal_frames
    rows, cases = found.examinations, [exam.case for exam in exams.items]
    totals = {name: sum(row[name] for row in rows) for name in list(rows[0])[1:]}
    false, hours = ([row[name] for row in rows] for name in ("false_findings", "hours"))
    delays = [row["delay_s"] for row in found.lesions if row["found"]]
    sensitivities, rate = _sensitivities(found, exams, classes), estimate_ratio(false, hours, cases)
    whole = FindingCounts(
        **{
            name: totals[name]
            for name in ("hours", "skipped", "findings", "false_findings", "lesions", "lesions_found")
        },
        recordings=len(rows),
        reference_found=found_on_every_frame,
        lost=lost,
        share_found=sensitivities[0]["sensitivity"],
        false_findings_per_hour=rate.as_rate_over(totals["hours"]),
    )
    outcome, conclusion = _conclusion(whole, flags, plan)
    found.summary = {
        "evaluation": exams.name,
        "bundle": bundle.path.resolve().name,
        "model": bundle.manifest.model_name,
        "engine": str(plan.engine),
        "device": plan.engine.backend.processor(),
        "threshold": threshold,
        "alarm": str(rule) if rule else None,
        "prefilter": prefilter,
        "fps": reading.fps,
        "examinations": len(rows),
        "cases": len(set(cases)),
        **totals,
        "complete": not (totals["unscored"] or totals["cut_short"]),
        "outcome": outcome,
        "conclusion": conclusion,
        "sensitivities": sensitivities,
        "false_findings_per_hour": whole.false_findings_per_hour,
        "false_findings_per_examination": estimate_ratio(false, [1] * len(rows), cases).as_rate_over(len(rows)),
        "median_delay_s": statistics.median(delays) if delays else None,
        "longest_delay_s": max(delays, default=None),
        "notes": exams.notes,
        "warnings": list(dict.fromkeys(warnings + cache.warnings)),
        "hashes": plan.hashes,
        "data_sha256": cache.data_sha256,
        "created": utc_now(),
        "froc": _froc(np.array(sweeps), rows, cases, normal_frames),
    }
    return found
