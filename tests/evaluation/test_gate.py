import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.manifest import Threshold, Used
from hanet.evaluation.gate import compare

TRUTH = np.arange(300) < 100
REFERENCE = np.where(TRUTH, 1, -1) * np.linspace(1, 3, 300)


def gate(changes, reference=REFERENCE, part=slice(None), **limits):
    engine = reference.copy()
    for place, log_odds in changes.items():
        engine[place] = log_odds
    cases = [f"case {number % 10}" for number in range(300)][part]
    return compare(TRUTH[part], reference[part], engine[part], threshold=0.5, cases=cases, limits=Criteria(**limits))


def test_three_ulcers_of_a_hundred_may_be_lost_and_no_more():
    assert gate(dict.fromkeys(range(3), -0.1)).verdict == "pass"
    failed = gate(dict.fromkeys(range(4), -0.1))
    assert (failed.verdict, failed.losses.ulcers_lost) == ("fail", 4)
    assert failed.difference["sensitivity"].low < failed.difference["sensitivity"].value == pytest.approx(-0.04)
    assert failed.losses.largest_score_change == pytest.approx(1 / (1 + np.exp(-REFERENCE[3])) - 1 / (1 + np.exp(0.1)))
    assert gate(dict.fromkeys(range(4), -0.1), ulcers=0.05).verdict == "pass"


def test_ulcers_gained_do_not_make_up_for_ulcers_lost():
    reference = np.where(np.arange(300) < 4, -0.1, REFERENCE)
    swapped = gate(dict.fromkeys(range(4), 0.1) | dict.fromkeys(range(4, 8), -0.1), reference)
    assert (swapped.verdict, swapped.difference["sensitivity"].value, swapped.losses.ulcers_gained) == ("fail", 0, 4)


def test_an_engine_that_loses_no_ulcer_by_raising_scores_fails_on_false_flags():
    assert gate(dict.fromkeys(range(100, 106), 0.1)).verdict == "pass"
    assert "3.5 points of specificity" in gate(dict.fromkeys(range(100, 107), 0.1)).reasons[0]


def test_a_loss_of_auc_alone_fails():
    assert gate({100: 9, 101: 9}).reasons == ["0.01 of AUC is lost (the limit is 0.005)"]


def test_a_frame_without_a_score_fails():
    assert gate({200: np.nan}).reasons == ["1 frames got no finite score"]


def test_too_few_ulcers_are_inconclusive_unless_a_limit_is_broken():
    assert gate({}, part=slice(66, None)).verdict == "pass"
    assert gate({}, part=slice(67, None)).verdict == "inconclusive"
    assert gate({}, part=slice(0, 133)).verdict == "inconclusive"
    assert gate({}, part=slice(99, 101)).verdict == "inconclusive"
    assert gate(dict.fromkeys(range(90, 95), -1), part=slice(90, None)).verdict == "fail"


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (-REFERENCE, "inverted"),
        (np.ones(300), "no better than chance"),
        (np.sin(np.arange(300.0)), "no better than chance"),
    ],
)
def test_matching_a_useless_reference_fails(reference, reason):
    failed = gate({}, reference)
    assert failed.verdict == "fail"
    assert reason in failed.reasons[0]


def tuned(**fields):
    usual = {"value": 0.5, "wanted_sensitivity": 0.95, "sensitivity": 0.95, "specificity": 1, "used": Used()}
    return Threshold(**usual | fields)


@pytest.mark.parametrize(
    ("missed", "tuning", "verdict", "reason"),
    [
        (28, tuned(wanted_sensitivity=0.9), "fail", "the sensitivity is 0.7200, below --min-sensitivity 0.8"),
        (18, tuned(), "fail", "clearly below the 0.95 that was tuned for"),
        (7, tuned(), "pass", ""),
        (28, tuned(false_findings_per_hour=10), "inconclusive", "verify it on recordings"),
    ],
)
@pytest.mark.parametrize("cases", [1, 10])
def test_the_sensitivity_must_reach_its_floor_and_be_near_the_tuned_one(missed, tuning, verdict, reason, cases):
    scores = np.where(np.arange(300) < missed, -0.1, REFERENCE)
    found = compare(TRUTH, scores, scores, threshold=0.5, cases=[f"{n % cases}" for n in range(300)], tuned=tuning)
    assert (found.verdict, reason in " ".join(found.reasons)) == (verdict, True)


@pytest.mark.parametrize(
    ("signal", "frames", "cases", "verdict"),
    [(3, 6000, 40, "pass"), (3, 400, 5, "inconclusive"), (3, 6000, 4, "inconclusive"), (1.5, 400, 5, "fail")],
)
def test_another_network_is_judged_against_the_labels(signal, frames, cases, verdict):
    """Each has noise of its own, so even equals disagree on many frames. Nor need their scores have one scale."""
    random, truth = np.random.default_rng(0), np.arange(frames) < frames // 2
    teacher, student = (mean * (truth - 0.5) + random.normal(size=frames) for mean in (3, signal))
    names = [f"case {number % cases}" for number in range(frames)]
    limits = Criteria(min_sensitivity=0.5)
    found = compare(truth, teacher, 2 * student, threshold=0.5, cases=names, reference_threshold=0.5, limits=limits)
    assert (found.verdict, found.losses.ulcers_lost > 0.03 * found.losses.reference_found) == (verdict, True)
    assert ("too few cases" in " ".join(found.reasons)) == (verdict == "inconclusive")
    assert found.inferior == (verdict == "fail")
    expected = roc_auc_score(truth, student) - roc_auc_score(truth, teacher)
    assert found.non_inferiority["AUC"].value == pytest.approx(expected)
