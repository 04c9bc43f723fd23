"""What earlier formats stored must open, whole. The files beside this were written from the synthetic study."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import ANY

import pytest
from station import change, decision, marks_of, store
from tools import hanet_events, hanet_json, snapshot

from hanet.edge import Bundle, HanetError, Study
from hanet.edge.bundle.signature import check_signature
from hanet.edge.study.changes import Review
from hanet.edge.study.formats import FORMAT_VERSION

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
        store(Study(old_study), decision(Study(old_study), 1, "confirmed"))
        assert marks_of(Study(old_study)) == {1: ("confirmed", "")}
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
    with closing(sqlite3.connect(folder / "study.db")) as database, database:
        database.execute("INSERT INTO marks SELECT NULL, 1, frame_index, 'dismissed', '', '2000-01-01' FROM marks")
    assert hanet_json("report", folder)["findings"][0]["mark_lapsed"]


def test_a_study_of_format_3_opens_whole(tmp_path):
    folder = restored(3, tmp_path)
    facts = hanet_json("report", folder)
    assert (facts["frames"], facts["complete"], facts["findings"][0]["mark"]) == (14, True, "confirmed")
    assert Review.read(Study(folder)).marks[1][0].last_index == facts["findings"][0]["last_index"]


def test_a_reviewed_study_of_format_3_keeps_its_frames_history_and_landmarks(tmp_path):
    folder = restored("3-reviewed", tmp_path)
    facts = hanet_json("report", folder)
    marks = {finding["peak_index"]: (finding["mark"], finding["note"]) for finding in facts["findings"]}
    assert marks == {2: (None, "seen"), 3: ("confirmed", "")}
    assert (len(facts["history"]), facts["transit_s"]) == (6, {"small_bowel": 1.5})
    assert [Study(folder).picture(index)[1] is not None for index in range(4)] == [False, True, True, False]


def test_marks_that_are_older_than_the_history_begin_it_and_a_readers_finding_keeps_its_note(tmp_path):
    folder = restored("3-reviewed", tmp_path)
    noted = change("note", 100_000_003, "missed")
    with closing(sqlite3.connect(folder / "study.db")) as database, database:
        database.execute("INSERT INTO marks VALUES (0, 1, 2, 'confirmed', 'old', '2020-01-01', 2)")
        row = noted["key"], noted["made"], json.dumps(noted)
        database.execute("INSERT INTO changes VALUES (NULL, ?, '', 'note', '100000003', ?, ?)", row)
    facts = hanet_json("report", folder)
    assert [(each["value"], each["utc"]) for each in facts["history"][:2]] == [
        ("confirmed", "2020-01-01"),
        ("old", "2020-01-01"),
    ]
    assert [(each["id"], each["origin"], each["mark"], each["note"]) for each in facts["findings"]] == [
        (1, "model", None, "seen"),
        ("frame-3", "reader", "confirmed", "missed"),
    ]


@pytest.mark.parametrize("version", [1, 2, 3, "3-reviewed"])
def test_a_migrated_study_holds_what_it_held_before(version, tmp_path):
    study = Study(restored(version, tmp_path))
    history, pictures = Review.read(study).history, [(study.picture(index) or [0])[0] for index in range(20)]
    store(study, change("conclusion", "study", "normal"))
    assert Review.read(study).history[:-1] == history
    assert [(study.picture(index) or [0])[0] for index in range(20)] == pictures
    tables = "SELECT name FROM sqlite_master ORDER BY name"
    with study.reading() as migrated, Study.create(tmp_path / "new").reading() as new:
        assert migrated.execute(tables).fetchall() == new.execute(tables).fetchall()


def test_a_study_of_format_4_keeps_its_patient(tmp_path):
    study = Study(restored(4, tmp_path))
    assert (study.title, study.patient().bed, study.patient().confirmed) == ("Synthetic, format 4", "bed-1", True)
    assert (hanet_json("report", tmp_path / "study")["frames"], study.break_s()) == (14, float("inf"))
    assert marks_of(study) == {1: ("confirmed", "seen"), "frame-2": ("ulcer", "missed")}
    assert Review.read(study).conclusion[0].value == "One ulcer."


@pytest.mark.parametrize(("first_frame", "gaps"), [(18, []), (0, ["resumed"])])
def test_a_resumed_run_of_format_1_left_a_gap_unless_it_passed_over_frames(first_frame, gaps, old_study):
    again = "INSERT INTO events SELECT NULL, utc, type, json_set(json, '$.first_frame', ?) FROM events WHERE id = 1"
    with closing(sqlite3.connect(old_study / "study.db")) as database, database:
        database.execute(again, (first_frame,))
    assert [gap["kind"] for gap in hanet_json("report", old_study)["gaps"]] == gaps
    assert not any(event.checksums for event in Study(old_study).events() if event.type == "start")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_manifest_is_read_whole(version, tmp_path):
    text = Path(shutil.copy(HERE / f"manifest-{version}.json", tmp_path / "manifest.json")).read_text()
    before = snapshot(tmp_path)
    for old, new in {"margin_error": "log_odds_error", "cuts": "limits", "doubt": "guard_band"}.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    stored, read = json.loads(text), Bundle(tmp_path).manifest.model_dump(mode="json", exclude_unset=True)
    assert stored["format_version"] == version
    if version < 3:
        stored["verdicts"][0] |= {"seal": ANY, "sealed_by_gate": False}
    assert (read, snapshot(tmp_path)) == (stored | {"format_version": 4}, before)


@pytest.mark.parametrize(("version", "upheld"), [(1, True), (2, True), (3, False), (4, True)])
def test_only_a_verdict_from_before_there_were_seals_is_upheld_without_one(version, upheld, tmp_path):
    shutil.copy(HERE / f"manifest-{version}.json", tmp_path / "manifest.json")
    Bundle(tmp_path).store_split({})
    manifest = Bundle(tmp_path).manifest
    assert [(manifest.upholds(each), each.sealed_by_gate) for each in manifest.verdicts] == [(upheld, version > 2)]


@pytest.fixture
def signed(tmp_path):
    """Signed, and its verdict sealed, by the release that wrote format 3. Each graph's file holds just its name."""
    folder = shutil.copytree(HERE / "signed-3", tmp_path / "bundle")
    for precision in ("fp32", "fp16", "int8"):
        (folder / f"{precision}.onnx").write_text(precision)
    return folder


def test_a_signature_and_a_seal_of_format_3_hold_before_and_after_a_device_writes(signed):
    for version in (3, 4):
        before, bundle = snapshot(signed), Bundle(signed)
        assert json.loads((signed / "manifest.json").read_text())["format_version"] == version
        check_signature(bundle, HERE / "signed-3.pub")
        (verdict,) = bundle.manifest.verdicts
        assert (bundle.manifest.upholds(verdict), verdict.sealed_by_gate, snapshot(signed)) == (True, True, before)
        bundle.store_split({})
    assert (signed / "signed.json").read_bytes() == (HERE / "signed-3/signed.json").read_bytes()


def test_an_edit_of_a_signed_bundle_of_format_3_is_noticed(signed):
    edit(signed / "manifest.json", '"doubt": 0.5', '"doubt": 0.1')
    edit(signed / "manifest.json", '"speedup": 1.12', '"speedup": 9')
    bundle = Bundle(signed)
    assert not bundle.manifest.upholds(bundle.manifest.verdicts[0])
    with pytest.raises(HanetError, match=r"since it was signed, in prefilter\.limits\.guard_band"):
        check_signature(bundle, HERE / "signed-3.pub")
