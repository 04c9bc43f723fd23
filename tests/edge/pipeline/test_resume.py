"""A resumed study is one examination, with each frame once and at its own time."""

import os
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from media import write_clip, write_dicom
from PIL import Image
from tools import InlineWorker, ScriptedEngine, hanet, hanet_events, hanet_json, snapshot, some_frames, write_images

from hanet.edge import HanetError, Monitor, Source, Study
from hanet.edge.bundle.folder import write_manifest
from hanet.edge.inference.running import EngineError
from hanet.edge.pipeline.faults import Faults
from hanet.edge.sources.watch import _Timeline

FRAMES, OTHERS = some_frames(8), some_frames(8, seed=6)


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    made = ScriptedEngine(lambda frame: -3)
    monkeypatch.setattr("hanet.edge.pipeline.monitor.Worker", lambda job, batches: InlineWorker(made))
    return made


@pytest.fixture
def out(tmp_path):
    return tmp_path / "study"


@pytest.fixture
def watch(bundle, out):
    """Watches a folder until it has given so many frames, and returns the events."""

    def run(folder, frames, **options):
        monitor = Monitor(bundle, Source(folder, watch=True), out, realtime=True, resume=out.exists(), **options)
        events, timeout = [], threading.Timer(30, monitor.stop)
        timeout.start()
        for event in monitor.events():
            events.append(event)
            if sum(event.type == "frame" for event in events) == frames:
                monitor.stop()
        timeout.cancel()
        return events

    return run


def cut_after(out, frames):
    """Leave the study as a power cut would have."""
    with closing(sqlite3.connect(out / "study.db")) as database, database:
        database.execute("DELETE FROM events WHERE id > ?", (1 + frames,))


def names(out):
    return [event.name for event in Study(out).events() if event.type == "frame"]


@pytest.mark.parametrize("second", ["B", "elsewhere/A"], ids=["another name", "the same name"])
def test_another_patients_folder_is_refused_unless_it_is_meant(second, watch, out, tmp_path):
    watch(write_images(tmp_path / "A", FRAMES[:2]), 2, title="Patient A")
    other, before = write_images(tmp_path / second, OTHERS[:3]), list(Study(out).events())
    with pytest.raises(HanetError, match="--allow-change"):
        watch(other, 3)
    assert list(Study(out).events()) == before
    (change,) = watch(other, 3, allow_change=True)[0].changes
    facts = hanet_json("report", out)
    assert (facts["frames"], facts["complete"]) == (5, False)
    assert f"from frame 2, {change}" in (out / "report.html").read_text()


def test_another_model_or_title_is_refused_and_a_change_that_is_meant_is_in_the_report(bundle, out, tmp_path):
    command = "scan", bundle.path, write_images(tmp_path / "A", FRAMES), "--out", out
    hanet(*command, "--title", "Patient A")
    cut_after(out, 3)
    assert "Patient B" in hanet(*command, "--resume", "--title", "Patient B", status=2).stderr
    write_manifest(bundle.path, bundle.manifest.model_copy(update={"checkpoint_sha256": "0" * 64}))
    before = snapshot(out)
    assert "the model is another one" in hanet(*command, "--resume", status=2).stderr
    assert snapshot(out) == before
    hanet(*command, "--resume", "--allow-change")
    assert "from frame 3, the model is another one" in hanet("report", out).stdout
    assert names(out) == [f"{number}.png" for number in range(8)]


def test_another_video_with_the_same_name_and_first_frames_is_refused(bundle, out, tmp_path):
    command = "scan", bundle.path, write_clip(tmp_path / "exam.avi", FRAMES, "mjpeg"), "--out", out
    hanet(*command)
    cut_after(out, 5)
    write_clip(tmp_path / "exam.avi", [*FRAMES[:3], *OTHERS], "mjpeg")
    assert "frame 3 of exam.avi is not the one that was read" in hanet(*command, "--resume", status=2).stderr


def test_a_url_that_differs_only_where_it_is_hidden_is_another_source(bundle, camera, out):
    def stream(query, *options, status=3):
        url = camera.url.replace("http:", "tcp:") + query  # Nothing listens there.
        return hanet("stream", bundle.path, url, "--out", out, "--give-up-after", 0, *options, status=status)

    stream("?bed=1")
    stream("?bed=1", "--resume")
    assert "hidden part" in stream("?bed=2", "--resume", status=2).stderr


@pytest.mark.parametrize("kind", ["png", "dcm"])
@pytest.mark.parametrize(("deleted", "status"), [(0, 0), (2, 0), (6, 3)])
def test_files_are_resumed_by_identity(kind, deleted, status, bundle, out, tmp_path):
    folder = write_images(tmp_path / "A", FRAMES if kind == "png" else [])
    for number, frame in enumerate(FRAMES if kind == "dcm" else []):
        write_dicom(folder / f"{number}.dcm", frame, InstanceNumber=number)
    hanet("scan", bundle.path, folder, "--out", out)
    cut_after(out, 4)
    (folder / f"{deleted}.{kind}").unlink()
    hanet("scan", bundle.path, folder, "--out", out, "--resume", status=status)
    assert names(out) == [f"{number}.{kind}" for number in range(8) if number != deleted or deleted < 4]
    assert hanet_json("report", out)["complete"] == (status == 0)


def test_events_keep_each_files_subfolder(bundle, out, tmp_path):
    for part in ("one", "two"):
        write_images(tmp_path / "A" / part, FRAMES[:1])
    hanet("scan", bundle.path, tmp_path / "A", "--out", out)
    assert names(out) == ["one/0.png", "two/0.png"]
    assert [capture.name for capture in Source(*sorted((tmp_path / "A").iterdir())).captures()] == names(out)


@pytest.mark.parametrize(("outage", "gaps"), [(0, []), (30, [("silent", 30.5)])])
def test_files_written_while_no_run_was_watching_keep_their_times(outage, gaps, watch, out, tmp_path):
    watch(folder := write_images(tmp_path / "A", FRAMES[:2]), 2)
    stopped = time.time() - 100
    with closing(sqlite3.connect(out / "study.db")) as database, database:  # That run was 100 s ago.
        database.execute("UPDATE events SET json = json_set(json, '$.written', ?) WHERE type = 'frame'", (stopped,))
    delays = [0.5, 1, 1.5 + outage, 2 + outage]
    for number, delay in enumerate(delays, 2):
        Image.fromarray(FRAMES[number]).save(folder / f"{number}.png")
        os.utime(folder / f"{number}.png", (stopped + delay,) * 2)
    events = watch(folder, 4)
    times = [event.time_s for event in Study(out).events() if event.type == "frame"]
    assert times[2:] == pytest.approx([times[1] + delay for delay in delays], abs=0.01)
    facts = hanet_json("report", out)
    assert [(gap["kind"], round(gap["to_s"] - gap["from_s"], 1)) for gap in facts["gaps"]] == gaps
    assert facts["complete"] == events[-1].complete == (not gaps)


def test_an_outage_keeps_its_length_after_a_burst_and_when_a_burst_ends_it():
    timeline = _Timeline(1000, -0.5)
    assert [timeline.next(1000, 0.5) for _ in range(200)][-1] == 99.5
    assert timeline.next(1030, 0.5) == 129.5
    faults = Faults(10, live=True)
    assert [event.time_s for event in faults.waited(30) + faults.arrived(10.5)] == [10, 40]


def test_a_watched_file_waits_for_a_dead_engine_and_is_scored(watch, engine, out, tmp_path, monkeypatch):
    log_odds, loads = iter([-3, None, 3, -3]), iter([True, True, True, False])
    engine.log_odds_of = lambda frame: next(log_odds) + 0

    def ready(self, timeout):
        if not next(loads, True):
            raise EngineError("it cannot load yet")
        return True

    monkeypatch.setattr(InlineWorker, "ready", ready)
    events = watch(write_images(tmp_path / "A", FRAMES[:3]), 3)
    told = [(e.state if e.type == "fault" else e.flagged) for e in events if e.type in ("frame", "fault")]
    assert told == [False, "began", True, "ended", False]
    assert events[-1].complete
    assert hanet_json("report", out)["complete"]


@pytest.mark.parametrize(("images", "status"), [([FRAMES[0]] * 12, 0), ([FRAMES[0] * 0, FRAMES[1]], 3)])
def test_the_exit_status_and_the_report_agree_on_what_is_complete(images, status, bundle, out, tmp_path):
    command = "scan", bundle.path, write_images(tmp_path / "A", images), "--out", out
    hanet_events(*command, status=status)
    assert hanet_json("report", out)["complete"] == (status == 0)
    Image.fromarray(FRAMES[2]).save(tmp_path / "A" / "99.png")
    hanet_events(*command, "--resume", status=status)
    assert hanet_json("report", out)["complete"] == (status == 0)
