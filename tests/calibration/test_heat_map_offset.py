"""Heat maps lie on the lesion. Distances are in pixels of a frame of 224."""

import cv2
import numpy as np
import pytest
from tools import SIZE, hanet

from hanet.calibration.heat_map_offset import fit_heat_map_offset, offset_of, to_measure
from hanet.edge import Bundle, FrameScorer, Study, prepare
from hanet.edge.bundle.manifest import Offset
from hanet.edge.core.progress import SILENT
from hanet.edge.imaging.heat_maps import moved_back
from hanet.edge.study.overview import Overview
from hanet.evaluation import read_labels
from hanet.evaluation.synthetic import SyntheticStudy, write_recordings
from hanet.export import ExportOptions, export_bundle

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def spot(x, y, shape=(28, 28)):
    """A map whose evidence is at these shares of the side, from its centre."""
    rows, columns = ((np.arange(cells) + 0.5) / cells - 0.5 for cells in shape)
    return np.exp(-((columns - x) ** 2 + (rows[:, None] - y) ** 2) / 0.01).astype(np.float32) - 0.1


def centre(cam):
    """Of what a page outlines."""
    large = cv2.resize(cam, (224, 224))
    return np.argwhere(large > large.max() / 2).mean(0)[::-1] - 111.5


def distance_from_ulcers(bundle):
    """The mean, in x and in y. Each frame is also turned, so that the ulcers lie evenly about the centre."""
    study, errors = SyntheticStudy(31, 400, size=SIZE, ulcer_every=12), []
    with FrameScorer(Bundle(bundle.path)) as scorer:
        for index in (lesion[1] for lesion in study.lesions):
            frame, ulcer = study.render(shot := study.shots[index], index), shot.ulcer
            for sign in (1, -1):
                seen = centre(scorer.score(frame[::sign, ::sign].copy()).heat_map)
                errors.append(seen - sign * 224 * np.array([ulcer.x, ulcer.y]))
    return np.abs(np.mean(errors, axis=0))


@pytest.mark.parametrize("shape", [(28, 28), (20, 30)])
def test_a_map_moves_by_parts_of_a_cell_and_keeps_its_mean(shape):
    maps = np.stack([spot(0.1, -0.1, shape), spot(-0.45, 0.45, shape)])
    moved = moved_back(maps, (0.05, -0.02))
    np.testing.assert_allclose(moved[0], spot(0.05, -0.08, shape), atol=0.1)
    np.testing.assert_allclose(moved.mean((1, 2)), maps.mean((1, 2)), atol=1e-6)
    assert moved.dtype == np.float32


def test_a_known_offset_is_found_despite_maps_that_show_nothing_or_something_else():
    def turned(x, y):
        return np.stack([spot(a + 0.03, b - 0.06) for a, b in ((x, y), (y, -x), (-x, -y), (-y, x))])

    useless = [np.zeros((4, 28, 28), np.float32), np.full((4, 28, 28), np.nan, np.float32)]
    maps = [*(turned(x, 0.1) for x in np.linspace(-0.2, 0.25, 7)), np.stack([spot(0.3, 0.3)] * 4), *useless]
    assert dict(offset_of(maps)) == pytest.approx({"x": 0.03, "y": -0.06, "frames": 8}, abs=0.002)
    assert offset_of(maps[1:]) is None


@pytest.mark.parametrize("step", ["calibrate", "tune", "tune on recordings"])
def test_each_step_puts_the_maps_on_the_ulcers(step, float_bundle, calibrated, sets, tmp_path):
    if step == "calibrate":
        assert distance_from_ulcers(float_bundle).min() > 10
        assert "beside the lesion" in hanet("info", float_bundle.path).stdout
    elif step == "tune":
        hanet("tune", float_bundle.path, sets["tune"])
    else:
        write_recordings(tmp_path, (SyntheticStudy(seed, 160, size=SIZE, ulcer_every=12) for seed in (1, 2)))
        hanet("tune", float_bundle.path, tmp_path / "ulcers.csv", "--false-findings-per-hour", 1000)
    measured = calibrated if step == "calibrate" else float_bundle
    assert distance_from_ulcers(measured).max() < 2
    assert "beside the lesion" not in hanet("info", measured.path).stdout


def test_frames_with_no_lesion_give_no_offset(float_bundle, tmp_path):
    SyntheticStudy(4, 120, size=SIZE, ulcer_every=0).write_video(tmp_path / "normal.mp4")
    said = hanet("calibrate", float_bundle.path, tmp_path / "normal.mp4", "--frames", 20).stderr
    assert (Bundle(float_bundle.path).manifest.heat_map_offset, "offset is not measured" in said) == (None, True)


def test_a_study_stores_maps_corrected_by_all_steps_and_no_pass_is_lost(
    bundle, float_bundle, sets, video, study, tmp_path
):
    hanet("verify", bundle.path, sets["verify"], "--precision=fp32")
    bundle.store_heat_map_offset("calibration", Offset(x=0.25, y=0, frames=30))
    bundle.store_heat_map_offset("tune", Offset(x=0.05, y=-0.4, frames=10))
    assert bundle.manifest.heat_map_offset == pytest.approx((0.2, -0.1))
    assert "FP32: verified" in hanet("info", bundle.path).stdout
    hanet("scan", bundle.path, video, "--out", tmp_path / "study")
    index, (_, stored) = (
        Overview.read(scanned := Study(tmp_path / "study")).findings[1].peak_index,
        scanned.key_frame(1),
    )
    with FrameScorer(float_bundle) as scorer:
        plain = scorer.score(list(study)[index]).heat_map
    assert centre(plain) - centre(stored) == pytest.approx((0.2 * 224, -0.1 * 224), abs=8)


@pytest.mark.long
def test_real_maps_are_within_2_pixels_on_other_frames(real_data, tmp_path):
    def ulcers(name):
        return [sample for sample in read_labels(real_data / f"crohnipi/{name}.csv").samples if sample.kind == "lesion"]

    options = ExportOptions(size=224, mask_diameter=246, channels="rgb", fp16=False, **IMAGENET)
    bundle = export_bundle(real_data / "hanet18-whole-field.safetensors", tmp_path / "bundle", options).bundle
    for part, name in (("calibration", "train"), ("tune", "val")):
        drawn = to_measure(ulcers(name))
        fit_heat_map_offset(bundle, part, (prepare(sample.read(), 224) for sample in drawn), len(drawn), SILENT)
    images = (sample.read() for sample in ulcers("test"))
    with FrameScorer(Bundle(bundle.path)) as scorer:
        pairs = ([scorer.score(image[::sign, ::sign].copy()) for sign in (1, -1)] for image in images)
        excess = [np.mean([centre(s.heat_map) for s in pair], 0) for pair in pairs if min(s.score for s in pair) > 0.5]
    assert np.hypot(*np.median(excess, axis=0)) < 2
