"""What a list says of one study: whose it is, how it stands, and what is left to review."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from ..core.errors import HanetError
from ..report.marks import marked
from ..report.writing import study_state
from ..study.changes import Review
from ..study.database import Study
from ..study.formats import parse_event
from ..study.overview import Overview

_WITHOUT_QUIET_FRAMES = """SELECT json, utc FROM events WHERE type != 'frame' OR json LIKE '%"flagged":true%'"""


def whose(study: Study) -> dict[str, Any]:
    """`earlier` names the study that this one may be joined to."""
    patient, folder, earlier = study.patient(), study.path.absolute().parent, None
    if patient.after:
        with suppress(HanetError):  # It has been moved away, so only a name can be given.
            earlier = Study(folder.with_name(patient.after)).title or "the study before"
    in_ward = (folder.parents[1] / ".lock").exists() if len(folder.parents) > 1 else False
    return {
        "title": patient.title,
        "bed": patient.bed or (folder.parent.name if in_ward or folder.with_name("bed.json").exists() else None),
        "confirmed": patient.confirmed,
        "earlier": earlier,
        "joined_to": patient.after if patient.same else None,
    }


def is_unreviewed(overview: Overview, number: int, review: Review) -> bool:
    return number in overview.findings and not (number in review.marks and marked(overview, number, review)["mark"])


def standing(study: Study, state: str, overview: Overview, unreviewed: set[int]) -> dict[str, Any]:
    summary = overview.runs[-1].summary if overview.runs else None
    return {
        "study": study.id,
        "created": study.created,
        "began": f"{datetime.fromisoformat(study.created).astimezone():%Y-%m-%d %H:%M}",
        "state": state,
        "complete": bool(summary and summary.complete),
        "finding_count": len(overview.findings),
        "to_review": len(unreviewed),
        "newest_unreviewed": overview.findings[max(unreviewed)].model_dump() if unreviewed else None,
    }


def read_findings(study: Study) -> Overview:
    """Frames that were not flagged change no finding, so they are not parsed. Its counts and gaps mean nothing."""
    overview = Overview()
    with study.reading() as database:
        for text, utc in database.execute(f"{_WITHOUT_QUIET_FRAMES} ORDER BY id"):
            overview.add(parse_event(text), utc)
    return overview


def read_row(study: Study) -> dict[str, Any]:
    recording, review, overview = study.is_recording(), Review.read(study), read_findings(study)
    unreviewed = {number for number in overview.findings if is_unreviewed(overview, number, review)}
    return whose(study) | standing(study, study_state(recording, overview), overview, unreviewed)
