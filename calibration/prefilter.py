"""`prefilter fit`: the limits that skip most and keep the findings, checked on held-out recordings.

The contraction detector's threshold is never used here: it would discard ulcers as fast as it discards frames.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..edge import Bundle, Progress, Reading, choose_engine
from ..edge.bundle.criteria import Criteria
from ..edge.bundle.manifest import AlarmRule, Used
from ..edge.bundle.prefilter_records import OutlierBound, PrefilterCost, PrefilterLimits, PrefilterRecord
from ..edge.bundle.readout import logit
from ..edge.core.progress import SILENT
from ..edge.imaging.frames import crop_text
from ..edge.pipeline.feed import arrivals
from ..edge.pipeline.prefilter import MAX_LOCAL_CHANGE
from ..evaluation.examinations.identity import recordings_used
from ..evaluation.examinations.lesions import Examination
from ..evaluation.gate import Judgement, judge_loss
from ..evaluation.labels import case_hash
from ..evaluation.recordings import open_recordings, read_positives
from .replay import Step, record_steps, replay_cost

AIM = Criteria(ulcers=0.01)
"""A fit aims inside the default limit, to leave room for new patients and for the engine's own losses."""
_LOCAL = (2.0, 4.0, 6.0, 8.0, 12.0, MAX_LOCAL_CHANGE)
_GLOBAL = (0.5, 1.0, 2.0, 4.0)
_LEAST_GUARD = 0.5
_GUARD_PERCENTILE = 99.9
_WORTHWHILE = 0.01
"""A looser or further limit must skip this share of the frames more, to be worth what it may cost on other patients."""
_FLAGS_FOR_OUTLIERS = 100
_OUTLIER_MARGIN = 0.25
"""How far an outlier bound lies beyond every flagged frame, as a share of their range."""

Recordings = Sequence[Sequence[Step]]


@dataclass(frozen=True)
class PrefilterFit:
    stored: bool
    reason: str | None
    """Why nothing will be skipped, if so."""
    limits: PrefilterLimits | None
    fitted: PrefilterCost | None
    held_out: PrefilterCost | None
    held_out_from: str
    warnings: list[str]


def _judged(cost: PrefilterCost, criteria: Criteria) -> Judgement:
    return judge_loss(cost.findings_lost, cost.findings, "held-out findings", criteria)


def _outlier_bounds(recordings: Recordings, threshold: float) -> Iterator[OutlierBound]:
    """The threshold stage, turned to lesions: on each feature, a bound on either side of the flags."""
    flagged = [s.features for steps in recordings for s in steps if s.lesions != () and (s.score or 0) >= threshold]
    for feature in sorted({name for features in flagged for name in features}):
        values = [features[feature] for features in flagged if feature in features]
        if len(values) >= _FLAGS_FOR_OUTLIERS:
            margin = _OUTLIER_MARGIN * (max(values) - min(values))
            yield OutlierBound(feature=feature, low=min(values) - margin)
            yield OutlierBound(feature=feature, high=max(values) + margin)


def _still_limits(recordings: Recordings) -> Iterator[PrefilterLimits]:
    """Each pair of limits on the change, with its guard band: how far a logit rises in views that it calls still.

    Noise alone moves a score. Findings are too few to show by how much, but still frames are thousands.
    """
    pairs = [
        (*moved, logit(step.score) - logit(earlier))
        for steps in recordings
        for index, step in enumerate(steps)
        for back, moved in enumerate(step.changes, 1)
        if step.score is not None and (earlier := steps[index - back].score) is not None
    ]
    largest, mean, rises = np.reshape(pairs, (-1, 3)).T
    for local, overall in itertools.product(_LOCAL, _GLOBAL):
        still = rises[(largest <= local) & (mean <= overall)]
        guard = float(np.percentile(still, _GUARD_PERCENTILE)) if len(still) else 0.0
        yield PrefilterLimits(local_change=local, global_change=overall, guard_band=max(guard, _LEAST_GUARD))


def fit_limits(
    recordings: Recordings,
    threshold: float,
    period: float,
    progress: Progress,
    alarm: AlarmRule | None = None,
    aim: Criteria = AIM,
) -> PrefilterLimits | None:
    """The most cautious of the safe limits that skip within 1% of the most; None if no safe choice skips anything."""
    grid = list(_still_limits(recordings))
    costs = [
        (limits, replay_cost(recordings, limits, threshold, period, alarm))
        for limits in progress.track(grid, "Replaying limits", len(grid))
    ]
    safe = [(limits, cost) for limits, cost in costs if _judged(cost, aim).verdict != "fail"]
    if not safe:
        return None
    most, slack = max(cost.skipped for _, cost in safe), _WORTHWHILE * costs[0][1].frames
    best, best_cost = next((limits, cost) for limits, cost in safe if cost.skipped >= most - slack)
    for bound in _outlier_bounds(recordings, threshold):
        wider = best.model_copy(update={"outliers": (*best.outliers, bound)})
        cost = replay_cost(recordings, wider, threshold, period, alarm)
        if cost.findings_lost <= best_cost.findings_lost and cost.skipped > best_cost.skipped + slack:
            best, best_cost = wider, cost
    return best if best_cost.skipped else None


def _with_labels(steps: Sequence[Step], exam: Examination) -> list[Step]:
    exam.check_length(len(steps))
    shown: dict[int, tuple[int, ...]] = {}
    for number, lesion in enumerate(exam.lesions):
        shown |= {index: (*shown.get(index, ()), number) for index in lesion.frames.tolist()}
    return [replace(step, lesions=shown.get(index, ())) for index, step in enumerate(steps)]


def _hold_out(recordings: dict[Path, list[Step]]) -> tuple[Recordings, Recordings, str]:
    paths, steps = list(recordings), list(recordings.values())
    if len(steps) == 1:
        cut = len(steps[0]) * 2 // 3
        # The held-out part starts afresh, as a recording does.
        rest = [replace(step, changes=step.changes[:place]) for place, step in enumerate(steps[0][cut:])]
        return [steps[0][:cut]], [rest], f"the last third of {paths[0].name}"
    cut = len(steps) - max(1, len(steps) // 3)
    return steps[:cut], steps[cut:], ", ".join(path.name for path in paths[cut:])


def fit_prefilter(
    bundle: Bundle,
    recordings: Sequence[str | Path],
    *,
    labels: str | Path | None = None,
    frame_numbers: str | None = None,
    backend: str = "auto",
    precision: str = "auto",
    reading: Reading | None = None,
    progress: Progress = SILENT,
) -> PrefilterFit:
    """Fit on the first two thirds of the recordings and check on the rest. If that check fails, nothing is skipped.

    The truth to keep is the bundle's own findings on every frame or, with `labels`, the lesions that it finds.
    """
    bundle.require_changeable()
    reading, sources = reading or Reading(), open_recordings(recordings)
    classes, criteria = bundle.manifest.classes, bundle.manifest.criteria_in_force
    exams, notes = read_positives(Path(labels), sources, classes, reading, frame_numbers) if labels else ({}, [])
    for source in sources.values():
        reading.check(source)
    spec = choose_engine(bundle, backend, precision, progress=progress)
    threshold, preprocessing, scored = bundle.threshold, bundle.manifest.preprocessing, {}
    with spec.open(progress) as engine:
        for path, source in sources.items():
            frames = progress.track(
                arrivals(source, reading, preprocessing), f"Scoring {path.name} with {spec}", source.count
            )
            steps = record_steps(frames, engine, preprocessing.mask_share)
            scored[path] = _with_labels(steps, exams[path]) if exams else steps

    fitting, checking, held_out_from = _hold_out(scored)
    warnings = bundle.manifest.warnings + notes
    warnings += dict.fromkeys(warning for source in sources.values() for warning in source.warnings(None))
    if len(scored) == 1:
        warnings.append("with one recording the check is on the same patient as the fit: give several")
    alarm = bundle.alarm_rule(threshold, reading.fps)
    limits = fit_limits(fitting, threshold, reading.period, progress, alarm, criteria.tightened(AIM))
    fitted, held_out = (
        replay_cost(part, limits, threshold, reading.period, alarm) if limits else None for part in (fitting, checking)
    )
    record = None
    if not (limits and fitted and held_out):
        reason = "no choice of limits skips a frame without losing findings"
    elif not fitted.findings:
        reason = "the fitted frames hold no finding, so nothing is shown safe"
    elif (judgement := _judged(held_out, criteria)).verdict != "pass":
        reason = judgement.reasons[0]
    else:
        reason = None
        record = PrefilterRecord(
            limits=limits,
            threshold=threshold,
            graph_sha256=spec.graph_sha256,
            fitted=fitted,
            held_out=held_out,
            crop=crop_text(reading.crop),
            used=recordings_used(sources.items()) | Used.of((), (case_hash(e.case) for e in exams.values()), ()),
        )
    bundle.store_prefilter(record)
    return PrefilterFit(record is not None, reason, limits, fitted, held_out, held_out_from, warnings)
