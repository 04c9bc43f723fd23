"""Segmenters and detectors."""

import io
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from pointing import OPTIONS, SIDE, Model, spotted, write_detector, write_segmenter
from scipy.special import expit, softmax
from tools import SIZE, hanet, hanet_json, some_frames, write_images
from torchvision.ops import batched_nms, box_convert, nms

from hanet.edge import Bundle, FrameScorer, Study, prepare
from hanet.edge.backends.batch_axis import with_batch_axis
from hanet.edge.bundle.graphs import GraphIndex
from hanet.edge.bundle.int8_rules import convolution_precisions
from hanet.edge.core.errors import is_installed
from hanet.edge.web.gallery import FrameGallery

FRAME, MASK = spotted(spotted(some_frames(1)[0], 25, 60, 9)[0], 66, 36, 13)


def their_output(path):
    planar = prepare(FRAME, SIDE).transpose(2, 0, 1)[None] / np.float32(255)
    return onnxruntime.InferenceSession(path).run(None, {"picture": planar})[0][0]


def scored(path, *options, backend="auto"):
    hanet("export", path, *options, "--out", path.with_name("bundle"))
    with FrameScorer(Bundle(path.with_name("bundle")), backend=backend) as scorer:
        return scorer.score(FRAME)


@pytest.mark.parametrize(
    ("gains", "ending", "probability"),
    [
        ([1.5], [], lambda mask: expit(mask[0])),
        ([1.5], [("Sigmoid", {}), ("Transpose", {"perm": [0, 2, 3, 1]})], lambda mask: mask[..., 0]),
        ([1.5], [("Squeeze", {}, [1])], expit),
        ([-1, 0.5], [], lambda mask: softmax(mask, 0)[1]),
        ([-1, 0.5], [("Softmax", {"axis": 1})], lambda mask: mask[1]),
    ],
)
def test_a_mask_is_its_frameworks_own(gains, ending, probability, tmp_path):
    model = Model()
    x = model.planes(model.blue(), *gains)
    for kind, attributes, *inputs in ending:
        x = model.op(kind, x, *inputs, **attributes)
    path, classes = model.save(tmp_path / "m.onnx", x), ",".join(["background", "bleeding"][-len(gains) :])
    got = scored(path, "--output=mask", "--preprocessing=0-1", "--classes", classes, "--flag=bleeding")
    theirs = probability(their_output(path))
    np.testing.assert_allclose(got.heat_map, theirs, atol=1e-4)
    assert (got.score, got.label) == (pytest.approx(theirs.max(), abs=1e-4), "bleeding")
    assert 0 < got.region.sum() == (got.region & (theirs > 0.5)).sum() == (theirs > 0.5).sum()


def test_a_mask_of_a_stretched_picture_is_squared_again(tmp_path):
    model = Model((48, SIDE))
    got = scored(model.save(tmp_path / "m.onnx", model.planes(model.blue(2), 1.5)), "--output=mask", *OPTIONS)
    assert [got.region[y * SIDE // SIZE, x * SIDE // SIZE] for x, y in ((66, 36), (25, 60), (25, 25))] == [1, 1, 0]


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(("listed", "classes"), [(False, 1), (True, 1), (False, 2)])
def test_boxes_are_those_that_suppression_leaves_in_each_class(listed, classes, backend, tmp_path):
    got = scored(path := write_detector(tmp_path / "m.onnx", listed, ("bleeding", "polyp")[:classes]), backend=backend)
    rows = torch.from_numpy(their_output(path) if listed else their_output(path).T)
    boxes = rows[:, :4] if listed else box_convert(rows[:, :4], "cxcywh", "xyxy")
    scores, labels = rows[:, 4 : 4 + classes].max(1)
    kept, theirs = (range(8) if listed else batched_nms(boxes, scores, labels, 0.7)[:10]), np.zeros((SIDE, SIDE))
    assert classes == 1 or kept.tolist() != nms(boxes, scores, 0.7)[:10].tolist()
    assert listed or list(kept) != scores.argsort(descending=True)[:10].tolist()
    for box, score in zip(boxes[kept].numpy(), scores[kept].numpy(), strict=True):
        left, top, right, bottom = np.floor(box + 0.5).astype(int).clip(0)
        theirs[top:bottom, left:right] = theirs[top:bottom, left:right].clip(score)
    np.testing.assert_allclose(got.heat_map, theirs, atol=1e-4)
    assert got.score == pytest.approx(float(scores.max()), abs=1e-4)
    np.testing.assert_array_equal(got.region, theirs > 0.25)


def test_a_detector_is_deployed_with_its_decoding_in_float(spots, tmp_path):
    parts = [word for part, path in spots.items() for word in (f"--{part}", path)]
    done = hanet_json(
        "deploy", write_detector(tmp_path / "m.onnx"), *parts, "--frames=24", "--sensitivity=1", "--out", tmp_path / "b"
    )
    bundle, moved = Bundle(tmp_path / "b"), done["verifications"][0]["localisation"]
    assert (done["verdict"], done["precision"], bundle.manifest.heat_map_offset) == ("pass", "int8", None)
    assert (moved["region_frames"] >= 34, moved["median_overlap"] > 0.8, moved["median_shift"] < 0.02) == (1, 1, 1)
    int8, fp16 = (GraphIndex(onnx.load(bundle.graph_path(precision))) for precision in ("int8", "fp16"))
    assert sorted(convolution_precisions(int8).values()) == ["fp32", "int8", "int8", "int8"]
    assert sorted(convolution_precisions(fp16).values()) == ["fp16", "fp16", "fp16", "fp32"]
    assert with_batch_axis(int8.model).graph.input[0].type.tensor_type.shape.dim[0].dim_param
    if is_installed("tensorrt_rtx"):
        built = hanet_json("build", bundle.path, "--backend=tensorrt-rtx", "--precision=int8")
        assert built["convolutions"]["int8"] == 3


def test_the_gate_says_where_a_segmenter_points_and_a_study_shows_its_region(segmenter, spots, tmp_path):
    said = hanet("verify", segmenter.path, spots["verify"]).stdout
    assert re.search(
        r"peak lies on the lesion in 1\.000 \(0\.9\d+ to 1\.000\) of 40 frames, where chance gives 0\.0", said
    )
    assert ("sensitivity, area over 5%" in said, "regions overlap the reference's by" in said) == (True, True)
    hanet("scan", segmenter.path, write_images(tmp_path / "frames", [FRAME]), "--out", tmp_path / "study")
    with FrameScorer(segmenter) as scorer:
        np.testing.assert_array_equal(Study(tmp_path / "study").key_frame(1)[1], scorer.score(FRAME).region)
    line = np.array(Image.open(io.BytesIO(FrameGallery(Study(tmp_path / "study"), None).outline(0))))
    y, x = (np.argwhere(line > 8).T + 0.5) * SIZE / len(line) - 0.5
    assert np.minimum(abs(np.hypot(x - 66, y - 36) - 13), abs(np.hypot(x - 25, y - 60) - 9)).max() < 3


def hard_mask(path):
    model = Model()
    return model.save(path, model.op("Cast", model.op("Greater", model.planes(model.blue(), 1), 0.0), to=1))


def as_yolov5(path):
    model = Model()
    return model.save(path, model.op("Reshape", model.planes(model.blue(), *[1] * 6), [1, -1, 6]))


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (hard_mask, ["--output=mask"], "its mask ends in Greater"),
        (hard_mask, [], "add --output mask or --output boxes"),
        (hard_mask, ["--output=points"], "choose from mask, boxes"),
        (as_yolov5, ["--output=boxes"], "1 x 4096 x 6, and Ultralytics' boxes are"),
        (as_yolov5, ["--output=mask"], "a mask has the picture's shape"),
        (lambda path: write_detector(path, task="pose"), [], "task is pose"),
    ],
)
def test_any_other_output_is_refused_by_name(write, options, message, tmp_path):
    assert (
        message
        in hanet("export", write(tmp_path / "m.onnx"), *options, *OPTIONS, "--out", tmp_path / "b", status=2).stderr
    )


def test_a_segmenter_is_not_taken_to_find_ulcers(tmp_path):
    command = "export", write_segmenter(tmp_path / "m.onnx"), "--output=mask", "--preprocessing=0-1"
    assert "give --classes" in hanet(*command, "--out", tmp_path / "b", status=2).stderr
