"""A model runs as it was trained, or not at all: its settings are stated, recorded or measured, and then tried."""

import json
import shutil

import numpy as np
import onnx
import PIL.Image
import pytest
import timm
import torch
from onnx import helper, numpy_helper
from safetensors.torch import load_file, save_file
from scipy.special import expit
from tools import SIZE, hanet, hanet_json, some_frames, write_images

from hanet.edge import Bundle, CheckFailedError, FrameScorer, HanetError, Progress
from hanet.evaluation import read_labels
from hanet.export import ExportOptions, export_bundle
from hanet.export.configs import probed
from hanet.export.evidence import Evidence
from hanet.export.exporter import Exporter
from hanet.export.onnx_file import plain_graph

FRAMES = some_frames(4)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
WEIGHTS = np.array([1.0, -2.0, 0.5])
VIT = {"model_type": "vit", "id2label": {"0": "ulcer", "1": "normal"}}
SYMMETRIC = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": SIZE}


def write_linear(path, metadata=None, *, gain=1.0, sides=(SIZE, SIZE), dtype=np.float32, pool=None):
    """Its second logit is a weighted sum of the channels' means."""
    pooling = helper.make_node("AveragePool" if pool else "GlobalAveragePool", ["x"], ["means"], **pool or {})
    head = helper.make_node("Flatten", ["means"], ["row"]), helper.make_node("Gemm", ["row", "w"], ["y"], transB=1)
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    given, made = (helper.make_tensor_value_info(*each) for each in (("x", kind, [1, 3, *sides]), ("y", kind, [1, 2])))
    weights = numpy_helper.from_array(np.array([0 * WEIGHTS, gain * WEIGHTS], dtype), "w")
    graph = helper.make_graph([pooling, *head], "linear", [given], [made], [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def linear_scores(pixels):
    return expit(pixels.mean((1, 2)) @ WEIGHTS)


def scored(model, out, backend="onnxruntime", **options):
    with FrameScorer(export_bundle(model, out, ExportOptions(**options)).bundle, backend=backend) as scorer:
        return [scorer.score(frame) for frame in FRAMES]


def settled(model, *sets, **options):
    return Exporter(model, ExportOptions(**options), Progress()).settle(Evidence([read_labels(each) for each in sets]))


@pytest.mark.parametrize(
    ("metadata", "gain", "pixels"),
    [
        ({"author": "Ultralytics", "task": "classify", "imgsz": f"[{SIZE}, {SIZE}]"}, 1, FRAMES / 255),
        ({"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}, 0.01, FRAMES[..., ::-1]),
        ({"image.nominalpixelrange": "normalized_1_1"}, 1, FRAMES / 127.5 - 1),
    ],
)
def test_an_onnx_files_metadata_is_followed(metadata, gain, pixels, tmp_path):
    results = scored(write_linear(tmp_path / "model.onnx", metadata, gain=gain), tmp_path / "bundle")
    assert [result.score for result in results] == pytest.approx(linear_scores(pixels * gain), abs=1e-3)
    assert Bundle(tmp_path / "bundle").manifest.origins["normalisation"] == "recorded"


@pytest.mark.parametrize(("place", "given"), [("model.onnx",) * 2, ("onnx/model.onnx",) * 2, ("model.onnx", "")])
def test_the_json_files_beside_an_onnx_file_give_its_normalisation_and_class_order(place, given, tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "config.json").write_text(json.dumps(VIT))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SYMMETRIC))
    write_linear(tmp_path / place)
    scores = [result.score for result in scored(tmp_path / given, tmp_path / "bundle")]
    assert scores == pytest.approx(1 - linear_scores(FRAMES / 127.5 - 1), abs=1e-3)


@pytest.mark.parametrize(
    ("metadata", "view", "message", "cure"),
    [
        ({}, {}, "not record its normalisation: .* most likely `--preprocessing imagenet`", "0-1"),
        ({"Image.NominalPixelRange": "NominalRange_16_235"}, {}, "NominalRange_16_235", "0-255"),
        ({"Image.ColorSpaceGamma": "Linear"}, SYMMETRIC, "ColorSpaceGamma as Linear", "0-1"),
        ({}, SYMMETRIC | {"do_color_quantize": True}, "do_color_quantize", "0-1"),
        ({}, SYMMETRIC | {"size": 128, "crop_size": SIZE}, f"crop to 75% .* --size {SIZE}", None),
    ],
)
def test_what_is_not_recorded_or_cannot_be_reproduced_is_refused_until_it_is_stated(
    metadata, view, message, cure, tmp_path
):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(view))
    with pytest.raises(HanetError, match=message):
        settled(path := write_linear(tmp_path / "model.onnx", metadata))
    found = settled(path, preprocessing=cure, size=SIZE)
    assert (found.view.channels, found.view.mask_diameter, found.origins["mask"]) == ("rgb", 0, "default")


def test_a_graph_that_normalises_its_input_is_offered_0_to_1(tmp_path):
    model = onnx.load(path := write_linear(tmp_path / "model.onnx"))
    model.graph.node[0].input[0] = "centred"
    model.graph.node.insert(0, helper.make_node("Sub", ["x", "mean"], ["centred"]))
    model.graph.initializer.append(numpy_helper.from_array(MEAN.astype("f4").reshape(3, 1, 1), "mean"))
    onnx.save(model, path)
    assert "most likely `--preprocessing 0-1`" in hanet("export", path, "--out", tmp_path / "b", status=2).stderr


@pytest.mark.parametrize(
    "form",
    [
        {"dtype": np.float16},
        {"sides": (64, SIZE)},
        {"pool": {"kernel_shape": [1280] * 2, "strides": [1280] * 2, "ceil_mode": 1}},
    ],
    ids=["FP16", "not square", "a kernel larger than its map"],
)
def test_the_forms_that_users_have_run_in_openvino_with_a_heat_map(form, tmp_path):
    results = scored(write_linear(tmp_path / "m.onnx", **form), tmp_path / "bundle", "openvino", preprocessing="0-1")
    assert [result.score for result in results] == pytest.approx(linear_scores(FRAMES / 255), abs=2e-3)
    assert expit(results[0].heat_map.mean()) == pytest.approx(results[0].score, abs=1e-3)
    assert results[0].heat_map.shape == (SIZE, SIZE)


def test_a_bundle_has_the_users_name_and_never_the_files(tmp_path):
    command = "export", write_linear(tmp_path / "Jane Doe.onnx"), "--preprocessing=0-1", "--out"
    assert "Model: Ileum 2.1." in hanet(*command, tmp_path / "a", "--name=Ileum", "--model-version=2.1").stdout
    assert hanet_json("info", tmp_path / "a")["model"] == "Ileum 2.1"
    unnamed = hanet_json(*command, tmp_path / "b")
    assert unnamed["network"]["name"] == f"ONNX model {unnamed['checkpoint_sha256'][:8]}"
    assert "one line" in hanet(*command, tmp_path / "c", "--name=two\nlines", status=2).stderr


@pytest.mark.integration
def test_the_processors_of_transformers_are_probed():
    import transformers

    def probe(processor):
        return probed(
            lambda picture: processor(PIL.Image.fromarray(picture), return_tensors="pt").pixel_values[0].numpy()
        )

    square = {"height": 64, "width": 64}
    known, _ = probe(transformers.MobileViTImageProcessor(size={"shortest_edge": 64}, crop_size=square))
    assert known == {"normalisation": ((0, 0, 0), (1, 1, 1)), "channels": "bgr", "size": 64}
    known, shape = probe(transformers.ViTImageProcessor(size={"height": 64, "width": 96}))
    assert (known["normalisation"], known["size"], shape) == (((0.5,) * 3,) * 2, 96, (64, 96))
    assert "crop to 88%" in str(probe(transformers.ConvNextImageProcessor(size={"shortest_edge": 224}))[0]["size"])


def test_a_timm_folder_that_crops_or_holds_two_networks_is_refused(tmp_path):
    save_file(timm.create_model("test_resnet", num_classes=2).state_dict(), tmp_path / "model.safetensors")
    view = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.875}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": view}))
    with pytest.raises(HanetError, match=r"centre crop to 88% .* --size 64"):
        settled(tmp_path)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "model_ema.safetensors")
    with pytest.raises(HanetError, match=r"most likely --state-dict model\.safetensors"):
        settled(tmp_path, size=64)
    assert settled(tmp_path, size=64, state_dict="model_ema.safetensors").view.std == (0.25,) * 3


@pytest.fixture
def bare(checkpoint, tmp_path):
    save_file(load_file(checkpoint), tmp_path / "bare.safetensors")
    return tmp_path / "bare.safetensors"


def test_a_checkpoints_preprocessing_is_measured_with_no_labels_though_it_is_for_bgr(bare, exported, sets, tmp_path):
    assert "give --check DATA" in hanet("export", bare, "--out", tmp_path / "bundle", status=2).stderr
    weights = load_file(bare)
    save_file(weights | {"conv1.weight": weights["conv1.weight"].flip(1)}, bare)
    done = hanet("export", bare, "--check", sets["verify"].parent / "frames", "--out", tmp_path / "bundle")
    found, own = Bundle(tmp_path / "bundle").manifest, exported.manifest.preprocessing
    assert found.preprocessing == own.model_copy(
        update={"channels": "bgr", "mean": own.mean[::-1], "std": own.std[::-1]}
    )
    assert set(found.origins.values()) == {"measured"}
    assert all(said in done.stderr for said in ("Found --mean", "times as far", "mask hides"))
    assert f"size: {SIZE} pixels (measured)" in done.stdout


def test_frozen_statistics_and_another_cameras_frames_are_asked_about(bare, sets, tmp_path):
    other = write_images(tmp_path / "other", np.random.default_rng(0).integers(0, 256, (16, 64, 64, 3), np.uint8))
    with pytest.raises(HanetError, match=r"fit no usual setting .* most likely `--"):
        settled(bare, other, size=SIZE)
    weights = load_file(bare)
    save_file({name: torch.ones_like(t) if name.endswith("_var") else t for name, t in weights.items()}, bare)
    with pytest.raises(HanetError, match="frozen"):
        settled(bare, sets["tune"].parent / "frames", size=SIZE)


def write_form(exported, path, front=(), reverse=False):
    """The synthetic model as ONNX, behind steps that are each an operator and its constant."""
    model = plain_graph(exported)
    model.graph.input[0].name = x = "picture"
    steps = [*front, ("Mul", np.float32(1))]
    for place, (operator, value) in enumerate(steps):
        made = "input" if place == len(front) else f"front{place}"
        axis = {"axis": 1} if operator == "Gather" else {}
        model.graph.node.insert(place, helper.make_node(operator, [x, f"constant{place}"], [x := made], **axis))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"constant{place}"))
    if reverse:
        model.graph.node.append(helper.make_node("Neg", ["logits"], ["output"]))
        model.graph.output[0].name = "output"
    onnx.save(model, path)
    return path


INSIDE = [("Sub", MEAN.astype("f4").reshape(3, 1, 1)), ("Div", STD.astype("f4").reshape(3, 1, 1))]
MASK = f"--mask-diameter={SIZE * 7 // 8}"


@pytest.mark.parametrize(
    ("form", "status", "message"),
    [
        ({"front": [("Div", np.float32(255)), *INSIDE]}, 1, "`--preprocessing 0-255` scores clearly better"),
        ({"front": [("Gather", [2, 1, 0])]}, 1, "--channels bgr` scores clearly better"),
        ({"reverse": True}, 2, "the labels contradict the default"),
        ({"front": [("Mul", np.float32(0))]}, 1, "every frame scores alike"),
    ],
    ids=["0 to 255", "BGR", "classes reversed", "constant"],
)
def test_deploy_refuses_a_wrong_statement_about_a_model_or_a_bundle(form, status, message, exported, sets, tmp_path):
    given = write_form(exported, tmp_path / "model.onnx", **form), "--preprocessing=imagenet", MASK
    parts = "--tune", sets["tune"], "--verify", sets["verify"], "--precision=fp32"
    assert message in hanet("deploy", *given, *parts, "--out", tmp_path / "bundle", status=status).stderr
    hanet("export", *given, "--no-fp16", "--out", tmp_path / "bundle")
    said = hanet("deploy", tmp_path / "bundle", *parts, status=1).stderr
    assert (message if status == 1 else "classes swapped") in said
    assert Bundle(tmp_path / "bundle").manifest.threshold is None


def test_expect_holds_a_model_to_its_own_pipeline_and_names_what_differs(exported, sets, tmp_path):
    samples = read_labels(sets["tune"]).samples[::6]
    large = [np.asarray(PIL.Image.fromarray(sample.read()).resize((150, 150))) for sample in samples]
    write_images(tmp_path / "frames", large)
    with FrameScorer(exported, precision="fp32") as scorer:
        scores = [scorer.score(np.asarray(PIL.Image.fromarray(each).resize((SIZE, SIZE)))).score for each in large]
    rows = [f"{place}.png;" + f"{score:.4f}".replace(".", ",") for place, score in enumerate(scores)]
    (table := tmp_path / "scores.csv").write_text("\n".join(["Our pipeline", "File;Score", *rows]))
    model, stated = write_form(exported, tmp_path / "m.onnx", INSIDE, reverse=True), {"expect": table}
    with pytest.raises(CheckFailedError, match=r"With `--ulcer-index 0 --preprocessing 0-1.*` it does"):
        settled(model, preprocessing="symmetric", mask_diameter=SIZE * 7 // 8, **stated)
    options = "--preprocessing=0-1", "--ulcer-index=0", MASK, "--expect", table, "--out", tmp_path / "bundle"
    assert f"It reproduces {len(rows)} scores" in hanet("export", model, *options).stdout
    table.write_text("file,prob_ulcer\n0.png,0.5\n1.png,0.5")
    with pytest.raises(HanetError, match="proves nothing"):
        settled(write_linear(tmp_path / "flat.onnx", gain=0.01), preprocessing="0-1", **stated)
    table.write_text("file,score\n0.png,3.2")
    with pytest.raises(HanetError, match=r"row 2: the score is '3\.2'"):
        settled(model, **stated)
