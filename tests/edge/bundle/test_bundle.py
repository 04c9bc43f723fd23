import json
import shutil

import pytest
from tools import hanet, hanet_events, snapshot

from hanet.edge import Bundle, HanetError, choose_engine
from hanet.edge.backends.base import Backend
from hanet.edge.bundle.manifest import Threshold, Used, VerdictRecord
from hanet.edge.core import machine


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "gpu_name", lambda: None)


def judge(bundle, verdict, backend="openvino", precision="int8", **changes):
    spec = choose_engine(bundle, backend, precision)
    fields = {
        "verdict": verdict,
        "graph_sha256": spec.graph_sha256,
        "backend": backend,
        "processor": spec.backend.processor(),
        "engine_sha256": spec.built().sha256,
        "threshold": bundle.threshold,
        "frames_sha256": Used().sha256,
        "limits": {},
        "speedup": 2.0,
    }
    bundle.store_verdict(VerdictRecord(**fields | changes), Used())


def auto(bundle, **request):
    return str(choose_engine(Bundle(bundle.path), **request))


def test_auto_takes_int8_only_once_it_has_passed(bundle):
    assert auto(bundle) == "openvino FP32"
    judge(bundle, "inconclusive")
    assert auto(bundle) == "openvino FP32"
    judge(bundle, "pass")
    assert auto(bundle) == "openvino INT8"
    assert auto(bundle, threshold=0.4) == "openvino FP32"
    assert auto(bundle, backend="onnxruntime") == "onnxruntime FP32"


@pytest.mark.parametrize("change", [{"speedup": 0.9}, {"processor": "Orin (SM 87)"}, {"engine_sha256": "0" * 64}])
def test_a_pass_that_is_slower_or_from_another_processor_or_engine_does_not_count(bundle, change):
    judge(bundle, "pass", **change)
    assert auto(bundle) == "openvino FP32"


def test_a_failure_stands_until_a_later_pass(bundle):
    int8, calibration = bundle.graph_path("int8").read_bytes(), bundle.manifest.calibration
    judge(bundle, "pass")
    judge(bundle, "fail", threshold=0.3)
    judge(bundle, "inconclusive")
    bundle.store_threshold(Threshold(value=0.5, wanted_sensitivity=0.9, sensitivity=1, specificity=1, used=Used()))
    bundle.store_int8(int8, calibration)
    spec = choose_engine(bundle, "openvino", "int8")
    assert spec.standing(0.5) == "failed verification"
    judge(bundle, "pass", threshold=0.3)
    assert (spec.standing(0.3), spec.standing(0.5)) == ("verified", "unverified")


def test_auto_passes_over_failed_engines_but_a_named_one_runs_with_a_warning(bundle, video, tmp_path):
    judge(bundle, "fail")
    with pytest.raises(HanetError, match="openvino INT8 and onnxruntime INT8 failed"):
        auto(bundle, precision="int8")
    judge(bundle, "pass", "onnxruntime")
    assert auto(bundle, precision="int8") == "onnxruntime INT8"
    judge(bundle, "fail", weak_reference=True)
    with pytest.raises(HanetError, match="failed verification"):
        auto(bundle)
    start = hanet_events("scan", bundle.path, video, "--out", tmp_path / "s", "--backend=OpenVINO", "--precision=FP32")[
        0
    ]
    assert start["warnings"][:3] == ["synthetic model", "untuned", "failed verification"]


def test_calibrating_again_invalidates_the_int8_engines_and_passes(bundle):
    judge(bundle, "pass")
    judge(bundle, "pass", precision="fp32")
    old = bundle.path / choose_engine(bundle).built().file
    bundle.store_int8(b"another graph", bundle.manifest.calibration)
    assert not old.exists()
    assert {engine.precision for engine in bundle.manifest.engines} == {"fp32"}
    assert [verdict.graph_sha256 for verdict in bundle.manifest.verdicts] == [bundle.graph("fp32").sha256]


def test_a_full_disk_leaves_the_old_calibration(bundle, monkeypatch):
    before = snapshot(bundle.path)

    def full(path, content, **options):
        if path.suffix == ".onnx":
            raise OSError(28, "No space left on device")
        real(path, content, **options)

    from hanet.edge.bundle import folder as module

    real = module.write_atomically
    monkeypatch.setattr(module, "write_atomically", full)
    with pytest.raises(OSError, match="No space"):
        bundle.store_int8(b"another graph", bundle.manifest.calibration)
    assert snapshot(bundle.path) == before


def test_two_handles_on_one_bundle_keep_each_others_changes(bundle):
    other = Bundle(bundle.path)
    choose_engine(bundle, "openvino", "fp32").build()
    choose_engine(other, "onnxruntime", "fp32").build()
    assert {engine.backend for engine in Bundle(bundle.path).manifest.engines} >= {"openvino", "onnxruntime"}


def test_an_engine_for_another_processor_is_not_run(bundle, video, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(Backend, "processor", lambda self: "Another CPU")
        foreign = choose_engine(bundle, "openvino", "int8").build()
    result = hanet("scan", bundle.path, video, "--out", tmp_path / "study", "--precision", "int8")
    assert "engine is for Another CPU" in result.stderr
    assert choose_engine(Bundle(bundle.path), "openvino", "int8").record().file != foreign.file


def edit_manifest(bundle, **changes):
    path = bundle.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "does not exist": lambda bundle: shutil.rmtree(bundle.path),
    "has no manifest.json": lambda bundle: (bundle.path / "manifest.json").unlink(),
    "manifest.json is not valid": lambda bundle: (bundle.path / "manifest.json").write_text('{"format_ver'),
    "not valid: network.Network: ": lambda bundle: edit_manifest(bundle, network=None),
    "newer release": lambda bundle: edit_manifest(bundle, format_version=5, novelty=1),
    "fp32.onnx is missing": lambda bundle: (bundle.path / "fp32.onnx").unlink(),
    "fp32.onnx is not the file": lambda bundle: (bundle.path / "fp32.onnx").write_bytes(b"x"),
    "from another machine": lambda bundle: (bundle.path / choose_engine(bundle).built().file).write_bytes(b"x"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_bundle_is_named_and_starts_no_study(bundle, video, message, tmp_path):
    DAMAGE[message](bundle)
    assert message in hanet("scan", bundle.path, video, "--out", tmp_path / "study", status=2).stderr
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backend=tensorrt", "tensorrt cannot run here"),
        ("--backend=tensorrt-rtx", "no NVIDIA GPU"),
        ("--backend=tflite", "no backend called"),
        ("--precision=fp16", "fp16 is not available here"),
        ("--backend=torch --precision=int8", "torch runs fp32"),
        ("--precision=int8", "hanet calibrate"),
        ("--precision=int4", "no precision called"),
        ("--threshold=50", "probability"),
        ("--threshold=nan", "probability"),
        ("--fps=0", "capture rate"),
        ("--crop=0,0,500,500", "outside the picture"),
        ("--crop=big", "X,Y,WIDTH,HEIGHT"),
    ],
)
def test_what_was_asked_for_runs_or_nothing_does(float_bundle, video, options, message, tmp_path):
    assert (
        message in hanet("scan", float_bundle.path, video, "--out", tmp_path / "s", *options.split(), status=2).stderr
    )
    assert not (tmp_path / "s").exists()


def test_a_bundle_holds_no_file_or_case_name(calibrated):
    text = (calibrated.path / "manifest.json").read_text()
    assert calibrated.manifest.calibration.used.cases
    assert not any(name in text for name in ("synthetic-11", ".jpg", "labels.csv", "model.safetensors"))
