"""A plan that might replace the original, and what it loses on the cases that choose."""

from dataclasses import dataclass, field
from typing import Any

from ..edge import Progress, Reading
from ..edge.bundle.criteria import Criteria
from ..edge.inference.engines import EngineSpec
from ..edge.pipeline.familiarity import Familiarity
from ..edge.pipeline.plan import Plan
from ..evaluation.cascade import behind_screen, screened_out
from ..evaluation.gate import Comparison
from ..evaluation.metrics import Estimate
from ..evaluation.scoring import Frames, Scored
from ..evaluation.verification import compared, trial_plan


@dataclass(eq=False)
class Candidate:
    plan: Plan
    how: str
    """What was done to the original's network, if anything."""
    comparison: Comparison
    shortfalls: list[str]
    rates: list[float] = field(default_factory=list)
    """Frames a second, of each timed scan."""

    @property
    def name(self) -> str:
        screen = f", behind a screen of {self.plan.screen.engine.size} pixels" if self.plan.screen else ""
        return f"{self.how or 'the original'}{screen}, {self.plan.engine.precision.upper()}"

    @property
    def rate(self) -> float:
        """The best, since other work on the machine only ever slows a scan."""
        return max(self.rates)

    @property
    def auc_change(self) -> Estimate:
        return self.comparison.non_inferiority.get("AUC") or self.comparison.difference["auc"]

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "size": self.plan.engine.size,
            "backend": self.plan.engine.backend.name,
            "precision": self.plan.engine.precision,
            "frames_per_s": round(self.rate, 1),
            **{name: self.comparison.engine[name].value for name in ("auc", "sensitivity", "specificity")},
            "auc_change": vars(self.auc_change),
            "shortfalls": self.shortfalls,
        }


def _shortfalls(comparison: Comparison) -> list[str]:
    """By the figures themselves. Only the gate asks that their intervals lie within the limits too."""
    if comparison.verdict == "fail":
        return comparison.reasons
    limits = comparison.limits.auc_against, comparison.limits.ulcers
    return [
        f"the {name} changes by {change.value:+.4f}, and the limit is {limit:g}"
        for (name, change), limit in zip(comparison.non_inferiority.items(), limits, strict=False)
        if (change.value or 0) < -limit
    ]


@dataclass(frozen=True)
class Assessor:
    """Holds candidates to the original, on frames that the gate does not see."""

    original: EngineSpec
    reference: Scored
    criteria: Criteria
    progress: Progress

    def assess(self, spec: EngineSpec, how: str, frames: Frames, *, screened: bool = False) -> Candidate:
        reading, against = Reading(crop=frames.crop), self.original.bundle if how else None
        plan = trial_plan(spec.bundle, spec.backend.name, spec.precision, None, reading, screened, self.progress)
        with spec.open(self.progress) as engine:
            scored = frames.scored(engine, f"Scoring with {spec}", self.progress)
        if plan.screen:
            skipped = screened_out(plan.screen, Familiarity(plan.profiles), frames, self.progress)
            scored = scored._replace(log_odds=behind_screen(scored.log_odds, skipped, plan.threshold))
        comparison = compared(frames, self.reference, scored, plan, self.criteria, against)
        return Candidate(plan, how, comparison, _shortfalls(comparison))
