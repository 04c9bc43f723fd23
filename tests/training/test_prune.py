import shutil

import numpy as np
import onnx
import pytest
import torch
from tools import SIZE, hanet, hanet_json, some_frames, write_three_classes
from torch.utils.flop_counter import FlopCounterMode

from hanet.edge import Bundle, choose_engine
from hanet.edge.bundle.graphs import GraphIndex
from hanet.edge.core.progress import SILENT
from hanet.export import ExportOptions, export_bundle
from hanet.export.architectures import architecture
from hanet.export.checkpoint import load_network, read_weights
from hanet.export.network import new_network
from hanet.training.channels import Costs, choose_channels, links
from hanet.training.refitting import narrowed, refit


def multiplications(net, size):
    with FlopCounterMode(display=False) as counter:
        net.fused_maps(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() // 2


def network_of(bundle):
    return load_network(read_weights(bundle.weights_path())[0], bundle.manifest.network)


def test_a_pruned_bundle_does_less_and_keeps_its_scores_its_heat_map_and_every_precision(pruned, bundle, tmp_path):
    small, frames = Bundle(shutil.copytree(pruned.path, tmp_path / "small")), some_frames(32)
    assert 0.6 < multiplications(network_of(small), SIZE) / multiplications(network_of(bundle), SIZE) <= 0.7
    graph = GraphIndex(onnx.load(small.graph_path("fp32")))
    assert {len(graph.array(conv.input[1])) % 16 for conv in graph.layers()} == {0}
    assert (set(small.manifest.graphs), small.manifest.synthetic) == ({"fp32", "fp16", "int8"}, True)
    assert small.manifest.teacher.model_sha256 == bundle.manifest.model_sha256
    assert "pruned HAnet-18" in hanet("info", small.path).stdout
    whole = choose_engine(bundle, "openvino", "fp32").open().infer(frames)
    for backend, precision in (("torch", "fp32"), ("openvino", "int8")):
        own = choose_engine(small, backend, precision).open().infer(frames)
        assert np.std(own.log_odds - whole.log_odds) < 0.15 * np.std(whole.log_odds)
        assert np.corrcoef(own.cam.ravel(), whole.cam.ravel())[0, 1] > 0.9


def test_the_gate_refuses_the_frames_that_pruning_was_fitted_on(pruned, calibrated, sets):
    assert (
        "used to train"
        in hanet("verify", pruned.path, sets["calibration"], "--against", calibrated.path, status=2).stderr
    )


@pytest.mark.parametrize(("arch", "classes"), [("resnet34", 2), ("hanet50-l3", 3)])
def test_channels_that_others_repeat_go_and_nothing_is_lost(arch, classes, tmp_path):
    """The second half of some layers' channels is twice the first."""
    torch.manual_seed(0)
    net = new_network(architecture(arch).model_copy(update={"widths": (32, 16, 16, 16)}), classes).requires_grad_(False)
    batches = [torch.randn(4, 3, 64, 64) for _ in range(6)]
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.fill_(0.5)
        norm.momentum = 1
    for name, block in net.blocks()[:3]:
        assert name.startswith("layer1")
        block.conv1.weight[16:], block.bn1.weight[16:] = block.conv1.weight[:16], 1
    net(torch.cat(batches))
    costs = Costs(net.eval(), 64)
    assert costs.at(costs.widths) == multiplications(net, 64)
    halved = costs.widths | {f"layer1.{block}.conv1": 16 for block in range(3)}
    kept = choose_channels(
        net, lambda: (each.clone() for each in batches), costs, (costs.at(halved) + 1) / costs.at(costs.widths)
    )
    assert {group: len(channels) for group, channels in kept.items()} == halved
    small, other = narrowed(net, kept), torch.randn(8, 3, 64, 64)
    cut = (small(other) - net(other)).abs().max()
    refit(net, small, kept, batches, tmp_path, SILENT)
    assert (small(other) - net(other)).abs().max() < 0.05 * cut
    assert (links(small), multiplications(small, 64)) == (links(net), costs.at(halved))
    # Its statistics are true ones, so training goes on from the same function.
    assert (small.train()(torch.cat(batches)) - net(torch.cat(batches))).abs().max() < 0.1 * cut


def test_a_pruned_bundles_weights_export_again(pruned, tmp_path):
    options = ExportOptions(preprocessing="imagenet", size=64, fp16=False)
    assert (
        export_bundle(pruned.weights_path(), tmp_path / "again", options).bundle.manifest.network
        == pruned.manifest.network
    )


def test_what_cannot_be_pruned_is_refused_before_any_work(bundle, sets, tmp_path):
    options = sets["calibration"], "--out", tmp_path / "small"
    for keep in (1, 50, 0.01, "nan"):
        assert "expected a share under 1" in hanet("prune", bundle.path, *options, "--keep", keep, status=2).stderr
    foreign = (
        write_three_classes(bundle, tmp_path / "model.onnx"),
        "--preprocessing=imagenet",
        "--classes=normal,ulcer,x",
    )
    hanet_json("export", *foreign, "--no-fp16", "--out", tmp_path / "imported")
    assert "`hanet distil` makes one" in hanet("prune", tmp_path / "imported", *options, status=2).stderr
    assert not (tmp_path / "small").exists()


@pytest.mark.parametrize("keep", [0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
def test_no_channels_go_that_the_budget_has_room_for(keep):
    """The first layer takes most of the work, so a cut there is far larger than any other."""
    torch.manual_seed(0)
    net = new_network(architecture("hanet18").model_copy(update={"widths": (16, 32, 48, 64)}), 2).requires_grad_(False)
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.weight.fill_(0.5)
    costs, batch = Costs(net.eval(), 64), torch.randn(8, 3, 64, 64)
    widths = {group: len(kept) for group, kept in choose_channels(net, lambda: [batch.clone()], costs, keep).items()}
    wider = [widths | {group: width + 16} for group, width in widths.items() if width < costs.widths[group]]
    assert costs.at(widths) <= keep * costs.at(costs.widths) < min(map(costs.at, wider))
