"""The gate and the repair, on real engines."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from tools import damage, hanet, hanet_json, snapshot

from hanet.calibration.equalisation import equalised, stored_gains
from hanet.calibration.scheme import Scheme, layers
from hanet.edge import Bundle, Crop, Monitor, Reading, Source, choose_engine
from hanet.edge.backends import get_backend
from hanet.edge.bundle.graphs import GraphIndex
from hanet.edge.bundle.int8_rules import problems
from hanet.edge.bundle.model import Preprocessing
from hanet.evaluation import read_labels


def test_a_good_engine_passes_and_its_verdict_is_stored(bundle, sets):
    result = hanet_json("verify", bundle.path, sets["verify"], "--backend", "openvino")
    assert (result["verdict"], result["precision"], result["counts"]) == (
        "pass",
        "int8",
        {"ulcer": 64, "normal": 64, "other": 0},
    )
    assert result["reference"]["sensitivity, area under 1%"]["value"] is not None
    spec = choose_engine(Bundle(bundle.path), "openvino", "int8")
    assert spec.standing(0.5) == "verified"
    record = json.loads(Path(result["record_json"]).read_text())
    assert (record["verdict"], record["verifications"][0]["engine_sha256"]) == ("pass", spec.built().sha256)


def test_calibration_frames_are_recognised_whatever_they_are_called(bundle, sets, tmp_path):
    for number, sample in enumerate(read_labels(sets["calibration"]).samples):
        (tmp_path / "renamed" / sample.label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample.read()).save(tmp_path / "renamed" / sample.label / f"x{number}.png")
    before = snapshot(bundle.path)
    assert (
        "48 frames of renamed were used to calibrate"
        in hanet("verify", bundle.path, tmp_path / "renamed", status=2).stderr
    )
    assert snapshot(bundle.path) == before


def test_other_frames_of_a_tuned_case_are_refused(bundle, sets, tmp_path):
    hanet("tune", bundle.path, sets["tune"])
    (labels := tmp_path / "labels.csv").write_text(
        sets["verify"].read_text().replace("synthetic-13-2", "SYNTHETIC-12-0")
    )
    refused = hanet("verify", bundle.path, labels, "--root", sets["verify"].parent, status=2)
    assert "1 cases of labels.csv were used to tune: SYNTHETIC-12-0" in refused.stderr


@pytest.mark.parametrize(("prefix", "refused"), [("abc_", True), ("abc-frame", True), ("frame_", False), ("", False)])
def test_frames_of_a_tuned_video_are_refused_by_their_names(prefix, refused, bundle, sets, tmp_path):
    for number, sample in enumerate(read_labels(sets["verify"]).samples[:32]):
        (folder := tmp_path / ("tune" if number < 16 else "verify") / sample.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(sample.path, folder / f"{prefix}{number}.jpg")
    hanet("tune", bundle.path, tmp_path / "tune")
    said = hanet("verify", bundle.path, tmp_path / "verify", status=2 if refused else 1).stderr
    assert ("share a video's prefix with frames that were used to tune: abc" in said) == refused
    assert "abc" not in re.sub(r"[0-9a-f]{12,}", "", (bundle.path / "manifest.json").read_text())


def test_a_crop_is_gated_and_recorded_and_a_run_with_another_is_unverified(bundle, sets, video, tmp_path):
    result = hanet_json("verify", bundle.path, sets["verify"], "--precision=fp32", "--crop=2,2,92,92")
    assert result["crop"] == "2,2,92,92"
    assert "cropped to 2,2,92,92" in Path(result["record_html"]).read_text()
    assert "reaches outside" in hanet("verify", bundle.path, sets["verify"], "--crop=9,9,92,92", status=2).stderr
    for name, crop in (("same", Crop(2, 2, 92, 92)), ("other", Crop(0, 0, 48, 48))):
        monitor = Monitor(
            Bundle(bundle.path), Source(video), tmp_path / name, realtime=False, reading=Reading(crop=crop)
        )
        monitor.stop()
        start, *_ = monitor.events()
        assert (start.crop, "unverified" in start.warnings) == (str(crop), name == "other")


def test_looser_criteria_do_not_erase_a_failure_unless_that_is_meant(bundle, sets):
    damage(bundle, "conv1.weight_scales", 0.01)
    hanet("verify", bundle.path, sets["verify"], status=1)
    loose = "verify", bundle.path, sets["verify"], "--max-ulcer-loss=0.5", "--min-specificity=0.1"
    assert "--max-ulcer-loss from 0.03 to 0.5" in hanet(*loose, status=2).stderr
    assert choose_engine(Bundle(bundle.path), "openvino", "int8").standing(0.5) == "failed verification"
    assert hanet_json(*loose, "--loosen-criteria", "--precision=fp32")["limits"]["ulcers"] == 0.5
    manifest = Bundle(bundle.path).manifest
    assert (manifest.criteria.min_specificity, len(manifest.loosened), len(manifest.verdicts)) == (0.1, 2, 1)


def test_a_few_frames_are_inconclusive_and_swapped_labels_fail(bundle, sets, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("\n".join(sets["verify"].read_text().splitlines()[:17]))
    assert (
        hanet_json("verify", bundle.path, labels, "--root", sets["verify"].parent, status=1)["verdict"]
        == "inconclusive"
    )
    swapped = hanet_json("verify", bundle.path, sets["verify"], "--ulcer=normal", "--normal=ulcer", status=1)
    assert "inverted" in swapped["reasons"][0]
    assert choose_engine(Bundle(bundle.path), "torch", "fp32").standing(0.5) == "failed verification"
    hanet("verify", bundle.path, sets["verify"])
    assert choose_engine(Bundle(bundle.path), "torch", "fp32").standing(0.5) == "unverified"


def test_an_unreadable_frame_stops_the_gate_and_names_its_row(bundle, sets, tmp_path):
    folder = shutil.copytree(sets["verify"].parent, tmp_path / "set")
    (folder / "frames/00003.jpg").write_text("junk")
    assert "row 5: 00003.jpg is not an image" in hanet("verify", bundle.path, folder / "labels.csv", status=2).stderr


def test_lost_frames_are_shown_by_name_and_picture_and_names_stay_text(bundle, sets, tmp_path):
    damage(bundle, "fc.weight", -1)
    folder = shutil.copytree(sets["verify"].parent, tmp_path / "set")
    (folder / "frames").rename(folder / "<script>")
    (folder / "labels.csv").write_text(sets["verify"].read_text().replace("frames/", "<script>/"))
    result = hanet_json("verify", bundle.path, folder / "labels.csv", status=1)
    page = Path(result["record_html"]).read_text()
    assert len(result["lost_frames"]) == result["losses"]["ulcers_lost"] == page.count("data:image/jpeg") > 2
    assert f"&lt;script&gt;/{result['lost_frames'][0]['name']}" in page
    assert "<script>" not in page
    assert "not a certified medical device" in page


@pytest.mark.parametrize(
    ("constant", "factor", "layer"),
    [("conv1.weight_scales", 0.01, "conv1"), ("layer1.1.out.scale", 0.03, "layer2.0.conv1")],
)
def test_a_damaged_layer_fails_the_gate_and_repair_finds_it(bundle, sets, constant, factor, layer):
    damage(bundle, constant, factor)
    assert hanet_json("verify", bundle.path, sets["verify"], status=1)["verdict"] == "fail"
    assert choose_engine(Bundle(bundle.path)).precision != "int8"
    assert "were used to verify" in hanet("calibrate", bundle.path, "--repair", sets["verify"], status=2).stderr
    assert hanet_json("calibrate", bundle.path, "--repair", sets["tune"])["float_layers"] == [layer]
    assert hanet_json("verify", bundle.path, sets["verify"])["verdict"] == "pass"
    assert "were used to calibrate" in hanet("verify", bundle.path, sets["tune"], status=2).stderr
    in_float = 1 if layer == "conv1" else 2
    assert hanet_json("build", bundle.path, "--backend=tensorrt-rtx")["convolutions"] == {
        "int8": 21 - in_float,
        "fp32": in_float,
    }
    assert hanet_json("verify", bundle.path, sets["verify"], "--backend=onnxruntime")["verdict"] == "pass"


def test_a_graph_within_the_limits_is_left_alone(bundle, sets):
    before = bundle.graph("int8").sha256
    assert hanet_json("calibrate", bundle.path, "--repair", sets["tune"])["graph_sha256"] == before


def test_any_layer_can_be_kept_in_float_and_all_of_them_give_fp32_back(calibrated):
    fp32, int8 = (GraphIndex(onnx.load(calibrated.graph_path(precision))) for precision in ("fp32", "int8"))
    base, scheme = equalised(fp32, stored_gains(int8.model)), Scheme.read(int8)
    assert scheme.graph(base) == int8.model
    for layer in layers(base):
        assert problems(scheme.without(base, [layer]).graph(base), [layer]) == [], layer
    frames = np.random.default_rng(0).integers(0, 256, (1, 96, 96, 3), np.uint8)
    exact, back = (
        get_backend("onnxruntime").from_graph(m, Preprocessing(size=96, mask_diameter=84)).infer(frames)
        for m in (fp32.model, scheme.without(base, layers(base)).graph(base))
    )
    np.testing.assert_allclose(back.logits, exact.logits, atol=0.01)


def test_the_verdict_says_how_good_the_engine_is_and_fails_below_a_floor(float_bundle, sets):
    command = "verify", float_bundle.path, sets["verify"], "--threshold", 1e-6
    result = hanet_json(*command, status=1)
    assert (result["false_flags_per_hour"], result["compared_with_itself"]) == (7200, True)
    assert result["reasons"] == ["the specificity is 0.0000, below --min-specificity 0.5"]
    assert result["engine"]["sensitivity"] == {"value": 1, "low": pytest.approx(0.025 ** (1 / 64)), "high": 1}
    assert all(each["low"] < each["high"] for each in result["engine"].values() if each["value"] is not None)
    assert {(each["value"] or 0, each["low"]) for each in result["difference"].values()} == {(0, None)}
    for said in (hanet(*command, status=1).stdout, Path(result["record_html"]).read_text()):
        assert "float-bundle on labels.csv: sensitivity 1.0000 (0.9440 to 1.0000)" in said
        assert ("7200 false flags an hour" in said, "only compared with itself" in said) == (True, True)
    for threshold, standing in ((1e-6, "failed verification"), (0.5, "unverified")):  # It is the threshold's fault.
        assert choose_engine(Bundle(float_bundle.path), "onnxruntime", "fp32").standing(threshold) == standing
    assert "below --min-sensitivity 0.8" in hanet(*command, "--threshold", 1, status=1).stdout
    assert "expected a share" in hanet(*command, "--min-sensitivity", 90, status=2).stderr
