import cv2
import numpy as np
import pytest
from scipy.special import logit
from tools import SIZE, hanet, hanet_events, hanet_json, write_images

from hanet.edge import Bundle, FrameScorer, choose_engine
from hanet.edge.bundle.model import Preprocessing
from hanet.edge.core.files import sha256_text
from hanet.edge.core.progress import SILENT
from hanet.evaluation import read_labels
from hanet.evaluation.scoring import Frames

NOISE = np.random.default_rng(0).integers(0, 256, (321, 341, 3), np.uint8)


def test_bilinear_scaling_halves_first_so_that_no_pixel_is_passed_over():
    halved = NOISE[:320, 10:330].reshape(160, 2, 160, 2, 3).mean((1, 3), np.float32)
    got = Preprocessing(size=96, mask_diameter=0, scaling="bilinear").prepare(NOISE)
    assert np.abs(got - cv2.resize(halved, (96, 96))).max() < 1.6


def test_the_default_scaling_leaves_the_hash_of_an_earlier_bundle_as_it_was():
    stored = '{"size":480,"mask_diameter":420,"channels":"rgb","mean":[0.485,0.456,0.406],"std":[0.229,0.224,0.225]}'
    assert Preprocessing().sha256 == sha256_text(stored) != Preprocessing(scaling="bilinear").sha256


def test_a_run_and_the_gate_see_the_pixels_of_the_bundles_own_scaling(checkpoint, exported, tmp_path):
    assert (
        "choose from area, bilinear"
        in hanet("export", checkpoint, "--scaling=cubic", "--out", tmp_path / "b", status=2).stderr
    )
    hanet_json("export", checkpoint, "--scaling=Bilinear", "--no-fp16", "--out", tmp_path / "b")
    bundle, picture = Bundle(tmp_path / "b"), NOISE[:150, :150]
    for label, image in (("ulcer", picture), ("normal", picture[::-1])):
        write_images(tmp_path / "set" / label, [image])
    expected = choose_engine(exported).open().infer(cv2.resize(picture, (SIZE, SIZE))[None]).log_odds[0]
    frames = Frames(read_labels(tmp_path / "set"), bundle.manifest.preprocessing, SILENT)
    assert np.array_equal(frames[frames.truth.argmax()], cv2.resize(picture, (SIZE, SIZE)))
    events = hanet_events("scan", bundle.path, tmp_path / "set" / "ulcer", "--out", tmp_path / "study")
    with FrameScorer(bundle) as own, FrameScorer(exported) as by_area:
        # As log odds, since two scores near 1 are alike whatever the pixels were.
        assert logit(events[1]["score"]) == logit(own.score(picture).score) == pytest.approx(expected, abs=1e-4)
        assert logit(by_area.score(picture).score) != pytest.approx(expected, abs=1e-4)
