import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from station import START, Station, change, frame, mark, marks_of
from tools import SIZE, hanet, some_frames

from hanet.edge import Study
from hanet.edge.pipeline.findings import Findings
from hanet.edge.report.pictures import heat_overlay
from hanet.edge.report.timeline import timeline
from hanet.edge.report.transit import Transit
from hanet.edge.study.changes import LANDMARKS
from hanet.edge.study.database import entries
from hanet.edge.study.overview import Overview
from hanet.edge.study.pictures import Picture
from hanet.edge.web.access import Access
from hanet.edge.web.page_state import PageState
from hanet.edge.web.server import serving

TOKEN = "0123456789abcdef"
FRAME = some_frames(1)[0]


@pytest.fixture
def page_state(tmp_path):
    made = PageState(Study.create(tmp_path / "study"), SIZE * 7 // 8)
    made.hear(entries([START, frame(0, 0.6), *Findings().update(0, 0, 0.6)]), Picture(0, FRAME))
    return made


@pytest.fixture
def serve(page_state):
    with ExitStack() as stack:

        def start(**options):
            listener = stack.enter_context((access := Access(port=0, **options)).listen())
            stack.enter_context(serving(page_state, access, listener))

            def ask(path="/state", body=None, **headers):
                with closing(http.client.HTTPConnection("127.0.0.1", ask.port, timeout=20)) as connection:
                    headers = {"Content-Type": "application/json"} | {
                        k.replace("_", "-"): v for k, v in headers.items()
                    }
                    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                    return connection.getresponse()

            ask.port = listener.getsockname()[1]
            return ask

        yield start


def test_host_and_origin_are_checked(serve, page_state):
    ask, made = serve(), change("decision", 1, "confirmed", frame_index=0, last_index=0)
    sent = {"study": page_state.study.id, "change": made}
    assert [ask(Host=host).status for host in ("localhost:9", "[::1]", "other.invalid", "127.0.0.1.invalid")] == [
        200,
        200,
        403,
        403,
    ]
    for origin in ("http://other.invalid", "null", "http://127.0.0.1:1"):
        assert ask("/changes", sent, Origin=origin).status == ask(Origin=origin).status == 403
    assert ask("/changes", sent, Content_Type="text/plain").status == 415
    assert ask("/changes", sent | {"study": "another"}).status == 409
    wrong = [{"subject": 2}, {"value": "maybe"}, {"kind": "note", "value": "x" * 501}]
    assert [ask("/changes", sent | {"change": made | each}).status for each in wrong] == [422, 400, 400]
    assert not marks_of(page_state.study)
    assert ask("/changes", sent, Origin=f"http://127.0.0.1:{ask.port}").status == 200
    assert marks_of(page_state.study) == {1: ("confirmed", "")}


def test_a_token_guards_every_route(serve):
    ask = serve(token=TOKEN, names=["Ward.invalid"])
    assert {ask(path).status for path in ("/", "/state", "/frames/0.jpg", "/live.js", "/?token=wr%C3%B6ng")} == {401}
    cookie = ask(f"/?token={TOKEN}").getheader("Set-Cookie")
    assert re.search("HttpOnly.*SameSite=Strict", cookie)
    assert (
        ask(Cookie=cookie.split(";")[0], Host="ward.invalid").status
        == ask(Authorization=f"Bearer {TOKEN}").status
        == 200
    )


def test_another_address_needs_a_token_and_a_taken_port_costs_no_study(bundle, video, tmp_path):
    command = "stream", bundle.path, video, "--out", tmp_path / "study", "--serve"
    assert "needs a token" in hanet(*command, "--host", "0.0.0.0", status=2).stderr
    assert "at least 16" in hanet(*command, "--token", "short", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in hanet(*command, "--port", taken.getsockname()[1], status=2).stderr
    assert not (tmp_path / "study").exists()


def test_a_browser_that_reads_nothing_holds_up_no_event_and_no_other_browser(serve, page_state):
    ask = serve()
    with socket.create_connection(("127.0.0.1", ask.port)) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.sendall(b"GET /state HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)
        for index in range(1, 1000):
            page_state.hear(entries([frame(index)]), Picture(index, FRAME))
        assert ask().status == 200
    assert page_state.state(0)["frame"]["index"] == 999


@pytest.mark.parametrize("decision", ["dismissed", "confirmed"])
def test_no_mark_covers_a_flag_that_came_after_it(decision, page_state):
    mark(page_state, 1, decision)
    page_state.hear(entries([frame(1, 0.1)]), None)
    assert page_state.state(0)["findings"][0]["mark"] == decision
    page_state.hear(entries([frame(2, 0.55)]), None)  # Lower than the key frame's score.
    assert (
        page_state.state(page_state.version - 1)["findings"][0].items() >= {"mark": None, "mark_lapsed": True}.items()
    )


def test_a_mark_ends_its_finding_so_that_the_next_flag_opens_another(page_state):
    findings = Findings()
    findings.update(0, 0, 0.6)
    page_state.marking = findings.marked
    mark(page_state, 1, "dismissed")
    page_state.hear(entries([frame(1, 0.9), *findings.update(1, 0.5, 0.9)]), None)
    assert [(f["id"], f["last_index"], f["mark"]) for f in page_state.state(0)["findings"]] == [
        (1, 0, "dismissed"),
        (2, 1, None),
    ]


def test_one_unscored_frame_in_eight_hours_shows_on_the_timeline():
    overview = Overview()
    for event in [
        START,
        frame(0),
        *(frame(i, status="dropped" if i == 28_800 else "scored") for i in range(1, 57_600)),
    ]:
        overview.add(event, "")
    assert re.findall(r'x="([\d.]+)%"[^>]*unscored', timeline(overview, 0, overview.end_s)) == ["50.00"]


def test_frames_that_the_disk_lost_are_a_gap():
    overview = Overview()
    for event in (START, frame(0), frame(4)):
        overview.add(event, "")
    assert [(gap.kind, gap.from_s, gap.to_s, gap.frames) for gap in overview.gaps] == [("not recorded", 0.5, 2, 3)]


def test_the_heat_map_lies_where_the_evidence_is():
    cam = np.full((12, 12), -1.0)
    cam[3, 8] = 50
    alpha = cv2.imdecode(np.frombuffer(heat_overlay([cam], FRAME), np.uint8), cv2.IMREAD_UNCHANGED)[..., 3]
    centre = np.argwhere(alpha).mean(0)
    assert centre * 12 / len(alpha) == pytest.approx([3.5, 8.5], abs=0.2)
    assert alpha[tuple(centre.astype(int))] == 0


def test_every_flagged_frame_is_stored_once_with_three_seconds_around_it(tmp_path):
    (station := Station(tmp_path / "study")).frames(*[0.1] * 10, 0.6, 0.9, 0.7, *[0.1] * 10)
    study = station.study
    has_heat_map = {index: found[1] is not None for index in range(23) if (found := study.picture(index))}
    assert has_heat_map == {index: 10 <= index <= 12 for index in range(4, 19)}
    with study.reading() as database:
        assert database.execute("SELECT count(*) FROM frames").fetchone() == (14,)
    assert (list(study.neighbours(11)), study.budgets_reached()) == ([-2, -1, 1, 2], [])
    with study.marking() as database:  # As a study of format 3 may have.
        database.execute("INSERT INTO budgets_reached VALUES ('context', 6)")
    assert study.budgets_reached()[0].startswith("from frame 6, the frames around flags are not stored")


def test_a_change_counts_once_and_a_late_one_does_not_undo_a_newer(serve, page_state):
    ask, seen = serve(), {"frame_index": 0, "last_index": 0}

    def send(key, made, kind, value, subject=1):
        change = {"key": key, "made": made, "kind": kind, "subject": subject, "value": value, "reviewer": "A"} | seen
        return ask("/changes", {"study": page_state.study.id, "change": change}).status

    sent = [("a", 5, "decision", "confirmed"), ("b", 6, "note", "deep"), ("c", 4, "decision", "dismissed")]
    assert {send(*change) for change in (*sent, *sent)} == {200}
    assert [send("d", 7, "note", "", 9), send("e", 7, "added", "ulcer", 99), send("f", 7, "note", 1)] == [422, 422, 400]
    assert [(each["key"], each["reviewer"]) for each in page_state.history("1")] == [("a", "A"), ("b", "A"), ("c", "A")]
    assert page_state.state(0)["findings"][0].items() >= {"mark": "confirmed", "note": "deep"}.items()
    send("g", 7, "decision", "dismissed")
    assert page_state.state(0)["findings"][0].items() >= {"mark": "dismissed", "note": "deep"}.items()


@pytest.mark.parametrize(
    ("times", "places", "durations"),
    [
        ((10, 20, 120), ["oesophagus", "stomach", "small bowel, 30% of its transit", "colon"], [10, 100]),
        ((None, 20, None), [*["oesophagus or stomach"] * 2, *["small bowel or colon"] * 2], []),
        ((10, 120, 20), [None] * 4, []),
    ],
)
def test_landmarks_give_a_place_as_far_as_they_settle_it(times, places, durations):
    transit = Transit({name: time for name, time in zip(LANDMARKS, times, strict=True) if time})
    assert ([transit.place(time) for time in (0, 10, 50, 120)], [*transit.durations.values()]) == (places, durations)


def test_the_documented_systemd_unit_is_valid(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    page = (Path(__file__).parents[3] / "docs" / "hospital.md").read_text()
    unit = re.search(r"```ini\n(.*?)```", page, re.DOTALL)[1].replace(
        "/opt/hanet/.venv/bin", str(Path(sys.executable).parent)
    )
    (tmp_path / "hanet.service").write_text(unit)
    checked = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "hanet.service"], capture_output=True, text=True, check=False
    )
    assert (checked.returncode, "hanet.service" in checked.stderr) == (0, False), checked.stderr
