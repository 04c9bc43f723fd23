"""The whole path on CrohnIPI frames and a trained HAnet-18. It skips where they are absent."""

import numpy as np
import pytest

from hanet.calibration import calibrate
from hanet.edge import Bundle, Progress, choose_engine
from hanet.evaluation import read_labels
from hanet.evaluation.gate import judge
from hanet.evaluation.scoring import Frames, reference_log_odds
from hanet.export import ExportOptions, export_bundle

pytestmark = pytest.mark.long


@pytest.fixture
def real(real_data, once):
    """The bundle, the frames, and a function for their FP32 log odds, which only one test process works out."""
    checkpoint = real_data / "hanet18-crohnipi.safetensors"
    bundle = Bundle(once("real", lambda to: export_bundle(checkpoint, to, ExportOptions(preprocessing="paper"))))
    frames = Frames(read_labels(real_data / "crohnipi/val.csv"), bundle.manifest.preprocessing, Progress())

    def reference():
        return np.load(once("real.npy", lambda to: np.save(to, reference_log_odds(bundle, frames, Progress()))))

    return bundle, frames, reference


def test_fp32_reproduces_the_checkpoints_figures(real):
    _, frames, reference = real
    found = judge(frames.truth, reference(), 0.5).metrics(np.ones(len(frames.truth)))
    expected = {"auc": 0.8211, "accuracy": 0.7160, "sensitivity": 0.7500, "specificity": 0.6957}
    assert {name: round(found[name], 4) for name in expected} == expected


def test_int8_keeps_the_margins_in_both_cpu_backends(real, real_data, monkeypatch):
    bundle, frames, reference = real
    # No score depends on the profile, which at this size would take longer than all the rest.
    monkeypatch.setattr("hanet.calibration.int8.fit_profile", lambda *arguments: (None, np.zeros(0)))
    calibrate(bundle, read_labels(real_data / "crohnipi/train.csv"), frames=48)
    for backend in ("openvino", "onnxruntime"):
        errors = frames.log_odds(choose_engine(bundle, backend, "int8").open(), "", Progress()) - reference()
        assert abs(errors.mean()) < 0.15
        assert errors.std() < 0.33
