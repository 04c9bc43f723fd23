"""Models that are not ours: each scores as its own framework does, and goes through every step."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import load_file, save_file
from scipy.special import expit, softmax
from tools import SIZE, hanet, hanet_events, hanet_json, hanet_without, some_frames, write_images, write_three_classes

from hanet.calibration import calibrate
from hanet.edge import Bundle, FrameScorer, HanetError, Progress, choose_engine
from hanet.edge.backends import get_backend, runtimes
from hanet.edge.backends.batch_axis import with_batch_axis
from hanet.edge.backends.onnxruntime import OnnxRuntimeEngine
from hanet.edge.bundle.graphs import GraphBuilder, GraphIndex
from hanet.edge.core import machine
from hanet.evaluation import read_labels
from hanet.export import ExportOptions, export_bundle
from hanet.export.torch_models import by_architecture

FRAMES = some_frames(4)
PLANAR = ((FRAMES / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2).astype(np.float32)
CLASSES = ["normal", "bleed", "polyp", "ulcer"]


def write_onnx(path, *, last=False, batch="N", opset=13, ending=None, outputs=4, metadata=None, **saving):
    """A stem, a depthwise convolution, SiLU, squeeze-and-excitation, a grouped convolution, a skip and a head."""
    random, nodes, constants = np.random.default_rng(0), [], []

    def node(op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else f"/c/{len(constants) + n}" for n, each in enumerate(inputs)]
        arrays = [(name, each) for name, each in zip(names, inputs, strict=True) if not isinstance(each, str)]
        constants.extend(numpy_helper.from_array(each, f"{len(nodes)}{name}") for name, each in arrays)
        names = [
            name if isinstance(each, str) else f"{len(nodes)}{name}" for name, each in zip(names, inputs, strict=True)
        ]
        nodes.append(helper.make_node(op_type, names, [f"/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weights(*shape):
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    x = node("Transpose", "picture", perm=[0, 3, 1, 2]) if last else "picture"
    skip = node("Relu", node("Conv", x, weights(32, 3, 4, 4), strides=[4, 4]))
    x = node("Conv", skip, weights(32, 1, 3, 3), group=32, auto_pad="SAME_UPPER")
    x = node("Mul", x, node("Sigmoid", x))
    x = node("Mul", x, node("Sigmoid", node("Conv", node("GlobalAveragePool", x), weights(32, 32, 1, 1))))
    x = node("Add", skip, node("Conv", x, weights(32, 16, 1, 1), group=2))
    x = node("MatMul", node("Flatten", node("GlobalAveragePool", x)), weights(outputs, 32).T * 3)
    x = node(ending, x) if ending else x
    shape = [batch, SIZE, SIZE, 3] if last else [batch, 3, SIZE, SIZE]
    given, made = (
        helper.make_tensor_value_info("picture", 1, shape),
        helper.make_tensor_value_info(x, 1, [batch, outputs]),
    )
    graph = helper.make_graph(nodes, "theirs", [given], [made], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path, **saving)
    return path


def own_outputs(path, last=False):
    session = onnxruntime.InferenceSession(path)
    pictures = PLANAR.transpose(0, 2, 3, 1) if last else PLANAR
    return np.concatenate([session.run(None, {"picture": picture[None].copy()})[0] for picture in pictures])


def assert_takes_batches(bundle, precision="fp32"):
    """As TensorRT's builder gets it."""
    (options := runtimes.session_options()).add_session_config_entry("session.disable_quant_qdq", "1")
    alone = OnnxRuntimeEngine(
        runtimes.session(str(path := bundle.graph_path(precision)), options), bundle.manifest.preprocessing
    )
    logits, cam = runtimes.session(with_batch_axis(onnx.load(path)).SerializeToString(), options).run(
        None, {"frame": FRAMES}
    )
    np.testing.assert_allclose(logits, alone.infer(FRAMES).logits, atol=2e-3)
    np.testing.assert_allclose(cam, alone.infer(FRAMES).cam, atol=0.05 if precision == "int8" else 1e-4)


def scored(bundle):
    with FrameScorer(bundle, precision="fp32") as scorer:
        return [scorer.score(frame) for frame in FRAMES]


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"last": True, "batch": 1, "opset": 11, "ending": "Softmax"},
        {"opset": 21, "ending": "Sigmoid", "save_as_external_data": True, "size_threshold": 0},
    ],
    ids=["planar logits", "channels last, old, softmax", "new, sigmoids, external data"],
)
def test_an_onnx_file_scores_as_it_does_by_itself(form, tmp_path):
    path = write_onnx(tmp_path / "model.onnx", metadata={"names": str(dict(enumerate(CLASSES)))}, **form)
    bundle = export_bundle(
        path, tmp_path / "bundle", ExportOptions(preprocessing="imagenet", flag=["Ulcer", "bleed"])
    ).bundle
    outputs = own_outputs(path, form.get("last"))
    flagged = (outputs if form.get("ending") else softmax(outputs, axis=1))[:, [1, 3]]
    results = scored(bundle)
    expected = flagged.max(1) if form.get("ending") == "Sigmoid" else flagged.sum(1)
    assert [result.score for result in results] == pytest.approx(expected, abs=1e-5)
    assert [result.label for result in results] == [("bleed", "ulcer")[place] for place in flagged.argmax(1)]
    assert (results[0].heat_map.shape, bundle.manifest.preprocessing.mask_diameter) == ((24, 24), 0)
    assert_takes_batches(bundle)


def test_a_graph_that_would_mix_its_frames_keeps_to_one():
    graph = GraphBuilder()
    x = graph.node("Cast", ["frame"], "floats", to=TensorProto.FLOAT)
    x = graph.node("Reshape", [x, graph.constant("rows", [-1, 3], np.int64)], "pixels")
    graph.node("Softmax", [x], "shares", axis=0)
    given, made = (
        helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, 2, 2, 3]),
        helper.make_tensor_value_info("shares", 1, [4, 3]),
    )
    assert with_batch_axis(model := graph.model([given], [made])) is model


def test_one_output_is_a_sigmoid_whose_heat_map_averages_to_its_logit_and_bgr_is_followed(tmp_path):
    path = write_onnx(tmp_path / "model.onnx", outputs=1)
    logits = own_outputs(path)[:, 0]
    results = scored(
        export_bundle(path, tmp_path / "a", ExportOptions(preprocessing="imagenet", classes=["bleed"])).bundle
    )
    assert [(r.score, r.heat_map.mean()) for r in results] == [pytest.approx((expit(x), x), abs=1e-4) for x in logits]
    with FrameScorer(
        export_bundle(path, tmp_path / "b", ExportOptions(preprocessing="imagenet", channels="bgr")).bundle
    ) as scorer:
        assert scorer.score(FRAMES[0][..., ::-1]).score == pytest.approx(expit(logits[0]), abs=1e-5)


def another_input(model):
    model.graph.input.append(helper.make_tensor_value_info("age", TensorProto.FLOAT, [1]))


def boxes(model):
    model.graph.output.append(helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [1, 4]))


def map_of_scores(model):
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("/1", TensorProto.FLOAT, None))


def custom(model):
    model.graph.node[1].op_type, model.graph.node[1].domain = "Swirl", "acme"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (another_input, [], "2 inputs (picture, age)"),
        (boxes, [], "as a detector has"),
        (map_of_scores, [], "1 x 32 x 24 x 24"),
        (custom, [], "acme.Swirl"),
        (str, [], "4 outputs: name them in order with --classes"),
        (str, ["--classes=a,b"], "4 outputs, and 2 classes"),
        (str, ["--classes=a,b,c,d"], "say with --flag"),
        (str, ["--classes=a,b,c,d", "--flag=e"], "some of the classes a, b, c, d"),
        (str, ["--size=64", "--classes=a,b,c,ulcer"], "but --size is 64"),
    ],
)
def test_what_cannot_work_is_refused_by_name(change, options, message, tmp_path):
    change(model := onnx.load(write_onnx(path := tmp_path / "model.onnx")))
    onnx.save(model, path)
    assert message in hanet("export", path, "--out", tmp_path / "bundle", *options, status=2).stderr
    assert not (tmp_path / "bundle").exists()


def test_int8_covers_depthwise_and_grouped_convolutions_and_has_8_bits_where_they_are_safe(sets, tmp_path, monkeypatch):
    bundle = export_bundle(
        write_onnx(tmp_path / "m.onnx"), tmp_path / "bundle", ExportOptions(preprocessing="imagenet", classes=CLASSES)
    ).bundle
    assert len(calibrate(bundle, read_labels(sets["calibration"]), frames=24).unquantised) == 1
    exact = choose_engine(bundle, "onnxruntime", "fp32").open().infer(FRAMES)
    engines = [choose_engine(bundle, backend, "int8").open() for backend in ("openvino", "onnxruntime")]
    (options := runtimes.session_options()).add_session_config_entry("session.disable_quant_qdq", "1")
    as_stored = runtimes.session(str(bundle.graph_path("int8")), options)
    for engine in (*engines, OnnxRuntimeEngine(as_stored, bundle.manifest.preprocessing)):
        assert engine.infer(FRAMES).log_odds == pytest.approx(exact.log_odds, abs=0.03)
    assert_takes_batches(bundle, "int8")
    assert hanet_json("build", bundle.path, "--backend=tensorrt-rtx")["convolutions"]["int8"] == 3
    for saturates, top in ((True, 63), (False, 127)):
        monkeypatch.setattr(machine, "saturates_int8", lambda saturates=saturates: saturates)
        index = GraphIndex(get_backend("openvino").adapted(onnx.load(bundle.graph_path("int8"))))
        assert top - 1 <= max(np.abs(index.array(f"{layer.name}.levels")).max() for layer in index.layers()) <= top
    with pytest.raises(HanetError, match="ONNX alone"):
        choose_engine(bundle, "torch", "fp32")


@pytest.fixture
def three_classes(exported, tmp_path):
    """Here the synthetic ulcers are called bleeds."""
    path = write_three_classes(exported, tmp_path / "model.onnx")
    return (
        path,
        "--preprocessing=imagenet",
        "--classes=normal,bleed,ulcer",
        "--flag=bleed,ulcer",
        f"--mask-diameter={SIZE * 7 // 8}",
    )


def test_an_onnx_file_is_deployed_without_torch_and_a_bleed_is_never_called_an_ulcer(
    three_classes, sets, video, tmp_path
):
    parts, bundle, study = ["--frames=20", "--sensitivity=0.99"], tmp_path / "bundle", tmp_path / "study"
    for part, labels in sets.items():
        (folder := tmp_path / part).mkdir()
        (folder / "frames").symlink_to(labels.parent / "frames")
        (folder / "labels.csv").write_text(labels.read_text().replace(",ulcer,", ",Bleed,"))
        parts += [f"--{part}", folder / "labels.csv"]
    done = hanet_without(["torch", "timm", "safetensors"], "deploy", *three_classes, *parts, "--out", bundle)
    assert done.returncode == 0, done.stderr
    for said in ("sensitivity, bleed", "no frame is labelled ulcer", "the mask hides"):
        assert said in done.stdout
    said = hanet("scan", bundle, video, "--out", study).stdout
    assert ("BLEED FLAG" in said, "ULCER" in said) == (True, False)
    assert {finding["label"] for finding in hanet_json("report", study)["findings"]} == {"bleed"}

    opened = Bundle(bundle)  # An engine that swaps the two classes keeps every score.
    model = onnx.load(opened.graph_path("int8"))
    (head,) = GraphIndex(model).of_type("Gemm")
    for tensor in (GraphIndex(model).constants[name] for name in head.input[1:]):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[[0, 2, 1]], tensor.name))
    opened.store_int8(model.SerializeToString(), opened.manifest.calibration)
    (reason,) = hanet_json("verify", bundle, tmp_path / "verify" / "labels.csv", status=1)["reasons"]
    assert "bleed frames are lost, or given another class" in reason


@pytest.mark.integration
def test_a_transformer_in_a_timm_folder_has_no_heat_map_and_all_else_works(sets, tmp_path):
    shape = {"img_size": SIZE, "embed_dim": 32, "depth": 1, "num_heads": 2}
    torch.manual_seed(0)
    net = timm.create_model("vit_tiny_patch16_224", num_classes=2, **shape).eval().requires_grad_(False)
    net.head.weight.normal_(std=0.3)
    (folder := tmp_path / "model").mkdir()
    save_file(net.state_dict(), folder / "model.safetensors")
    view = {"input_size": [3, SIZE, SIZE], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape, "pretrained_cfg": view}
    (folder / "config.json").write_text(json.dumps(config | {"label_names": ["ulcer", "normal"]}))
    assert "no heat map" in hanet("export", folder, "--out", tmp_path / "bundle").stdout
    bundle, expected = Bundle(tmp_path / "bundle"), net(torch.tensor(PLANAR)).softmax(1)[:, 0].tolist()
    assert [(r.score, r.heat_map) for r in scored(bundle)] == [(pytest.approx(e, abs=1e-5), None) for e in expected]
    calibrate(bundle, read_labels(sets["calibration"]), frames=64)
    assert len(GraphIndex(onnx.load(bundle.graph_path("int8"))).layers()) == 5
    assert hanet_json("build", bundle.path, "--backend=tensorrt-rtx")["convolutions"] == {"int8": 5}
    assert_takes_batches(bundle, "int8")
    options = "--out", tmp_path / "study", "--precision=int8", "--threshold=1e-6"
    events = hanet_events("scan", bundle.path, write_images(tmp_path / "frames", FRAMES), *options)
    assert [event["score"] for event in events if event["type"] == "frame"] == pytest.approx(expected, abs=0.02)
    hanet("report", tmp_path / "study")
    page = (tmp_path / "study" / "report.html").read_text()
    assert ('alt="Key frame"' in page, 'alt="Heat map"' in page) == (True, False)


@pytest.mark.integration
def test_a_torchvision_network_and_a_program_are_opened(tmp_path):
    net = torchvision.models.mobilenet_v3_small(num_classes=1).eval().requires_grad_(False)
    weights = {f"model.{name}": tensor for name, tensor in net.state_dict().items()}
    torch.save({"state_dict": weights | {"criterion.pos_weight": torch.ones(1)}}, tmp_path / "model.ckpt")
    opened = by_architecture(tmp_path / "model.ckpt", "mobilenet_v3_small", SIZE, None, Progress())
    assert opened.run(PLANAR[:1]) == pytest.approx(net(torch.tensor(PLANAR[:1])).numpy())
    layers = torch.nn.Conv2d(3, 2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Softmax(1)
    net = torch.nn.Sequential(*layers).eval().requires_grad_(False)
    torch.export.save(torch.export.export(net, (torch.tensor(PLANAR[:1]),)), tmp_path / "model.pt2")
    with pytest.raises(HanetError, match="can run any code that it holds: add --allow-code"):
        export_bundle(tmp_path / "model.pt2", tmp_path / "bundle")
    options, expected = (
        ExportOptions(preprocessing="imagenet", allow_code=True),
        net(torch.tensor(PLANAR))[:, 1].tolist(),
    )
    results = scored(export_bundle(tmp_path / "model.pt2", tmp_path / "bundle", options).bundle)
    assert [result.score for result in results] == pytest.approx(expected, abs=1e-5)
    torch.export.save(torch.export.export(net.half(), (torch.zeros(1, 3, 64, SIZE).half(),)), tmp_path / "half.pt2")
    results = scored(export_bundle(tmp_path / "half.pt2", tmp_path / "half", options).bundle)
    assert [result.score for result in results] == pytest.approx(expected, abs=0.01)
    assert_takes_batches(Bundle(tmp_path / "half"))


def test_the_weights_of_a_loss_are_listed_and_left_out(checkpoint, tmp_path):
    weights = {f"model.{name}": tensor for name, tensor in load_file(checkpoint).items()}
    torch.save({"state_dict": weights | {"criterion.weight": torch.ones(2)}}, tmp_path / "model.ckpt")
    said = hanet(
        "export",
        tmp_path / "model.ckpt",
        "--preprocessing=paper",
        "--size=64",
        "--no-fp16",
        "--out",
        tmp_path / "bundle",
    ).stderr
    assert "Left out, as no part of the network: criterion.weight" in said
