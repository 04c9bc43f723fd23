"""What `install` lets in, and what an installed release then enforces."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from tools import SIZE, damage, hanet, hanet_events, hanet_json, snapshot

from hanet.edge import Bundle, FrameScorer, HanetError, Policy
from hanet.edge.backends import get_backend
from hanet.edge.backends.base import Backend
from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.manifest import EngineRecord
from hanet.edge.pipeline.plan import resolve_plan
from hanet.evaluation.synthetic import SyntheticStudy, write_recordings
from hanet.release.succession import judge_findings, judge_frames

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(autouse=True)
def no_self_test(monkeypatch):
    """It starts a process for each install, and has tests of its own."""
    monkeypatch.setattr("hanet.release.trial.require_self_test", lambda spec: None)


@pytest.fixture(scope="module")
def good(once, exported, sets, keys):
    def make(folder):
        hanet("tune", shutil.copytree(exported.path, folder), sets["tune"], "--sensitivity", 0.99)
        hanet("sign", folder, "--key", keys / "release.key")

    return once("good-release", make)


@pytest.fixture(scope="module")
def weak(once, checkpoint, sets, keys):
    """Its mask hides many lesions, and it has passed criteria that are loose enough."""

    def make(folder):
        hanet("export", checkpoint, "--out", folder, "--size", SIZE, "--mask-diameter", SIZE // 4)
        hanet("tune", folder, sets["tune"], "--sensitivity", 0.5)
        hanet(
            "verify", folder, sets["verify"], "--min-sensitivity=0.3", "--min-lesions-found=0", "--max-ulcer-loss=0.05"
        )
        hanet("sign", folder, "--key", keys / "release.key")

    return once("weak-release", make)


@pytest.fixture
def device(once, good, sets, keys, tmp_path):
    def make(folder):
        hanet("install", good, "--into", folder, "--trust", keys / "release.pub", "--verify", sets["verify"])

    return shutil.copytree(once("device", make), tmp_path / "device", symlinks=True)


def running(device):
    return Bundle(device).installed[:4]


@pytest.mark.parametrize("cases", [1, 2, 20, None])
def test_an_auc_of_072_is_clearly_worse_than_097_however_few_the_cases(cases):
    truth, noise = np.arange(200) < 100, np.random.default_rng(0).normal(size=(2, 200))
    weak, good = noise + np.outer([0.82, 2.66], truth)
    named = [cases and str(place % cases) for place in range(200)]
    changes, worse = judge_frames(truth, (weak, good), (0.6, 0.8), named, Criteria())
    assert changes["AUC"].value == pytest.approx(roc_auc_score(truth, weak) - roc_auc_score(truth, good))
    assert worse[0].startswith("the AUC changes by -0.")


@pytest.mark.parametrize(("threshold", "worse"), [(0.5, []), (0.99, ["sensitivity"]), (0.01, ["specificity"])])
def test_a_threshold_may_not_give_up_one_figure_for_nothing(threshold, worse):
    scores = np.r_[np.linspace(-6, -1, 50), np.linspace(1, 6, 50)]
    reasons = judge_frames(scores > 0, (scores, scores), (threshold, 0.5), [None] * 100, Criteria())[1]
    assert [re.search(r"the (\w+) changes", reason)[1] for reason in reasons] == worse


def test_a_clearly_worse_model_does_not_replace_a_good_one(device, weak, sets):
    data = sets["verify"]
    refused = hanet("install", weak, "--into", device, "--require-verified", "--verify", data, status=1)
    assert ("PASS" in refused.stdout, "add --allow-worse" in refused.stderr, running(device)) == (True, True, "0001")
    assert float(re.search(r"the AUC changes by (\S+)", refused.stderr)[1]) < -0.1
    assert "not installed: it is worse" in Path(refused.stderr.split()[-1]).read_text()
    assert "Nothing is left" not in hanet("info", device).stdout


def test_without_data_the_recorded_aucs_decide_and_worse_may_be_meant(device, weak, sets):
    before = snapshot(device)
    refused = hanet("install", weak, "--into", device, "--unverified", status=1).stderr
    assert re.search("recorded AUC is 0.*Add --verify DATA .* add --allow-worse", refused)
    assert snapshot(device) == before
    assert hanet_json("install", weak, "--into", device, "--unverified", "--allow-worse")["previous"][:4] == "0001"
    told = hanet_json("info", device)
    assert (told["installed"][:4], told["criteria"]["min_sensitivity"]) == ("0002", 0.3)
    assert "worse than 0001" in told["history"][-1]["reason"]
    assert "--min-sensitivity from 0.8 to 0.3" in hanet("info", device).stdout


def test_on_recordings_a_model_that_finds_fewer_lesions_is_refused(device, weak, tmp_path):
    write_recordings(tmp_path, (SyntheticStudy(seed, 150, size=SIZE, ulcer_every=15) for seed in (1, 2)))
    options = "--verify", tmp_path / "ulcers.csv", "--rest=normal", "--unverified"
    refused = hanet("install", weak, "--into", device, *options, status=1).stderr
    assert ("the share of lesions found changes by -" in refused, running(device)) == (True, "0001")


@pytest.mark.parametrize(
    ("lost", "false", "worse"),
    [
        (0, (10, 10), None),
        (1, (12, 10), None),
        (12, (10, 10), "lesions found"),
        (0, (40, 10), "false findings"),
        (-12, (40, 10), None),
    ],
)
def test_findings_are_worse_only_beyond_chance(lost, false, worse):
    gained = -np.sign(lost) * (np.arange(40) < abs(lost))
    found, reasons = judge_findings([gained], np.array([false]), np.array([2.0]), ["a"], Criteria())
    assert [each.value for each in found.values()] == [-lost / 40, (false[0] - false[1]) / 2]
    assert [worse in reason for reason in reasons] == ([True] if worse else [])


def test_a_failure_is_recorded_and_no_option_or_backend_installs_that_model(float_bundle, sets, tmp_path):
    into = tmp_path / "device"
    hanet("tune", float_bundle.path, sets["tune"], "--sensitivity", 0.5)
    failed = hanet("install", float_bundle.path, "--into", into, "--verify", sets["verify"], status=1)
    assert re.search("FAIL.*below --min-sensitivity 0.8", failed.stdout, re.DOTALL)
    assert [json.loads(path.read_text())["verdict"] for path in into.glob("records/*.json")] == ["fail"]
    for backend in ("auto", "onnxruntime", "openvino"):
        options = "--unverified", "--allow-worse", "--backend", backend
        assert "has failed" in hanet("install", float_bundle.path, "--into", into, *options, status=1).stderr
    assert [each["action"] for each in hanet_json("info", into)["history"]] == ["refusal"]
    assert not list(into.glob("releases/*"))
    hanet("verify", float_bundle.path, sets["verify"], status=1)
    assert "since this one failed" in hanet("info", float_bundle.path).stdout
    hanet("tune", float_bundle.path, sets["tune"], "--sensitivity", 0.99)
    assert (
        hanet_json("install", float_bundle.path, "--into", into, "--verify", sets["verify"])["standing"] == "verified"
    )


def test_what_was_gated_is_what_runs_when_int8_fails_on_a_named_backend(bundle, sets, tmp_path):
    damage(bundle, "conv1.weight_scales", 0.01)
    hanet("tune", bundle.path, sets["tune"], "--sensitivity", 0.99)
    hanet("verify", bundle.path, sets["verify"], "--backend=openvino", "--precision=fp32")
    into = tmp_path / "device"
    done = hanet_json("install", bundle.path, "--into", into, "--verify", sets["verify"], "--backend=onnxruntime")
    assert [(each["precision"], each["verdict"]) for each in done["verifications"]] == [
        ("int8", "fail"),
        ("fp32", "pass"),
    ]
    plan = resolve_plan(Bundle(into))
    assert (str(plan.engine), plan.standing, done["engine"]) == ("onnxruntime FP32", "verified", "onnxruntime FP32")
    assert [line.split()[1] for line in hanet_json("info", into)["left_to_do"]] == ["install"]


def test_info_asks_for_a_shortcut_to_be_verified(bundle, prefiltered):
    fitted = prefiltered.manifest.prefilter
    bundle.store_prefilter(fitted.model_copy(update={"limits": fitted.limits.model_copy(update={"local_change": 6})}))
    told = hanet_json("info", bundle.path)
    assert (told["standing"], told["shortcuts_off"]) == ("verified", ["prefilter"])
    assert f"hanet verify {bundle.path} RECORDINGS" in told["left_to_do"]


def test_an_installed_release_refuses_every_change_at_once(device, good, sets, keys, video):
    before = snapshot(device)
    for path in (device, device / "current", Bundle(device).path):
        for command, arguments in (
            ("tune", [sets["tune"]]),
            ("calibrate", [sets["calibration"]]),
            ("calibrate", ["--repair", sets["tune"]]),
            ("prefilter fit", [video]),
            ("prefilter fit", [video, "--screen", good]),
            ("sign", ["--key", keys / "other.key"]),
            ("deploy", [sets["verify"]]),
            ("verify", [sets["verify"], "--min-specificity=0.1", "--loosen-criteria"]),
            ("verify", [sets["verify"], "--min-specificity=0.99"]),
        ):
            said = hanet(*command.split(), path, *arguments, status=2).stderr
            assert re.fullmatch("error: .* is read-only.*\n", said), command
    assert not re.search("calibrate|hanet tune|`tune|fit", hanet("info", device).stdout)
    assert snapshot(device) == before


def test_a_later_gate_on_a_device_files_its_record_there_and_says_what_it_did_not_judge(device, sets):
    assert "false findings were not judged" in hanet("verify", device, sets["verify"]).stdout
    assert len(list(device.glob("records/*.html"))) == 2
    assert "--min-lesions-found was not judged" in hanet("info", device).stdout


def test_loosening_shows_under_the_verdict_and_info_asks_for_a_new_signature(good, sets, tmp_path):
    bundle = shutil.copytree(good, tmp_path / "bundle")
    assert "hanet sign" not in hanet("info", bundle).stdout
    said = hanet("verify", bundle, sets["verify"], "--min-specificity=0.1", "--loosen-criteria").stdout
    assert "The criteria were loosened: --min-specificity from 0.5 to 0.1" in said
    assert re.search("signature no longer holds.*hanet sign", hanet("info", bundle).stdout, re.S)


@pytest.mark.parametrize(("harm", "cause"), [("edit", "has changed since it was signed"), ("key", r"\.pub is missing")])
def test_every_run_checks_the_key_with_no_option(harm, cause, device, good, video, tmp_path):
    release = Bundle(device).path
    if harm == "key":
        next(device.glob("releases/*.pub")).unlink()
        assert re.search(cause, hanet("install", good, "--into", device, "--unverified", status=2).stderr)
    for name in ("manifest.json", "signed.json") if harm == "edit" else ():
        content = json.loads((release / name).read_text())
        content["threshold"]["value"] = 0.999
        (release / name).write_text(json.dumps(content))
    (ward := tmp_path / "ward.toml").write_text(
        f'bundle = "device"\nstudies = "studies"\n[[beds]]\nname = "a"\nsource = "{video}"\n'
    )
    assert re.search(cause, hanet("scan", device, video, "--out", tmp_path / "study", status=2).stderr)
    assert re.search(cause, hanet("ward", ward, "--port", 0, status=2).stderr)
    with pytest.raises(HanetError, match=cause):
        FrameScorer(Bundle(device))
    told = hanet_json("info", device)
    assert (told["standing"], [line.split()[1] for line in told["left_to_do"]]) == ("refused", ["install"])


def test_a_study_names_its_release(device, video, tmp_path):
    name, study = Bundle(device).installed, tmp_path / "study"
    start = hanet_events("scan", device, video, "--out", study)[0]
    assert (start["installed"], "signer" in start["hashes"]) == (name, True)
    hanet("report", study)
    assert f"<th>release</th><td>{name}" in (study / "report.html").read_text()
    assert f"run by the release {name}." in hanet("info", study).stdout


def test_an_installation_of_format_3_still_starts_unless_it_is_below_the_floors(tmp_path, monkeypatch):
    """Its signature and its verdict are the earlier release's own. Its graphs are stand-ins, so nothing is scored."""
    release = shutil.copytree(FORMATS / "signed-3", tmp_path / "releases/0001-0123456789ab")
    key = shutil.copy(FORMATS / "signed-3.pub", tmp_path / "releases/0001-0123456789ab.pub")
    (tmp_path / "current").symlink_to("releases/0001-0123456789ab")
    for precision in ("fp32", "fp16", "int8"):
        (release / f"{precision}.onnx").write_text(precision)
    (verdict,) = (bundle := Bundle(tmp_path)).manifest.verdicts
    monkeypatch.setattr(Backend, "processor", lambda self: verdict.processor)
    backend = get_backend(verdict.backend)
    built = {"backend_version": backend.version(), "processor": backend.target(), "precision": "int8", "file": "e"}
    engine = EngineRecord(
        backend=backend.name, graph_sha256=verdict.graph_sha256, sha256=verdict.engine_sha256, **built
    )
    manifest = json.loads((release / "manifest.json").read_text()) | {"engines": [engine.model_dump()]}
    (release / "manifest.json").write_text(json.dumps(manifest))

    strict = Policy(key, require_verified=True)
    plan = resolve_plan(Bundle(tmp_path), policy=strict)
    assert (str(plan.engine), plan.standing) == ("openvino INT8", "verified")
    assert [(each["action"], each["derived"]) for each in hanet_json("info", tmp_path)["history"]] == [
        ("install", True)
    ]
    Path(key).rename(moved := tmp_path / "moved.pub")
    assert any("holds no key" in warning for warning in resolve_plan(Bundle(tmp_path)).warnings)

    low = bundle.manifest.sealed(verdict.model_copy(update={"specificity": 0.2, "minimums": (0.0, 0.0)}))
    (release / "manifest.json").write_text(json.dumps(manifest | {"verdicts": [low.model_dump()]}))
    with pytest.raises(HanetError, match="is unverified"):
        resolve_plan(Bundle(tmp_path), backend="openvino", precision="int8", policy=Policy(moved, True))


def test_gate_data_is_refused_before_any_work_if_it_has_no_place_of_its_own(float_bundle, sets, tmp_path):
    for place, cause in ((tmp_path / "out/gate", "inside the bundle"), (float_bundle.path, "already exists")):
        options = "--out", tmp_path / "out", "--gate-data", place
        assert cause in hanet("deploy", float_bundle.path, sets["verify"], *options, status=2).stderr
    assert not (tmp_path / "out").exists()
