"""The sentences that the report's page, its DICOM and the terminal share, so that they cannot disagree."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..core.errors import counted
from ..study.reading_time import clock_time, duration

_FIELDS = {
    "PatientName": "Name",
    "PatientID": "ID",
    "IssuerOfPatientID": "issued by",
    "PatientBirthDate": "born",
    "PatientSex": "sex",
    "AccessionNumber": "accession",
    "StudyDate": "study date",
}


def length(seconds: float) -> str:
    """One lost frame is not rounded to nothing."""
    return f"{seconds:.3g} s" if seconds < 60 else duration(seconds)


def gaps_in_words(facts: Mapping[str, Any]) -> str:
    gaps = facts["gaps"]
    unknown = sum(not gap["length_known"] for gap in gaps)
    if not gaps:
        return "no gap"
    if unknown == len(gaps):
        extent = "of unknown length"
    else:
        extent = f"of {length(facts['unexamined_s'])} in all"
        extent = f"of over {extent[3:]}, {unknown} of unknown length" if unknown else extent
    kinds = Counter(gap["kind"].replace("_", " ") for gap in gaps)
    return f"{counted(len(gaps), 'gap')} {extent} ({', '.join(f'{n} {kind}' for kind, n in kinds.most_common())})"


def incomplete_in_words(facts: Mapping[str, Any]) -> str:
    return f"INCOMPLETE: the study is {facts['state']}, with {gaps_in_words(facts)} on record."


def caecum_in_words(facts: Mapping[str, Any]) -> str:
    if not (at := facts["landmarks"].get("caecal")):
        return "not recorded: the reader has marked no caecal frame"
    doubt = ", but the landmarks are out of order" if facts["landmarks_disordered"] else ""
    return f"reached at {clock_time(at['time_s'])}{doubt}"


def author_in_words(conclusion: Mapping[str, Any], parts: int) -> str:
    who = f"{conclusion['reviewer'] or 'an unnamed reader'}, {conclusion['utc'][:16].replace('T', ' ')} UTC"
    return f"By {who}, on part {conclusion['part']}" if parts > 1 else f"By {who}"


def patient_in_words(fields: Mapping[str, str]) -> str:
    """From DICOM's fields. A name is written family name first."""
    shown = {name: fields.get(name, "") for name in _FIELDS}
    shown["PatientName"] = " = ".join(
        ", ".join(filter(None, form.split("^"))) for form in shown["PatientName"].split("=") if form.strip("^")
    )
    for name in ("PatientBirthDate", "StudyDate"):
        shown[name] = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", shown[name])
    return "; ".join(f"{_FIELDS[name]} {value}".removeprefix("Name ") for name, value in shown.items() if value)
