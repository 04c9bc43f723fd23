import csv
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from tools import SIZE, as_passed, hanet, hanet_json, some_frames

from hanet.edge import Bundle, FrameScorer, choose_engine
from hanet.edge.backends import get_backend, runtimes
from hanet.edge.bundle.graphs import GraphIndex
from hanet.edge.bundle.int8_weights import with_weights
from hanet.edge.core.files import sha256_file
from hanet.evaluation import read_labels

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"
STOCK = """
import json, sys, numpy as np, openvino
from PIL import Image
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
print(json.dumps([float(np.diff(model(np.array(Image.open(f))[None])["logits"])[0, 0]) for f in sys.argv[2:]]))
"""


@pytest.fixture(scope="module")
def verified(once, calibrated, sets):
    def make(folder):
        shutil.copytree(calibrated.path, folder)
        hanet("tune", folder, sets["tune"], "--sensitivity=0.99")
        hanet("verify", folder, sets["verify"], "--backend=openvino")

    return once("verified", make)


@pytest.fixture
def own(verified, tmp_path):
    return Bundle(shutil.copytree(verified, tmp_path / "own"))


@pytest.fixture(scope="module")
def program(once):
    if not (shutil.which("cmake") and Path("/usr/include/stb").is_dir()):
        pytest.skip("it needs CMake, and the libraries that examples/cpp names")

    def make(folder):
        found = Path(find_spec("openvino").origin).with_name("cmake")
        subprocess.run(["cmake", "-S", EXAMPLE, "-B", folder, f"-DOpenVINO_DIR={found}"], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)

    return once("example", make) / "score"


def write_scores(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("file", "score"), *rows])
    return path


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_the_engine_that_is_handed_over_is_the_verified_one_and_takes_frames(backend, bundle, tmp_path):
    options = "--backend", backend, "--precision=int8", "--out", tmp_path / "out"
    assert "is no pass" in hanet("handover", bundle.path, *options, status=1).stderr
    (verdict,) = as_passed(bundle, "int8", backend).manifest.verdicts
    contract, folder = hanet_json("handover", bundle.path, *options), tmp_path / "out"
    assert json.loads((folder / "contract.json").read_text()) == contract
    assert all(sha256_file(folder / name) == digest for name, digest in contract["files"].items())
    engine = folder / contract["engine"]["file"]
    assert sha256_file(engine) == verdict.engine_sha256
    test = contract["test_frames"]["expected"][0]
    given = {"frame": np.array(Image.open(folder / test["file"]))[None]}
    if backend == "openvino":
        logits = (
            runtimes.openvino()
            .Core()
            .import_model(engine.read_bytes(), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(given)["logits"]
        )
    else:
        (logits,) = runtimes.session(str(engine)).run(["logits"], given)
    assert logits[0, 1] - logits[0, 0] == pytest.approx(test["log_odds"], abs=1e-4)


def test_an_engine_of_an_earlier_format_takes_pixels_and_still_runs_but_is_not_handed_over(
    bundle, tmp_path, monkeypatch
):
    backend, frames = get_backend("openvino"), some_frames(2)
    expected = choose_engine(bundle, "openvino", "int8").open().infer(frames).logits
    earlier = backend.adapted(onnx.load(bundle.graph_path("int8")))
    del earlier.graph.node[: 1 + [node.name for node in earlier.graph.node].index("pixels")]
    earlier.graph.input[0].CopyFrom(
        onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["N", SIZE + 6, SIZE + 6, 3])
    )
    monkeypatch.setattr(type(backend), "adapted", lambda self, model: earlier)
    (spec := choose_engine(bundle, "openvino", "int8")).build()
    np.testing.assert_array_equal(spec.open().infer(frames).logits, expected)
    as_passed(bundle, "int8", "openvino")
    assert "run `hanet build`" in hanet("handover", bundle.path, "--out", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_the_int8_graph_is_right_in_a_stock_runtime_without_vnni(own, tmp_path):
    def largest(model):
        return max(
            np.abs(GraphIndex(model).array(f"{layer.name}.levels")).max() for layer in GraphIndex(model).layers()
        )

    stored = onnx.load(own.graph_path("int8"))
    assert (largest(stored), largest(with_weights(stored, 8))) == (63, pytest.approx(127, abs=1))
    assert with_weights(with_weights(stored, 8), 7) == stored
    tests = hanet_json("handover", own.path, "--out", tmp_path / "out")["test_frames"]["expected"][:4]
    files = own.graph_path("int8"), *(tmp_path / "out" / test["file"] for test in tests)
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    got = json.loads(subprocess.check_output([sys.executable, "-c", STOCK, *files], env=environment))
    assert got == pytest.approx([test["log_odds"] for test in tests], abs=0.25)


@pytest.mark.long
def test_the_cpp_example_passes_the_gate_and_fails_it_with_red_and_blue_swapped(program, own, sets, tmp_path):
    assert hanet_json("handover", own.path, "--out", tmp_path / "out")["engine"]["precision"] == "int8"
    files, verdicts = [sample.path for sample in read_labels(sets["verify"]).samples], own.manifest.verdicts
    (swapped := tmp_path / "swapped").mkdir()
    for file in files:
        Image.fromarray(np.array(Image.open(file))[..., ::-1]).save(swapped / file.name, "PNG")
    for given, status in ((files, 0), (list(swapped.iterdir()), 1)):
        (tmp_path / "scores.csv").write_bytes(subprocess.check_output([program, tmp_path / "out", *given]))
        said = hanet("verify", own.path, sets["verify"], "--scores", tmp_path / "scores.csv", status=status).stdout
        assert f"{('PASS', 'FAIL')[status]}: the scores of scores.csv, at the threshold" in said
    assert Bundle(own.path).manifest.verdicts == verdicts
    Image.new("RGB", (99, 99), "white").save(tmp_path / "out" / "test-frames" / "synthetic-7.ppm")
    assert (
        b"a test frame is off" in subprocess.run([program, tmp_path / "out"], capture_output=True, check=False).stderr
    )


def test_scores_are_matched_to_frames_by_their_paths_and_none_may_be_missing(own, sets, tmp_path):
    samples = read_labels(sets["verify"]).samples
    with FrameScorer(own, precision="fp32") as scorer:
        rows = [(f"C:\\exam\\FRAMES\\{each.name}", scorer.score(each.path).score) for each in reversed(samples)]

    def judged(rows, status):
        return hanet(
            "verify",
            own.path,
            sets["verify"],
            "--scores",
            write_scores(tmp_path / "s.csv", rows),
            "--json",
            status=status,
        )

    gate = json.loads(judged([*rows, ("another.jpg", 1)], 0).stdout)
    assert (gate["backend"], gate["precision"], gate["losses"]["largest_score_change"] < 1e-4) == (
        "another program",
        None,
        True,
    )
    assert "the scores of s.csv" in Path(gate["record_html"]).read_text()
    assert "1 frames got no finite score" in judged([(rows[0][0], "NaN"), *rows[1:]], 1).stdout
    assert "no row for 1 frame" in judged(rows[1:], 2).stderr
    assert "different scores" in judged([*rows, (rows[0][0], 0.123)], 2).stderr
    assert "from 0 to 1" in judged([(rows[0][0], -3.2), *rows[1:]], 2).stderr
