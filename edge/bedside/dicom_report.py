"""A reviewed study as DICOM: each confirmed key frame as a secondary capture, and a structured report of them."""

import json
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..core.errors import HanetError, counted
from ..core.files import staged_file
from ..study.database import Study
from ..study.events import explain
from ..study.reading_time import clock_time, duration
from .dicom_identity import Identity
from .pictures import decode_jpeg

_MAKER = "hanet-edge"
_UTF8 = "ISO_IR 192"
_NAMES = "key-frame-*.dcm", "report.dcm"


def _uid(*parts: object) -> str:
    """The same content has the same identifier, so that an archive which is sent it twice keeps it once."""
    from pydicom.uid import generate_uid

    return str(generate_uid(entropy_srcs=[json.dumps(parts)]))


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
        sop_instance_uid=_uid(identity, study.id, finding["peak_index"], finding["label"]),
        instance_number=finding["peak_index"] + 1,
        manufacturer=_MAKER,
        software_versions=version(_MAKER),
        series_description="Capsule endoscopy: confirmed key frames",
        specific_character_set=_UTF8,
    )
    image.update(identity | {"PatientOrientation": "", "Laterality": "", "Modality": "ES", "ConversionType": "WSD"})
    image.update({"LossyImageCompression": "01", "ImageComments": f"{finding['label']}, frame {finding['peak_index']}"})
    return image


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    marks = facts["marks"]
    yield f"{counted(facts['frames'], 'frame')} over {duration(facts['duration_s'])}."
    yield "Findings: {confirmed} confirmed, {dismissed} dismissed, {unreviewed} not reviewed.".format(**marks)
    if not facts["complete"]:
        yield f"INCOMPLETE: the study is {facts['state']}, with {counted(len(facts['gaps']), 'gap')} on record."
    if facts["unfamiliar_unflagged"]:
        yield f"{counted(facts['unfamiliar_unflagged'], 'frame')} unfamiliar to the model, so not known to be normal."
    for organ, seconds in facts["transit_s"].items():
        yield f"The {organ.replace('_', ' ')} transit time is {duration(seconds)}."
    yield from (f"Warning: {explain(warning)}." for warning in facts["warnings"])
    yield f"{_MAKER} is a research and engineering tool, not a certified medical device."


def _finding(finding: dict[str, Any]) -> str:
    origin = "added by the reader" if finding["added"] else f"peak score {finding['peak_score']:.2f}"
    where = f"{clock_time(finding['first_time_s'])}, frame {finding['peak_index']}"
    said = [f"{finding['label']} at {where}", finding["place"], origin]
    said += [
        finding["reviewer"] and f"confirmed by {finding['reviewer']}",
        finding["note"] and f"note: {finding['note']}",
    ]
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
        return sr.TextContentItem(name, "".join(c if c.isprintable() else " " for c in words), "CONTAINS")

    summary, findings = " ".join(_summary(facts)), [_finding(finding) for finding, _ in shown]
    items = [text(codes.DCM.Summary, summary)]
    for words, (_, image) in zip(findings, shown, strict=True):
        pictured = (
            [
                sr.ImageContentItem(
                    codes.DCM.BestIllustrationOfFinding,
                    image.SOPClassUID,
                    image.SOPInstanceUID,
                    relationship_type="CONTAINS",
                )
            ]
            if image
            else []
        )
        items.append(container(codes.DCM.Findings, [text(codes.DCM.Finding, words), *pictured]))
    images, patient = [image for _, image in shown if image], Dataset()
    # With no key frame, this gives the report its patient and its study, and is not listed as evidence.
    patient.update(
        identity | {"SeriesInstanceUID": "1.2", "SOPInstanceUID": "1.2", "SOPClassUID": SecondaryCaptureImageStorage}
    )
    report = sr.ComprehensiveSR(
        evidence=images or [patient],
        content=container(sr.CodedConcept("18751-8", "LN", "Endoscopy study"), items, None),
        series_instance_uid=_uid("reports", identity, facts["study"]),
        series_number=902,
        sop_instance_uid=_uid(identity, facts["study"], summary, findings),
        instance_number=1,
        manufacturer=_MAKER,
        is_complete=facts["complete"] and not facts["marks"]["unreviewed"],
        record_evidence=bool(images),
        software_versions=version(_MAKER),
        series_description="Capsule endoscopy: report",
        specific_character_set=_UTF8,
    )
    report.update(identity)
    return report


def write_dicom(study: Study, identity: Identity, facts: dict[str, Any], folder: Path) -> list[Path]:
    """The report comes last. The folder's earlier files are replaced, so none that is no longer confirmed stays."""
    earlier = {path for pattern in _NAMES for path in folder.glob(pattern)}
    if folder.exists() and {path for path in folder.iterdir() if not path.name.startswith(".")} - earlier:
        raise HanetError(f"{folder} holds other files than an earlier report's: give --out another name")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They quote the patient's fields.
        objects: dict[Path, Any] = {}
        shown = []
        for finding in sorted(
            (f for f in facts["findings"] if f["mark"] == "confirmed"), key=lambda f: f["peak_index"]
        ):
            path, stored = folder / f"key-frame-{finding['peak_index']:06}.dcm", study.picture(finding["peak_index"])
            shown.append(
                (finding, stored and objects.setdefault(path, _key_frame(stored[0], finding, identity, study)))
            )
        objects[folder / "report.dcm"] = _report(facts, shown, identity)
        folder.mkdir(parents=True, exist_ok=True)
        for path, dataset in objects.items():
            with staged_file(path) as staged:
                dataset.save_as(staged, enforce_file_format=True)
    for path in earlier - set(objects):
        path.unlink()
    return list(objects)
