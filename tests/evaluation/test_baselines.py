import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from tools import write_images

from hanet.edge.bundle.model import Preprocessing
from hanet.edge.core.progress import SILENT
from hanet.evaluation import read_labels
from hanet.evaluation.baselines import hand_crafted
from hanet.evaluation.scoring import Frames

VIEW = Preprocessing(size=64, mask_diameter=70)


def striped(random, upright, colour):
    stripes = np.tile(100 + 50 * np.sin(np.arange(64) + random.uniform(0, 6)), (64, 1))
    return ((stripes if upright else stripes.T)[..., None] * colour + random.normal(0, 4, (64, 64, 3))).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "upright", "colour"), [("SPM-BoW-SVM", False, (1, 1, 1)), ("color words", True, (1.3, 0.9, 0.7))]
)
def test_one_tells_texture_and_the_other_colour(name, upright, colour, tmp_path):
    random = np.random.default_rng(0)
    write_images(tmp_path / "normal", [striped(random, True, (1, 1, 1)) for _ in range(12)])
    write_images(tmp_path / "ulcer", [striped(random, upright, colour) for _ in range(12)])
    frames = Frames(read_labels(tmp_path), VIEW, SILENT)
    model = hand_crafted(name)(VIEW).fit(frames, np.arange(0, 24, 2))
    log_odds = np.array([model.log_odds(frames[place]) for place in range(1, 24, 2)])
    assert (roc_auc_score(frames.truth[1::2], log_odds), list(log_odds > 0)) == (1, list(frames.truth[1::2]))


def test_the_pyramids_kernel_is_the_intersection_of_its_histograms():
    pyramid, random = hand_crafted("spm-bow-svm")(VIEW), np.random.default_rng(0)
    count = len(pyramid.descriptors(striped(random, True, (1, 1, 1))))
    some = np.array([pyramid.histogram(random.integers(20, size=count)) for _ in range(3)])
    assert some.shape[1] == 200 * (1 + 4 + 16)
    assert pyramid.kernel(some, some) == pytest.approx(np.minimum(some[:, None], some).sum(2))
