import numpy as np
import pytest

from hanet.edge.bundle.criteria import Criteria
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
    assert gate({100: 9, 101: 9}).reasons == ["0.0100 of AUC is lost (the limit is 0.0050)"]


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
