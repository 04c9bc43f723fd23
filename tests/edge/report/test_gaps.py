"""A gap has its true length or none, and the page, the report and the terminal count the same gaps."""

import re
import threading

import numpy as np
import pytest
from media import write_clip, write_dicom
from pydicom import uid
from station import START, Station, frame
from tools import SIZE, hanet, hanet_json, some_frames

from hanet.edge import FaultEvent, Source
from hanet.edge.bundle.model import Preprocessing
from hanet.edge.core.clock import Clock
from hanet.edge.pipeline.faults import Faults
from hanet.edge.pipeline.feed import Reading
from hanet.edge.pipeline.frame_queue import FrameQueue, Outage
from hanet.edge.pipeline.reader import Reader
from hanet.edge.pipeline.resume import Position
from hanet.edge.report.writing import UNTIMED_GAP
from hanet.edge.study.database import entries
from hanet.edge.web.page_state import PageState

CLIP = some_frames(40)
"""4 s as it plays, and 20 s as a capsule's frames."""
FORMS = {
    "a.mp4": {"movflags": "faststart"},
    "a.mkv": {},
    "a.avi": {"codec": "mjpeg"},
    "a.wmv": {"codec": "wmv2"},
}


def halved(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def clip(folder, name, **options):
    return write_clip(folder / name, CLIP, rate=10, **FORMS.get(name, {}), **options)


def scanned(folder, *videos, **options):
    """As a scan records them, but with no model. Returns the page's state and the report."""
    station, queue, faults = Station(folder / "study", live=False), FrameQueue(1000), Faults()
    reader = Reader(Source(*videos), Reading(**options), queue, faults, Clock(), threading.Event(), None)
    reader.run(Preprocessing(size=SIZE, mask_diameter=SIZE), False, Position())
    while not queue.finished:
        if isinstance(taken := queue.take(0), Outage):
            station.record(entries(faults.set("source_lost", True, taken.message, taken.lost_s)))
        else:
            event = frame(taken.index, status="unreadable" if taken.reason else "scored")
            station.record(entries([event.model_copy(update={"time_s": taken.time_s, "reason": taken.reason})]))
    station.end()
    return PageState(station.study).state(0), hanet_json("report", folder / "study")


def hatched(state):
    return [tuple(map(float, span)) for span in re.findall(r'x="(\S+)%" width="(\S+)%" class="unsc', state["whole"])]


@pytest.mark.parametrize("name", FORMS)
def test_the_lost_half_of_a_video_is_a_gap_to_its_stated_end(name, tmp_path):
    state, facts = scanned(tmp_path, halved(clip(tmp_path, name)))
    gap = facts["gaps"][-1]
    assert (gap["kind"], gap["from_s"], gap["to_s"]) == ("source_lost", facts["frames"] / 2, 20)
    assert (facts["unexamined_s"], facts["duration_s"]) == (20 - facts["counts"]["scored"] / 2, 20)
    assert (state["gap_list"], state["end_s"], 5 < gap["from_s"] < 15) == (facts["gaps"], 20, True)
    start, width = hatched(state)[-1]
    assert (start <= 5 * gap["from_s"], start + width) == (True, 100)


def test_with_the_files_own_times_the_gap_ends_where_the_file_would(tmp_path):
    video = halved(clip(tmp_path, "a.mp4"))
    last_frame_s, period = 3.9, 0.5
    assert scanned(tmp_path, video, timestamps=True)[1]["gaps"][-1]["to_s"] == pytest.approx(last_frame_s + period)


def test_a_dicom_video_states_its_length_by_its_number_of_frames(tmp_path):
    stream = halved(clip(tmp_path, "a.ts")).read_bytes()
    tags = {"syntax": uid.MPEG4HP41, "fragments": [stream], "FrameTime": 100}
    facts = scanned(tmp_path, write_dicom(tmp_path / "a.dcm", np.stack(CLIP), "YBR_PARTIAL_420", **tags))[1]
    assert facts["gaps"][-1]["to_s"] == 20


def test_a_varying_rate_gives_no_number_of_frames_and_so_no_length(tmp_path):
    state, facts = scanned(tmp_path, halved(clip(tmp_path, "a.mkv", ticks=[n * n for n in range(40)])))
    assert [(gap["to_s"], gap["length_known"]) for gap in state["gap_list"]] == [(None, False)]
    assert (facts["unexamined_s"], len(hatched(state))) == (0, 1)
    assert "1 gap of unknown length" in (tmp_path / "study/report.html").read_text()


def test_the_lost_half_of_an_earlier_part_keeps_its_place(tmp_path):
    facts = scanned(tmp_path, halved(clip(tmp_path, "a.mkv")), clip(tmp_path, "a.mp4"))[1]
    assert ([gap["to_s"] for gap in facts["gaps"]], facts["duration_s"], facts["frames"]) == ([20], 40, 80)


def test_a_hole_of_unknown_length_puts_the_later_times_in_doubt(tmp_path):
    content = bytearray((video := clip(tmp_path, "a.mkv", codec="mjpeg")).read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    video.write_bytes(content)
    facts = scanned(tmp_path, video)[1]
    assert any(not gap["length_known"] for gap in facts["gaps"])
    assert UNTIMED_GAP in facts["warnings"]


def fault(kind, state, time_s, **more):
    return FaultEvent(kind=kind, state=state, message="as the test says", time_s=time_s, **more)


def test_a_lost_end_that_a_resumed_run_reads_is_no_gap(tmp_path):
    station = Station(tmp_path, live=False)
    station.frames(*[0.1] * 10)
    station.record(entries([fault("source_lost", "began", 4.5, lost_s=5)]))
    station.record(entries([START.model_copy(update={"continues": True})]))
    station.frames(*[0.1] * 10)
    station.end()
    facts = hanet_json("report", tmp_path)
    assert (facts["gaps"], facts["duration_s"], facts["complete"]) == ([], 10, True)


def test_the_page_the_report_and_the_terminal_have_the_same_gaps(tmp_path):
    station = Station(tmp_path, live=False)
    for kind, status in (("blank", "unreadable"), ("engine", "failed"), ("flag_rate", "dropped")):
        station.record(entries([fault(kind, "began", station.index / 2)]))
        station.frames(0, 0, 0, status=status)
        station.record(entries([fault(kind, "ended", station.index / 2)]))
        station.frames(*[0.1] * 7)
    station.record(entries([fault("damaged", "began", 10.5), fault("damaged", "ended", 12)]))
    station.end()
    state, facts = PageState(station.study).state(0), hanet_json("report", tmp_path)
    assert (state["gaps"], len(facts["gaps"]), len(facts["faults"])) == (4, 4, 3)
    assert (state["gap_list"], state["fault_list"]) == (facts["gaps"], facts["faults"])
    for said in (hanet("report", tmp_path).stdout, (tmp_path / "report.html").read_text()):
        assert "4 gaps of 5 s in all" in said  # Three of 1.5 s, and a fourth that reaches 0.5 s past the last of those.
