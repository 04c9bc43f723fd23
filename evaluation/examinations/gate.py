"""The gate on whole recordings: the plan as it will run, with its prefilter, screen and alarm rule."""

from dataclasses import replace

import numpy as np

from ...edge import Bundle, HanetError, Progress
from ...edge.bundle.criteria import Criteria
from ...edge.bundle.manifest import AlarmRule, Used
from ...edge.bundle.profile import Profile
from ...edge.core.errors import counted
from ...edge.imaging.frames import Floats
from ...edge.pipeline.plan import Plan, plan_for
from ..criteria import Limits, criteria_for
from ..gate import FindingCounts, Judgement, frames_needed
from ..labels import case_hash
from ..metrics import Flags, estimate, ratio
from ..profile import PROFILE_FRAMES, profile_of
from ..scoring import Scored, reference_spec
from ..verification import Verification, compared, concluded, speedup_of, trial_plan
from .cache import THE_GATE, ScoreCache, ScoringPlan
from .counting import LabelledRecording, flags_at, usable_thresholds
from .lesions import Examinations, Truth


def used_by(cache: ScoreCache, exams: Examinations) -> Used:
    cases = (case_hash(name) for exam in exams.items for name in (exam.path.stem, exam.case))
    return Used.of((), cases, cache.identities.values())


def recordings_profile(cache: ScoreCache, exams: Examinations) -> Profile | None:
    """From about as many frames of each recording."""
    each = max(1, 2 * PROFILE_FRAMES // len(exams.items))
    drawn = [(s.appearances[:each], s.embeddings[:each]) for s in map(cache.__getitem__, exams.items)]
    return profile_of(*(np.array([row for rows in side for row in rows]) for side in zip(*drawn, strict=True)))


class RecordedFrames:
    """The lesion and normal frames of recordings, as the gate sees a labelled set."""

    areas = None

    def __init__(self, reference: ScoreCache, exams: Examinations) -> None:
        self.name, self.classes, self.crop = exams.name, reference.bundle.manifest.classes, reference.reading.crop
        self._exams, self._reference = exams.items, reference
        self._places: list[np.ndarray[tuple[int], np.dtype[np.intp]]] = []
        truths, members = [], {name: list[Flags]() for name in self.classes.flagged}
        for exam in exams.items:
            truth = exam.truth(len(scores := reference[exam].scores))
            places = np.flatnonzero((truth <= Truth.LESION) & ~np.isnan(scores))
            self._places.append(places)
            truths.append(truth[places] == Truth.LESION)
            for name, own in members.items():
                own.append(np.isin(places, [i for each in exam.lesions if each.label == name for i in each.frames]))
        self.truth, sizes = np.concatenate(truths), [len(places) for places in self._places]
        self.by_class = {name: np.concatenate(own) for name, own in members.items() if len(members) > 1}
        self.cases: list[str | None] = np.repeat([exam.case for exam in exams.items], sizes).tolist()
        self.counts = {"ulcer": int(self.truth.sum()), "normal": int((~self.truth).sum()), "other": 0}
        self._starts = np.cumsum([0, *sizes])
        self.used = used_by(reference, exams).model_copy(
            update={"frames": tuple(sorted(reference.identities.values()))}
        )

    def _frame(self, place: int) -> tuple[int, int]:
        exam = int(self._starts.searchsorted(place, "right")) - 1
        return exam, int(self._places[exam][place - self._starts[exam]])

    def origin(self, place: int) -> tuple[str, str]:
        exam, index = self._frame(place)
        return (name := f"{self._exams[exam].name}, frame {index}"), name

    def picture(self, place: int) -> bytes:
        exam, index = self._frame(place)
        return self._reference[self._exams[exam]].picture(np.array([index]))[1]

    def flags(self, cache: ScoreCache) -> Flags:
        """As a run of its plan raises them."""
        plan, own = cache.plan, zip(map(cache.__getitem__, self._exams), self._places, strict=True)
        return np.concatenate([flags_at(s.scores, s.skipped, plan.threshold, plan.alarm)[places] for s, places in own])

    def scored(self, cache: ScoreCache) -> tuple[Scored, Flags]:
        """And whether each was skipped."""
        own = ((cache[exam], places) for exam, places in zip(self._exams, self._places, strict=True))
        columns = [(each.scores[places], each.labels[places], each.skipped[places]) for each, places in own]
        scores, labels, skipped = map(np.concatenate, zip(*columns, strict=True))
        scores = scores.clip(1e-300, 1 - 1e-16)
        return Scored(np.log(scores) - np.log1p(-scores), np.take(self.classes.flagged, labels)), skipped


def _counted(
    cache: ScoreCache, reference: ScoreCache, exams: Examinations, rule: AlarmRule | None, skipping: bool
) -> FindingCounts:
    """The reference sees every frame, under the same rule."""
    threshold, period, rows, lost = cache.plan.threshold, cache.reading.period, [], []
    for exam in exams.items:
        each = LabelledRecording(exam, cache[exam], period)
        own = each.count(threshold, rule, skipping)
        theirs = LabelledRecording(exam, reference[exam], period).count(threshold, rule).found
        lost += [f"{exam.name}: {exam.lesions[place].name}" for place in np.flatnonzero(theirs & ~own.found)]
        skipped = each.recording.skipped.sum() * skipping
        rows.append(
            (own.found.sum(), len(exam.lesions), own.false.sum(), each.hours, theirs.sum(), len(own.first), skipped)
        )

    def rates(weights: Floats) -> dict[str, float]:
        found, lesions, false, hours = (weights @ np.array(rows))[:4].tolist()
        return {"found": ratio(found, lesions), "false": ratio(false, hours)}

    found, lesions, false, hours, by_reference, findings, skipped = np.sum(rows, 0).tolist()
    shares = estimate(rates, [exam.case for exam in exams.items])
    return FindingCounts(
        recordings=len(rows),
        hours=hours,
        skipped=round(skipped),
        findings=round(findings),
        false_findings=round(false),
        lesions=round(lesions),
        lesions_found=round(found),
        reference_found=round(by_reference),
        lost=lost,
        share_found=shares["found"].as_share_of(round(lesions)),
        false_findings_per_hour=shares["false"].as_rate_over(hours),
    )


def judge_findings(counts: FindingCounts, criteria: Criteria, plan: Plan) -> Judgement:
    reasons, tuned = criteria.unmet(counts.reached), plan.tuning
    wanted = tuned.false_findings_per_hour if tuned else None
    rate = counts.false_findings_per_hour.exactly().as_rate_over(counts.hours)
    if wanted is not None and (rate.low or 0) > wanted:
        reasons.append(f"there are {rate:.1f} false findings an hour, clearly above the {wanted:g} that was tuned for")
    if reasons:
        return Judgement("fail", reasons)
    if counts.reference_found < (needed := frames_needed(criteria.ulcers)):
        found = f"the reference finds {counted(counts.reference_found, 'lesion')}"
        return Judgement("inconclusive", [f"{found}; it takes {needed} to tell a loss of {criteria.ulcers:.1%}"])
    return Judgement("pass", [])


def _earns_its_place(counts: FindingCounts, cache: ScoreCache, exams: Examinations) -> Judgement:
    """An alarm rule delays flags, so a threshold alone must not do as well."""
    recordings = [LabelledRecording(exam, cache[exam], cache.reading.period) for exam in exams.items]
    found, false, _, false_flags = np.sum([each.sweep(None) for each in recordings], 0)
    usable = usable_thresholds(false_flags, sum(each.normal_frames for each in recordings))
    as_good = (found >= counts.lesions_found) & (false <= counts.false_findings)
    if not as_good[:usable].any():
        return Judgement("pass", [])
    reason = "a threshold alone finds as many lesions here, with no more false findings: tune with --no-alarm-rule"
    return Judgement("fail", [f"the alarm rule does not earn its place, since {reason}"])


def verify_recordings(
    bundle: Bundle,
    exams: Examinations,
    scoring: ScoringPlan,
    progress: Progress,
    *,
    threshold: float | None = None,
    limits: Limits | None = None,
    prefilter: bool = True,
) -> Verification:
    """The engine is judged on the labelled frames, and on lesions and false findings. So is the whole plan then."""
    criteria, reading = criteria_for(bundle, limits), scoring.reading
    if not any(exam.lesions for exam in exams.items):
        raise HanetError(f"{exams.name} labels no lesion, so nothing would show what is missed")
    plan = trial_plan(bundle, scoring.backend, scoring.precision, threshold, reading, prefilter, progress)
    plain = plan_for(reference_spec(bundle), threshold=threshold, reading=reading, prefilter=False)
    reference = ScoreCache(bundle, exams, scoring, progress, plain, THE_GATE)
    frames = RecordedFrames(reference, exams)
    if not (frames.counts["ulcer"] and frames.counts["normal"]):
        raise HanetError(f"{exams.name} needs both lesion and normal frames that can be read: see --rest")
    # What is unfamiliar is never skipped, so the plan is tried with the profile that a pass would give it.
    profile = recordings_profile(reference, exams)
    plan = replace(plan, profiles=bundle.manifest.profiles_with(frames.used.sha256, profile))
    cache = ScoreCache(bundle, exams, scoring, progress, plan)
    (expected, _), (scored, skipped) = frames.scored(reference), frames.scored(cache)
    comparison = compared(frames, expected, scored, plan, criteria, on_recordings=True)
    counts = _counted(cache, reference, exams, None, False)
    alone = comparison.judgement & judge_findings(counts, criteria, plan)
    whole, staged, rule = None, counts, Judgement.of([])
    if plan.shortcuts:
        staged = _counted(cache, reference, exams, plan.alarm, True)
        whole = comparison.judgement & judge_findings(staged, criteria, plan)
        if "sensitivity" in comparison.reached:
            flagged = (scored.flags(plan.threshold) & ~skipped)[frames.truth].mean()
            whole &= Judgement.of(criteria.unmet({"sensitivity": float(flagged)}))
        if plan.alarm:
            whole &= (rule := _earns_its_place(staged, cache, exams))
        alone = whole if whole.verdict == "inconclusive" else alone  # It may well need its shortcuts.
    by_reference = judge_findings(_counted(reference, reference, exams, plan.alarm, False), criteria, plan)
    falls_short = (by_reference & rule).verdict == "fail"
    comparison = replace(comparison, reference_falls_short=comparison.reference_falls_short or falls_short)
    holds = staged if whole and whole.verdict == "pass" else counts
    gate = Verification(
        plan, comparison, frames, expected.log_odds, scored.log_odds, findings=staged, flags=frames.flags(cache)
    )
    lost = max(comparison.reached["lesions_lost"], holds.reached["lesions_lost"])
    reached = comparison.reached | holds.reached | {"lesions_lost": lost}
    return concluded(gate, alone, whole, reached, profile, speedup_of(plan.engine, progress))
