"""The options of `hanet report` that take a result to the hospital's archive."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..edge import HanetError, Study
from ..edge.bedside.archive import Archive
from ..edge.bedside.dicom_identity import Identity, identify
from ..edge.bedside.dicom_report import write_dicom
from ..edge.core.errors import counted, require
from .command import Group
from .terminal import Terminal

_dicom = partial(Option, rich_help_panel="DICOM")


@dataclass(frozen=True)
class Hospital:
    wanted: bool
    given: dict[str, str]
    source: Path | None
    archive: Archive | None

    def identity(self, study: Study) -> Identity | None:
        if not self.wanted:
            return None
        require("hospital")
        return identify(study, self.given, self.source)

    def deliver(
        self, terminal: Terminal, study: Study, identity: Identity, facts: dict[str, Any], folder: Path
    ) -> dict[str, Any]:
        files = write_dicom(study, identity, facts, folder)
        terminal.say(f"DICOM: a structured report and {counted(len(files) - 1, 'key frame')}, in {folder}")
        if self.archive:
            self.archive.store(files)
            terminal.say(f"{self.archive} has stored all {len(files)}.")
        return {"dicom": list(map(str, files)), "sent": len(files) if self.archive else 0}


def hospital_options(
    dicom: Annotated[
        bool, _dicom("--dicom", help="Also write the confirmed key frames and a structured report.")
    ] = False,
    patient_id: Annotated[str | None, _dicom(help="Needed, unless the study's source was DICOM.")] = None,
    patient_name: Annotated[str | None, _dicom(help="As Family^Given.")] = None,
    birth_date: Annotated[str | None, _dicom(help="As 1970-12-31.")] = None,
    sex: Annotated[str | None, _dicom(help="F, M or O.")] = None,
    study_uid: Annotated[str | None, _dicom(help="Of the examination's order; by default a new one.")] = None,
    accession: Annotated[str | None, _dicom(help="The order's accession number.")] = None,
    source: Annotated[Path | None, _dicom(help="The DICOM file or folder that was scanned, if it has moved.")] = None,
    send: Annotated[str | None, _dicom(metavar="HOST:PORT", help="Store them in this archive.")] = None,
    called_ae: Annotated[str, _dicom(help="The archive's AE title.")] = "ANY-SCP",
    calling_ae: Annotated[str, _dicom(help="This device's AE title.")] = "HANET",
) -> Hospital:
    named = {"PatientID": patient_id, "PatientName": patient_name, "PatientBirthDate": birth_date, "PatientSex": sex}
    named |= {"StudyInstanceUID": study_uid, "AccessionNumber": accession}
    given = {name: value.strip() for name, value in named.items() if value and value.strip()}
    if (given or source) and not (dicom or send):
        raise HanetError("the patient's identifiers go with --dicom or --send")
    return Hospital(dicom or bool(send), given, source, Archive.at(send, called_ae, calling_ae) if send else None)


HospitalOption = Annotated[Hospital, Group(hospital_options)]
