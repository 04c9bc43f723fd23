"""The report's first page, and its PDF."""

import html
import re

import pydicom
import pytest
from media import write_dicom
from pypdfium2 import PdfDocument
from station import FRAMES, START, Station, change, decision, store, stored
from tools import hanet, hanet_json

from hanet.edge import Progress, Source
from hanet.edge.report import writing as reports
from hanet.edge.study.database import Patient
from hanet.edge.study.patient import confirm

CONCLUSION = "Two <b>ulcers</b> & no stricture.\nRepeat in a year."
DICOM = "--dicom", "--patient-id", "1"


def sheets(pdf):
    return [" ".join(sheet.get_textpage().get_text_range().split()) for sheet in PdfDocument(pdf)]


def front(folder):
    page = (folder / "report.html").read_text().partition("<body>")[2].partition('id="appendix"')[0]
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


def test_one_page_holds_all_that_a_physician_needs_however_many_gaps_there_are(tmp_path):
    station = Station(tmp_path, live=False)
    for _ in range(30):
        station.frames(*[0.1] * 19)
        station.frames(0, status="dropped")
    for _ in range(5):
        station.finding(0.9)
    station.end()
    (study := station.study).store_patient(Patient(title="Jo Bloggs"))
    text = (CONCLUSION + " Mild erythema." * 200)[:1996] + " End"
    store(study, change("conclusion", "study", text, reviewer="Dr Ito"))
    store(study, *(decision(study, number, "confirmed") for number in (1, 2, 3, 4)))
    store(study, change("note", 1, "<i>deep</i>" + "\n" * 400 + "and wide"))
    store(study, *(change("landmark", *at) for at in (("gastric", 2), ("duodenal", 182), ("caecal", 642))))
    first, second, *_ = sheets(hanet_json("report", tmp_path, "--pdf")["pdf"])
    for words in (
        *("Patient Jo Bloggs", " ".join(text.split()), "By Dr Ito, 20", "Caecum Reached at 0:05:21.0"),
        *("Gastric transit 1 min 30 s", "Small-bowel transit 3 min 50 s", "30 gaps of 15 s in all (30 dropped)"),
        *("1 finding NOT REVIEWED", "INCOMPLETE", "Finding 1, frame 600", "Finding 4, frame 630"),
        "<i>deep</i> and wide",
    ):
        assert words in first
    assert ("Appendix" in first, "Finding 5" in first, "Appendix" in second) == (False, False, True)
    assert text in front(tmp_path)


def test_what_the_reader_has_not_recorded_does_not_read_as_no(tmp_path):
    store(stored(tmp_path, 2), change("conclusion", "study", "soon"), change("conclusion", "study", " \n"))
    facts = hanet_json("report", tmp_path)
    assert (facts["caecum_reached"], facts["conclusions"]) == (None, [])
    for words in ("Not recorded", "has written no conclusion", "Not known: no duodenal or caecal frame is marked"):
        assert words in front(tmp_path)


def test_each_parts_conclusion_is_in_the_page_the_json_and_a_new_version_of_the_dicom(tmp_path):
    first, later = stored(tmp_path / "a", 2, title="Jo"), stored(tmp_path / "b", 2, confirmed=False, after="a")
    confirm(later, same=True)
    before = pydicom.dcmread(hanet_json("report", tmp_path / "a", *DICOM)["dicom"][-1])
    store(first, change("conclusion", "study", CONCLUSION, reviewer="Dr Ito"))
    store(later, change("conclusion", "study", "Normal colon."))
    facts = hanet_json("report", tmp_path / "a", *DICOM)
    assert [(each["part"], each["text"]) for each in facts["conclusions"]] == [(1, CONCLUSION), (2, "Normal colon.")]
    assert re.search(r"Dr Ito.*part 1.*Normal colon.*an unnamed reader.*part 2", front(tmp_path / "a"), re.S)
    report = pydicom.dcmread(facts["dicom"][-1])
    said = [item.TextValue for item in report.ContentSequence if item.ConceptNameCodeSequence[0].CodeValue == "121077"]
    assert [text.splitlines()[:-1] for text in said] == [CONCLUSION.splitlines(), ["Normal colon."]]
    assert (report.InstanceNumber, report.SOPInstanceUID != before.SOPInstanceUID) == (2, True)


def test_a_dicom_sources_patient_is_on_the_page_alone_and_never_in_the_studys_folder(tmp_path, monkeypatch):
    source = write_dicom(
        tmp_path / "a.dcm", FRAMES[0], PatientName="Ito^Jo", PatientID="P7", PatientBirthDate="19701231"
    )
    monkeypatch.setattr("station.START", START.model_copy(update={"dicom": Source(source).dicom_origin}))
    stored(study := tmp_path / "study", 2)
    hanet("report", study)
    assert ("Ito" in front(study), "as with --out" in front(study)) == (False, True)
    said = hanet("report", study, "--json", "--out", out := tmp_path / "out").output
    assert "Ito, Jo; ID P7; born 1970-12-31" in front(out)
    assert "Ito" not in said + (out / "report.json").read_text() + (out / "report.csv").read_text()
    write_dicom(source, FRAMES[0], PatientName="Other^Al")
    hanet("report", study, "--out", out)
    assert ("Other" in front(out), "gives no patient" in front(out)) == (False, True)


def test_every_finding_is_in_the_pdf_and_its_progress_is_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "ILLUSTRATED_IN_PRINT", 2)
    study, steps = stored(tmp_path, 11), []
    store(study, *(decision(study, number, "confirmed") for number in (1, 2, 3)), decision(study, 4, "dismissed"))

    class Counting(Progress):
        def track(self, items, label, total=None):
            for item in items:
                yield item
                steps.append(label)

    printed = sheets(reports.write_report(study, tmp_path / "report.html", pdf=True, progress=Counting())["pdf"])
    assert set(map(int, re.findall(r"Finding (\d+)", " ".join(printed)))) == set(range(1, 12))
    assert steps == ["Drawing the findings"] * 11 + ["Laying out the PDF's pages"] * len(printed)


@pytest.mark.parametrize("name", ["x.pdf", "x.PDF"])
def test_out_names_a_pdf_which_a_later_report_keeps_up_to_date(name, tmp_path):
    study, out = stored(tmp_path / "study", 0), tmp_path / "out" / name
    hanet("report", tmp_path / "study", "--out", out)
    assert {path.name for path in out.parent.iterdir()} == {name, "x.html", "x.csv", "x.json"}
    store(study, change("conclusion", "study", "Normal."))
    command = "report", tmp_path / "study", "--out", out.with_suffix(".html")
    assert name in hanet(*command, *DICOM).stdout
    assert "Normal." in sheets(out)[0]
    assert re.search(f"Removed.*{name}.*report.dcm", hanet(*command, "--no-pdf").stdout)
    out.write_text("signed")
    assert "never overwritten" in hanet("report", tmp_path / "study", "--out", out, status=2).stderr


@pytest.mark.parametrize("name", ["x.docx", "x.CSV", "x.dcm"])
def test_out_makes_no_folder_of_a_files_name(name, tmp_path):
    stored(tmp_path / "study", 0)
    assert f"names a {name[1:]} file" in hanet("report", tmp_path / "study", "--out", tmp_path / name, status=2).stderr
    assert not (tmp_path / name).exists()


def test_letters_that_no_font_has_are_named_in_the_terminal_and_in_the_pdf(tmp_path):
    study = stored(tmp_path, 0, title="Zoë Ångström")
    assert hanet_json("report", tmp_path, "--pdf")["pdf_warning"] is None
    store(study, change("conclusion", "study", "Normal \u0378"))  # Unicode has not assigned it.
    for said in (hanet("report", tmp_path).stdout, sheets(tmp_path / "report.pdf")[0]):
        assert "no font on this machine has U+0378, so" in said
        assert "Noto" in said
