import io
import math
import sqlite3
import threading

import numpy as np
import psutil
import pytest
from PIL import Image
from tools import (
    SIZE,
    FakeClock,
    InlineWorker,
    ScriptedEngine,
    hanet,
    hanet_events,
    hanet_json,
    snapshot,
    some_frames,
    write_images,
)

from hanet.edge import HanetError, Monitor, Source, Study
from hanet.edge.imaging.frames import small_copy
from hanet.edge.inference.worker import Worker
from hanet.edge.pipeline.faults import Faults
from hanet.edge.pipeline.feed import Arrival, paced
from hanet.edge.pipeline.findings import Findings
from hanet.edge.pipeline.frame_queue import STREAM_QUEUE, FrameQueue

FRAMES = some_frames(14)


def of_type(events, kind):
    return [event for event in events if event.type == kind]


@pytest.fixture
def scripted(bundle, tmp_path, monkeypatch):
    """Makes a monitor over some images, whose engine gives the log odds that a function names."""

    def make(images, log_odds_of, **options):
        monkeypatch.setattr(
            "hanet.edge.pipeline.monitor.Worker", lambda job, batches: InlineWorker(ScriptedEngine(log_odds_of))
        )
        source = Source(write_images(tmp_path / "images", images))
        return Monitor(bundle, source, tmp_path / "study", **{"realtime": False} | options)

    return make


def test_scan_flags_the_synthetic_ulcers_and_stores_what_it_shows(bundle, study, video, tmp_path):
    title = "x'); DROP TABLE events; --"
    events = hanet_events(
        "scan", bundle.path, video, "--out", tmp_path / "study", "--precision", "int8", "--title", title
    )
    start, summary, frames = events[0], events[-1], [event for event in events if event["type"] == "frame"]
    assert (start["type"], start["precision"], start["threshold"]) == ("start", "int8", 0.5)
    assert start["warnings"] == ["synthetic model", "untuned", "unverified", "synthetic recording"]
    assert all(start["hashes"][name] for name in ("checkpoint", "preprocessing", "calibration", "graph", "engine"))
    assert [(frame["index"], frame["time_s"], frame["name"]) for frame in frames] == [
        (i, i / 2, None) for i in range(60)
    ]
    assert all(any(frames[index]["flagged"] for index in lesion) for lesion in study.lesions)
    assert summary["counts"] == {"scored": 60, "skipped": 0, "dropped": 0, "unreadable": 0, "failed": 0}
    assert summary["findings"] == len(study.lesions)
    stored = Study(tmp_path / "study")
    assert ([event.model_dump() for event in stored.events()], stored.title) == (events, title)
    picture, cam = stored.key_frame(1)
    assert np.asarray(Image.open(io.BytesIO(picture)))[SIZE // 2, :3].max() < 25  # Lit in the source, and masked here.
    assert cam.shape == (SIZE // 8, SIZE // 8)


def test_unscored_never_means_normal_and_the_run_goes_on(scripted):
    log_odds = {frame.tobytes(): each for frame, each in zip(FRAMES, [-3, math.nan, math.inf, None, 3], strict=False)}
    images = [FRAMES[0], FRAMES[0] * 0, *FRAMES[1:5]]
    events = list(scripted(images, lambda frame: log_odds[frame.tobytes()] + 0).events())
    frames = of_type(events, "frame")
    assert [frame.status for frame in frames] == ["scored", "unreadable", "failed", "failed", "failed", "scored"]
    assert all((frame.score, frame.flagged) == (None, None) and frame.reason for frame in frames[1:5])
    assert [(fault.kind, fault.state) for fault in of_type(events, "fault")] == [
        ("engine", "began"),
        ("engine", "ended"),
    ]
    assert not events[-1].complete


def test_batches_change_no_status_and_no_score(prefiltered, tmp_path, monkeypatch):
    moving_and_resting = write_images(tmp_path / "images", [*FRAMES, *[FRAMES[0]] * 8, *FRAMES])
    submit, take, sizes = Worker.submit, FrameQueue.take, []

    def once_frames_wait(self, timeout):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self._waiting) > 8 or self._closed, 20)
        return take(self, timeout)

    monkeypatch.setattr(FrameQueue, "take", once_frames_wait)
    monkeypatch.setattr(Worker, "submit", lambda self, batch, s: sizes.append(len(batch)) or submit(self, batch, s))

    def frames(name):
        sizes.clear()
        events = Monitor(prefiltered, Source(moving_and_resting), tmp_path / name, realtime=False).events()
        return [(frame.status, frame.score) for frame in of_type(events, "frame")]

    together = frames("together")
    assert max(sizes) >= 8
    monkeypatch.setattr(FrameQueue, "has_next", lambda self: False)
    assert (frames("singly"), max(sizes)) == (together, 1)
    assert {status for status, _ in together} == {"scored", "skipped"}


def test_an_unreadable_frame_gives_exit_status_3_and_its_name_stays_text(bundle, tmp_path):
    folder = write_images(tmp_path / "images", FRAMES[:2])
    (folder / "[red]\x1b[2J.jpg").write_text("junk")
    output = hanet("scan", bundle.path, folder, "--out", tmp_path / "study", status=3).stdout
    assert "[red]?[2J.jpg is not an image" in output
    assert "INCOMPLETE" in output


def test_a_finding_opens_on_its_first_flag_and_closes_after_two_quiet_seconds():
    flags, findings = {1: 0.6, 2: 0.9, 6: 0.7, 11: 0.8}, Findings()
    seen = [(i, event) for i in range(13) for event in findings.update(i, i / 2, flags.get(i))]
    seen += [(None, event) for event in findings.close()]
    assert [(i, e.id, e.state, e.first_index, e.last_index, e.peak_index, e.peak_score) for i, e in seen] == [
        (1, 1, "open", 1, 1, 1, 0.6),
        (10, 1, "closed", 1, 6, 2, 0.9),
        (11, 2, "open", 11, 11, 11, 0.8),
        (None, 2, "closed", 11, 11, 11, 0.8),
    ]


def test_a_finding_lasts_30_s_at_most():
    findings = Findings()
    events = [event for index in range(299) for event in findings.update(index, 2 * index, 0.9)] + findings.close()
    closed = [event for event in events if event.state == "closed"]
    assert max(event.last_time_s - event.first_time_s for event in closed) == 30
    assert sum(event.flags for event in closed) == 299


def test_a_finding_ends_when_the_view_changes_but_not_when_the_light_does(scripted):
    lit_from_the_left = (FRAMES[0] * np.linspace(1, 0.3, SIZE)[:, None]).astype(np.uint8)
    images = [lit_from_the_left, lit_from_the_left // 2, lit_from_the_left[::-1, ::-1], lit_from_the_left[::-1, ::-1]]
    monitor = scripted(images, lambda frame: 3)
    closed = [event for event in of_type(monitor.events(), "finding") if event.state == "closed"]
    assert [(finding.first_index, finding.last_index) for finding in closed] == [(0, 1), (2, 3)]
    assert [monitor.study.key_frame(number)[0] for number in (1, 2)] == [monitor.study.picture(i)[0] for i in (0, 2)]


@pytest.mark.parametrize(("kind", "stuck"), [("frozen", small_copy(FRAMES[0])), ("blank", None)])
def test_five_seconds_of_frozen_or_blank_input_is_a_fault(kind, stuck):
    faults, inputs = Faults(), [stuck] * 12 + [small_copy(FRAMES[1])]
    seen = [
        (i, event.kind, event.state)
        for i, small in enumerate(inputs)
        for event in faults.picture(Arrival(i, i / 2, None, 0, views=() if small is None else [(small, small)]))
    ]
    assert seen == [(10, kind, "began"), (12, kind, "ended")]


def test_a_resting_capsule_is_not_frozen(study):
    faults, shot = Faults(), study.shots[0]
    assert not [
        event
        for i in range(20)
        for event in faults.picture(Arrival(i, i / 2, None, 0, views=[(small_copy(study.render(shot, i)),) * 2]))
    ]


def test_pacing_does_not_drift_though_every_wait_overshoots():
    clock = FakeClock(overshoot=0.03)
    last = list(paced((Arrival(i, i / 2, None, 0) for i in range(1000)), clock, threading.Event()))[-1]
    assert last.arrived == pytest.approx(100 + 499.5)
    assert clock.time == pytest.approx(last.arrived + 0.03)


def test_at_most_two_frames_wait_and_the_oldest_gives_way():
    frame_queue = FrameQueue(STREAM_QUEUE)
    for index in range(6):
        frame_queue.put(Arrival(index, 0, None, 0, views=() if index == 1 else [(FRAMES[0], FRAMES[0])]))
    taken = [frame_queue.take(0) for _ in range(6)]
    assert [(a.index, a.dropped, a.frame is not None) for a in taken] == [
        (0, True, False),
        (1, False, False),
        (2, True, False),
        (3, True, False),
        (4, False, True),
        (5, False, True),
    ]


class GatedClock(FakeClock):
    """Holds the source before its second frame until `proceed` is set."""

    def __init__(self):
        super().__init__()
        self.proceed = threading.Event()

    def wait_until(self, moment, stop):
        assert moment == 100 or self.proceed.wait(20)
        super().wait_until(moment, stop)


def test_the_frames_that_a_slow_engine_misses_are_dropped(scripted):
    clock = GatedClock()

    def slow(frame):
        clock.proceed.set()
        with monitor._reader.queue._changed:
            assert monitor._reader.queue._changed.wait_for(lambda: monitor._reader.queue._closed, 20)
        return -3

    monitor = scripted(FRAMES, slow, realtime=True, clock=clock)
    events = list(monitor.events())
    assert [frame.status for frame in of_type(events, "frame")] == ["scored", *["dropped"] * 11, "scored", "scored"]
    assert of_type(events, "frame")[0].latency_ms == 6500
    assert events[-1].late == 12


def test_a_silent_source_raises_a_fault(scripted):
    clock, faults = GatedClock(), []
    for event in scripted(FRAMES[:2], lambda frame: -3, realtime=True, clock=clock).events():
        if event.type == "frame" and event.index == 0:
            clock.time += 5
        if event.type == "fault":
            faults.append((event.kind, event.state))
            clock.proceed.set()
    assert faults == [("silent", "began"), ("silent", "ended")]


def test_a_reader_that_takes_no_events_does_not_delay_scoring(scripted):
    scored = threading.Semaphore(0)
    events = scripted(FRAMES, lambda frame: scored.release() or -3).events()
    next(events)
    assert all(scored.acquire(timeout=20) for _ in FRAMES)
    assert list(events)[-1].complete


def test_a_stopped_run_ends_with_a_summary_that_says_so(scripted, tmp_path):
    clock = GatedClock()
    monitor = scripted(FRAMES, lambda frame: 3, realtime=True, clock=clock)
    for event in monitor.events():
        if event.type == "frame":
            monitor.stop()
    clock.proceed.set()
    *_, finding, summary = Study(tmp_path / "study").events()
    assert (finding.state, summary.frames, summary.ended, summary.complete) == ("closed", 1, "interrupted", False)


def full():
    raise sqlite3.OperationalError("database or disk is full")


def test_flagging_goes_on_without_a_disk_and_the_exit_status_says_so(bundle, video, tmp_path, monkeypatch):
    monkeypatch.setattr(Study, "append", lambda self, batch: full())
    events = hanet_events("scan", bundle.path, video, "--out", tmp_path / "study", status=3)
    assert events[0]["type"] == "start"
    assert [event["kind"] for event in events if event["type"] == "fault"] == ["not_recording"]
    assert events[-1]["counts"]["scored"] == 60 < events[-1]["not_recorded"]


def test_a_study_is_never_overwritten_and_a_finished_recording_is_not_added_twice(bundle, video, tmp_path):
    command = "scan", bundle.path, video, "--out", tmp_path / "study"
    assert "not a study" in hanet(*command, "--resume", status=2).stderr
    first = hanet_events(*command)
    before = snapshot(tmp_path / "study")
    assert "never overwritten" in hanet(*command, status=2).stderr
    assert snapshot(tmp_path / "study") == before
    second = hanet_events(*command, "--resume")
    assert second[0]["resumed_after_s"] > 0
    assert [event["type"] for event in second] == ["start", "summary"]
    assert hanet_json("report", tmp_path / "study").items() >= {"frames": 60, "complete": True}.items()
    assert len(list(Study(tmp_path / "study").events())) == len(first) + len(second)


@pytest.mark.parametrize("where", ["reader", "scorer", "listener"])
def test_an_error_in_any_thread_ends_the_run_and_frees_its_study_and_engine(where, scripted, monkeypatch):
    class BugError(BaseException):
        pass

    def bug(*arguments):
        raise BugError

    closed = []
    monkeypatch.setattr(InlineWorker, "close", lambda self: closed.append(self))
    monitor = scripted(FRAMES, bug if where == "scorer" else lambda frame: 3, realtime=True, clock=GatedClock())
    if where == "reader":
        monkeypatch.setattr("hanet.edge.pipeline.feed.blank_reason", bug)
    elif where == "listener":
        monitor.listen(bug)
    with pytest.raises(BugError):
        list(monitor.events())
    monitor._clock.proceed.set()
    assert (len(closed), monitor.study.is_recording()) == (1, False)
    assert list(monitor.study.events())[-1].ended == "interrupted"


@pytest.mark.parametrize("started", [False, True])
def test_leaving_a_monitors_block_frees_its_study_and_engine(started, bundle, video, tmp_path):
    before = set(psutil.Process().children())
    with Monitor(bundle, Source(video), tmp_path / "study", realtime=True) as monitor:
        (engine,), events = set(psutil.Process().children()) - before, monitor.events()
        assert not started or next(events).type == "start"
    assert (engine.is_running(), monitor.study.is_recording()) == (False, False)
    assert [event.type for event in monitor.study.events()][-1:] == (["summary"] if started else [])
    with pytest.raises(HanetError, match="runs once"):
        next(monitor.events())
