"""What leaves the device when it is asked to: DICOM objects, notifications and signs of life."""

import json
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pydicom
import pytest
from live import ask, free_port, server
from media import PATIENT, write_dicom
from pydicom.uid import JPEGLosslessSV1
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.sop_class import SecondaryCaptureImageStorage
from station import START, Station, frame, mark
from tools import hanet, hanet_events, hanet_json, snapshot, some_frames

from hanet.edge import FaultEvent, HanetError, Study
from hanet.edge.hospital.archive import Archive
from hanet.edge.hospital.metrics import Metrics
from hanet.edge.hospital.notifier import Notifier
from hanet.edge.report.pictures import decode_jpeg
from hanet.edge.sources import Source
from hanet.edge.study.database import entries
from hanet.edge.web.page_state import PageState

NAMED = "--patient-id", "P-1", "--patient-name", "Prüfung^名", "--birth-date", "1970-12-31", "--sex", "female"


@pytest.fixture
def reviewed(tmp_path):
    station = Station(tmp_path / "study")
    for score in (0.6, 0.7, 0.8):
        station.finding(score)
    station.end()
    mark(PageState(station.study), 1, "confirmed", "tief, größer \\ als 5 mm")
    mark(PageState(station.study), 2, "dismissed")
    return tmp_path / "study"


def test_the_confirmed_key_frames_and_a_report_are_written_under_the_given_patient(reviewed):
    files = hanet_json("report", reviewed, "--dicom", *NAMED, "--study-uid", "1.2.3")["dicom"]
    image, report = map(pydicom.dcmread, files)
    for each in (image, report):
        fields = each.PatientID, each.PatientName, each.PatientBirthDate, each.PatientSex, each.StudyInstanceUID
        assert fields == ("P-1", "Prüfung^名", "19701231", "F", "1.2.3")
    assert (image.pixel_array == decode_jpeg(Study(reviewed).key_frame(1)[0])).all()
    assert image.BurnedInAnnotation == "YES"
    summary, (words, picture) = report.ContentSequence[0], report.ContentSequence[1].ContentSequence
    assert ("1 confirmed, 1 dismissed, 1 not reviewed" in summary.TextValue, report.CompletionFlag) == (True, "PARTIAL")
    assert words.TextValue.endswith("note: tief, größer \\ als 5 mm")
    assert picture.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == image.SOPInstanceUID
    mark(PageState(Study(reviewed)), 1, "dismissed")
    (empty,) = hanet_json("report", reviewed, "--dicom", *NAMED)["dicom"]
    assert list((reviewed / "report-dicom").iterdir()) == [Path(empty)]
    assert pydicom.dcmread(empty).SOPInstanceUID != report.SOPInstanceUID


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dicom3tools is not installed")
@pytest.mark.parametrize("decision", ["confirmed", None])
def test_dciodvfy_finds_no_error(decision, reviewed):
    hanet("report", reviewed, "--dicom", *NAMED)
    mark(PageState(Study(reviewed)), 1, decision, "corrected")
    for file in hanet_json("report", reviewed, "--dicom", *NAMED)["dicom"]:
        checked = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace", check=False)
        assert (checked.returncode, "Error" in checked.stderr) == (0, False), checked.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--dicom"], "give --patient-id"),
        (["--patient-id", "1"], "go with --dicom"),
        (["--dicom", "--patient-id", "a\\b"], "up to 64"),
        (["--dicom", "--patient-id", "1", "--birth-date", "01/02/1970"], "the year first"),
        (["--dicom", "--patient-id", "1", "--study-uid", "1.02"], "joined by dots"),
        (["--send", "archive", "--patient-id", "1"], "HOST:PORT"),
        (["--dicom", "--patient-id", "1", "--study-date", "2025-02-30"], "the year first"),
        (["--dicom", "--patient-id", "1", "--no-tls"], "go with --send"),
        (["--send", "127.0.0.1:1", "--no-tls", "--ca", __file__], "contradicts"),
        (["--send", "127.0.0.1:1", "--ca", __file__], "not a certificate"),
        (["--send", "127.0.0.1:1", "--cert", __file__], "go together"),
    ],
)
def test_bad_identifiers_are_refused_before_anything_is_written(options, cause, reviewed):
    before = snapshot(reviewed)
    assert cause in hanet("report", reviewed, *options, status=2).stderr
    assert snapshot(reviewed) == before


def test_a_dicom_source_gives_its_patient_and_no_other_can_take_its_place(bundle, tmp_path):
    source, study = write_dicom(tmp_path / "a.dcm", some_frames(2)), tmp_path / "study"
    hanet("scan", bundle.path, source, "--out", study)

    def patient(*options):
        report = pydicom.dcmread(hanet_json("report", study, "--dicom", *options)["dicom"][-1])
        return report.PatientID, report.StudyInstanceUID

    assert patient() == (PATIENT, "1.2.3")
    assert "which patient" in hanet("report", study, "--dicom", "--patient-id", "2", status=2).stderr
    source.rename(tmp_path / "moved.dcm")
    write_dicom(source, some_frames(2), PatientID="2")
    assert "no longer at" in hanet("report", study, "--dicom", "--patient-id", "2", status=2).stderr
    assert "not the DICOM source" in hanet("report", study, "--dicom", "--source", source, status=2).stderr
    assert patient("--source", tmp_path / "moved.dcm") == (PATIENT, "1.2.3")
    hanet("scan", bundle.path, source, tmp_path / "moved.dcm", "--out", tmp_path / "both")
    assert "two patients" in hanet("report", tmp_path / "both", "--dicom", status=2).stderr


def test_no_option_replaces_a_field_of_a_dicom_source_and_its_issuer_is_kept(tmp_path, monkeypatch):
    fields = {"PatientName": "Doe^Jo", "PatientBirthDate": "19700101", "PatientSex": "F", "AccessionNumber": "7"}
    fields |= {"IssuerOfPatientID": "North", "StudyDate": "20240229"}
    source = Source(write_dicom(tmp_path / "a.dcm", some_frames(2), **fields))
    monkeypatch.setattr("station.START", START.model_copy(update={"dicom": source.dicom_origin}))
    Station(tmp_path / "study").end()
    command = "report", tmp_path / "study", "--dicom"
    others = {"--patient-name": "Doe^Al", "--birth-date": "1970-01-02", "--sex": "M", "--accession": "8"}
    for option, value in (others | {"--issuer": "South", "--study-date": "2024-03-01", "--study-uid": "1.2.4"}).items():
        assert f"{option} is not that of the DICOM source" in hanet(*command, option, value, status=2).stderr
    report = pydicom.dcmread(
        hanet_json(*command, "--patient-name", "DOE^JO^", "--birth-date", "1970-01-01")["dicom"][-1]
    )
    assert {name: report.get(name) for name in fields} == fields


def test_a_folder_of_two_patients_dicom_is_refused_even_under_one_study_uid(tmp_path):
    for patient in "ab":
        write_dicom(tmp_path / f"{patient}.dcm", some_frames(2), PatientID=patient)
    with pytest.raises(HanetError, match="of 2 patients"):
        Source(tmp_path)


@pytest.mark.skipif(pydicom.pixels.get_decoder(JPEGLosslessSV1).is_available, reason="a plug-in is installed")
def test_the_plug_in_that_a_compression_needs_is_named(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", some_frames(2), syntax=JPEGLosslessSV1, fragments=[b"\xff\xd8"] * 2)
    assert ["pylibjpeg-libjpeg" in capture.reason for capture in Source(path).captures()] == [True, True]


def test_the_same_content_is_the_same_bytes_and_a_correction_names_the_reports_before_it(reviewed, tmp_path):
    def written(*options):
        files = hanet_json("report", reviewed, "--dicom", *options)["dicom"]
        return [Path(file).read_bytes() for file in files], pydicom.dcmread(files[-1])

    def replaced(report):
        series = (study.ReferencedSeriesSequence[0] for study in report.get("PredecessorDocumentsSequence", []))
        return [each.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for each in series]

    files, first = written(*NAMED)
    assert (written(*NAMED)[0], replaced(first)) == (files, [])
    (reviewed / "dicom-reports.json").unlink()  # As an earlier release left it.
    mark(PageState(Study(reviewed)), 1, "confirmed", "corrected")
    corrected, second = written(*NAMED)
    assert (corrected[0], replaced(second)) == (files[0], [first.SOPInstanceUID])
    assert written(*NAMED, "--out", tmp_path / "elsewhere")[0] == corrected
    hanet("report", reviewed)
    mark(PageState(Study(reviewed)), 1, "dismissed")
    assert replaced(written(*NAMED)[1]) == [first.SOPInstanceUID, second.SOPInstanceUID]
    assert replaced(written("--patient-id", "another")[1]) == []
    assert "P-1" not in (reviewed / "dicom-reports.json").read_text()


@pytest.fixture
def archive(reviewed):
    """Starts one that answers with `statuses` and then with success. Gives the command that sends to it."""
    made = AE()

    def start(*statuses, contexts=AllStoragePresentationContexts, tls=None):
        def store(event):
            start.stored.append(event.request.AffectedSOPClassUID)
            answer = pydicom.Dataset()
            answer.update({"Status": next(left, 0), "ErrorComment": "its own words"})
            return answer

        left, made.supported_contexts, handlers = iter(statuses), contexts, [(evt.EVT_C_STORE, store)]
        listening = made.start_server(("127.0.0.1", 0), block=False, ssl_context=tls, evt_handlers=handlers)
        return "report", reviewed, *NAMED, "--send", f"127.0.0.1:{listening.server_address[1]}"

    start.stored, start.stop = [], made.shutdown
    yield start
    made.shutdown()


def test_an_archive_that_fails_or_is_absent_is_named_and_the_files_are_kept(archive, reviewed):
    command = archive(0, 0, 0, 0xA700)
    assert hanet_json(*command)["sent"] == 2
    said = hanet(*command, status=1).stderr
    assert "stored 1 of 2 files, and then gave the status 0xa700 (Refused: Out of Resources: its own words)" in said
    archive.stop()
    assert "does not answer" in hanet(*command, status=1).stderr
    assert len(snapshot(reviewed / "report-dicom")) == 2


def test_an_archives_warnings_are_passed_on_with_its_comment(archive):
    command = archive(0xB000, 0, 0xB006, 0xB007)
    assert "0xb000 (Coercion of Data Elements: its own words)" in hanet(*command).stdout
    discarded, unlike = hanet_json(*command)["archive_warnings"]
    assert ("0xb006" in discarded, "report.dcm with the status 0xb007" in unlike) == (True, True)


def test_an_archive_that_takes_no_structured_report_still_gets_the_images(archive):
    said = hanet(*archive(contexts=[build_context(SecondaryCaptureImageStorage)]), status=1).stderr
    assert "stored 1 of 2 files, and does not take Comprehensive SR" in said
    assert archive.stored == [SecondaryCaptureImageStorage]


def test_another_host_gets_tls_unless_it_is_turned_off():
    def tls(address, off=False):
        return Archive(address, "A", "B", [None] * 3, off).tls

    assert (tls("archive:104").verify_mode, tls("archive:104").check_hostname) == (ssl.CERT_REQUIRED, True)
    assert [tls("archive:104", off=True), tls("127.0.0.1:104"), tls("[::1]:104")] == [None] * 3


def test_tls_checks_the_archives_name_and_presents_this_devices_certificate(archive, keys):
    cert, key = keys / "other.crt", keys / "other.key"
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    (*command, address), own = archive(tls=tls), ("--cert", cert, "--key", key)
    assert "is not trusted (self" in hanet(*command, address, *own, status=1).stderr
    misnamed = address.replace("127.0.0.1", "localhost")
    assert "not valid for 'localhost'" in hanet(*command, misnamed, "--ca", cert, *own, status=1).stderr
    assert "may want --cert" in hanet(*command, address, "--ca", cert, status=1).stderr
    assert archive.stored == []
    assert hanet_json(*command, address, "--ca", cert, *own)["sent"] == len(archive.stored) == 2


@pytest.mark.skipif(not shutil.which("Orthanc"), reason="Orthanc is not installed")
def test_orthanc_stores_them_once_however_often_they_are_sent(reviewed, tmp_path):
    web, port = free_port(), free_port()
    settings = {"HttpPort": web, "DicomPort": port, "StorageDirectory": str(tmp_path), "IndexDirectory": str(tmp_path)}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings | {"Plugins": []}))
    with server("Orthanc", tmp_path / "orthanc.json", port=web):
        for _ in range(2):
            hanet("report", reviewed, *NAMED, "--send", f"127.0.0.1:{port}")
        counts = json.loads(ask(f"http://127.0.0.1:{web}/statistics")[1])
        (patient,) = json.loads(ask(f"http://127.0.0.1:{web}/patients?expand")[1])
    assert [counts[f"Count{kind}"] for kind in ("Studies", "Series", "Instances")] == [1, 2, 2]
    assert patient["MainDicomTags"]["PatientName"] == "Prüfung^名"


@pytest.fixture
def hook():
    """It answers with `statuses`, and then with 200, once `ready` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert made.ready.wait(60)
            made.heard.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(made.statuses.pop(0) if made.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.heard, made.statuses, made.ready = [], [], threading.Event()
        made.url = f"http://127.0.0.1:{made.server_port}/hook"
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def test_findings_are_posted_in_order_and_retried_without_a_name_or_a_picture(hook, bundle, video, tmp_path):
    hook.statuses.append(503)
    hook.ready.set()
    command = "scan", bundle.path, video, "--out", tmp_path / "study", "--title", "a name", "--notify"
    assert "expected an address" in hanet(*command, "ftp://x", status=2).stderr
    told = [event for event in hanet_events(*command, hook.url) if event["type"] == "finding"]
    refused, *posted = (message for _, message in hook.heard)
    assert refused == posted[0]
    assert [{name: message[name] for name in event} for message, event in zip(posted, told, strict=True)] == told
    assert set(posted[0]) - set(told[0]) == {"message_id", "utc", "study"}


def test_a_hook_that_hangs_holds_up_no_event_and_a_redirect_is_not_followed(hook):
    hook.statuses.append(307)
    fault, warnings = FaultEvent(kind="silent", state="began", message=""), []
    with Notifier(hook.url, warnings.append) as notifier:
        notifier.listener(study="s")(entries([fault, frame(0), fault]), None)
        assert not hook.heard
        hook.ready.set()
    assert not any("message" in message for _, message in hook.heard)  # It may name a file.
    assert ([path for path, _ in hook.heard], "1 notification did not reach" in warnings[-1]) == (["/hook"] * 2, True)


def test_the_watchdog_hears_nothing_once_every_bed_that_has_frames_is_stuck(monkeypatch):
    metrics, now = Metrics("bed"), [0]
    monkeypatch.setattr("hanet.edge.hospital.metrics.time", type("Time", (), {"monotonic": lambda: now[0]}))
    one, other = metrics.vitals("one"), metrics.vitals("other")
    assert not metrics.stuck()
    for vitals in (one, other):
        vitals.hear(entries([START, frame(0)]))
    now[0] = 6
    other.hear(entries([frame(1)]))
    assert (metrics.stuck(), metrics.health()["beds"]) == (False, {"one": ["not_scoring"], "other": []})
    other.hear(entries([FaultEvent(kind="source_lost", state="began", message="")]))
    assert metrics.stuck()
    one.hear(entries([FaultEvent(kind="silent", state="began", message="")]))
    assert not metrics.stuck()
