"""The release gate's arithmetic and its rule: an engine's scores against the reference's, frame by frame."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..edge.backends.base import score_of
from ..edge.bundle.manifest import Verdict
from ..edge.core.errors import HanetError, counted
from ..edge.imaging.frames import Floats
from .metrics import Estimate, Flags, Judged

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Limits:
    """The most that an engine may lose, each as a share."""

    auc: float = 0.005
    ulcers: float = 0.03
    """Of the lesion frames that the reference flags. Lesions gained elsewhere make up for nothing."""
    specificity: float = 0.03
    min_sensitivity: float = 0.0
    min_specificity: float = 0.0
    """What the engine itself must reach, whatever the reference does."""

    @property
    def losses(self) -> dict[str, float]:
        return {"auc": self.auc, "ulcers": self.ulcers, "specificity": self.specificity}

    def shortfalls(self, reached: Mapping[str, float]) -> list[str]:
        return [
            f"the {name} is {reached[name]:.4f}, below --min-{name} {least:g}"
            for name, least in (("sensitivity", self.min_sensitivity), ("specificity", self.min_specificity))
            if reached[name] < least - _ROUNDING
        ]

    def __post_init__(self) -> None:
        for name, least in (("sensitivity", self.min_sensitivity), ("specificity", self.min_specificity)):
            if not 0 <= least <= 1:
                raise HanetError(f"--min-{name} is {least}; expected a share from 0 to 1, such as 0.9")
        for name, value in self.losses.items():
            if not 0 <= value < 1:
                raise HanetError(
                    f"the limit on {name} is {value}; expected a share from 0 to under 1, such as 0.03 for 3%"
                )


def frames_needed(limit: float) -> int:
    """With fewer, one lost frame is already past the limit, so losing none shows little."""
    return max(20, math.ceil(1 / limit - _ROUNDING)) if limit else 100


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

    def breaches(self, limits: Limits, lesion: str = "ulcer") -> list[str]:
        found = [f"{self.unscored} frames got no finite score"] if self.unscored else []
        if self.ulcers_lost > limits.ulcers * self.reference_found + _ROUNDING:
            share = self.ulcers_lost / self.reference_found
            found.append(
                f"{self.ulcers_lost} of the reference's {self.reference_found} {lesion} frames are lost "
                f"({share:.1%}; the limit is {limits.ulcers:.1%})"
            )
        specificity = (self.false_flags_added - self.false_flags_removed) / self.normal_frames
        if specificity > limits.specificity + _ROUNDING:
            found.append(
                f"{100 * specificity:.1f} points of specificity are lost (the limit is {100 * limits.specificity:.1f})"
            )
        if self.auc_lost > limits.auc + _ROUNDING:
            found.append(f"{self.auc_lost:.4f} of AUC is lost (the limit is {limits.auc:.4f})")
        return found


@dataclass(frozen=True)
class ClassLoss:
    """Of the frames that the reference flags as their own class: those that the engine misses or calls another."""

    name: str
    found: int
    lost: int

    def exceeds(self, limits: Limits) -> bool:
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
    limits: Limits
    losses: Losses
    reference: dict[str, Estimate]
    engine: dict[str, Estimate]
    difference: dict[str, Estimate]
    """The engine's minus the reference's, paired: both are measured on the same draws."""
    intervals_over: str
    weak_reference: bool
    class_losses: Sequence[ClassLoss] = ()
    reference_falls_short: bool = False
    """Of a minimum, so no other precision would do."""
    reference_threshold: float | None = None
    """If the reference is another bundle, which has a threshold of its own."""


def decide(losses: Losses, limits: Limits, weak: WeakReference | None, lesion: str) -> tuple[Verdict, list[str]]:
    if weak:
        return "fail", [str(weak)]
    too_few = [
        f"{count} {what}; it takes {frames_needed(limit)} to tell a loss of {limit:.1%}"
        for count, what, limit in (
            (losses.reference_found, f"{lesion} frames are flagged by the reference", limits.ulcers),
            (losses.normal_frames, "frames are normal", limits.specificity),
        )
        if count < frames_needed(limit)
    ]
    if breaches := losses.breaches(limits, lesion):
        return "fail", breaches
    return ("inconclusive", too_few) if too_few else ("pass", [])


def compare(
    truth: Flags,
    reference: Floats,
    engine: Floats,
    *,
    threshold: float,
    cases: Sequence[str | None],
    areas: Floats | None = None,
    limits: Limits | None = None,
    by_class: Mapping[str, Flags] | None = None,
    class_losses: Sequence[ClassLoss] = (),
    lesion: str = "ulcer",
    reference_threshold: float | None = None,
) -> Comparison:
    """Judge an engine's log odds against the reference's."""
    limits = limits or Limits()
    losses = Losses.measure(truth, reference, engine, threshold, reference_threshold)
    before = judge(truth, reference, reference_threshold or threshold, areas, by_class)
    after = judge(truth, engine, threshold, areas, by_class)

    problem = reference_problem(truth, reference)
    # On a handful of frames no reference can show that it beats chance, but an inverted one still shows itself.
    enough = min(losses.ulcer_frames, losses.normal_frames) >= frames_needed(1)
    weak = problem is not None and (enough or problem.inverted)
    verdict, reasons = decide(losses, limits, problem if weak else None, lesion)
    ones, lost_classes = np.ones(len(truth)), [str(loss) for loss in class_losses if loss.exceeds(limits) and not weak]
    if failures := lost_classes + limits.shortfalls(after.metrics(ones)):
        verdict, reasons = "fail", (reasons if verdict == "fail" else []) + failures
    over_frames = "frames, as the set names no cases: they are too narrow"
    return Comparison(
        verdict,
        reasons,
        threshold,
        limits,
        losses,
        reference=before.estimates(cases),
        engine=after.estimates(cases),
        difference=after.differences(before, cases),
        reference_falls_short=bool(limits.shortfalls(before.metrics(ones))),
        weak_reference=weak,
        class_losses=class_losses,
        reference_threshold=reference_threshold,
        intervals_over=counted(len(set(cases)), "case") if any(cases) else over_frames,
    )
