"""The whole path on CrohnIPI frames and a trained HAnet-18. It skips where they are absent."""

import numpy as np
import pytest

from hanet.calibration import calibrate
from hanet.edge import Bundle, Progress, choose_engine
from hanet.evaluation import read_labels
from hanet.evaluation.gate import judge
from hanet.evaluation.scoring import Frames, reference_margins
from hanet.export import ExportOptions, export_bundle

pytestmark = pytest.mark.long


@pytest.fixture
def real(real_data, once):
    folder = once(
        "real", lambda to: export_bundle(real_data / "hanet18-crohnipi.safetensors", to, ExportOptions(fp16=False))
    )
    return Bundle(folder), read_labels(real_data / "crohnipi/val.csv")


def test_fp32_reproduces_the_checkpoints_figures(real):
    bundle, data = real
    frames = Frames.check(data, bundle.manifest.preprocessing, Progress())
    margins = reference_margins(bundle, frames, Progress())
    found = judge(frames.truth, margins, 0.5).metrics(np.ones(len(margins)))
    expected = {"auc": 0.8211, "accuracy": 0.7160, "sensitivity": 0.7500, "specificity": 0.6957}
    assert {name: round(found[name], 4) for name in expected} == expected


def test_int8_keeps_the_margins_in_both_cpu_backends(real, real_data):
    bundle, data = real
    frames = Frames.check(data.subset("every fourth", data.samples[::4]), bundle.manifest.preprocessing, Progress())
    reference = reference_margins(bundle, frames, Progress())
    calibrate(bundle, read_labels(real_data / "crohnipi/train.csv"), frames=48)
    for backend in ("openvino", "onnxruntime"):
        margins = frames.margins(choose_engine(bundle, backend, "int8").open(), "", Progress())
        assert abs((margins - reference).mean()) < 0.15
        assert (margins - reference).std() < 0.33
