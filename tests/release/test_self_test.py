"""What the self-test makes of an engine's answers. `install` and `doctor` are tested with their commands."""

import numpy as np
import pytest
from tools import damage

from hanet.edge import CheckFailedError
from hanet.edge.backends import get_backend
from hanet.edge.backends.base import Prediction
from hanet.edge.inference.engines import EngineSpec
from hanet.edge.inference.running import EngineError
from hanet.release import self_test as module
from hanet.release.self_test import require_self_test, self_test


@pytest.fixture
def spec(bundle):
    return EngineSpec(bundle, get_backend("onnxruntime"), "fp32")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_sound_int8_engine_passes(backend, bundle):
    require_self_test(EngineSpec(bundle, get_backend(backend), "int8"))


def test_a_damaged_int8_graph_fails(bundle):
    damage(bundle, "fc.weight", -1)
    with pytest.raises(CheckFailedError, match="failed its self-test: its error is"):
        require_self_test(EngineSpec(bundle, get_backend("onnxruntime"), "int8"))


@pytest.mark.parametrize("way", [0, 1], ids=["in a batch", "one at a time"])
@pytest.mark.parametrize(
    ("output", "frames", "error", "fails"),
    [
        ("logits", slice(None), 0, {True: False, False: False}),
        ("logits", slice(None), 0.005, {True: True, False: False}),
        ("logits", slice(None), 0.05, {True: True, False: True}),
        ("logits", 7, 1, {True: True, False: False}),
        ("logits", 7, np.nan, {True: True, False: True}),
        ("cam", slice(None), 1, {True: True, False: True}),
    ],
)
def test_a_wrong_answer_fails(way, output, frames, error, fails, spec, monkeypatch):
    """`fails` says whether it does so when strict, and when not."""

    def answers(spec, images, *how):
        with spec.open() as engine:
            right = engine.infer(np.stack(images))
        both = [right, right]
        both[way] = Prediction(right.logits.copy(), right.cam.copy())
        getattr(both[way], output)[frames, 1] += error
        return *both, {}

    monkeypatch.setattr(module, "_answers", answers)
    assert {strict: bool(self_test(spec, strict=strict).failure) for strict in fails} == fails


def test_an_engine_that_dies_fails(spec, monkeypatch):
    def answers(spec, images, *how):
        raise EngineError("its process died")

    monkeypatch.setattr(module, "_answers", answers)
    with pytest.raises(CheckFailedError, match="failed its self-test: its process died"):
        require_self_test(spec)
