"""Whose result it is. A study holds no patient's fields, so they come from the user, or from the DICOM source."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TypeAlias

from ..core.clock import clock_was_set
from ..core.errors import HanetError, missing
from ..sources import Source
from ..sources.dicom import IDENTIFIERS, SEVERAL_STUDIES, identifiers, identity_hash
from ..study.database import Study
from ..study.events import StartEvent
from ..study.patient import joined

Identity: TypeAlias = dict[str, str]
"""By DICOM's keywords."""
_DATE = r"\d{4}([-./]?)\d\d\1\d\d", "the year first, such as 1970-12-31"
_OPTIONS = {
    "PatientID": ("--patient-id", r".+", "up to 64 characters"),
    "IssuerOfPatientID": ("--issuer", r".+", "up to 64 characters"),
    "PatientName": ("--patient-name", r"[^^]*(\^[^^]*){0,4}", "Family^Given, in up to 64 characters"),
    "PatientBirthDate": ("--birth-date", *_DATE),
    "StudyDate": ("--study-date", *_DATE),
    "PatientSex": ("--sex", r"(?i)f(emale)?|m(ale)?|o(ther)?", "F, M or O"),
    "StudyInstanceUID": ("--study-uid", r".+\..+", "numbers joined by dots"),
    "AccessionNumber": ("--accession", r".+", "up to 16 characters"),
}
"""With the form in which each is typed. pydicom knows the rest of the standard's rules."""


def _checked(name: str, value: str) -> str:
    from pydicom import config, datadict, valuerep

    option, pattern, expected = _OPTIONS[name]
    try:
        if not re.fullmatch(pattern, value) or not value.isprintable() or "\\" in value:
            raise ValueError
        if name.endswith("Date"):
            valuerep.DA(value := re.sub(r"\D", "", value))
        value = value[0].upper() if name == "PatientSex" else value
        valuerep.validate_value(datadict.dictionary_VR(name), value, config.RAISE)
    except ValueError:
        raise HanetError(f"{option} is {value!r}; expected {expected}") from None
    return value


def _carried(studies: Sequence[Study], moved_to: Path | None, typed: Identity) -> Identity:
    starts = [event for study in studies for event in study.events() if isinstance(event, StartEvent)]
    origins = {start.dicom[1]: start.dicom[0] for start in starts if start.dicom}
    if SEVERAL_STUDIES in origins or len(origins) > 1 or (origins and not all(start.dicom for start in starts)):
        raise HanetError(
            "the study was read from several sources or DICOM studies, so it may hold two patients' frames"
        )
    if moved_to:
        source = Source(moved_to)
        known = {start.source_id for start in starts}
        if not (origin := source.dicom_origin) or not (origin[1] in origins if origins else source.identity() in known):
            raise HanetError(f"{moved_to} is not the DICOM source of this study")
        return identifiers(Path(origin[0]))
    for digest, path in origins.items():
        if identity_hash(found := identifiers(Path(path))) == digest:
            return found
        if identity_hash(typed) != digest:
            raise HanetError(
                f"its DICOM is no longer at {path}: give --source, or its own --patient-id and --study-uid"
            )
    return {}


def source_patient(studies: Sequence[Study]) -> Identity | None:
    """What their DICOM source says. None if it has moved or cannot be read, or may be several patients'."""
    if missing("dicom"):
        return None
    try:
        return _carried(studies, None, {})
    except HanetError:
        return None


def _comparable(name: str, value: str) -> str:
    return value.rstrip("^ ").casefold() if name == "PatientName" else value.strip()


def examined_utc(study: Study) -> str | None:
    """When the examination began, if the study saw that. A recording may be scored on any later day."""
    start = next((event for event in study.events() if isinstance(event, StartEvent)), None)
    return study.created if start and start.live and clock_was_set(study.created) else None


def identify(study: Study, given: Mapping[str, str], moved_to: Path | None) -> Identity:
    from pydicom.uid import generate_uid

    if not study.patient().confirmed:
        raise HanetError("this study's patient is not confirmed, so it gives no DICOM: say on its page whose it is")
    typed, studies = {name: _checked(name, value) for name, value in given.items()}, joined(study)
    carried = _carried(studies, moved_to, typed)
    for name, value in typed.items():
        if _comparable(name, carried.get(name, value)) != _comparable(name, value):
            raise HanetError(
                f"{_OPTIONS[name][0]} is not that of the DICOM source that was scanned: check which patient this is"
            )
    if not (patient := (carried | typed).get("PatientID")):
        raise HanetError(
            "--dicom needs to know the patient: give --patient-id, or --source with the DICOM that was scanned"
        )
    own = {"StudyInstanceUID": str(generate_uid(entropy_srcs=[studies[0].id, studies[0].created, patient]))}
    if (examined := examined_utc(studies[0])) and "StudyDate" not in carried | typed:
        began = datetime.fromisoformat(examined).astimezone()
        own |= {"StudyDate": f"{began:%Y%m%d}", "StudyTime": f"{began:%H%M%S}"}
    return {name: "" for name in IDENTIFIERS if name != "IssuerOfPatientID"} | own | typed | carried
