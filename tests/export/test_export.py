import argparse
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from tools import SIZE, hanet, hanet_json, some_frames

from hanet.edge import CheckFailedError, HanetError, choose_engine
from hanet.edge.imaging.frames import disc
from hanet.edge.imaging.heat_maps import resampling
from hanet.export import ExportOptions, export_bundle, writer
from hanet.export.checkpoint import load_network, read_weights, recognise

VARIANTS = {"resnet": [4], "l2": [2, 4], "l3": [3, 4], "l23": [2, 3, 4]}
WIDTH = {2: 128, 3: 256, 4: 512}


def torchvision_hanet(depth, layers):
    torch.manual_seed(0)
    net = getattr(torchvision.models, f"resnet{depth}")()
    net.fc = torch.nn.Linear(sum(WIDTH[layer] for layer in layers) * (4 if depth == 50 else 1), 2)
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        torch.nn.init.uniform_(norm.weight, 0.3, 0.8)
        torch.nn.init.normal_(norm.running_mean, 0, 0.1)
        torch.nn.init.uniform_(norm.running_var, 0.5, 1.5)
    return net.eval()


@torch.no_grad()
def expected_logits(net, layers, frames, diameter, mean, std, bgr=False):
    """The paper's network, written out over torchvision."""
    y, x = np.mgrid[: frames.shape[1], : frames.shape[2]] - (frames.shape[1] - 1) / 2
    pixels = frames * ((x**2 + y**2 <= (diameter / 2) ** 2) | (diameter == 0))[..., None] / 255
    x = torch.tensor(((pixels[..., ::-1] if bgr else pixels) - mean) / std).float().permute(0, 3, 1, 2)
    x, pooled = net.maxpool(net.relu(net.bn1(net.conv1(x)))), {}
    for layer in range(1, 5):
        x = getattr(net, f"layer{layer}")(x)
        pooled[layer] = x.mean((2, 3))
    return net.fc(torch.cat([pooled[layer] for layer in layers], 1)).numpy()


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_depth_and_variant_are_recognised_from_the_weights(depth):
    weights = {name: t for name, t in torchvision_hanet(depth, [4]).state_dict().items() if "num_batches" not in name}
    for variant, layers in VARIANTS.items():
        weights["fc.weight"] = torch.zeros(2, sum(WIDTH[layer] for layer in layers) * (4 if depth == 50 else 1))
        network = recognise(weights, None, 1)
        assert (network.depth, network.variant) == (depth, variant)
    assert load_network(weights, network).fc.in_features == (3584 if depth == 50 else 896)


IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.mark.parametrize(
    ("depth", "layers", "options"),
    [
        (
            18,
            [4, 3, 2],
            {
                "order": ["l4", "l3", "l2"],
                "ulcer_index": 0,
                "channels": "bgr",
                "mean": (0.3, 0.4, 0.5),
                "std": (0.2, 0.3, 0.4),
                "size": 100,
                "mask_diameter": 87,
            },
        ),
        (18, [4], {**IMAGENET, "size": 64, "mask_diameter": 0, "fp16": False}),
        (50, [3, 4], {**IMAGENET, "size": 64, "fp16": False}),
    ],
)
@pytest.mark.integration
def test_the_graph_computes_what_torchvision_does_and_its_heat_map_averages_to_the_margin(
    depth, layers, options, tmp_path
):
    net = torchvision_hanet(depth, layers)
    torch.save(net.state_dict(), tmp_path / "net.pt")
    bundle = export_bundle(tmp_path / "net.pt", tmp_path / "bundle", ExportOptions(**options)).bundle
    frames = some_frames(2, options["size"])
    diameter = options.get("mask_diameter", 0)
    rows = [1, 0] if options.get("ulcer_index") == 0 else [0, 1]
    expected = expected_logits(net, layers, frames, diameter, options["mean"], options["std"], "channels" in options)
    for backend in ("onnxruntime", "torch"):
        with choose_engine(bundle, backend, "fp32").open() as engine:
            got = engine.infer(frames)
        np.testing.assert_allclose(got.logits, expected[:, rows], atol=1e-4)
        bias = (net.fc.bias[rows[1]] - net.fc.bias[rows[0]]).item()
        np.testing.assert_allclose(got.cam.mean((1, 2)) + bias, got.log_odds, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_every_graph_keeps_the_contract(calibrated, precision):
    model = onnx.load(calibrated.graph_path(precision))
    onnx.checker.check_model(model, full_check=True)
    assert (model.opset_import[0].version, model.ir_version) == (17, 8)
    types = {value.name: value.type.tensor_type.elem_type for value in [*model.graph.input, *model.graph.output]}
    assert types == {"frame": onnx.TensorProto.UINT8, "logits": onnx.TensorProto.FLOAT, "cam": onnx.TensorProto.FLOAT}


def test_the_mask_is_the_papers_circle():
    y, x = np.mgrid[:480, :480]
    assert np.array_equal(disc(480, 480, 420), (x - 239.5) ** 2 + (y - 239.5) ** 2 <= 210**2)


@pytest.mark.parametrize("sides", [(15, 60), (4, 13), (7, 7)])
def test_resampling_keeps_the_mean(sides):
    values, spread = np.random.default_rng(0).normal(size=sides[:1] * 2), resampling(*sides)
    assert (spread @ values @ spread.T).mean() == pytest.approx(values.mean(), abs=1e-6)


def prefixed(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}


EXTRAS = {
    "epoch": np.int64(3),
    "auc": np.float32(0.9),
    "curve": np.zeros(3),
    "args": argparse.Namespace(lr=np.float64(0.1), data=Path("d")),
}
WAYS = {
    "bare": lambda weights: weights,
    "state_dict": lambda weights: {"state_dict": prefixed(weights, "module."), **EXTRAS},
    "model": lambda weights: {"model": prefixed(weights, "_orig_mod.module."), "optimizer": {"state": {}}, **EXTRAS},
    "lightning": lambda weights: {"model": "hanet18", "state_dict": prefixed(weights, "net.")},
    "half": lambda weights: {name: t.half() if t.is_floating_point() else t for name, t in weights.items()},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_are_read_as_training_scripts_save_them(checkpoint, way, zipped, tmp_path):
    torch.save(WAYS[way](load_file(checkpoint)), tmp_path / "saved", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_weights(tmp_path / "saved")[0], read_weights(checkpoint)[0], atol=1e-4, rtol=1e-3)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def changed(**changes):
    def write(weights, path):
        save_file(
            {
                n: t
                for n, t in (weights | {k.replace("__", "."): v for k, v in changes.items()}).items()
                if t is not None
            },
            path,
        )

    return write


def truncated(save):
    def write(weights, path):
        save(weights, path)
        path.write_bytes(path.read_bytes()[:50_000])

    return write


BAD = {
    "missing": (lambda weights, path: None, "does not exist", 2),
    "empty": (lambda weights, path: path.touch(), "truncated", 2),
    "text": (lambda weights, path: path.write_text("hello, world"), "not a PyTorch or safetensors", 2),
    "cut safetensors": (truncated(save_file), "truncated", 2),
    "cut pickle": (truncated(torch.save), "truncated", 2),
    "own class": (
        lambda weights, path: torch.save({"model": weights, "x": Trap(path.with_name("ran"))}, path),
        "state_dict()",
        2,
    ),
    "whole module": (lambda weights, path: torch.save(torch.nn.Linear(1, 1), path), "pickles torch.nn", 2),
    "another network": (lambda weights, path: save_file({"features.0.weight": torch.zeros(1)}, path), "not a HAnet", 2),
    "imagenet": (changed(fc__weight=torch.zeros(1000, 64)), "ImageNet", 2),
    "odd head": (changed(fc__weight=torch.zeros(2, 77)), "77 columns", 2),
    "incomplete": (changed(bn1__bias=None), "lacks bn1.bias", 2),
    "extra": (changed(attention__weight=torch.zeros(1)), "attention.weight", 2),
    "nan": (changed(bn1__bias=torch.full((64,), torch.nan)), "NaN", 2),
    "fp16 weights": (changed(bn1__weight=torch.full((64,), 1e7)), "FP16 would overflow", 1),
    "fp16 activations": (changed(bn1__weight=torch.full((64,), 2e4)), "the activations of bn1", 1),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_checkpoint_gets_one_message_and_leaves_nothing(checkpoint, case, tmp_path):
    write, message, status = BAD[case]
    write(load_file(checkpoint), tmp_path / "bad")
    assert (
        message
        in hanet(
            "export",
            tmp_path / "bad",
            "--out",
            tmp_path / "bundle",
            "--preprocessing=paper",
            "--size",
            SIZE,
            status=status,
        ).stderr
    )
    assert {path.name for path in tmp_path.iterdir()} <= {"bad"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--order=l2,l4", "fuses l2,l3,l4"),
        ("--ulcer-index=2", "classes 0 and 1"),
        ("--mean=124,116,104", "divide"),
        ("--std=0", "greater than 0"),
        ("--mean=1,2", "three numbers"),
        ("--size=100000", "2048"),
        ("--mask-diameter=7", "does not suit"),
        ("--channels=grb", "rgb"),
    ],
)
def test_a_bad_option_is_named(checkpoint, option, message, tmp_path):
    assert message in hanet("export", checkpoint, "--out", tmp_path / "bundle", option, status=2).stderr


def test_a_bundle_is_never_overwritten(checkpoint, float_bundle):
    with pytest.raises(HanetError, match="never overwritten"):
        export_bundle(checkpoint, float_bundle.path)


def test_a_graph_that_differs_from_pytorch_never_becomes_a_bundle(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "disc", lambda height, width, diameter: disc(height, width, diameter - 2))
    with pytest.raises(CheckFailedError, match="FP32 graph does not match PyTorch"):
        export_bundle(checkpoint, tmp_path / "bundle", ExportOptions(size=SIZE))
    assert not list(tmp_path.iterdir())


def test_check_accepts_the_right_options_and_names_a_wrong_one(checkpoint, sets, tmp_path):
    command = "export", checkpoint, "--size", SIZE, "--check", sets["calibration"], "--out"
    said = hanet(*command, tmp_path / "a", "--ulcer-index", 0, status=1).stderr
    assert "`--ulcer-index 1` scores clearly better" in said
    assert not (tmp_path / "a").exists()
    save_file(load_file(checkpoint), bare := tmp_path / "bare")
    trials = hanet_json("export", bare, "--preprocessing=paper", *command[2:], tmp_path / "b")["check"]
    assert len(trials) == 6 * 2
    assert trials[0]["auc"] > 0.98


@pytest.mark.parametrize("flat", [False, True])
def test_of_several_state_dicts_the_choice_is_named_and_can_be_made(flat, checkpoint, tmp_path):
    first = read_weights(checkpoint)[0]
    both = {"state_dict": first, "state_dict_ema": first | {"fc.bias": first["fc.bias"] + 1}}
    flattened = {f"{key}.{name}": tensor for key, weights in both.items() for name, tensor in weights.items()}
    torch.save(flattened if flat else both, path := tmp_path / "model.pt")
    assert torch.equal(read_weights(path, "state_dict_ema")[0]["fc.bias"], first["fc.bias"] + 1)
    command = "export", path, "--preprocessing=paper", "--size", 64, "--no-fp16", "--out", tmp_path / "bundle"
    assert "it holds 'state_dict', 'state_dict_ema'" in hanet(*command, "--state-dict", "ema", status=2).stderr
    assert "(state_dict, state_dict_ema): add the one" in hanet(*command, status=2).stderr
    hanet(*command, "--state-dict", "state_dict")
    assert json.loads((tmp_path / "bundle" / "manifest.json").read_text())["state_dict"] == "state_dict"
