import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from tools import SIZE, hanet, hanet_json, snapshot, some_frames, write_images

from hanet.calibration.equalisation import channel_gains, equalised
from hanet.calibration.ranges import Histogram
from hanet.calibration.rounding import ConvFit
from hanet.calibration.sampling import sample_frames
from hanet.edge import Progress, Source
from hanet.edge.backends import cpu_backend
from hanet.edge.bundle.graphs import GraphIndex
from hanet.edge.bundle.int8_rules import problems

FRAMES = some_frames(40)


def test_conditioning_changes_neither_logits_nor_heat_map(exported):
    fp32 = GraphIndex(onnx.load(exported.graph_path("fp32")))
    gains = channel_gains(fp32, FRAMES[:8])
    before, after = (
        cpu_backend().from_graph(g.model, exported.manifest.preprocessing).infer(FRAMES[:4])
        for g in (fp32, equalised(fp32, gains))
    )
    assert gains["conv1"].max() > 1.5
    np.testing.assert_allclose(after.logits, before.logits, atol=0.01)
    assert np.abs(after.cam - before.cam).max() < 0.01 * np.abs(before.cam).max()


def test_a_range_has_nearly_the_least_squared_error_of_any():
    values = np.random.default_rng(0).laplace(size=300_000).astype(np.float32)
    histogram = Histogram()
    histogram.add(values)

    def error(scale):
        return np.mean((np.rint(values / scale).clip(-127, 127) * scale - values) ** 2)

    assert histogram.scale() < np.abs(values).max() / 127
    assert error(histogram.scale()) < 1.02 * min(map(error, np.linspace(0.04, 0.14, 40)))


def test_compensated_rounding_beats_the_nearest_level_and_removes_the_mean_error():
    random = np.random.default_rng(0)
    patches = (
        random.normal(size=(4000, 8)) @ random.normal(size=(8, 144)) + random.normal(2, 0.1, (4000, 144))
    ).astype(np.float32)
    weight = random.normal(size=(6, 16, 3, 3)).astype(np.float32)
    targets = patches @ weight.reshape(6, -1).T + 1
    fit = ConvFit(weight)
    fit.add(patches, targets)
    conv = fit.solve().narrow
    errors = patches @ (conv.integers.reshape(6, -1).T * conv.scales) + conv.bias - targets
    nearest = patches @ (np.rint(weight.reshape(6, -1).T / conv.scales) * conv.scales) + 1 - targets
    assert np.abs(conv.integers).max() <= 63
    assert errors.std() < nearest.std(0).mean() / 3
    assert np.abs(errors.mean(0)).max() < 1e-3


def test_the_log_odds_error_is_reported_on_held_out_frames(calibrated):
    calibration = calibrated.manifest.calibration
    assert (calibration.fitted_frames, calibration.log_odds_error.frames, len(calibration.used.frames)) == (36, 12, 48)
    assert abs(calibration.log_odds_error.shift) < 0.15
    assert 0 < calibration.log_odds_error.deviation < 0.33


def test_a_video_calibrates(float_bundle, tmp_path):
    from hanet.evaluation.synthetic import SyntheticStudy

    SyntheticStudy(3, 200, size=SIZE).write_video(tmp_path / "video.mp4")
    assert hanet_json("calibrate", float_bundle.path, tmp_path / "video.mp4", "--frames", 24)["fitted_frames"] == 18


def test_choosing_frames_takes_the_same_memory_for_five_times_as_many(exported, tmp_path):
    def peak(count):
        source = Source(write_images(tmp_path / f"images-{count}", some_frames(count)))
        tracemalloc.start()
        assert len(sample_frames(source, count, exported.manifest.preprocessing, tmp_path, Progress())) > 0.9 * count
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(200) < 1.5 * peak(40)


NOISE = np.random.default_rng(0).integers(0, 3, (30, SIZE, SIZE, 3), np.uint8)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (FRAMES[:5], "too few frames to calibrate on: 5"),
        (NOISE, "black"),
        (FRAMES[0] + NOISE, "alike"),
        (np.tile(FRAMES[:6], (5, 1, 1, 1)) + NOISE, "alike"),
        (FRAMES // 2, "too dark"),
        (FRAMES // 8, "too dark"),
        ([], "holds no images"),
    ],
)
def test_frames_that_cannot_calibrate_are_refused_and_change_nothing(bundle, images, message, tmp_path):
    before = snapshot(bundle.path)
    assert message in hanet("calibrate", bundle.path, write_images(tmp_path / "images", images), status=2).stderr
    assert snapshot(bundle.path) == before


def set_constant(index, name, value):
    index.constants[name].CopyFrom(numpy_helper.from_array(np.asarray(value), name))


def rewire(index, node, place, tensor):
    index.producer[node].input[place] = tensor


def round_before(index, node, conv):
    for op_type, source, name in (("QuantizeLinear", conv, "x.q"), ("DequantizeLinear", "x.q", "x.dq")):
        index.model.graph.node.append(onnx.helper.make_node(op_type, [source, "maxpool.scale", "maxpool.zero"], [name]))
    rewire(index, node, 0, "x.dq")


BREACHES = {
    "on axis 0": lambda index: setattr(index.producer["layer1.1.conv1.weight.dq"].attribute[0], "i", 1),
    "zero point is uint8": lambda index: set_constant(index, "maxpool.zero", np.uint8(0)),
    "not symmetric": lambda index: set_constant(index, "maxpool.zero", np.int8(3)),
    "finite": lambda index: set_constant(index, "maxpool.scale", np.float32("inf")),
    "positive": lambda index: set_constant(index, "maxpool.scale", np.float32(0)),
    "FP32 numbers": lambda index: set_constant(index, "maxpool.scale", np.float16(1)),
    "one scale for the whole": lambda index: set_constant(index, "maxpool.scale", np.ones(64, np.float32)),
    "explicit zero point": lambda index: index.producer["maxpool.q"].input.pop(),
    "bias in float": lambda index: set_constant(index, "conv1.bias", np.zeros(64, np.int32)),
    "both of its inputs": lambda index: rewire(index, "layer1.0.conv1", 0, "maxpool"),
    "skip input": lambda index: rewire(index, "layer1.1.add", 1, "layer1.0.out"),
    "relu has Q/DQ between": lambda index: round_before(index, "relu", "conv1"),
    "add has Q/DQ between": lambda index: round_before(index, "layer1.1.add", "layer1.1.conv2"),
    "straight into a Cast": lambda index: rewire(index, "input.planar", 0, "frame"),
}


@pytest.mark.parametrize("message", BREACHES)
def test_the_rules_catch_each_kind_of_wrong_graph(calibrated, message):
    model = onnx.load(calibrated.graph_path("int8"))
    assert problems(model) == []
    BREACHES[message](GraphIndex(model))
    assert any(message in problem for problem in problems(model))


def test_the_darkness_floor_can_be_set(float_bundle, tmp_path):
    command = "calibrate", float_bundle.path, write_images(tmp_path / "images", FRAMES // 2), "--darkness-floor"
    assert "it takes 90. " in hanet(*command, 90, status=2).stderr
    assert "from 0 to 255" in hanet(*command, 300, status=2).stderr
    assert "Calibrated INT8" in hanet(*command, 30).stdout
