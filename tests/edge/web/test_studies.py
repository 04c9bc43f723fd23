"""The worklist's rows, each study's address, and what the server keeps in memory."""

import gc
import json
import shutil
import sqlite3
import weakref
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
from live import ask, eventually
from playwright.sync_api import expect
from station import Station, change, look, mark, marks_of, stored
from tools import hanet

from hanet.edge import Monitor, Source, Study
from hanet.edge.study.database import Patient
from hanet.edge.web import routes, study_site, worklist
from hanet.edge.web.access import Access
from hanet.edge.web.page_state import PageState
from hanet.edge.web.server import folder_site, serving_site
from hanet.edge.web.worklist import Worklist, read_row

expect.set_options(timeout=30_000)
FORMATS = sorted((Path(__file__).parents[2] / "formats").glob("study-*.sql"))


@contextmanager
def served(folder):
    with (access := Access(port=0)).listen() as listener, serving_site(partial(folder_site, folder), access, listener):
        yield access.url(listener, with_token=False)


def listed(folder, *search, **options):
    (rows := worklist.Worklist(folder)).refresh({})
    return [[part["folder"] for part in parts] for parts in rows.examinations(*search, **options)]


def test_a_mark_that_a_later_flag_has_lapsed_leaves_its_finding_to_review(tmp_path):
    (station := Station(tmp_path)).finding(0.9)
    station.frames(0.9)
    state = PageState(station.study)
    mark(state, 1, "confirmed")
    mark(state, 2, "dismissed")
    assert read_row(station.study)["to_review"] == state.row()["to_review"] == 0
    station.frames(0.6)
    state.refresh()
    assert (row := read_row(station.study)) == state.row()
    assert (row["state"], row["to_review"], row["newest_unreviewed"]["last_index"]) == ("recording", 1, 11)


@pytest.mark.parametrize("sample", FORMATS, ids=lambda path: path.stem)
def test_a_released_wards_study_is_listed_under_its_bed(sample, tmp_path):
    (folder := tmp_path / "left" / "20260101-000000-1").mkdir(parents=True)
    (tmp_path / ".lock").touch()
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.executescript(sample.read_text())
    assert (row := read_row(Study(folder))) == PageState(Study(folder)).row()
    bed = "bed-1" if sample.stem == "study-4" else "left"  # From that format on, a study records its own.
    assert (row["bed"], row["confirmed"], row["finding_count"] > 0) == (bed, True, True)


def test_a_row_is_read_again_only_if_its_study_has_changed_or_was_recording(tmp_path, monkeypatch):
    study, running, read = stored(tmp_path / "ended"), Station(tmp_path / "running"), []
    monkeypatch.setattr(worklist, "read_row", lambda study: read.append(study.path.parent.name) or read_row(study))
    (rows := worklist.Worklist(tmp_path)).refresh({})
    running.study.close()
    rows.refresh({})
    assert (sorted(read), rows.rows()[0]["state"]) == (["ended", "running", "running"], "interrupted")
    mark(PageState(study), 1, "dismissed")
    shutil.rmtree(tmp_path / "running")
    rows.refresh({})
    assert [row["to_review"] for row in rows.rows()] == [0]


def test_joined_studies_are_one_row_and_a_damaged_one_or_a_copy_hides_no_other(tmp_path):
    stored(tmp_path / "a/1", 0, title="Ann Lee")
    stored(tmp_path / "b/1", 0, title="Bob Lee")
    stored(tmp_path / "a/2", title="Ann Lee", after="1", same=True)
    stored(tmp_path / "a/3", 0, title="Cy", after="2")
    assert listed(tmp_path) == [["a/3"], ["a/1", "a/2"], ["b/1"]]
    assert listed(tmp_path, "LEE ann") == listed(tmp_path, waiting=True) == [["a/1", "a/2"]]
    shutil.copytree(tmp_path / "b/1", tmp_path / "copy")
    (tmp_path / "a/1/study.db").write_text("junk")
    with served(tmp_path) as url:
        eventually(lambda: json.loads(ask(f"{url}studies/state")[1])["unread"] == 0)
        rows = [row for (row,) in json.loads(ask(f"{url}studies/state")[1])["examinations"]]
    problems = {row["folder"]: row["problem"] for row in rows if "study" not in row}
    assert (len(rows), "damaged" in problems["a/1"], "a copy of b/1" in problems["copy"]) == (5, True, True)


def test_a_patient_is_confirmed_only_by_a_whole_answer(tmp_path):
    begun, study = stored(tmp_path / "1", title="Ann"), stored(tmp_path / "2", confirmed=False, after="1")
    with served(tmp_path) as url:
        wrong = [{"title": " "}, {"same": False}, {"same": True, "title": "Bob"}, {"title": "x" * 201}]
        assert [ask(f"{url}studies/{study.id}/patient", body)[0] for body in wrong] == [409, 409, 400, 400]
        assert ask(f"{url}studies/{begun.id}/patient", {"same": True})[0] == 409
        assert not study.patient().confirmed
        assert json.loads(ask(f"{url}studies/{study.id}/patient", {"same": True})[1])["title"] == "Ann"


def test_a_backup_does_not_displace_the_study_in_its_beds_folder(tmp_path):
    study = stored(tmp_path / "left" / "one", title="Ann")
    study.store_patient(Patient(title="Ann", bed="left"))
    shutil.copytree(tmp_path / "left" / "one", tmp_path / "backup")
    (worklist := Worklist(tmp_path)).refresh({})
    assert worklist.folder_of(study.id) == tmp_path / "left" / "one"
    assert [row["folder"] for row in worklist.rows() if "problem" in row] == ["backup"]


def test_an_address_never_serves_the_study_that_has_taken_its_folder(tmp_path):
    first = stored(tmp_path / "study", title="Ann")
    with served(tmp_path) as url:
        assert "Ann" in ask(f"{url}studies/{first.id}/report.html")[1]
        assert ask(f"{url}studies/{first.id}/state")[0] == 200
        shutil.rmtree(tmp_path / "study")
        second = stored(tmp_path / "study", title="Bob")
        assert (
            ask(f"{url}studies/{first.id}/changes", {"study": first.id, "change": change("note", 1, "Ann's")})[0] == 404
        )
        assert {ask(f"{url}studies/{first.id}/{path}")[0] for path in ("state", "report.html")} == {404}
    assert not marks_of(second)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_only_a_few_stored_studies_stay_in_memory(tmp_path, monkeypatch, no_collector):
    studies, alive = [stored(tmp_path / str(number)) for number in range(8)], weakref.WeakSet()
    opening = PageState.__init__
    monkeypatch.setattr(PageState, "__init__", lambda state, *a, **k: alive.add(state) or opening(state, *a, **k))
    monkeypatch.setattr(routes.StudyPage, "open_tabs", lambda page: {})
    with served(tmp_path) as url:
        assert {ask(f"{url}studies/{study.id}/state")[0] for study in studies} == {200}
        eventually(lambda: len(alive) == study_site.KEPT)


def test_a_runs_state_does_not_keep_its_monitor(bundle, video, tmp_path):
    with Monitor(bundle, Source(video), tmp_path / "study", realtime=False) as monitor:
        state, run = PageState.following(monitor), weakref.ref(monitor)
        list(monitor.events())
    del monitor
    eventually(lambda: gc.collect() >= 0 and run() is None)
    mark(state, 1, "confirmed")
    assert state.state(0)["outside_mask"] is not None


def test_a_tab_stays_with_its_study_and_its_note_while_another_is_served_on_its_port(page, tmp_path, monkeypatch):
    monkeypatch.setattr(study_site.StudySite, "warnings", lambda site: ["the disk is filling"])
    first, second = Station(tmp_path / "first"), Station(tmp_path / "second")
    for station, title in ((first, "Ann"), (second, "Bob")):
        station.finding(0.9)
        station.study.store_patient(Patient(title=title))
    page.goto(f"{first.serve()}#finding=1")
    expect(page.locator("#warnings")).to_have_text("⚠ the disk is filling")
    look(page)
    page.get_by_label("Note").fill("deep")
    first.stop()
    second.access = first.access
    second.serve()
    expect(page.locator("#headline")).to_contain_text("STUDY NOT SERVED")
    page.keyboard.type(", and wide\nd")
    expect(page.locator("#problem")).to_contain_text("NOT saved")
    expect(page.locator("#title")).to_have_text("Ann")
    second.stop()
    first.serve()
    expect(page.locator("#saved")).to_have_text("All marks saved")
    first.stop()
    assert (first.marks(), second.marks()) == ({1: ("dismissed", "deep, and wide")}, {})


def test_review_gives_a_folders_worklist(page, launch, video, tmp_path):
    (folder := tmp_path / "studies").mkdir()
    assert "not a study" in hanet("review", folder, status=2).stderr
    stored(folder / "one", 2, title="Ann")
    assert "belongs to one study" in hanet("review", folder, "--recording", video, status=2).stderr
    token = "0123456789abcdef"
    page.goto(f"{launch('review', folder, '--port', 0, '--token', token).url()}?token={token}")
    expect(page.locator("#studies li")).to_contain_text("2 of 2 to review")
    page.get_by_role("link", name="Ann").click()
    expect(page).to_have_title("Ann: Review")
