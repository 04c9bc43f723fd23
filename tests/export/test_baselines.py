"""The paper's other networks, with timm's own layers but fewer and narrower, through every step."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.models.densenet import DenseNet
from timm.models.vgg import VGG
from tools import hanet, hanet_events, hanet_json, some_frames

from hanet.calibration import calibrate, rounding
from hanet.edge import Bundle, HanetError, choose_engine
from hanet.edge.imaging.frames import masked
from hanet.evaluation import read_labels
from hanet.export.architectures import architecture
from hanet.export.untrained import untrained_network

SIZES = {"vgg16": 256, "densenet121": 96, "inception_resnet_v2": 112}
create_model = timm.create_model


def small_model(arch, num_classes):
    if arch == "inception_resnet_v2":
        with torch.device("meta"):
            model = create_model(arch, num_classes=num_classes)
        model.repeat, model.repeat_1, model.repeat_2 = model.repeat[:2], model.repeat_1[:1], model.repeat_2[:0]
        model.to_empty(device="cpu").apply(lambda layer: getattr(layer, "reset_parameters", dict)())
        return model
    if arch == "densenet121":
        model = DenseNet(growth_rate=8, block_config=(2, 2, 2, 2), num_classes=num_classes)
    else:
        model = VGG([8, "M", 8, 8, "M", 16, "M", 16, "M", 16, "M"], num_classes=num_classes, mlp_ratio=1 / 128)
        model.pre_logits.fc2, model.head.fc = torch.nn.Conv2d(32, 32, 1), torch.nn.Linear(32, num_classes)
    model.pretrained_cfg = timm.models.get_pretrained_cfg(arch).to_dict()
    return model


@pytest.mark.parametrize("arch", SIZES)
def test_a_baseline_is_exported_calibrated_built_and_scanned(arch, sets, video, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", small_model)
    monkeypatch.setattr(rounding, "_MOST_INPUTS", 700)  # So that VGG's first linear layer is too wide, as it really is.
    net, size, original = untrained_network(architecture(arch)), SIZES[arch], small_model(arch, 2).eval()
    net.linear.weight *= 20
    original.load_state_dict(net.state_dict())
    save_file({f"module.{name}": tensor for name, tensor in original.state_dict().items()}, tmp_path / "net")
    options = "--size", size, "--mean", 0.5, "--std", 0.25, "--channels", "bgr", "--ulcer-index", 0
    options += "--mask-diameter", size * 7 // 8
    assert hanet_json("export", tmp_path / "net", "--out", tmp_path / "bundle", *options)["network"]["arch"] == arch

    bundle, frames = Bundle(tmp_path / "bundle"), some_frames(6, size)
    planar = torch.tensor(np.stack([masked(frame, size * 7 // 8)[..., ::-1] for frame in frames])).permute(0, 3, 1, 2)
    expected = original((planar / 255 - 0.5) / 0.25).detach().numpy() @ [1, -1]
    exact = choose_engine(bundle, "openvino", "fp32").open().infer(frames)
    np.testing.assert_allclose(exact.log_odds, expected, atol=1e-3)
    np.testing.assert_allclose(exact.cam.mean((1, 2)), expected, atol=1e-3)

    calibrate(bundle, read_labels(sets["calibration"]), frames=20)
    exact = choose_engine(bundle, "openvino", "fp32").open().infer(frames)  # Its maps are corrected now.
    for backend in ("openvino", "onnxruntime"):
        rounded = choose_engine(bundle, backend, "int8").open().infer(frames)
        assert np.abs(rounded.cam - exact.cam).mean() < 0.2 * np.abs(exact.cam).mean()
    built = hanet_json("build", bundle.path, "--backend", "tensorrt-rtx", "--precision", "int8")
    assert built["convolutions"] == {"int8": sum(isinstance(layer, torch.nn.Conv2d) for layer in net.modules())}
    events = hanet_events("scan", bundle.path, video, "--out", tmp_path / "study", "--precision", "int8")
    assert (events[0]["model"], events[-1]["counts"]["scored"]) == (architecture(arch).name, 60)


def test_an_untrained_bundle_says_so_and_cannot_be_judged(sets, video, tmp_path):
    bundle = tmp_path / "bundle"
    assert (
        "untrained"
        in hanet("export", "--arch", "HAnet-18 hyper(l2)", "--untrained", "--size", 64, "--out", bundle).stdout
    )
    assert "untrained" in hanet("build", bundle).stdout
    assert "untrained" in hanet_events("scan", bundle, video, "--out", tmp_path / "study")[0]["warnings"][0]
    for command in ("tune", "verify", "deploy"):
        assert "for timing alone" in hanet(command, bundle, sets["verify"], status=2).stderr
    assert "--untrained" in hanet("export", "--arch", "vgg16", "--out", tmp_path / "other", status=2).stderr
    assert (
        "at least 224"
        in hanet("export", "--arch=vgg16", "--untrained", "--size=96", "--out", tmp_path / "other", status=2).stderr
    )


def test_networks_are_named_as_people_write_them():
    spellings = {
        "hanet34": "HAnet-34 hyper(l23)",
        "HAnet_50-L3": "HAnet-50 hyper(l3)",
        "ResNet 18": "ResNet-18",
        "VGG-16": "VGG-16",
    }
    assert {given: architecture(given).name for given in spellings} == spellings
    with pytest.raises(HanetError, match="choose from hanet18"):
        architecture("resnet101")
