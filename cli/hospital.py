"""The options of `hanet report` that take a result to the hospital's archive."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..edge import HanetError, Study
from ..edge.core.errors import counted, require
from ..edge.hospital.archive import Archive
from ..edge.report.identity import Identity, identify
from .command import Group
from .terminal import Terminal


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

    def deliver(self, terminal: Terminal, files: list[Path]) -> dict[str, Any]:
        terminal.say(f"DICOM: a structured report and {counted(len(files) - 1, 'key frame')}, in {files[0].parent}")
        warnings: list[str] = []
        if self.archive:
            try:
                self.archive.store(files, warnings.append)
            finally:
                terminal.warn(warnings)
            terminal.say(f"{self.archive} has stored all {len(files)}.")
        return {"dicom": list(map(str, files)), "sent": len(files) if self.archive else 0, "archive_warnings": warnings}


def hospital_options(
    dicom: Annotated[
        bool, Option("--dicom", help="Also write the confirmed key frames and a structured report.")
    ] = False,
    patient_id: Annotated[str | None, Option(help="Needed, unless the study's source was DICOM.")] = None,
    issuer: Annotated[str | None, Option(help="Who issued the patient's ID.")] = None,
    patient_name: Annotated[str | None, Option(help="As Family^Given.")] = None,
    birth_date: Annotated[str | None, Option(help="As 1970-12-31.")] = None,
    sex: Annotated[str | None, Option(help="F, M or O.")] = None,
    study_uid: Annotated[str | None, Option(help="Of the examination's order; by default a new one.")] = None,
    study_date: Annotated[str | None, Option(help="The day on which a recording was made, as 2025-12-31.")] = None,
    accession: Annotated[str | None, Option(help="The order's accession number.")] = None,
    source: Annotated[Path | None, Option(help="The DICOM file or folder that was scanned, if it has moved.")] = None,
    send: Annotated[str | None, Option(metavar="HOST:PORT", help="Store them in this archive.")] = None,
    called_ae: Annotated[str, Option(help="The archive's AE title.")] = "ANY-SCP",
    calling_ae: Annotated[str, Option(help="This device's AE title.")] = "HANET",
    ca: Annotated[Path | None, Option(metavar="PEM", help="The archive's CA; by default the system's.")] = None,
    cert: Annotated[Path | None, Option(metavar="PEM", help="This device's certificate, for the archive.")] = None,
    key: Annotated[Path | None, Option(metavar="PEM", help="The certificate's private key.")] = None,
    no_tls: Annotated[bool, Option("--no-tls", help="Send to another host without encryption.")] = False,
) -> Hospital:
    named = {"PatientID": patient_id, "PatientName": patient_name, "PatientBirthDate": birth_date, "PatientSex": sex}
    named |= {"StudyInstanceUID": study_uid, "AccessionNumber": accession, "StudyDate": study_date}
    named |= {"IssuerOfPatientID": issuer}
    given = {name: value.strip() for name, value in named.items() if value and value.strip()}
    if (given or source) and not (dicom or send):
        raise HanetError("the patient's identifiers go with --dicom or --send")
    if (ca or cert or key or no_tls) and not send:
        raise HanetError("--ca, --cert, --key and --no-tls go with --send")
    archive = Archive(send, called_ae, calling_ae, (cert, key, ca), no_tls) if send else None
    return Hospital(dicom or bool(send), given, source, archive)


HospitalOption = Annotated[Hospital, Group(hospital_options)]
