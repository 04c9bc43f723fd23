import queue
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from station import change, marks_of, store
from tools import frame_event

from hanet.edge import FaultEvent, Study
from hanet.edge.hospital.metrics import Metrics
from hanet.edge.hospital.notifier import Notifier
from hanet.edge.pipeline.tally import Tally
from hanet.edge.study.database import Entry, entries
from hanet.edge.study.pictures import KeyFrame, Picture
from hanet.edge.study.recorder import Recorder
from hanet.edge.study.room import Room

FRAME, CAM, MB = np.zeros((16, 16, 3), np.uint8), np.zeros((2, 2), np.float32), 10**6


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(total=100_000 * MB, free=50_000 * MB)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: folder.stat() and usage)
    return usage


def test_pictures_stop_at_the_reserve_with_a_fault_and_events_and_marks_go_on(disk, tmp_path):
    study, shown = Study.create(tmp_path / "study"), queue.SimpleQueue()
    recorder = Recorder(study, lambda news: [shown.put(entry.event) for entry in news], stall_s=20)
    threading.Thread(target=recorder.run, daemon=True).start()
    for step, free in enumerate((1000, 999, 499, 1050, 1100)):
        disk.free, key = free * MB, KeyFrame(step, 10 + step, FRAME, CAM)
        recorder.add([Entry(frame_event(step), "", [key], [Picture(step, FRAME, CAM)])])
        while shown.get(timeout=20) != frame_event(step):
            pass
        store(study, change("note", step, "seen"))
    summary = recorder.finish(Tally(500).summary("end"))
    assert [index for index in range(15) if study.picture(index)] == [0, 4, 10, 11, 13, 14]
    faults = [(event.kind, event.state) for event in study.events() if event.type == "fault"]
    assert faults == [("no_pictures", "began"), ("no_pictures", "ended")]
    assert (len(list(study.events())), len(marks_of(study)), summary.not_recorded) == (8, 5, 4)


def test_a_small_disk_has_a_small_reserve(disk, tmp_path):
    disk.total = disk.free = 500 * MB
    assert (Room.at(tmp_path).reserve, Room.at(tmp_path).filling) == (25 * MB, False)


def test_the_metrics_tell_of_a_disk_that_is_filling_or_gone(disk, tmp_path):
    (folder := tmp_path / "patient").mkdir()
    (metrics := Metrics("bed")).watch(folder)
    value = metrics.registry.get_sample_value
    assert (metrics.warnings(), value("hanet_disk_filling")) == ([], 0)
    disk.free = 4000 * MB
    assert metrics.warnings()[0].startswith("The disk is filling: 4,000 MB is free")
    assert (value("hanet_disk_filling"), value("hanet_disk_free_bytes")) == (1, disk.free)
    folder.rmdir()
    assert (metrics.warnings(), np.isnan(value("hanet_disk_filling"))) == (
        ["The studies' folder cannot be reached."],
        True,
    )


def test_the_metrics_tell_of_notifications_that_are_not_delivered(disk, tmp_path, monkeypatch):
    seen, metrics = [], Metrics()

    async def post(self, session, message):
        seen.append((metrics.warnings(), metrics.registry.get_sample_value("hanet_notifications_waiting")))
        return "status 503" if len(seen) == 1 else None

    monkeypatch.setattr(Notifier, "_post", post)
    monkeypatch.setattr("hanet.edge.hospital.notifier.BACKLOG", 1)
    metrics.watch(tmp_path, notifier := Notifier("http://127.0.0.1/hook", lambda warning: None))
    notifier.listener()(entries([FaultEvent(kind="silent", state="began", message="")] * 3), None)
    with notifier:
        pass
    lost = "2 notifications could not be delivered, and will not be."
    failing = "Notifications are not being delivered, with 1 waiting. Watch this page."
    assert (seen, metrics.warnings()) == ([([lost], 1), ([failing, lost], 1)], [lost])
    assert metrics.registry.get_sample_value("hanet_notifications_undelivered") == 2
