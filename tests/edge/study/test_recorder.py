import queue
import sqlite3
import threading

import pytest
from tools import frame_event

from hanet.edge import HanetError, Study
from hanet.edge.pipeline.tally import Tally
from hanet.edge.study.database import entries
from hanet.edge.study.recorder import Recorder


class Disk(Study):
    trouble = None

    def append(self, batch):
        if self.trouble:
            self.trouble()
        super().append(batch)


def full():
    raise sqlite3.OperationalError("database or disk is full")


def started(disk, stall_s):
    """A recorder, and a function for the next event that it shows, with whether that was on the disk by then."""
    shown = queue.SimpleQueue()

    def show(news):
        for entry in news:
            shown.put((entry.event, entry.event in list(disk.events())))

    recorder = Recorder(disk, show, stall_s=stall_s)
    threading.Thread(target=recorder.run, daemon=True).start()
    return recorder, lambda: shown.get(timeout=20)


def test_an_event_is_stored_before_it_is_shown_and_a_full_disk_loses_none_once_it_recovers(tmp_path):
    recorder, shown = started(disk := Disk.create(tmp_path / "study"), stall_s=20)
    recorder.add(entries([frame_event(0)]))
    assert shown() == (frame_event(0), True)
    disk.trouble = full
    recorder.add(entries([frame_event(1)]))
    assert shown() == (frame_event(1), False)
    began, _ = shown()
    assert (began.state, began.message) == ("began", "not recording: database or disk is full")
    disk.trouble = None
    recorder.add(entries([frame_event(2)]))
    summary = recorder.finish(Tally(500).summary("end"))
    rest = [shown()[0], shown()[0]]
    assert {getattr(event, "state", None) for event in rest} == {None, "ended"}
    assert list(disk.events()) == [frame_event(0), frame_event(1), began, *rest, summary]
    assert summary.not_recorded == 0


def test_a_stalled_disk_holds_up_no_event(tmp_path):
    disk, writing, released = Disk.create(tmp_path / "study"), threading.Event(), threading.Event()
    disk.trouble = lambda: writing.set() or released.wait()
    recorder, shown = started(disk, stall_s=0)
    recorder.add(entries([frame_event(0)]))
    assert writing.wait(20)
    recorder.check()
    assert shown() == (frame_event(0), False)
    assert "stalled" in shown()[0].message
    assert recorder.finish(Tally(500).summary("end")).not_recorded == 3
    released.set()


def test_a_study_from_a_newer_release_is_refused(tmp_path):
    sqlite3.connect(Study.create(tmp_path / "study").path).execute("PRAGMA user_version = 5").connection.close()
    with pytest.raises(HanetError, match="newer release"):
        Study(tmp_path / "study")
