import json

import pytest
from tools import hanet_json, hanet_without

from hanet.benchmarks import probing
from hanet.cli import doctor
from hanet.edge.bundle.model import Preprocessing
from hanet.edge.core import machine
from hanet.export import probe
from hanet.release import self_test

pytestmark = pytest.mark.integration


def test_the_self_test_needs_no_torch_and_writes_one_file(tmp_path):
    done = hanet_without(["torch", "timm", "safetensors"], "doctor", "--self-test", "--out", tmp_path / "test.json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "test.json").read_text())
    rows = {(row["backend"], row["precision"]): row for row in result["engines"]}
    assert all(
        rows[backend, precision]["result"] == "pass"
        for backend in ("openvino", "onnxruntime")
        for precision in ("int8", "fp32")
    )
    assert [rows["tensorrt-rtx", precision]["convolutions"] for precision in ("int8", "fp16")] == [
        {"int8": 20},
        {"fp16": 20},
    ]
    assert 0 < rows["openvino", "int8"]["error"] < self_test.TOLERANCES["int8"]
    assert all(rows["openvino", "int8"][name] > 0 for name in ("batch", "memory_mb", "frames_per_s", "paced_ms"))
    assert result["device"]["versions"]["onnxruntime"]


def test_a_wrong_engine_or_an_unused_gpu_fails_the_self_test(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "backend_names", lambda: ["torch", "onnxruntime"])
    monkeypatch.setattr(probing, "SIZE", 64)
    monkeypatch.setattr(probe, "SIZE", 64)
    monkeypatch.setattr(probe, "_VIEW", Preprocessing(size=64, mask_diameter=56))
    monkeypatch.setitem(self_test.TOLERANCES, "int8", 1e-6)
    rows = hanet_json("doctor", "--self-test", "--out", tmp_path / "test.json", status=1)["engines"]
    assert [(row["backend"], row["precision"]) for row in rows if row["result"] != "pass"] == [("onnxruntime", "int8")]
    monkeypatch.setattr(doctor, "probe_backends", lambda backends, progress: [rows[-1]])
    monkeypatch.setattr(doctor, "backend_names", lambda: ["onnxruntime"])
    monkeypatch.setattr(machine, "gpu_name", lambda: "Orin (SM 87)")
    assert (
        "no backend can use the Orin"
        in hanet_json("doctor", "--self-test", "--out", tmp_path / "test.json", status=1)["conclusion"]
    )
