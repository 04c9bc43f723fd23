"""A report is one patient's, covers the whole examination, and gives no date that it does not know."""

import errno
import json
import os

import pydicom
import pytest
from station import START, Station, mark
from tools import hanet, hanet_json, snapshot

from hanet.edge.report.pictures import decode_jpeg
from hanet.edge.report.writing import UNSET_CLOCK
from hanet.edge.study.changes import LandmarkChange, store_change
from hanet.edge.study.database import Patient, Study, entries
from hanet.edge.study.patient import UNCONFIRMED, confirm
from hanet.edge.web.page_state import PageState

DICOM = "--dicom", "--patient-id", "1"
NOON = "2026-03-04T12:00:00.000+00:00"


@pytest.fixture
def examined(tmp_path, monkeypatch):
    """Makes a study of 5 s at the time `utc`, with one confirmed finding at frame `peak`."""

    def make(name, utc=NOON, peak=0, live=True, **patient):
        with monkeypatch.context() as patched:
            patched.setattr("hanet.edge.study.database.utc_now", lambda: utc)
            patched.setattr("station.START", START.model_copy(update={"live": live}))
            station = Station(tmp_path / name)
            station.finding(*[0.6] * peak, 0.9)
            station.end()
        station.study.store_patient(Patient(**patient))
        mark(PageState(station.study), 1, "confirmed", f"in {name}")
        return tmp_path / name

    return make


@pytest.mark.parametrize("lost", [[], ["json"], ["html"], ["json", "html"], ["json", "html", "csv"]], ids=" ".join)
def test_no_part_of_another_studys_report_is_replaced_or_joined(lost, examined, tmp_path):
    hanet("report", examined("a"), *DICOM, "--out", out := tmp_path / "out")
    for suffix in lost:
        (out / f"report.{suffix}").unlink()
    before, other = snapshot(out), examined("b", "2026-03-05T12:00:00.000+00:00")
    assert "another study's report" in hanet("report", other, "--out", out, status=2).stderr
    assert snapshot(out) == before


def test_a_report_is_replaced_whole_or_not_at_all(examined, tmp_path, monkeypatch):
    command = "report", (study := examined("a")), "--out", (out := tmp_path / "out")
    hanet(*command, *DICOM)
    mark(PageState(Study(study)), 1, "dismissed")
    before = snapshot(tmp_path)
    for room in range(5):  # The page, the CSV, the structured report, the list of those, and the JSON.

        def fsync(_, left=iter(range(room))):  # noqa: B008
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patched:
            patched.setattr(os, "fsync", fsync)
            assert "No space left" in hanet(*command, *DICOM, status=2).stderr
        assert snapshot(tmp_path) == before
    hanet(*command)
    assert sorted(path.name for path in out.iterdir()) == ["report.csv", "report.html", "report.json"]


def test_an_unconfirmed_patient_is_in_every_file_and_gets_no_dicom(examined):
    study = examined("a", confirmed=False, bed="bed-1")
    before = snapshot(study)
    assert "not confirmed" in hanet("report", study, *DICOM, status=2).stderr
    assert snapshot(study) == before
    assert hanet_json("report", study)["patient_confirmed"] is False
    page = (study / "report.html").read_text()
    assert ("(PATIENT NOT CONFIRMED)</title>" in page, "Bed bed-1" in page, "banner pass" in page) == (
        True,
        True,
        False,
    )
    assert UNCONFIRMED in (study / "report.csv").read_text()


def two_parts(examined, later_utc):
    first, later = examined("a", title="Jo"), examined("b", later_utc, 2, confirmed=False, after="a")
    confirm(Study(later), same=True)
    for folder, landmark in ((first, "duodenal"), (later, "caecal")):
        store_change(Study(folder), LandmarkChange(key=landmark, made=1, subject=landmark, value=4))
    return first, later


def test_joined_studies_are_reported_as_one_examination_with_the_break_as_a_gap(examined):
    first, later = two_parts(examined, "2026-03-04T12:10:00.000+00:00")
    one, facts = (hanet_json("report", folder, *DICOM) for folder in (first, later))
    assert (facts["title"], facts["frames"], facts["duration_s"], facts["complete"]) == ("Jo", 20, 610, False)
    assert [(f["part"], f["id"], f["first_time_s"], f["note"]) for f in facts["findings"]] == [
        (1, 1, 0, "in a"),
        (2, 1, 605, "in b"),
    ]
    assert [(gap["kind"], gap["from_s"], gap["to_s"]) for gap in facts["gaps"]] == [("break", 5, 605)]
    assert facts["transit_s"] == {"small_bowel": 605}
    assert "Finding 1 of part 2: CONFIRMED" in (later / "report.html").read_text()
    objects = [pydicom.dcmread(file) for file in facts["dicom"]]
    assert objects == [pydicom.dcmread(file) for file in one["dicom"]]
    assert (objects[1].pixel_array == decode_jpeg(Study(later).key_frame(1)[0])).all()
    confirm(Study(later), same=False, title="Al")
    for folder in (first, later):
        hanet("report", folder)
        (finding,) = json.loads((folder / "report.json").read_text())["findings"]
        assert finding["note"] == f"in {folder.name}"


def test_a_break_of_unknown_length_gives_no_transit_time(examined):
    facts = hanet_json("report", two_parts(examined, "1970-01-01T00:01:00.000+00:00")[0])
    assert (facts["duration_s"], facts["transit_s"], facts["findings"][1]["place"]) == (10, {}, "small bowel")
    assert "unknown length" in facts["gaps"][0]["reason"]


@pytest.mark.parametrize(
    ("utc", "live", "words", "dated"),
    [
        (NOON, True, "Examined on 2026-03-04", True),
        (NOON, False, "Scored on 2026-03-04", False),
        ("1970-01-01T00:01:00.000+00:00", True, "day of the examination is not known", False),
    ],
)
def test_the_day_of_the_examination_is_given_only_if_it_is_known(utc, live, words, dated, examined):
    facts = hanet_json("report", study := examined("a", utc, live=live), *DICOM)
    assert words in (study / "report.html").read_text()
    assert (UNSET_CLOCK in facts["warnings"]) == utc.startswith("1970")
    assert pydicom.dcmread(facts["dicom"][-1]).StudyDate[:6] == ("202603" if dated else "")
    facts = hanet_json("report", study, *DICOM, "--study-date", "2025-12-31")
    assert {pydicom.dcmread(file).StudyDate for file in facts["dicom"]} == {"20251231"}


@pytest.mark.parametrize(
    ("runs", "said"),
    [
        ([[]], "Not recorded."),
        ([["ulcer", "bleeding"], ["bleeding", "ulcer"]], "Ulcer, bleeding."),
        ([["ulcer"], ["ulcer", "<blood>"]], "Ulcer, &lt;blood&gt; <b>(on record for only PART of the study)</b>."),
    ],
)
def test_a_report_says_what_was_looked_for_in_only_a_part(runs, said, tmp_path, monkeypatch):
    first, *later = (START.model_copy(update={"classes": classes}) for classes in runs)
    monkeypatch.setattr("station.START", first)
    (station := Station(tmp_path / "study")).frames(0.1)
    for start in later:
        station.record(entries([start]))
        station.frames(0.1)
    station.end()
    hanet("report", tmp_path / "study")
    assert f"<th>Looked for</th><td>{said}</td>" in (tmp_path / "study" / "report.html").read_text()
