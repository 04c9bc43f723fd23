"""Comparing models over repeated folds."""

import math
from collections.abc import Sequence

import numpy as np


def corrected_p(differences: Sequence[float], test_to_train: float) -> float | None:
    """The two-sided paired t-test, with the variance widened for the folds' overlap (Nadeau and Bengio, 2003)."""
    from scipy import stats

    count, mean, variance = len(differences), float(np.mean(differences)), float(np.var(differences, ddof=1))
    if not variance > 0:
        return 1.0 if mean == 0 else None
    return float(2 * stats.t.sf(abs(mean) / math.sqrt((1 / count + test_to_train) * variance), count - 1))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjusted for the number of comparisons. One that is undefined still counts among them."""
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, place) in enumerate(sorted((p, place) for place, p in enumerate(p_values) if p is not None)):
        adjusted[place] = highest = max(highest, min(1.0, (len(p_values) - rank) * p))
    return adjusted
