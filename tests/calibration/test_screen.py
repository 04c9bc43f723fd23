import shutil

import numpy as np
import pytest
from tools import as_passed, frame_event, hanet, hanet_events, hanet_json, snapshot, write_images

from hanet.calibration.screen import keeping_cut
from hanet.edge import Bundle, Monitor, Source
from hanet.edge.core.lazy import cv2
from hanet.edge.inference.engines import EngineSpec
from hanet.edge.pipeline.batching import Outcome
from hanet.edge.pipeline.familiarity import Familiarity
from hanet.edge.pipeline.frame_queue import FrameQueue
from hanet.edge.pipeline.screen import Screen


def timed(monkeypatch, share):
    monkeypatch.setattr("hanet.calibration.screen.median_latencies", lambda engines: [1, share])


@pytest.fixture
def small(student, tmp_path):
    return shutil.copytree(student.path, tmp_path / "small")


def with_cut(bundle, small, cut):
    fitted = {"cut": cut, "threshold": bundle.threshold, "used": Bundle(small).manifest.trained}
    bundle.store_screen(Bundle(small), "fp32", False, **fitted)
    return bundle.path


def test_the_cut_keeps_99_in_100():
    assert [keeping_cut(list(range(count, 0, -1))) for count in (1, 99, 100, 250)] == [1, 1, 2, 3]


def test_a_screen_is_fitted_stored_and_run_without_its_own_bundle(bundle, small, sets, video, tmp_path, monkeypatch):
    timed(monkeypatch, 0.01)
    fit = hanet_json("prefilter", "fit", bundle.path, sets["tune"], "--screen", small)
    assert (fit["stored"], fit["flags_lost"]) == (True, 0)
    shutil.rmtree(small)
    assert "the screen is off until" in str(hanet_events("scan", bundle.path, video, "--out", tmp_path / "early")[0])
    as_passed(bundle)
    start, *events = hanet_events("scan", bundle.path, video, "--out", tmp_path / "screened")
    plain = hanet_events("scan", bundle.path, video, "--out", tmp_path / "plain", "--no-prefilter")
    assert "64 pixels" in start["screen"]
    assert plain[0]["screen"] is None
    pairs = list(zip(*([e for e in each if e["type"] == "frame"] for each in (events, plain)), strict=True))
    skipped = [own for own, _ in pairs if own["status"] == "skipped"]
    assert skipped
    assert all(own["score"] is None and own["reason"].startswith("screen:") for own in skipped)
    assert all(own["score"] == other["score"] for own, other in pairs if own not in skipped)
    assert "used to make the screen" in hanet("verify", bundle.path, sets["tune"], status=2).stderr
    hanet("tune", bundle.path, sets["tune"])
    assert not list(bundle.path.glob("screen-*"))


def test_a_fit_on_learnt_frames_or_with_no_gain_changes_nothing(bundle, small, sets, monkeypatch):
    timed(monkeypatch, 0.96)
    fit = "prefilter", "fit", bundle.path, "--screen", small
    assert "saves no time" in hanet(*fit, sets["tune"], status=1).stdout
    before = snapshot(bundle.path)
    for learnt in (sets["calibration"], sets["calibration"].parent):
        assert "the small model learnt from" in hanet(*fit, learnt, status=2).stderr
    assert (
        "give a smaller model"
        in hanet("prefilter", "fit", small, sets["tune"], "--screen", bundle.path, status=2).stderr
    )
    assert (snapshot(bundle.path), Bundle(bundle.path).manifest.screen) == (before, None)


def test_a_screen_must_save_time_against_the_int8_that_is_yet_to_be_verified(bundle, small, sets, monkeypatch):
    opened, open_engine = {}, EngineSpec.open

    def noting(spec, *arguments):
        opened[engine := open_engine(spec, *arguments)] = spec.precision
        return engine

    monkeypatch.setattr(EngineSpec, "open", noting)
    seconds = {"fp32": 100, "int8": 1}
    monkeypatch.setattr("hanet.calibration.screen.median_latencies", lambda timed: [seconds[opened[timed[0]]], 1])
    assert "saves no time" in hanet("prefilter", "fit", bundle.path, "--screen", small, sets["tune"], status=1).stdout
    assert "fp32" in opened.values()


def test_the_gate_judges_the_screen_and_a_failed_one_is_off(bundle, small, sets, video, tmp_path):
    def start(name):
        with Monitor(Bundle(bundle.path), Source(video), tmp_path / name, realtime=False) as monitor:
            return monitor.start

    verify = "verify", bundle.path, sets["verify"], "--precision=fp32"
    with_cut(bundle, small, 1.0)
    gate = hanet_json(*verify, status=1)
    assert (gate["verdict"], gate["losses"]["ulcers_lost"] > 20) == ("fail", True)
    assert (failed := start("failed")).screen is None
    assert "the screen is off: it has failed verification" in failed.warnings
    assert "unverified" not in failed.warnings
    with_cut(bundle, small, 0.0)
    assert hanet_json(*verify)["skipped_by_screen"] == 0
    assert (passed := start("passed")).screen
    assert "unverified screen" not in passed.warnings


def test_no_unfamiliar_frame_is_skipped_and_batches_change_nothing(bundle, small, study, tmp_path, monkeypatch):
    frames = [cv2.GaussianBlur(frame, (0, 0), 3) if index % 9 == 8 else frame for index, frame in enumerate(study)]
    folder, path = write_images(tmp_path / "images", frames), with_cut(bundle, small, 0.5)
    as_passed(bundle)

    def scan(name):
        events = Monitor(Bundle(path), Source(folder), tmp_path / name, realtime=False).events()
        return [(event.status, event.score, event.unfamiliar) for event in events if event.type == "frame"]

    together = scan("together")
    assert {status for status, _, unfamiliar in together if unfamiliar} == {"scored"}
    assert "skipped" in np.ravel(together)
    monkeypatch.setattr(FrameQueue, "has_next", lambda self: False)
    assert scan("singly") == together


def test_one_in_twenty_is_audited_and_a_screen_that_misses_stops_skipping_until_it_is_sound():
    screen, audited, troubled = Screen(None, 0.1, 0.5, Familiarity()), [], []
    for index in range(200):
        score = None if screen.skip(Outcome("scored", score=0.0)) else 0.9 if 50 <= index < 70 else 0.2
        screen.observe(frame_event(index, score=score))
        audited += [index] * (score is not None)
        troubled += [index] * bool(screen.trouble)
    assert audited == [19, 39, *range(59, 110), 129, 149, 169, 189]
    assert troubled == list(range(61, 109))


def test_bench_sweeps_sizes_and_plots_teacher_student_and_cascade(bundle, small, sets, tmp_path):
    options = "--data", sets["verify"], "--backend=openvino", "--precision=fp32", "--frames=2", "--fps=100"
    with_cut(bundle, small, 0.0)
    needs = "--sensitivity=0.01", "--specificity=0", "--deadline=1e6"
    result = hanet_json("bench", bundle.path, small, "--sizes", "80", *options, *needs, "--out", tmp_path / "out")
    alone, behind, student, resized = result["runs"][0]["rows"]
    assert [row["size"] for row in (alone, student, resized)] == [96, 64, 80]
    assert (behind["cascade"]["scored_share"], behind["accuracy"]["metrics"]) == (1, alone["accuracy"]["metrics"])
    assert alone["commands"][-1] == behind["commands"][-1] + " --no-prefilter"
    assert (len(result["pareto_front"]), result["recommendation"]["row"]) == (1, 4)
    assert "yet to pass the gate. To get it, run: hanet verify" in result["recommendation"]["text"]
    assert Bundle(result["recommendation"]["commands"][0].split()[2]).manifest.preprocessing.mask_diameter == 70
    assert "--sizes takes" in hanet("bench", bundle.path, "--sizes", "8", "--out", tmp_path / "no", status=2).stderr
