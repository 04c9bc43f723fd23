import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tools import hanet, hanet_events, hanet_json, write_images

from hanet.edge import Bundle
from hanet.edge.bundle.model import Classes, Preprocessing
from hanet.edge.core.progress import SILENT
from hanet.evaluation import LabelOptions, read_labels
from hanet.evaluation.labels import read_together
from hanet.export.architectures import architecture
from hanet.export.network import HAnet
from hanet.training.augmentation import mixed_up, quick_augmentation
from hanet.training.frames import TrainingSet
from hanet.training.learner import Learner
from hanet.training.settings import Settings, Stage
from hanet.training.start import read_start, started

COLOURS = {"N": None, "AU": (240, 240, 220), "U>10": (20, 40, 220)}
NARROW = architecture("hanet18").model_copy(update={"widths": (8, 16, 16, 16)})


def graded(folder, seed, counts):
    """Noisy mucosa, with a spot whose colour is its grade's."""
    random, rows = np.random.default_rng(seed), []
    for grade, count in zip(COLOURS, counts, strict=True):
        frames = random.normal(random.normal((150, 90, 60), 8, (count, 1, 1, 3)), 8, (count, 64, 64, 3))
        for frame, (y, x) in zip(frames, random.integers(14, 32, (count, 2)), strict=True):
            if COLOURS[grade]:
                frame[y : y + 18, x : x + 18] = COLOURS[grade]
        write_images(folder / str(count), frames.clip(0, 255).astype(np.uint8))
        rows += [(f"{count}/{n}.png", "N" if grade == "N" else "ulcer", f"{seed}-{n % 4}", grade) for n in range(count)]
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label", "case", "grade"), *rows])
    return folder / "labels.csv"


@pytest.fixture
def quick(tmp_path):
    """The command, from the random weights of a narrow network."""
    torch.manual_seed(0)
    save_file({k: v for k, v in HAnet(NARROW).state_dict().items() if "fc" not in k}, tmp_path / "start")
    options = "--weights", tmp_path / "start", "--size", 64, "--learning-rate", 0.005
    return "train", graded(tmp_path / "train", 1, (48, 24, 12)), *options


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_recipe_learns(device, quick, tmp_path):
    val = graded(tmp_path / "val", 2, (20, 11, 10))
    result = hanet_json(*quick, "--val", val, "--device", device, "--out", tmp_path / "net")
    first, *_, last = result["epochs"]
    assert (last["epoch"], last["kept"], first["kept"]) == (12, True, False)
    assert min(last["auc"], last["accuracy"]) > 0.95
    assert last["loss"] < first["loss"] / 2
    assert Image.open(result["plot"]).format == "PNG"


def test_it_trains_in_bf16_where_the_processor_has_that(quick, tmp_path, monkeypatch):
    monkeypatch.setattr("hanet.edge.core.machine.has_bf16", lambda: True)
    for name, more in {"bfloat16": (), "float32": ("--no-mixed-precision",)}.items():
        assert hanet_json(*quick, "--epochs", 1, "--device=cpu", *more, "--out", tmp_path / name)["precision"] == name
    half, full = (load_file(tmp_path / name)["fc.weight"] for name in ("bfloat16", "float32"))
    assert (half.dtype, torch.equal(half, full)) == (torch.float32, False)
    torch.testing.assert_close(half, full, atol=0.03, rtol=0)


@pytest.mark.integration
def test_three_classes_reach_the_flags_and_their_bundle_can_be_trained_again(quick, tmp_path):
    grades = "--label-column", "grade"
    hanet(*quick, *grades, "--classes", "normal,AU,ulcer", "--flag", "AU,ulcer", "--out", tmp_path / "net")
    hanet("export", tmp_path / "net", "--no-fp16", "--out", bundle := tmp_path / "bundle")
    new = graded(tmp_path / "new", 2, (4, 3, 2))
    for folder, label in {"4": None, "3": "AU", "2": "ulcer"}.items():
        events = hanet_events("scan", bundle, new.parent / folder, "--out", tmp_path / folder)
        assert {e["label"] if e["flagged"] else None for e in events if e["type"] == "frame"} == {label}
    again = "--weights", bundle, "--epochs", 1, "--learning-rate", 1e-9, "--out", tmp_path / "next"
    result = hanet_json("train", quick[1], new, *grades, *again)
    assert (result["frames"]["train"], result["preprocessing"]["size"]) == (93, 64)
    assert result["classes"]["flagged"] == ["AU", "ulcer"]
    torch.testing.assert_close(*(load_file(tmp_path / name)["fc.weight"] for name in ("net", "next")))


def test_a_bundle_with_other_conventions_starts_as_it_scores(tmp_path):
    net = HAnet(NARROW.model_copy(update={"order": ("l4", "l2", "l3")})).eval()
    save_file(net.state_dict(), tmp_path / "net")
    options = "--order", "l4,l2,l3", "--ulcer-index", 0, "--preprocessing=paper", "--size", 64, "--no-fp16"
    hanet("export", tmp_path / "net", *options, "--out", tmp_path / "bundle")
    start = read_start(str(tmp_path / "bundle"), NARROW, SILENT)
    begun = started(NARROW, start.weights_for(Classes())).eval()
    torch.testing.assert_close(begun(x := torch.randn(2, 3, 64, 64)), net(x).flip(1))
    assert start.recorded.preprocessing == Bundle(tmp_path / "bundle").manifest.preprocessing


def test_marks_join_a_set_whose_options_do_not_fit_them(tmp_path):
    own, name = graded(tmp_path / "own", 1, (4, 3, 2)), "study-1-frame-000007.jpg"
    (marks := tmp_path / "marks").mkdir()
    Image.open(tmp_path / "own/3/0.png").save(marks / name)
    (marks / "labels.csv").write_text(f"file,label,case\n{name},normal,study-1\n")
    joined = read_together([own, marks / "labels.csv"], LabelOptions(label_column="grade"))
    assert (joined.counts(), joined.problems()) == ({"ulcer": 5, "normal": 5, "other": 0}, [])
    shutil.copytree(tmp_path / "own/3", tmp_path / "folders/normal")
    assert "conflicting labels" in read_together([own, tmp_path / "folders"], LabelOptions()).problems()[0]


def test_a_rare_class_is_repeated_and_an_unflagged_one_is_learnt(tmp_path):
    data = read_labels(graded(tmp_path, 1, (18, 12, 2)), LabelOptions(label_column="grade"))
    classes = Classes(names=("normal", "AU", "ulcer"))
    examples = TrainingSet.read(data, classes, Preprocessing(size=64, mask_diameter=0), SILENT)
    assert (examples.oversampled().counts, examples.truth.sum()) == ({"normal": 18, "AU": 12, "ulcer": 6}, 2)
    assert data.for_classes(classes).counts() == {"ulcer": 2, "normal": 18, "other": 12}


def rates(settings, stage, first_epoch, steps):
    """The learning rate and the momentum of each step from that epoch on."""
    view, found = Preprocessing(size=64, mask_diameter=0), []
    learner = Learner(HAnet(NARROW), stage, settings, view, Classes(), torch.device("cpu"))
    for epoch in range(first_epoch, stage.epochs):
        learner.begin_epoch(epoch, steps)
        for _ in range(steps):
            (group,) = learner.state()["optimiser"]["param_groups"]
            found.append((group["lr"], group["betas"][0] if "betas" in group else group["momentum"]))
            learner.step(torch.rand(2, 3, 64, 64), torch.eye(2))
    return np.array(found)


@pytest.mark.parametrize(
    ("optimiser", "epochs", "steps", "first"),
    [("adamw", 3, 8, 0), ("sgd", 5, 2, 0), ("adamw", 4, 6, 2), ("sgd", 1, 1, 0)],
)
def test_the_schedule_is_one_cycle_from_whichever_epoch_it_begins(optimiser, epochs, steps, first):
    done = np.arange(first * steps, epochs * steps) / (epochs * steps)
    height = np.cos(np.pi / 2 * (done - 0.1) / np.where(done < 0.1, 0.1, 0.9)) ** 2
    expected = np.stack([0.002 * np.where(done < 0.1, 0.04 + 0.96 * height, height), 0.95 - 0.1 * height], 1)
    found = rates(Settings(optimiser=optimiser), Stage("a", NARROW, epochs, 0.002), first, steps)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_the_papers_rate_drops_to_a_tenth_halfway():
    found = rates(Settings("imagenet"), Stage("a", NARROW, 3, 1e-3, drops_halfway=True), 0, 1)
    np.testing.assert_allclose(found, [(1e-3, 0.9), (1e-3, 0.9), (1e-4, 0.9)])


def test_under_mixup_each_frame_stays_mostly_itself():
    torch.manual_seed(0)
    shares = mixed_up(torch.eye(200).view(200, 2, 10, 10)).flatten(1)
    assert torch.allclose(shares.sum(1), torch.ones(200))
    assert 0.5 <= shares.diagonal().min() < 0.6 < 0.85 < shares.diagonal().mean()


def test_the_quick_recipe_keeps_the_mean_of_its_last_third(quick, tmp_path, monkeypatch):
    def epoch(fitter, learner, stage, number, examples):
        learner.net.fc.bias.data.fill_(number**2)
        return {"loss": 1, "training_auc": None}

    monkeypatch.setattr("hanet.training.fitting.Fitter.epoch", epoch)
    hanet(*quick, "--epochs", 9, "--out", tmp_path / "net")
    assert load_file(tmp_path / "net")["fc.bias"].tolist() == pytest.approx([(36 + 49 + 64) / 3] * 2)


def test_colours_vary_about_the_frames_own():
    torch.manual_seed(0)
    colour = torch.tensor([0.6, 0.35, 0.2])
    centres = quick_augmentation(colour.view(1, 3, 1, 1).expand(500, 3, 8, 8))[..., 4, 4]
    torch.testing.assert_close(centres.median(0).values, colour, atol=0.02, rtol=0)
    assert 0.05 < centres.std(0).min() < centres.std(0).max() < 0.1
