"""What earlier formats stored must open, whole. The files beside this were written from the synthetic study."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from tools import hanet_events, hanet_json, snapshot

from hanet.edge import Bundle, Study
from hanet.edge.study.database import FORMAT_VERSION, Mark

HERE = Path(__file__).parent


def restored(version, tmp_path):
    (tmp_path / "study").mkdir()
    with closing(sqlite3.connect(tmp_path / "study" / "study.db")) as database:
        database.executescript("PRAGMA journal_mode = WAL;" + (HERE / f"study-{version}.sql").read_text())
    return tmp_path / "study"


@pytest.fixture
def old_study(tmp_path):
    return restored(1, tmp_path)


def test_a_study_of_format_1_is_read_without_being_changed(old_study, tmp_path):
    before = snapshot(old_study)
    facts = hanet_json("report", old_study, "--out", tmp_path / "report")
    assert (facts["title"], facts["frames"], facts["complete"]) == ("Synthetic, format 1", 18, True)
    assert [(finding["first_index"], finding["last_index"]) for finding in facts["findings"]] == [(7, 11)]
    assert Study(old_study).key_frame(1)[1].shape == (20, 20)
    assert snapshot(old_study) == before


@pytest.mark.parametrize("write", ["mark", "resume"])
def test_a_study_of_format_1_is_migrated_when_it_is_written_to(write, old_study, bundle, video):
    events, key_frame = list(Study(old_study).events()), Study(old_study).key_frame(1)[0]
    if write == "mark":
        Study(old_study).store_mark(mark := Mark(1, 9, "confirmed", "", ""))
        assert Study(old_study).marks() == {1: mark}
    else:
        assert (
            hanet_events("scan", bundle.path, video, "--out", old_study, "--resume", "--allow-change", status=3)[1][
                "index"
            ]
            == 18
        )
    assert (list(Study(old_study).events())[: len(events)], Study(old_study).key_frame(1)[0]) == (events, key_frame)
    with closing(sqlite3.connect(old_study / "study.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)


def test_a_study_of_format_2_keeps_its_marks_but_for_one_that_came_before_a_flag(tmp_path):
    folder = restored(2, tmp_path)
    before = snapshot(folder)
    findings = hanet_json("report", folder, "--out", tmp_path / "report")["findings"]
    assert [(f["mark"], f["mark_lapsed"], f["note"]) for f in findings] == [("confirmed", False, "seen")]
    assert snapshot(folder) == before
    Study(folder).store_mark(Mark(1, findings[0]["peak_index"], "dismissed", "", "2000-01-01T00:00:00.000+00:00"))
    assert hanet_json("report", folder)["findings"][0]["mark_lapsed"]


def test_a_study_of_format_3_opens_whole(tmp_path):
    folder = restored(3, tmp_path)
    facts = hanet_json("report", folder)
    assert (facts["frames"], facts["complete"], facts["findings"][0]["mark"]) == (14, True, "confirmed")
    assert Study(folder).marks()[1].last_index == facts["findings"][0]["last_index"]


def test_a_reviewed_study_of_format_3_keeps_its_frames_history_and_landmarks(tmp_path):
    folder = restored("3-reviewed", tmp_path)
    facts = hanet_json("report", folder)
    marks = {finding["peak_index"]: (finding["mark"], finding["note"]) for finding in facts["findings"]}
    assert marks == {2: (None, "seen"), 3: ("confirmed", "")}
    assert (len(facts["history"]), facts["transit_s"]) == (6, {"small_bowel": 1.5})
    assert [Study(folder).picture(index)[1] is not None for index in range(4)] == [False, True, True, False]


def test_a_study_of_format_4_keeps_its_patient(tmp_path):
    study = Study(restored(4, tmp_path))
    assert (study.title, study.patient().bed, study.patient().confirmed) == ("Synthetic, format 4", "bed-1", True)
    assert (hanet_json("report", tmp_path / "study")["frames"], study.break_s()) == (14, float("inf"))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_manifest_is_read_whole(version, tmp_path):
    stored = json.loads(Path(shutil.copy(HERE / f"manifest-{version}.json", tmp_path / "manifest.json")).read_text())
    assert stored["format_version"] == version
    assert Bundle(tmp_path).manifest.model_dump(mode="json", exclude_unset=True) == stored
