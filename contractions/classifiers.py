"""The paper's eight classifiers, their 247 ensembles, and bagging."""

import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..edge import HanetError
from ..edge.imaging.frames import Floats
from ..evaluation.metrics import Flags

SINGLES = ("linear", "quadratic", "logistic", "1-nn", "5-nn", "10-nn", "tree", "parzen")
BAGGING = "bagging"
ENSEMBLES = tuple("+".join(members) for size in range(2, 9) for members in itertools.combinations(SINGLES, size))
MODELS = (BAGGING, *SINGLES, *ENSEMBLES)
_MIN_PER_CLASS = 5
_SHRINKAGE = 0.05
_PARZEN_WIDTH = 1.0


def _gaussian(distances: Floats) -> Floats:
    """Relative to the nearest row, so that a far window's weights cannot all be 0."""
    return np.asarray(np.exp((distances.min(1, keepdims=True) ** 2 - distances**2) / (2 * _PARZEN_WIDTH**2)))


def _estimator(name: str, rows: int, seed: int) -> Any:
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
    from sklearn.ensemble import BaggingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.tree import DecisionTreeClassifier

    # A standardised sequence sums to 0, so the covariances are singular and both discriminants must be regularised.
    return {
        "linear": LinearDiscriminantAnalysis(solver="lsqr", shrinkage=_SHRINKAGE),
        "quadratic": QuadraticDiscriminantAnalysis(reg_param=_SHRINKAGE),
        "logistic": LogisticRegression(max_iter=1000),
        **{f"{k}-nn": KNeighborsClassifier(k) for k in (1, 5, 10)},
        "tree": DecisionTreeClassifier(min_samples_leaf=3, random_state=seed),
        "parzen": KNeighborsClassifier(rows, weights=_gaussian),
        BAGGING: BaggingClassifier(DecisionTreeClassifier(), n_estimators=25, random_state=seed),
    }[name]


def balanced_rows(truth: Flags, pool: NDArray[np.intp], random: np.random.Generator) -> NDArray[np.intp]:
    """The positives of `pool`, and an equal bootstrap sample of its negatives."""
    positives, negatives = pool[truth[pool]], pool[~truth[pool]]
    if len(positives) < _MIN_PER_CLASS or not len(negatives):
        raise HanetError(
            f"a training split holds {len(positives)} contractions and {len(negatives)} other windows that pass the "
            "threshold stage, which is too few: label more recordings, each with several contractions"
        )
    return np.concatenate([positives, random.choice(negatives, len(positives))])


def member_outputs(names: Iterable[str], rows: Floats, labels: Flags, seed: int, features: Floats) -> dict[str, Floats]:
    """Train each named classifier on `rows`, and return its probability of a contraction for each of `features`."""
    outputs = {}
    for name in names:
        # The quadratic discriminant refuses a class with fewer rows than features. Repeating them changes no estimate.
        copies = 1 + rows.shape[1] // int(min(labels.sum(), (~labels).sum())) if name == "quadratic" else 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fitted = _estimator(name, len(rows), seed).fit(np.tile(rows, (copies, 1)), np.tile(labels, copies))
        chunks = [fitted.predict_proba(features[start : start + 2048])[:, 1] for start in range(0, len(features), 2048)]
        outputs[name] = np.concatenate([np.zeros(0), *chunks])
    return outputs


def model_output(model: str, outputs: Mapping[str, Floats]) -> Floats:
    """An ensemble averages its members' continuous outputs."""
    return np.asarray(np.mean([outputs[member] for member in model.split("+")], axis=0))
