import itertools
import shutil

import numpy as np
import pytest
import torch
from tools import hanet, hanet_json, some_frames

from hanet.calibration.sampling import StoredFrame
from hanet.edge import Bundle, FrameScorer
from hanet.edge.backends.base import Engine
from hanet.edge.bundle.manifest import Used
from hanet.edge.bundle.model import Classes, Preprocessing
from hanet.edge.bundle.readout import logit
from hanet.export.architectures import architecture
from hanet.export.network import new_network
from hanet.training.distillation import _Taught
from hanet.training.learner import Learner
from hanet.training.settings import Settings


@pytest.fixture
def small(student, tmp_path):
    return Bundle(shutil.copytree(student.path, tmp_path / "small"))


def test_a_student_is_a_calibrated_bundle_that_names_its_teacher_and_gives_its_scores(small, bundle):
    manifest, frames = small.manifest, some_frames(32)
    assert (manifest.teacher.model_sha256, manifest.synthetic) == (bundle.manifest.model_sha256, True)
    assert (manifest.preprocessing.size, manifest.preprocessing.mask_diameter) == (64, 56)
    assert {"int8", "fp32"} <= set(manifest.graphs)
    assert "made from HAnet-18" in hanet("info", small.path).stdout
    with FrameScorer(small) as own, FrameScorer(bundle) as taught:
        logits = [[logit(scorer.score(frame).score) for frame in frames] for scorer in (own, taught)]
    assert np.corrcoef(logits)[0, 1] > 0.7


def test_a_student_is_gated_on_what_its_teacher_finds_at_the_teachers_threshold(small, bundle, sets):
    hanet("tune", bundle.path, sets["tune"])
    found = hanet_json("verify", bundle.path, sets["verify"], "--precision=fp32")["losses"]["reference_found"]
    against = "verify", small.path, sets["verify"], "--against", bundle.path, "--precision=fp32"
    gate = hanet_json(*against, "--threshold", 1, status=1)
    assert gate["losses"]["reference_found"] == gate["losses"]["ulcers_lost"] == len(gate["lost_frames"]) == found
    assert (gate["against"], gate["compared_with_itself"]) == (bundle.manifest.model_sha256, False)
    assert gate["non_inferiority"]["AUC"]["low"] is not None
    # Matching its own reference does not lift a failure to keep up with the teacher.
    (failure,) = Bundle(small.path).manifest.verdicts
    Bundle(small.path).store_verdict(failure.model_copy(update={"inferior": True}), Used())
    assert "that stands" in hanet("verify", small.path, sets["verify"], "--precision=fp32").output
    for part, step in (("tune", "tune"), ("calibration", "train")):
        assert f"used to {step}" in hanet("verify", small.path, sets[part], "--against", bundle.path, status=2).stderr


def test_a_student_starts_from_a_pruned_network_and_a_resumed_run_ends_as_an_unbroken_one(
    pruned, bundle, sets, tmp_path, monkeypatch
):
    written, imitate, steps = [], Learner.imitate, itertools.count()
    monkeypatch.setattr("hanet.training.distillation.write_student", lambda *given: written.append(given[2:4]))
    monkeypatch.setattr("hanet.cli.distil._show_student", lambda *given: None)
    command = (
        "distil",
        bundle.path,
        sets["calibration"],
        "--weights",
        pruned.path,
        "--size=64",
        "--frames=20",
        "--epochs=6",
    )
    hanet(*command, "--out", tmp_path / "unbroken")

    def interrupted(*given):
        if next(steps) == 5:
            raise KeyboardInterrupt
        return imitate(*given)

    monkeypatch.setattr(Learner, "imitate", interrupted)
    hanet(*command, "--out", tmp_path / "small", status=130)
    assert "give --resume" in hanet(*command, "--out", tmp_path / "small", status=2).stderr
    assert "seed would change" in hanet(*command, "--out", tmp_path / "small", "--resume", "--seed=1", status=2).stderr
    hanet(*command, "--out", tmp_path / "small", "--resume")
    (recorded, weights), (_, resumed) = written
    assert (recorded.network, recorded.preprocessing.scaling, next(steps)) == (pruned.manifest.network, "bilinear", 7)
    assert all(torch.equal(weights[name], resumed[name]) for name in weights)
    assert not list(tmp_path.glob("*.progress"))


def test_the_teacher_is_averaged_over_a_frame_and_its_mirror_image(tmp_path):
    class Lopsided(Engine):
        """Its logit is the top half's brightness less the right half's, and its heat map is the frame."""

        def _run(self, batch):
            grey = batch.mean(3, dtype=np.float32)
            return np.outer(grey[:, :32].mean() - grey[:, :, 32:].mean(), [0, 1]), grey

    np.save(path := tmp_path / "frame.npy", some_frames(1, 64)[0])
    taught = _Taught(Lopsided(64), [StoredFrame(path, "", None, None)] * 4, Preprocessing(size=64, mask_diameter=0))
    ((pixels, logits, cam),) = taught.batches(4, torch.device("cpu"), shuffle=True)
    assert logits.abs().max() < 1e-4
    np.testing.assert_allclose(cam, 255 * pixels.mean(1), atol=1e-3)


def test_what_cannot_be_distilled_is_refused_before_any_work(bundle, video, tmp_path):
    command = "distil", bundle.path, video, "--out", tmp_path / "small"
    assert "give a smaller size" in hanet(*command, status=2).stderr
    assert "no network called" in hanet(*command, "--arch", "tiny", status=2).stderr
    assert "does not exist" in hanet(*command, tmp_path / "absent.mp4", "--size", 64, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


@pytest.mark.parametrize(("multi_label", "loss"), [(False, 0), (True, 2.5)])
def test_several_classes_are_learnt_up_to_what_a_softmax_ignores(multi_label, loss):
    network, settings = architecture("hanet18").model_copy(update={"widths": (16, 16, 16, 16)}), Settings("quick")
    classes = Classes(names=("normal", "ulcer", "bleed"), flagged=("ulcer", "bleed"), multi_label=multi_label)
    net, view = new_network(network, 3), Preprocessing(size=64, mask_diameter=0)
    net.fc.weight.data.zero_()
    wanted = torch.cat([torch.zeros(2), net.fc.bias.detach() + 3]).expand(4, 5)
    learner = Learner(net, settings.stages(network, True)[0], settings, view, classes, torch.device("cpu"))
    assert float(learner.imitate(torch.rand(4, 3, 64, 64), wanted, torch.zeros(4, 1, 1))) == pytest.approx(
        loss, abs=1e-2
    )
