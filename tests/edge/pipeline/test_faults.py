"""Each fault, against a real process, file or loopback server."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from live import JPEGS, PATIENCE_S
from tools import FakeClock, InlineWorker, ScriptedEngine, hanet, hanet_events, hanet_json, some_frames, write_images
from touchy_backend import HalfAnswering

from hanet.edge import Study
from hanet.edge.bundle.readout import Readout
from hanet.edge.imaging.frames import encode_jpeg
from hanet.edge.inference.running import EngineError
from hanet.edge.inference.supervisor import Supervisor
from hanet.edge.inference.worker import Worker
from hanet.edge.pipeline.batching import Request, RunningModel


@pytest.fixture
def stream(launch, bundle, tmp_path):
    return lambda source, *options: launch("stream", bundle.path, source, "--out", tmp_path / "study", *options)


def gaps(tmp_path):
    facts = hanet_json("report", tmp_path / "study")
    return {gap["kind"]: gap for gap in facts["gaps"] + facts["faults"]}


def assert_whole(run, tmp_path):
    assert [frame["index"] for frame in run.frames()] == list(range(run.events[-1]["frames"]))
    stored = [event.model_dump() for event in Study(tmp_path / "study").events()]
    assert stored == run.events


def test_a_source_that_is_down_on_opening_or_hangs_up_is_retried(stream, camera, tmp_path):
    run = stream(camera.url)
    assert "refused" in run.fault("source_lost")["message"]
    camera.plug_in()
    run.fault("source_lost", "ended")
    run.scored()
    camera.hang_up()
    run.fault("source_lost")
    run.fault("source_lost", "ended")
    assert run.end(signal.SIGINT) == 3
    assert (run.events[-1]["ended"], run.events[-1]["source_gaps"] >= 2) == ("stopped", True)
    assert gaps(tmp_path)["source_lost"]["to_s"] - gaps(tmp_path)["source_lost"]["from_s"] >= 1
    assert "s3cret" not in str(run.events)
    assert_whole(run, tmp_path)


def test_a_source_that_falls_silent_is_reconnected_and_the_gap_is_on_record(stream, camera, tmp_path):
    run = stream(camera.plug_in().url)
    run.scored()
    camera.pictures = None
    run.fault("silent")
    assert all(camera.connections.acquire(timeout=PATIENCE_S) for _ in ("to probe", "to read", "again"))
    camera.pictures = JPEGS
    run.fault("silent", "ended")
    assert run.end() == 3
    assert gaps(tmp_path)["silent"]["to_s"] - gaps(tmp_path)["silent"]["from_s"] >= 5


@pytest.mark.parametrize("kind", ["server", "pipe"])
def test_a_source_that_is_silent_on_opening_is_a_fault_and_its_read_does_not_outlive_a_signal(
    kind, stream, camera, tmp_path
):
    camera.pictures = None
    os.mkfifo(tmp_path / "pipe")
    run = stream(camera.plug_in().url.replace("http://me:s3cret@", "tcp://") if kind == "server" else tmp_path / "pipe")
    run.fault("silent")
    engine = run.engine()
    assert (run.end(), run.events[-1]["type"], run.events[-1]["frames"]) == (3, "summary", 0)
    assert not engine.is_running()


@pytest.mark.parametrize(
    ("kind", "picture"), [("frozen", JPEGS[0]), ("blank", encode_jpeg(some_frames(1)[0] * 0))], ids=["frozen", "blank"]
)
def test_a_dead_picture_is_a_fault_and_the_source_is_reconnected(kind, picture, stream, camera, tmp_path):
    camera.pictures = [picture]
    run = stream(camera.plug_in().url)
    run.fault(kind)
    assert all(camera.connections.acquire(timeout=PATIENCE_S) for _ in ("to probe", "to read", "again"))
    camera.pictures = JPEGS
    run.fault(kind, "ended")
    assert run.end() == 3
    assert gaps(tmp_path)[kind]["to_s"] - gaps(tmp_path)[kind]["from_s"] >= 5


def test_an_unplugged_camera_is_waited_for_but_a_misspelt_scheme_is_not(bundle, tmp_path):
    events = hanet_events("stream", bundle.path, "97", "--out", tmp_path / "a", "--give-up-after", 0, status=3)
    assert "/dev/video97 cannot be opened" in events[1]["message"]
    events = hanet_events("stream", bundle.path, "rtps://127.0.0.1/x", "--out", tmp_path / "b", status=3)
    assert "Protocol not found" in events[1]["message"]


def test_an_engine_that_hangs_or_dies_is_restarted(stream, camera, tmp_path):
    run = stream(camera.plug_in().url)
    for harm, cause in ((psutil.Process.suspend, "did not answer in 5 s"), (psutil.Process.kill, "died (Killed)")):
        run.scored()
        harm(engine := run.engine())
        assert cause in run.until(type="frame", status="failed")["reason"]
        run.fault("engine")
        run.fault("engine", "ended")
        assert not engine.is_running()
    assert run.end() == 3
    assert_whole(run, tmp_path)


def test_an_engine_that_hangs_in_the_middle_of_an_answer_is_given_up(monkeypatch):
    monkeypatch.setattr("hanet.edge.inference.worker._REST_OF_ANSWER_S", 1)
    with closing(Worker(HalfAnswering())) as worker, pytest.raises(EngineError, match="middle of an answer"):
        worker.ready(60)


def test_an_engine_that_raises_fails_that_frame_alone(launch, bundle, tmp_path):
    (plugin := tmp_path / "touchy-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: touchy\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[hanet.backends]\ntouchy = touchy_backend:TouchyBackend\n")
    frames = some_frames(4)
    frames[1, 0, 0] = 255
    path = {"PYTHONPATH": f"{tmp_path}:{Path(__file__).parents[2] / 'support'}"}
    source = write_images(tmp_path / "images", frames)
    run = launch("scan", bundle.path, source, "--out", tmp_path / "study", "--backend", "touchy", environment=path)
    assert run.fault("engine")["message"] == "the engine failed: illegal memory access"
    run.until(type="summary")
    assert [frame["status"] for frame in run.frames()] == ["scored", "failed", "scored", "scored"]


def test_restarts_that_do_not_help_are_spaced_out():
    clock, started = FakeClock(), []

    def start():
        started.append(clock.time - 100)
        return InlineWorker(ScriptedEngine(lambda frame: 1 / 0))

    supervisor = Supervisor(start, realtime=True, waits=False, clock=clock, stop=None)
    for _ in range(30):
        with pytest.raises(EngineError, match="division by zero"):
            supervisor.submit([np.zeros((96, 96, 3), np.uint8)])()
        clock.time += 1
    assert started == [0, 1, 2, 3, 13, 23]


def test_a_scan_waits_out_the_pause_between_restarts():
    clock, log_odds = FakeClock(), iter([None] * 4 + [3])
    engine = ScriptedEngine(lambda frame: next(log_odds) + 0)
    supervisor = Supervisor(lambda: InlineWorker(engine), realtime=False, waits=True, clock=clock, stop=None)
    model = RunningModel(supervisor, Readout())
    outcomes = [Request(model, some_frames(1)[0]).outcome() for _ in range(3)]  # Each is tried twice.
    assert all(outcome.reason.startswith("the engine failed") for outcome in outcomes[:2])
    assert (outcomes[2].score, clock.time) == (pytest.approx(1 / (1 + np.exp(-3))), 110)


def test_a_full_disk_under_stdout_does_not_end_the_run(bundle, video, tmp_path):
    command = [sys.executable, "-m", "hanet.cli", "scan", bundle.path, video, "--out", tmp_path / "study", "--json"]
    with Path("/dev/full").open("w") as full:
        assert subprocess.run(command, stdout=full, stderr=full, check=False).returncode == 3
    assert hanet_json("report", tmp_path / "study")["complete"]


def test_a_resume_is_a_gap_even_if_the_clock_went_back(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("hanet.edge.pipeline.resume.utc_now", lambda: "2000-01-01T00:00:00.000+00:00")
    for seed, status in ((1, 0), (2, 3)):
        source = write_images(tmp_path / str(seed), some_frames(2, seed=seed))
        hanet(
            "scan",
            bundle.path,
            source,
            "--out",
            tmp_path / "study",
            "--resume",
            "--create",
            "--allow-change",
            status=status,
        )
    assert (list(gaps(tmp_path)), hanet_json("report", tmp_path / "study")["complete"]) == (["resumed"], False)


def test_flagging_goes_on_while_the_disk_is_full_and_nothing_is_lost_once_it_is_not(stream, camera, tmp_path):
    run = stream(camera.plug_in().url)
    run.scored()
    resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert run.fault("not_recording")["message"].startswith("not recording")
    run.until(type="frame", flagged=True)
    resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    run.fault("not_recording", "ended")
    run.end()
    assert run.events[-1]["not_recorded"] == 0
    assert_whole(run, tmp_path)


def test_after_kill_9_the_study_has_all_that_was_shown_and_resume_carries_it_on(stream, bundle, study, video, tmp_path):
    run, folder = stream(video, "--fps", 5), tmp_path / "study"
    opened = run.until(type="finding", state="open")
    run.until(type="frame", flagged=True)
    assert "still recording" in hanet("scan", bundle.path, video, "--out", folder, "--resume", status=2).stderr
    assert hanet_json("report", folder)["state"] == "recording"
    engine = run.engine()
    assert run.end(signal.SIGKILL) == -signal.SIGKILL
    assert [event.model_dump() for event in Study(folder).events()][: len(run.events)] == run.events
    report = hanet_json("report", folder)
    assert (report["state"], report["complete"]) == ("interrupted", False)
    assert "INTERRUPTED" in (folder / "report.html").read_text()
    assert report["findings"][0]["last_index"] > opened["last_index"]

    assert "--fps 5" in hanet("scan", bundle.path, video, "--out", folder, "--resume", status=2).stderr
    start = hanet_events("scan", bundle.path, video, "--out", folder, "--resume", "--fps", 5)[0]
    assert (start["first_frame"], start["frames"]) == (report["frames"], 60 - report["frames"])
    frames = [event for event in Study(folder).events() if event.type == "frame"]
    assert [(frame.index, frame.time_s) for frame in frames] == [(index, index / 5) for index in range(60)]
    assert all(any(frames[index].flagged for index in lesion) for lesion in study.lesions)
    report = hanet_json("report", folder)
    assert (report["complete"], {finding["state"] for finding in report["findings"]}) == (True, {"closed"})
    assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE


def test_a_watched_folder_waits_for_half_written_files_and_resumes_without_repeating(stream, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    for number in (10, 2):
        (inbox / f"{number}.jpg").write_bytes(JPEGS[number])
    options = "--watch", "--resume", "--create"
    run = stream(inbox, *options)
    assert [run.scored()["name"] for _ in range(2)] == ["2.jpg", "10.jpg"]
    with (inbox / "11.jpg").open("wb", buffering=0) as slow:
        slow.write(JPEGS[11][:1500])
        (inbox / "12.jpg").write_bytes(JPEGS[12])
        assert run.until(type="frame")["name"] == "12.jpg"
        slow.write(JPEGS[11][1500:])
    assert run.until(type="frame").items() >= {"name": "11.jpg", "status": "scored"}.items()
    run.end()
    assert (run.events[-1]["ended"], run.events[-1]["frames"]) == ("stopped", 4)

    (inbox / "later").mkdir()
    for number in range(12):
        (inbox / "later" / f"{number}.jpg").write_bytes(JPEGS[number])
    run = stream(inbox, *options)
    burst = [run.until(type="frame") for _ in range(12)]
    assert [(f["index"], f["name"], f["status"]) for f in burst] == [
        (4 + n, f"later/{n}.jpg", "scored") for n in range(12)
    ]
    inbox.rename(tmp_path / "unmounted")
    assert "cannot be read" in run.fault("source_lost")["message"]
