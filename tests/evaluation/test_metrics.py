import numpy as np
import pytest
from sklearn import metrics

from hanet.edge.study.reading_time import duration, manual_seconds
from hanet.evaluation.metrics import Judged, estimate, resamples
from hanet.evaluation.roc import Curve, reading_seconds, upper_envelope

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.random(400) < 0.4
SCORES = (0.25 * TRUTH + 0.75 * RANDOM.random(400)).round(2)


@pytest.mark.parametrize("weights", [np.ones(400), RANDOM.integers(0, 4, 400).astype(float)])
def test_the_metrics_agree_with_scikit_learn(weights):
    pair, weighted = (TRUTH, SCORES >= 0.5), {"sample_weight": weights}
    assert Judged(TRUTH, SCORES, 0.5).metrics(weights) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(*pair, **weighted),
            "sensitivity": metrics.recall_score(*pair, **weighted),
            "specificity": metrics.recall_score(*pair, pos_label=False, **weighted),
            "precision": metrics.precision_score(*pair, **weighted),
            "f1": metrics.f1_score(*pair, **weighted),
            "f2": metrics.fbeta_score(*pair, beta=2, **weighted),
            "auc": metrics.roc_auc_score(TRUTH, SCORES, **weighted),
        }
    )


def test_sensitivity_by_area_and_undefined_metrics():
    judged = Judged(np.ones(4, bool), np.array([0.1, 0.9, 0.9, 0.1]), 0.5, np.array([0.005, 0.009, 0.01, 0.3]))
    found = estimate(judged.metrics, ["one case"] * 4)
    assert [found[name].value for name in found if "area" in name] == [0.5, 1, None, 0]
    assert [str(found[name]) for name in ("specificity", "auc", "sensitivity")] == ["undefined", "undefined", "0.5000"]


def test_the_bootstrap_draws_whole_cases():
    cases = [f"case {number // 40}" for number in range(400)]
    assert all((weights.reshape(10, 40) == weights[::40, None]).all() for weights in resamples(cases))
    judged = Judged(np.ones(400, bool), np.repeat([0.0, 1], 200), 0.5)
    by_case, by_frame = (estimate(judged.metrics, groups)["sensitivity"] for groups in (cases, [None] * 400))
    assert (by_case.low, by_case.high) == pytest.approx((0.2, 0.8), abs=0.01)
    assert by_frame.high - by_frame.low == pytest.approx(2 * 1.96 * 0.5 / 20, abs=0.01)


def test_reading_times_reproduce_the_papers():
    assert duration(manual_seconds(20_000)) == "1 h 7 min"
    assert reading_seconds(4970, 30, 1, 1) == pytest.approx(2.75 * 3600, abs=120)  # "about 2 h 45 min"
    assert duration(reading_seconds(4970, 30, (500 - 28) / 4970, 28 / 30)) == "16 min 40 s"
    assert duration(reading_seconds(4970, 30, (275 - 23) / 4970, 23 / 30)) == "9 min 10 s"


def test_each_part_of_the_envelope_names_its_owner():
    first = Curve(*np.array([[0, 0.1, 0.6, 1], [0, 0.5, 0.75, 1], [np.inf, 0.9, 0.5, 0]]))
    second = Curve(*np.array([[0, 0.3, 0.4, 1], [0, 0.5, 1, 1], [np.inf, 7, 3, 0]]))
    envelope = upper_envelope([("first", first), ("second", second)])
    points = list(zip(envelope.fpr, envelope.tpr, envelope.owners, envelope.thresholds, strict=True))
    assert points[1:] == [(0.1, 0.5, "first", 0.9), (0.4, 1, "second", 3)]
