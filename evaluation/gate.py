"""The release gate's arithmetic and its rule: an engine's scores against the reference's, frame by frame."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..edge.bundle.criteria import Criteria
from ..edge.bundle.manifest import Threshold, Verdict
from ..edge.bundle.readout import score_of
from ..edge.core.errors import counted
from ..edge.imaging.frames import Floats
from .metrics import Estimate, Flags, Judged, estimate, ratio

WORST_FIRST = "fail", "inconclusive", "pass"
_ROUNDING = 1e-12
FEWEST_CASES = 5
"""With fewer, a bootstrap over cases is no guide."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reasons: list[str]

    @classmethod
    def of(cls, failures: list[str]) -> "Judgement":
        return cls("fail" if failures else "pass", failures)

    def __and__(self, other: "Judgement") -> "Judgement":
        """The worse verdict, with its reasons."""
        worst = min(self.verdict, other.verdict, key=WORST_FIRST.index)
        reasons = (reason for each in (self, other) if each.verdict == worst for reason in each.reasons)
        return Judgement(worst, list(dict.fromkeys(reasons)))


@dataclass(frozen=True)
class FindingCounts:
    """What a plan makes of whole recordings."""

    recordings: int
    hours: float
    skipped: int
    findings: int
    false_findings: int
    lesions: int
    lesions_found: int
    reference_found: int
    lost: list[str]
    """The lesions that the reference finds on every frame, and the plan does not."""
    share_found: Estimate
    false_findings_per_hour: Estimate

    @property
    def reached(self) -> dict[str, float]:
        return {
            "lesions_found": self.share_found.value or 0.0,
            "false_findings_per_hour": self.false_findings_per_hour.value or 0.0,
            "lesions_lost": len(self.lost) / max(self.reference_found, 1),
        }


def frames_needed(limit: float) -> int:
    """With fewer, one lost frame is already past the limit, so losing none shows little."""
    return max(20, math.ceil(1 / limit - _ROUNDING)) if limit else 100


def judge_loss(lost: int, found: int, what: str, limits: Criteria) -> Judgement:
    """Of `what` the engine finds on every frame, a shortcut loses some."""
    if limits.unmet({"lesions_lost": lost / max(found, 1)}):
        return Judgement("fail", [f"{lost} of the {found} {what} are lost, and the limit is {limits.ulcers:.1%}"])
    if found < (needed := frames_needed(limits.ulcers)):
        few = f"the {what} are too few: it takes {needed} to tell a loss of {limits.ulcers:.1%}, and there are {found}"
        return Judgement("inconclusive", [few])
    return Judgement("pass", [])


@dataclass(frozen=True)
class Losses:
    """What an engine lost against the reference, at one threshold."""

    ulcer_frames: int
    normal_frames: int
    reference_found: int
    ulcers_lost: int
    ulcers_gained: int
    false_flags_added: int
    false_flags_removed: int
    auc_lost: float
    unscored: int
    largest_score_change: float
    margin_shift: float
    margin_deviation: float

    @classmethod
    def measure(
        cls, truth: Flags, reference: Floats, engine: Floats, threshold: float, reference_threshold: float | None = None
    ) -> "Losses":
        """From the two sets of log odds. A frame that the engine gave no finite score counts as not flagged."""
        scored = np.isfinite(engine)
        before, after = judge(truth, reference, reference_threshold or threshold), judge(truth, engine, threshold)
        lost, gained, ones = before.flags & ~after.flags, after.flags & ~before.flags, np.ones(len(truth))
        errors = (engine - reference)[scored] if scored.any() else np.zeros(1)
        return cls(
            ulcer_frames=int(truth.sum()),
            normal_frames=int((~truth).sum()),
            reference_found=int((truth & before.flags).sum()),
            ulcers_lost=int((truth & lost).sum()),
            ulcers_gained=int((truth & gained).sum()),
            false_flags_added=int((~truth & gained).sum()),
            false_flags_removed=int((~truth & lost).sum()),
            auc_lost=before.auc(ones) - after.auc(ones),
            unscored=int((~scored).sum()),
            largest_score_change=float(np.abs(score_of(engine) - score_of(reference))[scored].max(initial=0)),
            margin_shift=float(errors.mean()),
            margin_deviation=float(errors.std()),
        )

    @property
    def reached(self) -> dict[str, float]:
        return {
            "auc_lost": self.auc_lost,
            "lesions_lost": self.ulcers_lost / max(self.reference_found, 1),
            "specificity_lost": (self.false_flags_added - self.false_flags_removed) / self.normal_frames,
        }

    def breaches(self, limits: Criteria, lesion: str = "ulcer") -> list[str]:
        found = [f"{self.unscored} frames got no finite score"] if self.unscored else []
        if self.ulcers_lost > limits.ulcers * self.reference_found + _ROUNDING:
            share = self.ulcers_lost / self.reference_found
            found.append(
                f"{self.ulcers_lost} of the reference's {self.reference_found} {lesion} frames are lost "
                f"({share:.1%}; the limit is {limits.ulcers:.1%})"
            )
        specificity = self.reached["specificity_lost"]
        if specificity > limits.specificity + _ROUNDING:
            found.append(
                f"{100 * specificity:.1f} points of specificity are lost (the limit is {100 * limits.specificity:.1f})"
            )
        if self.auc_lost > limits.auc + _ROUNDING:
            found.append(f"{self.auc_lost:.3g} of AUC is lost (the limit is {limits.auc:g})")
        return found


@dataclass(frozen=True)
class ClassLoss:
    """Of the frames that the reference flags as their own class: those that the engine misses or calls another."""

    name: str
    found: int
    lost: int

    def exceeds(self, limits: Criteria) -> bool:
        """In a rare class one frame is already past the limit, so one alone fails only if it is all there is."""
        return self.lost > limits.ulcers * self.found + _ROUNDING and (self.lost > 1 or self.lost == self.found)

    def __str__(self) -> str:
        return f"{self.lost} of the reference's {self.found} {self.name} frames are lost, or given another class"


def judge(
    truth: Flags,
    log_odds: Floats,
    threshold: float,
    areas: Floats | None = None,
    by_class: Mapping[str, Flags] | None = None,
) -> Judged:
    return Judged(truth, np.nan_to_num(score_of(log_odds), nan=0.0), threshold, areas, by_class)


@dataclass(frozen=True)
class WeakReference:
    """Matching a reference that cannot tell lesions from normal frames proves nothing."""

    auc: float
    inverted: bool

    def __str__(self) -> str:
        how = "is inverted" if self.inverted else "is no better than chance"
        return (
            f"the FP32 reference {how} (AUC {self.auc:.3f}): check its labels, and export it with --expect SCORES "
            "from your own pipeline, which names a setting that differs"
        )


def reference_problem(truth: Flags, log_odds: Floats) -> WeakReference | None:
    from scipy.stats import mannwhitneyu

    test = mannwhitneyu(log_odds[truth], log_odds[~truth], alternative="greater", method="asymptotic")
    auc = test.statistic / (truth.sum() * (~truth).sum())
    return None if test.pvalue < 0.025 else WeakReference(auc, bool(auc < 0.5 and test.pvalue > 0.975))


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    reasons: list[str]
    threshold: float
    limits: Criteria
    losses: Losses
    reference: dict[str, Estimate]
    engine: dict[str, Estimate]
    difference: dict[str, Estimate]
    """The engine's minus the reference's, paired: both are measured on the same draws."""
    intervals_over: str
    weak_reference: bool
    class_losses: Sequence[ClassLoss] = ()
    reference_falls_short: bool = False
    """Of a floor, so no other precision would do."""
    reference_threshold: float | None = None
    """If the reference is another bundle, which has a threshold of its own."""
    reached: dict[str, float] = field(default_factory=dict)
    """The figures that the criteria were held to."""
    non_inferiority: dict[str, Estimate] = field(default_factory=dict)
    """Against another network: the paired differences that were judged."""
    inferior: bool = False

    @property
    def judgement(self) -> Judgement:
        return Judgement(self.verdict, self.reasons)


def _agreement(losses: Losses, limits: Criteria, lesion: str) -> Judgement:
    """Another precision of one network must flag the same frames."""
    too_few = [
        f"{count} {what}; it takes {frames_needed(limit)} to tell a loss of {limit:.1%}"
        for count, what, limit in (
            (losses.reference_found, f"{lesion} frames are flagged by the reference", limits.ulcers),
            (losses.normal_frames, "frames are normal", limits.specificity),
        )
        if count < frames_needed(limit)
    ]
    return Judgement.of(losses.breaches(limits, lesion)) & Judgement("inconclusive" if too_few else "pass", too_few)


def paired_with_labels(
    truth: Flags, reference: Floats, engine: Floats, threshold: float, cases: Sequence[str | None]
) -> dict[str, Estimate]:
    """One network less another: in AUC, and in sensitivity at the specificity that the first has at its threshold."""
    sides = [
        (judge(truth, each, threshold), np.lexsort((truth, -np.nan_to_num(each, nan=-np.inf))))
        for each in (engine, reference)
    ]
    false_flags = sides[0][0].flags & ~truth

    def found(order: NDArray[np.intp], weights: Floats) -> float:
        within = (weights * ~truth)[order].cumsum() <= weights[false_flags].sum() + _ROUNDING
        return ratio(float((weights * truth)[order][within].sum()), float(weights[truth].sum()))

    def difference(weights: Floats) -> dict[str, float]:
        (auc, own), (other_auc, other) = ((judged.auc(weights), found(order, weights)) for judged, order in sides)
        return {"AUC": auc - other_auc, "sensitivity at matched specificity": own - other}

    trials = 0 if np.array_equal(reference, engine) else min(truth.sum(), (~truth).sum())
    return {name: each.as_difference_over(trials) for name, each in estimate(difference, cases).items()}


def non_inferior(differences: Mapping[str, Estimate], limits: Criteria, cases: Sequence[str | None]) -> Judgement:
    """It passes if each whole interval lies within its limit, and fails if one lies wholly beyond."""
    found, count = Judgement("pass", []), len(set(filter(None, cases)))
    for (name, each), limit in zip(differences.items(), (limits.auc_against, limits.ulcers), strict=True):
        said = f"the {name} changes by {each:+.4f}"
        if each.high is not None and each.high < -limit:
            found &= Judgement("fail", [f"{said}, which is clearly past the limit of {limit:g}"])
        elif each.low is None or each.low < -limit - _ROUNDING:
            found &= Judgement("inconclusive", [f"{said}: there are too few cases to tell a loss of {limit:g}"])
    if count < FEWEST_CASES:
        few = f"the set names {counted(count, 'case')}: too few cases to tell, since it takes {FEWEST_CASES}"
        found &= Judgement("inconclusive", [few])
    return found


def _floors(
    found: Mapping[str, Estimate], limits: Criteria, tuned: Threshold | None, on_recordings: bool, lesions: int
) -> tuple[Judgement, dict[str, float]]:
    """What the scores must reach in themselves. Returns the figures that were judged too."""
    reached = {name: found[name].value or 0.0 for name in ("sensitivity", "specificity", "auc")}
    by_findings, doubts = tuned is not None and tuned.false_findings_per_hour is not None, []
    if by_findings:
        low = limits.unmet({"sensitivity": reached.pop("sensitivity")})
        doubts += [f"{each}. It was tuned for false findings, so verify it on recordings" for each in low]
    if tuned and tuned.alarm:
        doubts.append("its threshold was tuned with an alarm rule, which frames cannot show: verify it on recordings")
    if limits.max_false_findings_per_hour is not None:
        doubts.append("frames cannot show --max-false-findings-per-hour, so verify it on recordings")
    failures, sensitivity = limits.unmet(reached), found["sensitivity"].exactly().as_share_of(lesions)
    wanted = tuned.wanted_sensitivity if tuned and not by_findings else None
    if wanted and sensitivity.high is not None and sensitivity.high < wanted:
        failures.append(f"the sensitivity is {sensitivity}, clearly below the {wanted:g} that was tuned for")
    for name in tuned.by_class if tuned else ():
        if wanted and (own := found.get(f"sensitivity, {name}")) and own.high is not None and own.high < wanted:
            failures.append(f"the sensitivity for {name} is {own}, clearly below the {wanted:g} that was tuned for")
    doubts = [] if on_recordings else doubts
    return Judgement.of(failures) & Judgement("inconclusive" if doubts else "pass", doubts), reached


def compare(
    truth: Flags,
    reference: Floats,
    engine: Floats,
    *,
    threshold: float,
    cases: Sequence[str | None],
    areas: Floats | None = None,
    limits: Criteria | None = None,
    by_class: Mapping[str, Flags] | None = None,
    class_losses: Sequence[ClassLoss] = (),
    lesion: str = "ulcer",
    reference_threshold: float | None = None,
    tuned: Threshold | None = None,
    on_recordings: bool = False,
) -> Comparison:
    """Judge an engine's log odds. With `reference_threshold`, the reference's are another network's."""
    limits = limits or Criteria()
    losses = Losses.measure(truth, reference, engine, threshold, reference_threshold)
    before = judge(truth, reference, reference_threshold or threshold, areas, by_class)
    after = judge(truth, engine, threshold, areas, by_class)
    itself = reference_threshold is None and np.array_equal(reference, engine)
    expected = before.estimates(cases)
    found = expected if itself else after.estimates(cases)
    judgement, reached = _floors(found, limits, tuned, on_recordings, losses.ulcer_frames)
    paired = paired_with_labels(truth, reference, engine, threshold, cases) if reference_threshold else {}
    if paired:
        unscored = Judgement.of([f"{losses.unscored} frames got no finite score"] if losses.unscored else [])
        judgement = unscored & non_inferior(paired, limits, cases) & judgement
        reached["auc_lost_against"] = -(paired["AUC"].low or 0.0)
    else:
        judgement = _agreement(losses, limits, lesion) & judgement
        reached |= losses.reached
    for loss in (loss for loss in class_losses if loss.exceeds(limits)):
        by_chance = paired and loss.lost <= 2 * math.sqrt(loss.found)  # Two networks' counts differ by about so much.
        judgement &= Judgement("inconclusive" if by_chance and loss.lost < loss.found else "fail", [str(loss)])

    problem = reference_problem(truth, reference)
    # On a handful of frames no reference can show that it beats chance, but an inverted one still shows itself.
    enough = min(losses.ulcer_frames, losses.normal_frames) >= frames_needed(1)
    if weak := problem is not None and (enough or problem.inverted):
        judgement = Judgement("fail", [str(problem)])
    falls_short = _floors(expected, limits, tuned, on_recordings, losses.ulcer_frames)[0].verdict == "fail"
    unchanged = {name: Estimate(None) if each.value is None else Estimate(0.0) for name, each in found.items()}
    over_frames = "frames, as the set names no cases: they are too narrow"
    return Comparison(
        judgement.verdict,
        judgement.reasons,
        threshold,
        limits,
        losses,
        reference=expected,
        engine=found,
        difference=unchanged if itself else after.differences(before, cases),
        reference_falls_short=falls_short and not paired,
        weak_reference=weak,
        class_losses=class_losses,
        reference_threshold=reference_threshold,
        intervals_over=counted(len(set(cases)), "case") if any(cases) else over_frames,
        reached=reached,
        non_inferiority=paired,
        inferior=bool(paired) and non_inferior(paired, limits, cases).verdict == "fail",
    )
