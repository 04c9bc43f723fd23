import numpy as np
import pytest
from tools import hanet, hanet_json

from hanet.calibration.threshold import lesions_needed, threshold_for
from hanet.edge import Bundle
from hanet.edge.bundle.readout import score_of

LOG_ODDS = np.array([4.0, 3, 2, 1, -1, 0.8, -2, -3])
TRUTH = np.arange(8) < 5


@pytest.mark.parametrize(("wanted", "log_odds"), [(0.6, 1.5), (0.61, 0.9), (0.8, 0.9), (1, -1.5)])
def test_the_threshold_lies_halfway_from_the_last_ulcer_needed_to_the_next_frame(wanted, log_odds):
    assert threshold_for(TRUTH, LOG_ODDS, wanted) == pytest.approx(1 / (1 + np.exp(-log_odds)))


def test_saturated_scores_still_give_a_threshold_that_reaches_the_target():
    assert (score_of(LOG_ODDS * 400)[TRUTH] >= threshold_for(TRUTH, LOG_ODDS * 400, 0.6)).mean() >= 0.6


def test_the_lesions_needed_are_the_textbook_numbers():
    assert [lesions_needed(share) for share in (0.9, 0.95, 0.99)] == [29, 59, 299]


def test_tune_stores_the_threshold_and_says_when_there_are_too_few_ulcers(float_bundle, sets):
    result = hanet_json("tune", float_bundle.path, sets["tune"], "--sensitivity", 0.99, "--fps", 4)
    assert result["sensitivity"] == 1
    assert result["false_flags_per_hour"] == pytest.approx((1 - result["specificity"]) * 4 * 3600)
    assert "48 ulcer frames are too few" in result["warnings"][0]
    assert Bundle(float_bundle.path).threshold == result["threshold"]
    assert "such as 0.9" in hanet("tune", float_bundle.path, sets["tune"], "--sensitivity", 90, status=2).stderr


def test_frames_that_are_left_out_are_named(float_bundle, sets, tmp_path):
    (labels := tmp_path / "labels.csv").write_text(sets["tune"].read_text().replace(",ulcer,", ",ulcer scar,", 2))
    assert (
        "Left out of labels.csv: 2 'ulcer scar'"
        in hanet("tune", float_bundle.path, labels, "--root", sets["tune"].parent).stderr
    )
