"""The paper's metrics, with intervals from a bootstrap over cases. An undefined metric is None, never 0."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..edge.imaging.frames import Floats

Flags: TypeAlias = NDArray[np.bool_]
RESAMPLES = 1000
AREA_BANDS = {
    "under 1%": (0.0, 0.01),
    "1 to 2.5%": (0.01, 0.025),
    "2.5 to 5%": (0.025, 0.05),
    "over 5%": (0.05, math.inf),
}


@dataclass(frozen=True)
class Estimate:
    value: float | None
    low: float | None = None
    high: float | None = None
    """The ends of the 95% interval."""

    def __str__(self) -> str:
        if self.value is None:
            return "undefined"
        return f"{self.value:.4f}" + (f" ({self.low:.4f} to {self.high:.4f})" if self.low is not None else "")


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


class Judged:
    """Scores against the truth. Every metric takes weights, so that a resample needs no new sort."""

    def __init__(
        self,
        truth: Flags,
        scores: Floats,
        threshold: float,
        areas: Floats | None = None,
        by_class: Mapping[str, Flags] | None = None,
    ) -> None:
        self.truth, self.flags = truth, scores >= threshold
        self._ranks = np.unique(scores, return_inverse=True)[1]
        self._bands = dict(by_class or {})
        if areas is not None and (truth & (areas > 0)).any():
            self._bands |= {
                f"area {name}": truth & (areas > 0) & (areas >= low) & (areas < high)
                for name, (low, high) in AREA_BANDS.items()
            }

    def auc(self, weights: Floats) -> float:
        """The chance that an ulcer outscores a normal frame, ties counting half."""
        ulcers, normals = (np.bincount(self._ranks, weights * side) for side in (self.truth, ~self.truth))
        return _ratio(float(ulcers @ (normals.cumsum() - normals / 2)), float(ulcers.sum() * normals.sum()))

    def metrics(self, weights: Floats) -> dict[str, float]:
        tn, fp, fn, tp = np.bincount(2 * self.truth + self.flags, weights, minlength=4).tolist()
        by_area = {
            f"sensitivity, {name}": _ratio(float(weights[band & self.flags].sum()), float(weights[band].sum()))
            for name, band in self._bands.items()
        }
        return {
            "accuracy": _ratio(tp + tn, tp + tn + fp + fn),
            "sensitivity": _ratio(tp, tp + fn),
            "specificity": _ratio(tn, tn + fp),
            "precision": _ratio(tp, tp + fp),
            "f1": _ratio(2 * tp, 2 * tp + fn + fp),
            "f2": _ratio(5 * tp, 5 * tp + 4 * fn + fp),
            "auc": self.auc(weights),
            **by_area,
        }


def resamples(cases: Sequence[str | None]) -> Iterator[Floats]:
    """Each frame's weight in each draw of whole cases. With no cases, frames are drawn; with one, nothing can be."""
    groups = np.unique([case or "" for case in cases], return_inverse=True)[1] if any(cases) else np.arange(len(cases))
    count = int(groups.max()) + 1
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES if count > 1 else 0):
        yield np.bincount(random.integers(count, size=count), minlength=count)[groups].astype(np.float64)


def estimate(measure: Callable[[Floats], Mapping[str, float]], cases: Sequence[str | None]) -> dict[str, Estimate]:
    """Each of `measure`'s values, with its percentile interval over the draws in which it is defined."""
    draws = [measure(weights) for weights in resamples(cases)]
    estimates = {}
    for name, value in measure(np.ones(len(cases))).items():
        defined = [draw[name] for draw in draws if not math.isnan(draw[name])]
        interval = np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) >= RESAMPLES / 2 else []
        estimates[name] = Estimate(None) if math.isnan(value) else Estimate(value, *interval)
    return estimates
