import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from tools import SIZE, damage, hanet, hanet_events, hanet_json

from hanet.calibration import deploy
from hanet.edge import Bundle
from hanet.edge.backends.base import Backend
from hanet.edge.imaging.image_files import read_image
from hanet.evaluation.synthetic import write_labelled_set


@pytest.fixture(scope="module")
def whole_set(tmp_path_factory):
    return write_labelled_set(tmp_path_factory.mktemp("whole"), 14, 20, 16, SIZE)


def test_one_command_on_the_workstation_and_one_on_the_board(checkpoint, whole_set, video, tmp_path, monkeypatch):
    record = hanet_json(
        "deploy",
        checkpoint,
        whole_set,
        "--out",
        tmp_path / "bundle",
        "--size",
        SIZE,
        "--frames",
        32,
        "--sensitivity",
        0.99,
    )
    assert (record["verdict"], record["precision"], record["warnings"][0]) == ("pass", "int8", "synthetic model")
    assert "PASS" in Path(record["record_html"]).read_text()
    before = Bundle(tmp_path / "bundle").manifest
    assert {part: len(cases) for part, cases in before.split.items()} == {"calibration": 4, "tune": 6, "verify": 10}
    assert len(set().union(*before.split.values())) == 20
    named = {step: part["names"] for step, part in record["cases"].items()}
    assert {step: len(names) for step, names in named.items()} == {"calibrate": 4, "tune": 6, "verify": 10}
    assert named["tune"][0] not in (tmp_path / "bundle/manifest.json").read_text()
    start = hanet_events("scan", tmp_path / "bundle", video, "--out", tmp_path / "study")[0]
    assert (start["precision"], start["warnings"]) == ("int8", ["synthetic model", "synthetic recording"])

    monkeypatch.setattr(Backend, "processor", lambda self: "the board")
    again = hanet_json("deploy", tmp_path / "bundle", whole_set, "--out", tmp_path / "bundle", "--backend=onnxruntime")
    after = Bundle(tmp_path / "bundle").manifest
    assert (again["verdict"], again["device"], again["data"]) == ("pass", "the board", record["data"])
    assert (after.graphs, after.threshold, after.split) == (before.graphs, before.threshold, before.split)
    assert len(list((tmp_path / "bundle-records").glob("*.html"))) == 2


def test_the_library_call_decodes_each_frame_once(float_bundle, sets, monkeypatch):
    reads = Counter()
    monkeypatch.setattr("hanet.evaluation.labels.read_image", lambda path: reads.update([path]) or read_image(path))
    done = deploy(float_bundle.path, **sets, frames=20, sensitivity=0.99)
    assert (done.verdict, done.calibration.fitted_frames, done.bundle.threshold) == ("pass", 15, done.tuning.threshold)
    assert (len(reads), set(reads.values())) == ((4 + 6 + 8) * 16, {1})


def test_when_int8_fails_the_next_precision_is_verified(bundle, sets, tmp_path):
    damage(bundle, "conv1.weight_scales", 0.01)
    parts = "--tune", sets["tune"], "--verify", sets["verify"], "--backend=openvino"
    record = hanet_json("deploy", bundle.path, *parts, "--out", tmp_path / "copy")
    assert [(gate["precision"], gate["verdict"]) for gate in record["verifications"]] == [
        ("int8", "fail"),
        ("fp32", "pass"),
    ]
    assert "openvino INT8 failed the gate; openvino FP32 was verified instead" in record["warnings"]
    assert Bundle(bundle.path).manifest.threshold is None
    assert hanet_json("deploy", tmp_path / "copy", *parts, "--precision=int8", status=1)["verdict"] == "fail"


def test_bad_input_leaves_no_bundle(checkpoint, sets, tmp_path):
    def refusal(*arguments):
        message = hanet(
            "deploy", checkpoint, "--out", tmp_path / "out" / "bundle", "--size", SIZE, *arguments, status=2
        ).stderr
        assert not list(tmp_path.glob("out/*"))
        return message

    root = "--root", sets["verify"].parent
    (caseless := tmp_path / "caseless.csv").write_text(sets["verify"].read_text().replace("case", "site"))
    (two_cases := tmp_path / "two.csv").write_text("\n".join(sets["verify"].read_text().splitlines()[:33]))
    assert "give DATA" in refusal()
    assert "names no cases" in refusal(caseless, *root)
    assert "has 2 cases" in refusal(two_cases, *root)
    assert "used to tune" in refusal(
        "--calibration", sets["calibration"], "--tune", sets["verify"], "--verify", sets["verify"]
    )
    assert "used to calibrate" in refusal(
        "--calibration", sets["verify"], "--tune", sets["tune"], "--verify", sets["verify"], "--frames=20"
    )
    assert "inside the bundle" in refusal(sets["verify"], "--records", tmp_path / "out" / "bundle" / "records")


def summary(bundle, sets, *options, status):
    """The lines after the last empty one."""
    said = hanet("deploy", bundle.path, "--tune", sets["tune"], "--verify", sets["verify"], *options, status=status)
    assert len(re.findall("^(?:PASS|FAIL|INCONCLUSIVE)", said.stdout, re.MULTILINE)) == 1
    return said.stdout.rpartition("\n\n")[2].splitlines()


def test_it_ends_with_one_verdict_and_a_command_that_runs_what_passed(bundle, sets, video, tmp_path, monkeypatch):
    damage(bundle, "conv1.weight_scales", 0.01)
    verdict, found, false_flags, *_, folder, record, step = summary(bundle, sets, "--backend=openvino", status=0)
    assert verdict.startswith("PASS: openvino FP32 on ")
    assert (" sensitivity " in found, " false flags an hour " in false_flags) == (True, True)
    assert folder == f"Bundle: {bundle.path}"
    assert Path(record.removeprefix("Release record: ")).is_file()
    monkeypatch.chdir(tmp_path)
    start = hanet_events(*shlex.split(step.partition(": hanet ")[2].replace("RECORDING", str(video))))[0]
    assert (start["backend"], start["precision"]) == ("openvino", "fp32")
    assert start["warnings"] == ["synthetic model", "synthetic recording"]


@pytest.mark.parametrize(
    ("options", "verdict", "step"),
    [
        (["--precision=int8"], "FAIL", "hanet calibrate {} --repair DATA"),
        (["--precision=fp32", "--sensitivity=0.5", "--min-sensitivity=1"], "FAIL", "hanet tune {} DATA --sensitivity"),
        (["--precision=fp32", "--max-ulcer-loss=0.001"], "INCONCLUSIVE", "hanet verify {} MORE_DATA --precision fp32"),
    ],
)
def test_without_a_pass_it_ends_with_the_remedy(options, verdict, step, bundle, sets):
    damage(bundle, "conv1.weight_scales", 0.01)
    lines = summary(bundle, sets, *options, status=1)
    assert lines[0].startswith(f"{verdict}: ")
    assert step.format(bundle.path) in lines[-1]
