"""Only what has passed runs, and "verified" is said only of a plan that meets its criteria."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tools import SIZE, as_passed, hanet, hanet_events, hanet_json, write_images
from typer.testing import CliRunner

from hanet.cli.main import app
from hanet.edge import Bundle, FrameScorer, HanetError, Reading
from hanet.edge.backends import get_backend
from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.manifest import AlarmRule, Threshold, Used
from hanet.edge.bundle.prefilter_records import PrefilterCost, PrefilterLimits, PrefilterRecord
from hanet.edge.inference.engines import choose_engine
from hanet.edge.pipeline.plan import resolve_plan
from hanet.evaluation import read_labels
from hanet.evaluation.synthetic import labelled_frames

FEWER = "--max-ulcer-loss", 0.1, "--precision", "fp32"


def assembled(folder, spikes):
    """Two synthetic recordings. Views rest, a lesion lasts three frames, and a spike is one frame like those."""
    drawn = list(labelled_frames(31, 8, 16, SIZE))
    ulcers = iter(image for image, _, area in drawn if area > 0.01)
    normals = iter([image for image, _, area in drawn if not area] * 2)
    rows, spike = ["recording,first frame,last frame,label"], max(drawn, key=lambda each: each[2])[0]
    for name in ("a", "b"):
        frames = []
        for _ in range(12):
            frames += [next(normals)] * 4 + [next(normals), *[spike] * spikes] + [next(normals)] * 4
            rows.append(f"{name},{len(frames)},{len(frames) + 2},ulcer")
            frames += [next(ulcers)] * 3
        write_images(folder / name, frames)
    (labels := folder / "lesions.csv").write_text("\n".join(rows))
    return labels


@pytest.fixture
def shortened(float_bundle, student):
    """With a prefilter, a screen and an alarm rule, none of which has passed."""
    rule = AlarmRule(needed=2, window=3, at_once=1, fps=2)
    figures = {"wanted_sensitivity": 1, "sensitivity": 1, "specificity": 1, "false_findings_per_hour": 500}
    float_bundle.store_threshold(Threshold(value=0.5, used=Used(), alarm=rule, **figures))
    cost = PrefilterCost(frames=1, skipped=0, findings=0, findings_lost=0, mean_delay_s=0, max_delay_s=0)
    limits = PrefilterLimits(local_change=5, global_change=1, guard_band=0)
    fitted = {"threshold": 0.5, "graph_sha256": "0" * 64, "fitted": cost, "held_out": cost}
    float_bundle.store_prefilter(PrefilterRecord(limits=limits, **fitted))
    float_bundle.store_screen(student, "fp32", False, cut=0.1, threshold=0.5, used=Used())
    return float_bundle.path


def test_the_records_counts_are_those_of_scans_and_shortcuts_run_only_once_they_have_passed(shortened, sets, tmp_path):
    labels = assembled(tmp_path / "recordings", spikes=1)
    before = resolve_plan(Bundle(shortened))
    assert (before.shortcuts, len(before.stage_warnings), before.standing) == ({}, 3, "unverified")
    said = hanet("verify", shortened, sets["verify"], *FEWER, status=1).stdout
    assert ("INCONCLUSIVE" in said, "only recordings can pass those" in said) == (True, True)

    record = json.loads(Path(hanet_json("verify", shortened, labels)["record_json"]).read_text())
    counts, reasons = dict.fromkeys(("skipped", "findings", "false_findings", "lesions_found"), 0), set()
    for name in ("a", "b"):
        rows = [row.split(",") for row in labels.read_text().splitlines() if row.startswith(f"{name},")]
        lesions = [set(range(int(first), int(last) + 1)) for _, first, last, _ in rows]
        options = "--out", tmp_path / name, "--require-verified"
        start, *events = hanet_events("scan", shortened, labels.with_name(name), *options)
        frames = [event for event in events if event["type"] == "frame"]
        closed = [event for event in events if event["type"] == "finding" and event["state"] == "closed"]
        spans = [set(range(each["first_index"], each["last_index"] + 1)) for each in closed]
        reasons |= {frame["reason"].split(":")[0] for frame in frames if frame["status"] == "skipped"}
        counts["skipped"] += sum(frame["status"] == "skipped" for frame in frames)
        counts["findings"] += len(spans)
        counts["false_findings"] += sum(not any(span & lesion for lesion in lesions) for span in spans)
        counts["lesions_found"] += sum(any(frames[index]["flagged"] for index in lesion) for lesion in lesions)
        assert (bool(start["alarm"]), "unverified" in start["warnings"]) == (True, False)
    assert {name: record["verifications"][0]["findings"][name] for name in counts} == counts
    assert (reasons, counts["lesions_found"] > 20) == ({"still", "screen"}, True)


def stored(bundle, **changes):
    """Another gate's verdict on the engine of the last."""
    bundle = Bundle(bundle.path)
    bundle.store_verdict(bundle.manifest.verdicts[-1].model_copy(update=changes), Used())
    return bundle


@pytest.mark.parametrize("failure", [{"fps": 2}, {"fps": 2, "weak_reference": True}, {"crop": "0,0,90,90"}])
def test_a_pass_lifts_no_failure_that_judged_something_else(failure, float_bundle):
    passed = as_passed(float_bundle).manifest.verdicts[-1]
    stored(float_bundle, verdict="fail", **failure).store_verdict(passed, Used())
    with pytest.raises(HanetError, match="failed verification"):
        resolve_plan(Bundle(float_bundle.path))


def test_a_pass_covers_only_its_rate_and_the_shortcuts_that_it_needed(prefiltered):
    (passed,) = prefiltered.manifest.verdicts
    prefiltered.store_criteria(Criteria(), ["as the test says"])
    prefiltered.store_verdict(passed.model_copy(update={"needs_shortcuts": True, "fps": 2}), Used())
    plans = (resolve_plan(prefiltered, **each) for each in ({}, {"prefilter": False}, {"reading": Reading(fps=6)}))
    assert [plan.standing for plan in plans] == ["verified", "unverified", "unverified"]
    stored(prefiltered, prefilter=(passed.prefilter[0], "fail"))
    assert not resolve_plan(stored(prefiltered, prefilter=passed.prefilter, fps=None)).shortcuts


def test_criteria_that_only_a_pass_held_outlast_a_new_tuning(float_bundle):
    as_passed(float_bundle)
    bundle = stored(float_bundle, criteria=Criteria(min_specificity=0.8))
    bundle.store_threshold(Threshold(value=0.1, wanted_sensitivity=1, sensitivity=1, specificity=0.6, used=Used()))
    assert (bundle.manifest.verdicts, bundle.manifest.criteria_in_force.min_specificity) == ((), 0.8)


def test_an_alarm_rule_that_gains_nothing_on_other_recordings_stays_off(shortened, tmp_path):
    said = hanet("verify", shortened, assembled(tmp_path / "recordings", spikes=0), *FEWER, status=1).stdout
    assert ("does not earn its place" in said, "The engine alone passes" in said) == (True, True)
    plan = resolve_plan(Bundle(shortened))
    assert (plan.shortcuts, plan.standing) == ({}, "verified")
    assert "the alarm rule is off: it has failed verification" in plan.stage_warnings


def test_auto_runs_fp16_only_once_it_has_passed(exported, monkeypatch):
    monkeypatch.setattr(type(get_backend("onnxruntime")), "precisions", lambda self: ("fp16", "fp32"))
    assert "fp16" in exported.manifest.graphs
    assert choose_engine(exported, "onnxruntime").precision == "fp32"


def test_normal_recordings_alone_set_a_rate_and_widen_no_profile(float_bundle, tmp_path):
    write_images(tmp_path / "a", [image for image, _, area in labelled_frames(31, 4, 16, SIZE) if not area])
    (labels := tmp_path / "normal.csv").write_text("recording,first frame,last frame,label\na,,,normal\n")
    tuned = hanet_json("tune", float_bundle.path, labels, "--false-findings-per-hour", 500)
    manifest = Bundle(float_bundle.path).manifest
    assert (tuned["false_findings_per_hour"] <= 500, tuned["threshold"] < 0.5, manifest.threshold.sensitivity) == (
        True,
        True,
        None,
    )
    assert ("labels no lesion" in str(tuned["warnings"]), manifest.profiles) == (True, {})


def test_unlabelled_frames_of_another_camera_do_not_become_familiar(float_bundle, sets, tmp_path):
    other = [np.ascontiguousarray(image[..., ::-1]) for image, _, _ in labelled_frames(31, 4, 16, SIZE)]
    hanet("verify", float_bundle.path, sets["verify"])
    hanet("calibrate", float_bundle.path, write_images(tmp_path / "other", other), "--frames", 32)
    with FrameScorer(Bundle(float_bundle.path)) as scorer:
        assert "unverified" not in scorer.warnings
        assert all(scorer.score(image).unfamiliar for image in other[:8])
        assert not scorer.score(read_labels(sets["tune"]).samples[0].read()).unfamiliar


def test_tuning_refuses_what_the_model_was_trained_on(student, sets, tmp_path):
    small = shutil.copytree(student.path, tmp_path / "small")
    assert "were used to train" in hanet("tune", small, sets["calibration"], status=2).stderr


def test_random_commands_never_reach_verified_for_a_plan_that_misses_its_criteria(float_bundle, sets, tmp_path):
    """The criteria are followed here from the options alone, and the figures come from each frame's score."""
    bundle, device, chance = float_bundle.path, tmp_path / "device", random.Random(26)
    data = shutil.copytree(sets["verify"].parent, tmp_path / "data") / "labels.csv"
    samples = read_labels(data).samples
    for normal, lesion in zip(*([s for s in samples if s.kind == k][:20] for k in ("normal", "lesion")), strict=True):
        Image.fromarray(lesion.read()[::-1]).save(normal.path)  # Normal by their labels, so the specificity is 0.69.
    with FrameScorer(float_bundle) as scorer:
        scores = np.array([scorer.score(sample.path).score for sample in samples])
    truth, least, installed, verified = np.array([s.kind == "lesion" for s in samples]), None, {}, 0

    def run(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code

    rest = ["verify"] * 6 + ["install"] * 4 + ["threshold"] * 3 + ["rollback", "on the device"] * 2
    for step, action in enumerate(["install", "install", "verify", *chance.sample(rest, len(rest))]):
        backend = "--backend", chance.choice(["auto", "auto", "onnxruntime"])
        match action:
            case "verify":
                asked, loosen = chance.choice([None, 0.4, 0.6, 0.6, 0.8]), ["--loosen-criteria"] * chance.randint(0, 1)
                asked = 0.6 if step == 2 else asked  # So that there is a pass to lose.
                if run("verify", bundle, data, *backend, *loosen, *(["--min-specificity", asked] if asked else [])) < 2:
                    least = asked or least or 0.5
            case "install":
                how = [["--unverified"], ["--verify", data], []][step if step < 2 else chance.randrange(3)]
                if run("install", bundle, "--into", device, *backend, *how) == 0:
                    installed[Bundle(device).installed] = least or 0.5
            case "threshold":
                figures = {"wanted_sensitivity": 0.9, "sensitivity": 0.9, "specificity": 0.9, "used": Used()}
                Bundle(bundle).store_threshold(Threshold(value=chance.choice([1e-6, 0.4, 0.5, 0.6, 1]), **figures))
            case "rollback":
                run("rollback", device)
            case "on the device" if installed:
                assert run("tune", device, sets["tune"]) == 2
                if run("verify", device, data, *backend, "--min-specificity", 0.8) < 2:
                    installed[Bundle(device).installed] = 0.8
        for folder in (bundle, *([device] if installed else [])):
            opened = Bundle(folder)
            flags, floor = scores >= opened.threshold, installed.get(opened.installed, least or 0.5)
            for name in ("auto", "openvino", "onnxruntime"):
                try:
                    standing = resolve_plan(opened, backend=name).standing
                except HanetError:
                    continue
                verified += standing == "verified"
                assert standing != "verified" or (flags[truth].mean() >= 0.8 and 1 - flags[~truth].mean() >= floor)
    assert verified > 8
    assert len(installed) > 1
