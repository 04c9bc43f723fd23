import shutil
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from tools import SIZE, FakeClock, ScriptedEngine, as_passed, hanet, hanet_events, hanet_json, some_frames, write_images

from hanet.calibration import tune
from hanet.calibration.prefilter import fit_limits
from hanet.calibration.replay import Step, record_steps, replay, replay_cost
from hanet.edge import Bundle, Monitor, Progress, Reading, Source, choose_engine
from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.prefilter_records import OutlierBound, PrefilterLimits
from hanet.edge.imaging.descriptors import Change, describe
from hanet.edge.imaging.frames import SMALL, disc, small_copy
from hanet.edge.pipeline.feed import arrivals
from hanet.edge.pipeline.prefilter import Prefilter
from hanet.evaluation import read_labels
from hanet.evaluation.synthetic import SyntheticStudy, Ulcer, write_recordings

LOOSEST = PrefilterLimits(
    local_change=255, global_change=255, guard_band=0.5, outliers=(OutlierBound(feature="hole", high=-1),)
)
STILL = small_copy(some_frames(1)[0])


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    fitting, held_out = (
        (SyntheticStudy(s, 240, size=SIZE) for s in (1, 2)),
        SyntheticStudy(3, 800, size=SIZE, ulcer_every=20),
    )
    return write_recordings(tmp_path_factory.mktemp("recordings"), [*fitting, held_out])


@pytest.fixture(scope="module")
def filtered(exported, recordings, tmp_path_factory):
    bundle = Bundle(shutil.copytree(exported.path, tmp_path_factory.mktemp("filtered") / "bundle"))
    assert (
        "It runs once `hanet verify` has passed with it" in hanet("prefilter", "fit", bundle.path, *recordings).stdout
    )
    return as_passed(bundle)


def frames_of(events):
    return [event for event in events if event["type"] == "frame"]


def test_descriptors_match_arithmetic_and_ignore_what_the_mask_hides():
    small = np.full((SMALL, SMALL, 3), 200, np.uint8)
    small[: SMALL // 2, : SMALL // 2] = 40
    found = describe(small, 7 / 8)
    assert (found.intensity, found.hole, found.variance) == pytest.approx((160, 0.25, 0.25 * 0.75 * 160**2))
    assert found.contrast == pytest.approx((200 - 40) / (200 + 40), abs=0.005)
    small[~disc(SMALL, SMALL, 105)] = 255
    assert describe(small, 7 / 8) == found
    assert np.isfinite(describe(small * 0, 7 / 8)).all()


def test_on_a_new_study_it_skips_a_third_and_loses_no_finding(filtered, tmp_path):
    SyntheticStudy(9, 400, size=SIZE).write_video(video := tmp_path / "new.mp4")
    every = frames_of(hanet_events("scan", filtered.path, video, "--out", tmp_path / "a", "--no-prefilter"))
    some = frames_of(hanet_events("scan", filtered.path, video, "--out", tmp_path / "b"))
    skipped = [frame for frame in some if frame["status"] == "skipped"]
    assert len(skipped) >= 0.3 * len(some)
    assert all(frame["reason"] and frame["score"] is None and frame["flagged"] is None for frame in skipped)
    assert [frame["index"] for frame in some if frame["flagged"]] == [f["index"] for f in every if f["flagged"]] != []
    assert max(b - a for a, b in pairwise(frame["time_s"] for frame in some if frame["status"] == "scored")) <= 2
    assert filtered.manifest.prefilter.held_out.frames == 800


def test_the_gate_refuses_a_fitted_recording_under_any_name(filtered, recordings, tmp_path):
    shutil.copy(recordings[2], tmp_path / "renamed.mp4")
    (labels := tmp_path / "labels.csv").write_text("recording,first frame,last frame\nrenamed.mp4,1,2\n")
    assert "were used to fit the prefilter" in hanet("verify", filtered.path, labels, status=2).stderr
    assert "synthetic-03" not in (filtered.path / "manifest.json").read_text()


def test_neither_fit_begins_on_an_installed_release(exported, tmp_path):
    shutil.copytree(exported.path, tmp_path / "releases/0001-0123456789ab")
    (tmp_path / "current").symlink_to("releases/0001-0123456789ab")
    for options in ((), ("--screen", exported.path)):
        assert "is read-only" in hanet("prefilter", "fit", tmp_path, "absent.mp4", *options, status=2).stderr


class Lockstep(FakeClock):
    """Lets a frame arrive only once the one before has its event, so that no frame is dropped."""

    def __init__(self):
        super().__init__()
        self.turn = threading.Semaphore(1)

    def wait_until(self, moment, stop):
        assert self.turn.acquire(timeout=20)
        super().wait_until(moment, stop)


def test_stream_scan_and_the_fits_replay_decide_alike(filtered, recordings, tmp_path):
    scanned = frames_of(hanet_events("scan", filtered.path, recordings[0], "--out", tmp_path / "scan"))
    clock, streamed = Lockstep(), []
    for event in Monitor(filtered, Source(recordings[0]), tmp_path / "stream", realtime=True, clock=clock).events():
        if event.type == "frame":
            streamed.append((event.status, event.score, event.reason))
            clock.turn.release()
    assert streamed == [(frame["status"], frame["score"], frame["reason"]) for frame in scanned]
    pre = filtered.manifest.preprocessing
    steps = record_steps(
        arrivals(Source(recordings[0]), Reading(), pre), choose_engine(filtered).open(), pre.mask_share
    )
    assert replay(steps, filtered.manifest.prefilter.limits, 0.5, 0.5) == [f["status"] == "skipped" for f in scanned]


def decisions(smalls, scores=None, period=0.5, finding_open=False):
    prefilter, marks = Prefilter(LOOSEST, 0.5, period, 7 / 8), ""
    for index, small in enumerate(smalls):
        skipped = small is not None and prefilter.skip(small, index * period, finding_open)
        if not skipped:
            prefilter.observe(None if small is None else (scores or {}).get(index, 0.01))
        marks += "." if skipped else "?" if small is None else "S"
    return marks


def test_the_guards_hold_whatever_was_fitted():
    assert decisions([STILL] * 9) == "S...S...S"
    assert decisions([STILL] * 6, period=0.75) == "S.S.S."
    assert decisions([STILL] * 4, period=1.5) == "SSSS"
    assert decisions([STILL] * 4, finding_open=True) == "SSSS"
    assert decisions([STILL] * 4, scores={0: 0.45, 1: 0.45}) == "SSS."
    assert decisions([STILL, STILL, None, STILL, STILL]) == "S.?S."


@pytest.mark.parametrize("area", [0.001, 0.005, 0.02])
def test_a_small_ulcer_that_appears_in_a_still_view_is_scored_at_once(area):
    study = SyntheticStudy(4, 10, size=480, ulcer_every=0)
    shots = [study.shots[0]] * 2 + [replace(study.shots[0], ulcer=Ulcer(0.25, 0.2, area))]
    assert decisions([small_copy(study.render(shot, index)) for index, shot in enumerate(shots)]) == "S.S"


def steps_of(scores, moved=0.0, features=None):
    return [
        Step(i / 2, score, features(i) if features else {}, (Change(moved, moved),) * min(i, 4))
        for i, score in enumerate(scores)
    ]


def test_the_price_counts_lost_findings_and_delay():
    scores = [0.01] * 24
    scores[2] = scores[11] = scores[12] = 0.9
    cost = replay_cost([steps_of(scores)], LOOSEST, 0.5, 0.5)
    assert (cost.findings, cost.findings_lost, cost.max_delay_s) == (2, 1, 0.5)
    assert fit_limits([steps_of(scores)], 0.5, 0.5, Progress()) is None


def test_with_labels_a_lesion_counts_once_however_many_findings_it_makes():
    steps = steps_of([0.9 if index in (0, 22) else 0.01 for index in range(24)])
    costs = [replay_cost([own], LOOSEST, 0.5, 0.5) for own in (steps, [replace(s, lesions=(0,)) for s in steps])]
    assert [(cost.findings, cost.findings_lost) for cost in costs] == [(2, 1), (1, 0)]


def test_a_fit_aims_at_stricter_criteria():
    """Of 101 findings, one shows no change in the view."""
    quiet, hidden = steps_of([0.01] * 20), steps_of([0.01, 0.9])
    seen = [*quiet, replace(quiet[-1], time_s=10, score=0.9, changes=(Change(50, 50),) * 4)]
    assert fit_limits(recordings := [hidden, *[seen] * 100], 0.5, 0.5, Progress())
    assert fit_limits(recordings, 0.5, 0.5, Progress(), aim=Criteria(ulcers=0)) is None


def test_the_guard_band_covers_how_far_noise_moves_the_log_odds_of_a_still_view():
    scores = 1 / (1 + np.exp(6 + 1.5 * (np.arange(100) % 2)))
    assert fit_limits([steps_of(scores.tolist())], 0.5, 0.5, Progress()).guard_band == pytest.approx(1.5)


def test_frames_far_from_every_flagged_one_get_a_cut_of_their_own():
    scores = [0.9 if i % 40 < 10 else 0.01 for i in range(480)]
    steps = steps_of(scores, 50.0, lambda i: {"log_exposure": 2 if i % 40 > 20 else 4 + i % 2})
    assert fit_limits([steps], 0.5, 0.5, Progress()).outliers == (OutlierBound(feature="log_exposure", low=3.75),)


def test_cuts_that_lose_held_out_findings_are_not_stored(filtered, tmp_path, monkeypatch):
    bundle = Bundle(shutil.copytree(filtered.path, tmp_path / "bundle"))
    view, other = some_frames(2)
    folders = [
        write_images(tmp_path / "a", [view] * 20 + [other] + [view] * 9),
        write_images(tmp_path / "b", [view] * 30),
    ]
    log_odds = iter([3 if index in (20, 32) else -5 for index in range(60)])
    monkeypatch.setattr(
        "hanet.edge.inference.engines.EngineSpec.open", lambda *_: ScriptedEngine(lambda frame: next(log_odds))
    )
    assert (
        "Nothing will be skipped: 1 of the 1 held-out findings are lost"
        in hanet("prefilter", "fit", bundle.path, *folders, status=1).stdout
    )
    assert Bundle(bundle.path).manifest.prefilter is None


def test_a_recording_with_no_finding_or_too_short_for_the_window_proves_nothing(float_bundle, tmp_path):
    short = write_images(tmp_path / "short", some_frames(1).repeat(5, axis=0))
    assert not hanet_json("prefilter", "fit", float_bundle.path, short, status=1)["stored"]


def test_labels_name_the_findings_to_keep_and_one_is_too_few(float_bundle, recordings, tmp_path):
    lesions = [SyntheticStudy(seed, 240, size=SIZE).lesions[0] for seed in (1, 2)]
    rows = [
        f"{path.stem};{index / 2}".replace(".", ",")
        for path, lesion in zip(recordings[:2], lesions, strict=True)
        for index in lesion
    ]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["Recording;Time (s)", *rows]))
    command = "prefilter", "fit", float_bundle.path, *recordings[:2], "--labels", labels
    fit = hanet_json(*command, status=1)
    assert (fit["fitted"]["findings"], fit["held_out"]["findings"], fit["held_out"]["findings_lost"]) == (1, 1, 0)
    assert ("too few: it takes 34" in fit["reason"], Bundle(float_bundle.path).manifest.prefilter) == (True, None)
    rows = [f"{path.name},{each[0]},{each[-1]},ulcer" for path, each in zip(recordings[:2], lesions, strict=True)]
    labels.write_text("\n".join(["recording,first frame,last frame,label", *rows]))
    assert hanet_json(*command, status=1) == fit


def test_another_threshold_turns_the_prefilter_off(filtered, sets, video, tmp_path):
    start = hanet_events("scan", filtered.path, video, "--out", tmp_path / "study", "--threshold", 0.2)[0]
    assert not start["prefilter"]
    assert any("prefilter is off" in warning for warning in start["warnings"])
    bundle = Bundle(shutil.copytree(filtered.path, tmp_path / "bundle"))
    tune(bundle, read_labels(sets["tune"]))
    assert bundle.manifest.prefilter is None
