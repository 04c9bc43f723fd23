"""The paper's metrics, with intervals from a bootstrap over cases. An undefined metric is None, never 0."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..edge.imaging.frames import Floats

Flags: TypeAlias = NDArray[np.bool_]
Measure: TypeAlias = Callable[[Floats], Mapping[str, float]]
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

    def __format__(self, spec: str) -> str:
        if self.value is None:
            return "undefined"
        value, low, high = (format(number or 0.0, spec or ".4f") for number in (self.value, self.low, self.high))
        return value if self.low is None else f"{value} ({low} to {high})"

    def __str__(self) -> str:
        return format(self)

    def _covering(self, low: float, high: float) -> "Estimate":
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, min(self.low, low), max(self.high, high))

    def exactly(self) -> "Estimate":
        """One case gives no interval. This one's is then widened to the exact one."""
        return self if self.low is not None else Estimate(self.value, self.value, self.value)

    def as_share_of(self, trials: int) -> "Estimate":
        """No narrower than the exact binomial interval. Draws of 45 found out of 45 would all say 1."""
        if self.value is None or not trials:
            return self
        from scipy.stats import binomtest

        exact = binomtest(round(self.value * trials), trials).proportion_ci()
        return self._covering(float(exact.low), float(exact.high))

    def as_difference_over(self, trials: float, *, rate: bool = False) -> "Estimate":
        """If no draw differs from another: as wide as a share, or a rate, that so many trials could have missed."""
        if self.value is None or self.low != self.high or not trials:
            return self
        unseen = -math.log(0.025) / trials if rate else 1 - 0.025 ** (1 / trials)
        return self._covering(self.value - unseen, self.value + unseen)

    def as_rate_over(self, exposure: float) -> "Estimate":
        """No narrower than the exact Poisson interval."""
        if self.value is None:
            return self
        from scipy.stats import gamma

        count = round(self.value * exposure)
        low = float(gamma.ppf(0.025, count)) if count else 0.0
        return self._covering(low / exposure, float(gamma.ppf(0.975, count + 1)) / exposure)


def ratio(part: float, whole: float) -> float:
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
        """The chance that a lesion outscores a normal frame, ties counting half."""
        lesions, normals = (np.bincount(self._ranks, weights * side) for side in (self.truth, ~self.truth))
        return ratio(float(lesions @ (normals.cumsum() - normals / 2)), float(lesions.sum() * normals.sum()))

    def metrics(self, weights: Floats) -> dict[str, float]:
        tn, fp, fn, tp = np.bincount(2 * self.truth + self.flags, weights, minlength=4).tolist()
        by_area = {
            f"sensitivity, {name}": ratio(float(weights[band & self.flags].sum()), float(weights[band].sum()))
            for name, band in self._bands.items()
        }
        return {
            "accuracy": ratio(tp + tn, tp + tn + fp + fn),
            "sensitivity": ratio(tp, tp + fn),
            "specificity": ratio(tn, tn + fp),
            "precision": ratio(tp, tp + fp),
            "f1": ratio(2 * tp, 2 * tp + fn + fp),
            "f2": ratio(5 * tp, 5 * tp + 4 * fn + fp),
            "auc": self.auc(weights),
            **by_area,
        }

    @property
    def trials(self) -> dict[str, int]:
        """The frames that each metric rests on."""
        lesions, normals = int(self.truth.sum()), int((~self.truth).sum())
        counts = {"accuracy": lesions + normals, "specificity": normals, "precision": int(self.flags.sum())}
        by_band = {f"sensitivity, {name}": int(band.sum()) for name, band in self._bands.items()}
        return counts | by_band | dict.fromkeys(("sensitivity", "f1", "f2"), lesions) | {"auc": min(lesions, normals)}

    def estimates(self, cases: Sequence[str | None]) -> dict[str, Estimate]:
        trials, found = self.trials, estimate(self.metrics, cases)
        return {
            name: each if name in ("f1", "f2", "auc") and each.low != each.high else each.as_share_of(trials[name])
            for name, each in found.items()
        }

    def differences(self, other: "Judged", cases: Sequence[str | None]) -> dict[str, Estimate]:
        """This one's metrics less the other's."""
        trials, found = self.trials, estimate_difference(self.metrics, other.metrics, cases)
        return {name: each.as_difference_over(trials[name]) for name, each in found.items()}


def resamples(cases: Sequence[str | None]) -> Iterator[Floats]:
    """Each frame's weight in each draw of whole cases. With no cases, frames are drawn; with one, nothing can be."""
    groups = np.unique([case or "" for case in cases], return_inverse=True)[1] if any(cases) else np.arange(len(cases))
    count = int(groups.max()) + 1
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES if count > 1 else 0):
        yield np.bincount(random.integers(count, size=count), minlength=count)[groups].astype(np.float64)


def estimate(measure: Measure, cases: Sequence[str | None]) -> dict[str, Estimate]:
    """Each of `measure`'s values, with its percentile interval over the draws in which it is defined."""
    draws = [measure(weights) for weights in resamples(cases)]
    estimates = {}
    for name, value in measure(np.ones(len(cases))).items():
        defined = [draw[name] for draw in draws if not math.isnan(draw[name])]
        interval = np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) >= RESAMPLES / 2 else []
        estimates[name] = Estimate(None) if math.isnan(value) else Estimate(value, *interval)
    return estimates


def estimate_ratio(parts: ArrayLike, wholes: ArrayLike, cases: Sequence[str | None]) -> Estimate:
    """Of two sums."""
    part, whole = np.array(parts, float), np.array(wholes, float)
    return estimate(lambda w: {"": ratio(float(np.sum(w * part)), float(np.sum(w * whole)))}, cases)[""]


def estimate_difference(measure: Measure, other: Measure, cases: Sequence[str | None]) -> dict[str, Estimate]:
    """`measure`'s values less the other's, both measured on the same draws."""

    def difference(weights: Floats) -> dict[str, float]:
        theirs = other(weights)
        return {name: value - theirs[name] for name, value in measure(weights).items()}

    return estimate(difference, cases)
