import statistics

import numpy as np
import pytest

from hanet.contractions.classifiers import ENSEMBLES, MODELS, balanced_rows, model_output
from hanet.contractions.detection import Contraction, merge
from hanet.contractions.examples import LabelledVideo
from hanet.contractions.features import Windows
from hanet.contractions.stage import fit_stage

INTENSITY = [90, 92, 97, 105, 118, 107, 96, 93, 91, 90, 88]
HOLE = [0.2, 0.19, 0.12, 0.05, 0.0, 0.04, 0.13, 0.18, 0.2, 0.21, 0.2]
CONTRAST = [0.7, 0.6, 0.65, 0.5, 0.3, 0.55, 0.6, 0.72, 0.7, 0.69, 0.7]
VARIANCE = [900, 880, 700, 500, 300, 450, 720, 860, 910, 990, 700]
DESCRIPTORS = np.array([INTENSITY, HOLE, CONTRAST, VARIANCE], float).T
TEMPLATE = [[0, 1, 2, 3, 9, 3, 2, 1, 0], [5, 4, 3, 1, 0, 1, 3, 4, 6], [1, 2, 3, 4, 5, 6, 7, 8, 9]]


def z_scores(values):
    return [(value - statistics.mean(values)) / statistics.pstdev(values) for value in values]


def test_the_34_features_match_the_standard_librarys_arithmetic():
    windows = Windows.over(DESCRIPTORS)
    assert windows.centres.tolist() == [4, 5, 6]
    for start, features in enumerate(windows.features(np.array(TEMPLATE, float))):
        i, h, c = sequences = [series[start : start + 9] for series in (INTENSITY, HOLE, CONTRAST)]
        expected = [
            *z_scores(i),
            *z_scores(h),
            *z_scores(c),
            *(statistics.correlation(*pair) for pair in ((i, h), (i, c), (h, c))),
            *map(statistics.correlation, sequences, TEMPLATE),
            z_scores([statistics.mean(VARIANCE[first : first + 9]) for first in range(3)])[start],
        ]
        assert features.tolist() == pytest.approx(expected)


def test_constant_frames_give_zeros_and_gaps_give_no_window():
    flat = np.full((30, 4), 0.1)
    flat[10] = np.nan
    windows = Windows.over(flat)
    assert windows.centres.tolist() == [4, 5, *range(15, 26)]
    assert not windows.features(windows.template()).any()
    assert Windows.over(DESCRIPTORS[:8]).features(np.array(TEMPLATE, float)).shape == (0, 34)


def test_windows_beside_a_label_are_left_out_and_a_label_without_a_window_still_counts():
    video = LabelledVideo.label(Windows.over(np.ones((30, 4))), [1, 15], range(30))
    assert video.windows.centres.tolist() == [6, 7, 8, 9, 10, 15, 20, 21, 22, 23, 24, 25]
    assert (video.truth.sum(), video.contractions) == (1, 2)


@pytest.mark.parametrize(("sign", "direction"), [(1, ">="), (-1, "<=")])
def test_the_stage_keeps_99_percent_and_fits_its_direction(sign, direction):
    features, truth = np.random.default_rng(0).normal(size=(2000, 34)), np.arange(2000) < 200
    features[truth, 4] += 3 * sign
    stage = fit_stage(features, truth)
    assert (stage.feature, stage.direction, stage.passes(features)[truth].sum()) == (5, direction, 198)


def test_there_are_247_ensembles_and_they_average():
    assert (len(set(ENSEMBLES)), len(MODELS)) == (247, 256)
    assert model_output("tree+parzen", {"tree": np.array([1.0]), "parzen": np.array([0.5])}) == 0.75


def test_training_rows_are_balanced_and_come_only_from_their_pool():
    truth = np.arange(100) % 10 == 0
    rows = balanced_rows(truth, np.arange(80), np.random.default_rng(0))
    assert (len(rows), truth[rows].sum(), rows.max() < 80) == (16, 8, True)


def test_neighbouring_windows_are_one_contraction():
    assert merge([10, 11, 14, 19], [0.6, 0.9, 0.7, 0.8]) == [Contraction(11, 0.9, 10, 14), Contraction(19, 0.8, 19, 19)]
