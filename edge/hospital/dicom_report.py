"""A reviewed study as DICOM: each confirmed key frame as a secondary capture, and a structured report of them."""

import hashlib
import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from ..core.errors import HanetError, counted
from ..report.identity import Identity
from ..report.pictures import decode_jpeg
from ..report.words import author_in_words, caecum_in_words, incomplete_in_words
from ..sources.dicom import identifiers, identity_hash
from ..study.database import Study
from ..study.events import explain
from ..study.reading_time import clock_time, duration

_MAKER = "hanet-edge"
_UTF8 = "ISO_IR 192"
_TIMES = (
    *("InstanceCreationDate", "InstanceCreationTime", "ContentDate", "ContentTime"),
    *("DateOfSecondaryCapture", "TimeOfSecondaryCapture"),
)
_UNNAMED = "1.2"
"""An object's UID until its content is settled."""


class ReportVersion(BaseModel, frozen=True):
    """A structured report that a study has given, so that a corrected one can name those that it replaces."""

    identity: str
    """A hash of the patient and the DICOM study, since a study keeps no patient's field."""
    series_uid: str
    instance_uid: str
    content: str = ""
    """A hash of all but its time and its predecessors."""
    written: str = ""
    """As a DICOM date and time."""


_VERSIONS = TypeAdapter(list[ReportVersion])


def _uid(*parts: object) -> str:
    from pydicom.uid import generate_uid

    return str(generate_uid(entropy_srcs=[json.dumps(parts)]))


def _undated(dataset: Any) -> Any:
    for name in _TIMES:
        dataset.pop(name, None)
    for equipment in dataset.get("ContributingEquipmentSequence", []):
        equipment.pop("ContributionDateTime", None)
    return dataset


def _encoded(dataset: Any) -> bytes:
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _digest(dataset: Any) -> str:
    return hashlib.sha256(_encoded(dataset)).hexdigest()


def _named(dataset: Any) -> Any:
    """Its UID comes from all that it holds. An archive that is sent it twice keeps it once, and it never differs."""
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = _uid(_digest(dataset))
    return dataset


def _frame(finding: dict[str, Any]) -> str:
    return f"frame {finding['peak_index']}" + (f" of part {finding['part']}" if finding["part"] > 1 else "")


def _key_frame(jpeg: bytes, finding: dict[str, Any], identity: Identity, study: Study) -> Any:
    import highdicom

    image = highdicom.sc.SCImage(
        pixel_array=decode_jpeg(jpeg),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "F"),
        study_instance_uid=identity["StudyInstanceUID"],
        series_instance_uid=_uid("key frames", identity, study.id),
        series_number=901,
        sop_instance_uid=_UNNAMED,
        instance_number=finding["peak_index"] + 1,
        manufacturer=_MAKER,
        software_versions=version(_MAKER),
        series_description="Capsule endoscopy: confirmed key frames",
        specific_character_set=_UTF8,
    )
    image.update(identity | {"PatientOrientation": "", "Laterality": "", "Modality": "ES", "ConversionType": "WSD"})
    image.update({"LossyImageCompression": "01", "ImageComments": f"{finding['label']}, {_frame(finding)}"})
    # The mask takes away a frame's corners, but any text over the lit field stays, and nothing looks for it.
    image.BurnedInAnnotation = "YES"
    return _named(_undated(image))


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    marks = facts["marks"]
    yield f"{counted(facts['frames'], 'frame')} over {duration(facts['duration_s'])}."
    yield "Findings: {confirmed} confirmed, {dismissed} dismissed, {unreviewed} not reviewed.".format(**marks)
    if not facts["complete"]:
        yield incomplete_in_words(facts)
    if facts["unfamiliar_unflagged"]:
        yield f"{counted(facts['unfamiliar_unflagged'], 'frame')} unfamiliar to the model, so not known to be normal."
    yield f"Caecum: {caecum_in_words(facts)}."
    if not facts["conclusions"]:
        yield "The reader has written no conclusion."
    for organ, seconds in facts["transit_s"].items():
        yield f"The {organ.replace('_', ' ')} transit time is {duration(seconds)}."
    yield from (f"Warning: {explain(warning)}." for warning in facts["warnings"])
    yield f"{_MAKER} is a research and engineering tool, not a certified medical device."


def _finding(finding: dict[str, Any]) -> str:
    origin = "added by the reader" if finding["origin"] == "reader" else f"peak score {finding['peak_score']:.2f}"
    where = f"{clock_time(finding['first_time_s'])}, {_frame(finding)}"
    said = [f"{finding['label']} at {where}", finding["place"], origin]
    said.append(finding["reviewer"] and f"confirmed by {finding['reviewer']}")
    said.append(finding["note"] and f"note: {finding['note']}")
    return "; ".join(filter(None, said))


def _report(facts: dict[str, Any], shown: list[tuple[dict[str, Any], Any]], identity: Identity) -> Any:
    from highdicom import sr
    from pydicom import Dataset
    from pydicom.sr.codedict import codes
    from pydicom.uid import SecondaryCaptureImageStorage

    def container(name: Any, items: list[Any], relationship: str | None = "CONTAINS") -> Any:
        made = sr.ContainerContentItem(name, is_content_continuous=False, relationship_type=relationship)
        made.ContentSequence = sr.ContentSequence(items)
        return made

    def text(name: Any, words: str) -> Any:
        lines = ("".join(c if c.isprintable() else " " for c in line) for line in words.splitlines())
        return sr.TextContentItem(name, "\r\n".join(lines), "CONTAINS")

    summary, findings = " ".join(_summary(facts)), [_finding(finding) for finding, _ in shown]
    items = [text(codes.DCM.Summary, summary)]
    for words, (_, image) in zip(findings, shown, strict=True):
        found = [text(codes.DCM.Finding, words)]
        if image:
            uids = image.SOPClassUID, image.SOPInstanceUID
            found.append(sr.ImageContentItem(codes.DCM.BestIllustrationOfFinding, *uids, relationship_type="CONTAINS"))
        items.append(container(codes.DCM.Findings, found))
    for each in facts["conclusions"]:
        items.append(text(codes.DCM.Conclusion, f"{each['text']}\n{author_in_words(each, len(facts['parts']))}."))
    images, patient = [image for _, image in shown if image], Dataset()
    # With no key frame, this gives the report its patient and its study, and is not listed as evidence.
    patient.update(
        identity | {"SeriesInstanceUID": "1.2", "SOPInstanceUID": "1.2", "SOPClassUID": SecondaryCaptureImageStorage}
    )
    report = sr.ComprehensiveSR(
        evidence=images or [patient],
        content=container(sr.CodedConcept("18751-8", "LN", "Endoscopy study"), items, None),
        series_instance_uid=_uid("reports", identity, facts["parts"][0]["study"]),
        series_number=902,
        sop_instance_uid=_UNNAMED,
        instance_number=1,
        manufacturer=_MAKER,
        is_complete=facts["complete"] and not facts["marks"]["unreviewed"],
        record_evidence=bool(images),
        software_versions=version(_MAKER),
        series_description="Capsule endoscopy: report",
        specific_character_set=_UTF8,
    )
    report.update(identity)
    return _undated(report)


def _reference(earlier: ReportVersion, report: Any) -> Any:
    from pydicom import Dataset

    instance, series, study = Dataset(), Dataset(), Dataset()
    instance.update({"ReferencedSOPClassUID": report.SOPClassUID, "ReferencedSOPInstanceUID": earlier.instance_uid})
    series.update({"SeriesInstanceUID": earlier.series_uid, "ReferencedSOPSequence": [instance]})
    study.update({"StudyInstanceUID": report.StudyInstanceUID, "ReferencedSeriesSequence": [series]})
    return study


def _add_version(report: Any, identity: Identity, study: Study, replaced: Path) -> dict[Path, bytes]:
    """A report that says something new names every earlier one, since the archive may hold any of them.

    Returns the study's new list of them, if that can be written.
    """
    path, writable = study.path.with_name("dicom-reports.json"), os.access(study.path.parent, os.W_OK)
    try:
        versions = _VERSIONS.validate_json(path.read_bytes()) if path.exists() else []
    except ValidationError:
        raise HanetError(f"{path} is damaged: without it, a report names none that it replaces") from None
    if writable and not versions:
        versions = _unrecorded(replaced)
    whose, content = identity_hash(identity), _digest(report)
    earlier = [each for each in versions if each.identity == whose]
    same = earlier.pop() if earlier and earlier[-1].content == content else None
    # On a read-only disk the time cannot be kept, and another time would make another report.
    now = datetime.now() if writable else datetime.fromisoformat(study.created).astimezone()
    written = same.written if same else f"{now:%Y%m%d%H%M%S}"
    report.update({"ContentDate": written[:8], "ContentTime": written[8:], "InstanceNumber": len(earlier) + 1})
    if earlier:
        report.PredecessorDocumentsSequence = [_reference(each, report) for each in earlier]
    _named(report)
    if not same:
        uids = {"series_uid": report.SeriesInstanceUID, "instance_uid": report.SOPInstanceUID}
        versions.append(ReportVersion(identity=whose, content=content, written=written, **uids))
    return {path: _VERSIONS.dump_json(versions, indent=1)} if writable else {}


def _unrecorded(file: Path) -> list[ReportVersion]:
    """A report from a release that kept no list of them."""
    from pydicom import dcmread

    if not (fields := identifiers(file)):
        return []
    old = dcmread(file)
    uids = {"series_uid": old.get("SeriesInstanceUID"), "instance_uid": old.get("SOPInstanceUID")}
    return [ReportVersion(identity=identity_hash(fields), **uids)] if all(uids.values()) else []


def dicom_files(studies: Sequence[Study], identity: Identity, facts: dict[str, Any], folder: Path) -> dict[Path, bytes]:
    """What to write: the key frames and then the report in `folder`, and the study's list of its reports."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They quote the patient's fields.
        objects: dict[Path, Any] = {}
        shown = []
        confirmed = (finding for finding in facts["findings"] if finding["mark"] == "confirmed")
        for finding in sorted(confirmed, key=lambda finding: (finding["part"], finding["peak_index"])):
            part, index = finding["part"], finding["peak_index"]
            path = folder / f"key-frame-{index:06}{f'-part-{part}' if part > 1 else ''}.dcm"
            stored = (study := studies[part - 1]).picture(index)
            image = stored and objects.setdefault(path, _key_frame(stored[0], finding, identity, study))
            shown.append((finding, image))
        report = objects[folder / "report.dcm"] = _report(facts, shown, identity)
        versions = _add_version(report, identity, studies[0], folder / "report.dcm")
        return {path: _encoded(dataset) for path, dataset in objects.items()} | versions
