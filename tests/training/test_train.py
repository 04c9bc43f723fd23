import math
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats
from tools import hanet, hanet_json

from hanet.edge import Bundle
from hanet.export.architectures import architecture
from hanet.export.network import HAnet
from hanet.training.augmentation import paper_augmentation
from hanet.training.fitting import Fitter, best_epoch
from hanet.training.learner import weighted_loss
from hanet.training.paired_tests import corrected_p, holm
from hanet.training.settings import Settings
from hanet.training.start import started


@pytest.fixture
def train(checkpoint, sets, tmp_path):
    """The command, from a narrow ResNet that has 1000 classes, as ImageNet's do."""
    save_file(
        load_file(checkpoint) | {"fc.weight": torch.zeros(1000, 64), "fc.bias": torch.zeros(1000)}, tmp_path / "start"
    )
    options = "--weights", tmp_path / "start", "--size", 64, "--epochs", 2, "--device", "cpu"

    def command(out, *more, recipe="fc-only"):
        chosen = () if recipe == "quick" else ("--recipe", recipe, "--head-epochs", 1)
        return "train", sets["tune"], "--out", tmp_path / out, *options, *chosen, *more

    return command


def test_the_loss_is_the_papers():
    logits = torch.log(torch.tensor([[0.3, 0.7], [0.8, 0.2]]))
    loss = weighted_loss(logits, torch.eye(2)[[1, 0]], torch.tensor([False, True]))
    assert loss == pytest.approx((-4 * math.log(0.7) - math.log(0.8)) / 5 / 2)


def test_the_recipes_are_the_papers():
    def plan(recipe, arch="hanet34", fine_tuned=False):
        stages = Settings(recipe).stages(architecture(arch), fine_tuned)
        return [(s.network.name[:5], s.epochs, s.learning_rate, s.drops_halfway, s.linear_only) for s in stages]

    first = "ResNe", 40, 1e-3, True, False
    assert plan("fc-only") == [first, ("HAnet", 10, 1e-4, False, True)]
    assert plan("all-update") == [first, ("HAnet", 40, 1e-4, False, False)]
    assert plan("imagenet") == [("HAnet", *first[1:])]
    assert (plan("fc-only", "resnet34"), len(plan("fc-only", fine_tuned=True))) == ([first], 1)
    assert best_epoch([{"accuracy": a, "auc": 0.5} for a in (0.6, 0.8, 0.7)])["accuracy"] == 0.8


def test_augmentation_reaches_every_bearing_and_keeps_the_radius():
    torch.manual_seed(0)
    frames = torch.zeros(200, 3, 65, 65)
    frames[..., 31:34, 51:54] = 1
    spots = np.array([np.argwhere(frame[0] > 0.5).mean(0) - 32 for frame in paper_augmentation(frames).numpy()])
    assert np.hypot(*spots.T) == pytest.approx(20, abs=0.7)
    assert np.histogram(np.arctan2(*spots.T), 8)[0].min() > 10


def test_a_hanet_starts_where_its_resnet_ended():
    resnet = HAnet(architecture("resnet18").model_copy(update={"widths": (8, 8, 8, 16)})).eval()
    fused = started(architecture("hanet18").model_copy(update={"widths": (8, 8, 8, 16)}), resnet.state_dict()).eval()
    torch.testing.assert_close(fused(x := torch.randn(2, 3, 64, 64)), resnet(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_checkpoint_records_its_preprocessing_so_export_needs_no_options(device, train, sets, tmp_path):
    result = hanet_json(*train("net.pt", "--mask-diameter", 60, "--optimiser", "adamw", "--device", device))
    assert [(row["stage"], row["epoch"]) for row in result["epochs"]] == [
        ("ResNet-18", 1),
        ("ResNet-18", 2),
        ("HAnet-18 hyper(l23), fc-only", 1),
    ]
    assert result["epochs"][1]["loss"] < result["epochs"][0]["loss"]
    hanet("export", tmp_path / "net.pt", "--out", tmp_path / "bundle")
    manifest = Bundle(tmp_path / "bundle").manifest
    assert (manifest.preprocessing.size, manifest.preprocessing.mask_diameter, manifest.synthetic) == (64, 60, True)
    assert "never overwritten" in hanet(*train("net.pt"), status=2).stderr
    assert (
        "96 frames of labels.csv were used to train"
        in hanet("verify", tmp_path / "bundle", sets["tune"], status=2).stderr
    )
    assert (
        "not trained on" in hanet("deploy", tmp_path / "net.pt", sets["tune"], "--out", tmp_path / "b", status=2).stderr
    )


def test_the_val_set_may_tune_but_never_verify_and_tunes_no_more_once_it_is_learnt(train, sets, tmp_path):
    hanet(*train("net", "--val", sets["verify"]))
    hanet("export", tmp_path / "net", "--out", tmp_path / "bundle")
    assert "used to train" in hanet("tune", tmp_path / "bundle", sets["tune"], status=2).stderr
    assert "used to train" in hanet("verify", tmp_path / "bundle", sets["verify"], status=2).stderr
    hanet("tune", tmp_path / "bundle", sets["verify"])
    assert Bundle(tmp_path / "bundle").manifest.threshold.used.frames

    _, _, *options = train("again", "--weights", tmp_path / "bundle", "--val", sets["tune"])
    hanet("train", sets["verify"], *options)
    hanet("export", tmp_path / "again", "--out", tmp_path / "second")
    for part in ("tune", "verify"):
        assert "used to train" in hanet("tune", tmp_path / "second", sets[part], status=2).stderr


def test_fc_only_changes_the_linear_layer_alone(train, checkpoint, tmp_path):
    hanet(*train("net", "--weights", checkpoint))
    before, after = load_file(checkpoint), load_file(tmp_path / "net")
    assert {name for name in before if not torch.equal(before[name], after[name]) and "num_batches" not in name} == {
        "fc.weight",
        "fc.bias",
    }


@pytest.mark.parametrize(("recipe", "epochs"), [("fc-only", [0, 1, 1, 0]), ("quick", [0, 1, 1])])
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(recipe, epochs, train, tmp_path, monkeypatch):
    train = partial(train, recipe=recipe)
    hanet(*train("whole"))
    epoch, begun = Fitter.epoch, []

    def interrupted(self, *arguments):
        begun.append(arguments[2])
        if len(begun) == 2:
            raise KeyboardInterrupt
        return epoch(self, *arguments)

    monkeypatch.setattr(Fitter, "epoch", interrupted)
    hanet(*train("broken"), status=130)
    assert "give --resume" in hanet(*train("broken"), status=2).stderr
    assert "seed" in hanet(*train("broken", "--resume", "--seed", 1), status=2).stderr
    hanet(*train("broken", "--resume"))
    assert begun == epochs
    torch.testing.assert_close(load_file(tmp_path / "broken"), load_file(tmp_path / "whole"), rtol=0, atol=0)
    assert not list(tmp_path.glob("*.progress"))


def test_folds_keep_cases_apart_and_compare_the_hanet_with_its_resnet(train):
    result = hanet_json(*train("folds", "--folds", 3, "--repeats", 1, "--epochs", 1))
    assert list(result["models"]) == ["HAnet-18 hyper(l23)", "ResNet-18"]
    assert all(len({case for part in fold["cases"].values() for case in part}) == 6 for fold in result["folds"])
    assert all(sum(map(len, fold["cases"].values())) == 6 for fold in result["folds"])
    assert len({case for fold in result["folds"] for case in fold["cases"]["test"]}) == 6
    auc = next(test for test in result["tests"] if test["metric"] == "auc")
    assert auc["difference"] == pytest.approx(
        np.subtract(*(model["auc"]["mean"] for model in result["models"].values()))
    )


def test_the_hand_crafted_baselines_meet_the_same_folds(train, tmp_path):
    models = "--arch", "spm-bow-svm,colour-words,resnet18"
    result = hanet_json(*train("folds", "--folds", 2, "--repeats", 1, "--epochs", 1, *models, recipe="quick"))
    assert list(result["models"]) == ["SPM-BoW-SVM", "colour-word histogram", "ResNet-18"]
    assert [fold["frames"] for fold in result["folds"]] == [{"train": 48, "validation": 0, "test": 48}] * 2
    table, auc = (tmp_path / "folds/folds.md").read_text(), result["models"]["SPM-BoW-SVM"]["auc"]
    row = next(line for line in table.splitlines() if line.startswith("| SPM-BoW-SVM |"))
    assert row.endswith(f"| {auc['mean']:.3f} ± {auc['deviation']:.3f} |")
    assert "synthetic frames" in table


def test_the_papers_second_step_makes_a_hanet_of_a_trained_resnet(train, tmp_path):
    hanet(*train("resnet", "--arch", "resnet18", "--epochs", 1))
    result = hanet_json(*train("hanet", "--weights", tmp_path / "resnet"))
    assert [row["stage"] for row in result["epochs"]] == ["HAnet-18 hyper(l23), fc-only"]


def test_frozen_layers_keep_their_statistics_too(train, tmp_path):
    hanet(*train("net", "--freeze", 1, recipe="quick"))
    before, after = load_file(tmp_path / "start"), load_file(tmp_path / "net")
    moved = {
        name.split(".")[0] for name in before if "num_b" not in name and not torch.equal(before[name], after[name])
    }
    assert moved == {"layer2", "layer3", "layer4", "fc"}


def test_the_corrected_tests():
    differences = [0.01, 0.02, -0.005, 0.015, 0.01]
    plain = stats.ttest_1samp(differences, 0)
    assert corrected_p(differences, 0) == pytest.approx(plain.pvalue)
    assert corrected_p(differences, 0.25) == pytest.approx(2 * stats.t.sf(plain.statistic / 1.5, 4))
    assert (corrected_p([0, 0], 0.25), corrected_p([math.nan, 1], 0.25)) == (1, None)
    assert holm([0.04, 0.01, None, 0.03]) == pytest.approx([0.09, 0.04, None, 0.09])


def test_bad_input_is_refused_before_any_training(train, sets, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: None)
    assert "nothing is downloaded unasked" in hanet("train", sets["tune"], "--out", tmp_path / "net", status=2).stderr
    refusals = {
        ("--arch", "hanet34"): "holds a ResNet-18",
        ("--val", sets["tune"]): "were used to train",
        ("--folds", 7): "6 cases",
        ("--device", "cuda:99"): "GPUs",
        ("--recipe", "best"): "choose from quick",
        ("--arch", "hanet18,resnet18"): "go with --folds",
        ("--arch", "colour-words"): "go with --folds",
        ("--recipe", "quick"): "--head-epochs does not go",
        ("--classes", "ulcer"): "name the class of the other frames too",
        ("--classes", "normal,ulcer,bleed"): "no frame to train on is labelled bleed",
    }
    for options, message in refusals.items():
        assert message in hanet(*train("net", *options), status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["start"]
