"""The release record, as a reviewer reads it and counts again."""

import csv
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from tools import SIZE, hanet_json

from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.folder import write_manifest
from hanet.edge.bundle.manifest import AlarmRule, Threshold, Used
from hanet.evaluation.roc import roc_curve
from hanet.evaluation.synthetic import SyntheticStudy, write_recordings
from hanet.release.record import _thinned


def recorded(*arguments, status=0):
    result = hanet_json("verify", *arguments, "--precision=fp32", status=status)
    with Path(result["record_csv"]).open() as file:
        rows = list(csv.DictReader(file))
    record = json.loads(Path(result["record_json"]).read_text())
    assert record["frame_scores"]["sha256"] == hashlib.sha256(Path(result["record_csv"]).read_bytes()).hexdigest()
    return record, Path(result["record_html"]).read_text(), rows


def criteria_of(record):
    return {row["figure"]: (row["limit"], row["reached"], row["met"]) for row in record["criteria"]}


def test_a_reviewer_can_count_again_and_sees_what_was_loosened_and_left_unchecked(prefiltered, sets, tmp_path):
    named = {"name": "<i>net", "version": "2.1", "verdicts": (), "criteria": Criteria(min_specificity=0.9)}
    write_manifest(prefiltered.path, prefiltered.manifest.model_copy(update=named))
    (labels := tmp_path / "labels.csv").write_text(sets["verify"].read_text().replace("synthetic-13-0", "=<b>"))
    options = "--root", sets["verify"].parent, "--min-specificity=0.6", "--loosen-criteria"
    record, page, rows = recorded(prefiltered.path, labels, *options)
    truth, flags = (
        np.array([row[name] == yes for row in rows]) for name, yes in (("label", "ulcer"), ("flagged", "1"))
    )
    criteria = criteria_of(record)
    assert criteria["sensitivity"] == (0.8, flags[truth].mean(), True)
    assert criteria["specificity"] == (0.6, 1 - flags[~truth].mean(), True)
    assert (criteria["lesions_found"], "auc_lost_against" in criteria) == ((0.8, None, None), False)
    auc = roc_auc_score(truth, [float(row["engine_score"]) for row in rows])
    assert record["verifications"][0]["engine"]["auc"]["value"] == pytest.approx(auc)
    assert (len(rows), rows[0]["frame"], rows[0]["case"]) == (128, "frames/00000.jpg", "'=<b>")
    assert (record["model_name"], record["model_version"], "<i>" in page, "<b>" in page) == (
        "<i>net",
        "2.1",
        False,
        False,
    )
    assert page.index("loosened:</strong> --min-specificity from 0.9 to 0.6") < page.index("<h2>")
    assert record["preprocessing"]["size"] == {"value": "96 pixels", "origin": "recorded in training"}
    assert [(each["name"], each["verdict"], each["runs"]) for each in record["shortcuts"]] == [
        ("prefilter", None, False)
    ]
    assert {
        step: [len(each) for each in part.values()]
        for step, part in record["cases"].items()
        if step != "fit the prefilter"
    } == {
        "calibrate": [0, 4],
        "verify": [8, 0],
    }
    for gap in ("trained on are unknown", "had no recordings", "your own pipeline", "against itself"):
        assert (gap in str(record["not_checked"]), gap in page) == (True, True)
    assert all(line in page for line in ("Reviewer's name", "Date", "Signature", "the prefilter is off until"))


def test_against_another_bundle_non_inferiority_takes_the_place_of_agreement(bundle, float_bundle, sets):
    record, page, _ = recorded(bundle.path, sets["verify"], "--against", float_bundle.path)
    criteria = criteria_of(record)
    assert (criteria["auc_lost_against"], record["non_inferiority"]["AUC"]["low"]) == ((0.01, 0, True), 0)
    assert not criteria.keys() & {"auc_lost", "lesions_lost", "specificity_lost"}
    assert ("sensitivity at matched specificity" in page, "Logit error" in page) == (True, False)


def test_on_recordings_the_figures_and_the_flags_are_the_whole_plans(float_bundle, tmp_path):
    """No lesion is long enough for this rule."""
    rule = AlarmRule(needed=20, window=20, at_once=1, fps=2)
    tuned = {"value": 0.5, "wanted_sensitivity": None, "sensitivity": None, "specificity": 1, "used": Used()}
    float_bundle.store_threshold(Threshold(**tuned, false_findings_per_hour=100, alarm=rule))
    write_recordings(tmp_path, [study := SyntheticStudy(31, 90, size=SIZE, ulcer_every=30)])
    record, page, rows = recorded(float_bundle.path, tmp_path / "ulcers.csv", status=1)
    assert (record["findings"]["lesions"], record["findings"]["lesions_found"]) == (3, 0)
    assert criteria_of(record)["lesions_found"] == (0.8, 0, False)
    assert [place for place, row in enumerate(rows) if row["label"] == "ulcer"] == [i for s in study.lesions for i in s]
    assert ({row["flagged"] for row in rows}, max(float(row["engine_score"]) for row in rows) > 0.5) == ({"0"}, True)
    assert [record["data"]["verify"][name] for name in ("frames", "recordings", "cases")] == [90, 1, 1]
    assert ("0 of 3: 0.000" in page, "had no recordings" in page, "recordings name no cases" in page) == (
        True,
        False,
        True,
    )


def test_a_long_curve_is_thinned_and_keeps_its_area():
    truth = np.arange(100_000) % 1000 == 0
    scores = np.random.default_rng(0).normal(2 * truth)
    curve = _thinned(roc_curve(truth, scores))
    assert len(curve.fpr) <= 5000
    area = np.diff(curve.fpr) @ (curve.tpr[1:] + curve.tpr[:-1]) / 2
    assert area == pytest.approx(roc_auc_score(truth, scores), abs=1e-3)
