"""What a plan must reach to be called verified. A bundle's criteria are signed with it, and every gate applies them."""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import Field

from .record import Record

_ROUNDING = 1e-12
Share = Annotated[float, Field(ge=0, le=1)]


class Criterion(NamedTuple):
    option: str
    figure: str
    """What it bounds, among those that a gate measures."""
    words: str

    @property
    def is_floor(self) -> bool:
        return self.option.startswith("--min")


CRITERIA = {
    "min_sensitivity": Criterion("--min-sensitivity", "sensitivity", "the sensitivity"),
    "min_specificity": Criterion("--min-specificity", "specificity", "the specificity"),
    "min_lesions_found": Criterion("--min-lesions-found", "lesions_found", "the share of lesions found"),
    "max_false_findings_per_hour": Criterion(
        "--max-false-findings-per-hour", "false_findings_per_hour", "the rate of false findings"
    ),
    "auc": Criterion("--max-auc-loss", "auc_lost", "the loss of AUC"),
    "ulcers": Criterion("--max-ulcer-loss", "lesions_lost", "the share of the reference's lesions that is lost"),
    "specificity": Criterion("--max-specificity-loss", "specificity_lost", "the loss of specificity"),
    "auc_against": Criterion("--max-auc-loss", "auc_lost_against", "the loss of AUC against another network"),
}


class Criteria(Record):
    min_sensitivity: Share = 0.8
    min_specificity: Share = 0.5
    min_lesions_found: Share = 0.8
    max_false_findings_per_hour: Annotated[float, Field(ge=0)] | None = None
    auc: Share = 0.005
    ulcers: Share = 0.03
    """Of the lesions, or their frames, that the reference flags. Those gained elsewhere make up for nothing."""
    specificity: Share = 0.03
    auc_against: Share = 0.01

    def _slack(self, name: str) -> float:
        """The larger, the looser."""
        value: float | None = getattr(self, name)
        return math.inf if value is None else -value if CRITERIA[name].is_floor else value

    def tightened(self, other: "Criteria") -> "Criteria":
        return self.model_copy(update={name: getattr(other, name) for name in self.looser_than(other)})

    def looser_than(self, other: "Criteria") -> list[str]:
        return [name for name in CRITERIA if self._slack(name) > other._slack(name)]

    def loosenings(self, earlier: "Criteria") -> list[str]:
        """In words."""
        changes = ((CRITERIA[name], getattr(earlier, name), getattr(self, name)) for name in self.looser_than(earlier))
        return [f"{criterion.option} from {before:g} to {now:g}" for criterion, before, now in changes]

    def unmet(self, reached: Mapping[str, float]) -> list[str]:
        """Of the figures that are given, those that fall short."""
        found = []
        for name, criterion in CRITERIA.items():
            value, floor = reached.get(criterion.figure), criterion.is_floor
            if value is not None and (-value if floor else value) > self._slack(name) + _ROUNDING:
                bound = f"{'below' if floor else 'above'} {criterion.option} {getattr(self, name):g}"
                found.append(f"{criterion.words} is {value:.4f}, {bound}")
        return found
